"""The frozen vision tower and projector: from an image to the features that take its tokens' places."""

import hashlib
import json
import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from importlib.metadata import version
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorafit.backends.feature_cache import LIMIT_VARIABLE, FeatureCache
from lorafit.data.cache import limit_bytes
from lorafit.data.tokens import ImageSpan
from lorafit.errors import InputError
from lorafit.kernels.attention_schedule import send
from lorafit.models.families import read_vision, takes_no_images
from lorafit.models.families.vision import Vision
from lorafit.models.files import read_config
from lorafit.models.image_processor import load_image_processor
from lorafit.models.weights import Weights, base_tensors

PREPARED_AT_ONCE = 8  # images, each decoded and resized on a thread of its own

_SHARED: WeakValueDictionary[tuple[Path, torch.dtype, torch.device], "ImageEncoder"] = WeakValueDictionary()


class Features(NamedTuple):
    rows: Tensor  # the tokens whose embeddings they replace
    values: Tensor  # [rows, 1 + deepstack, hidden]


class ImageEncoder:
    """It loads nothing until it is given an image. Any thread may call it."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device, weights: Weights | None = None) -> None:
        self.folder, self.dtype, self.device, self._weights = folder, dtype, device, weights
        self._processor = cache(lambda settings: load_image_processor(folder, json.loads(settings)))
        self._lock = threading.RLock()

    @classmethod
    def shared(cls, folder: Path, dtype: torch.dtype, device: torch.device) -> "ImageEncoder":
        """A process's trainer and its sampler share one tower."""
        return _SHARED.setdefault((folder, dtype, device), cls(folder, dtype, device))

    @cached_property
    def vision(self) -> Vision:
        if (vision := read_vision(config_json := read_config(str(self.folder)))) is None:
            raise InputError(f"model.path: {takes_no_images(config_json)}")
        return vision

    def features(
        self, tokens: NDArray[np.integer], spans: Sequence[ImageSpan], own: slice | None = None, turn: int = 0
    ) -> Features | None:
        """Returns the features of these spans of `tokens`, or those within `own`, with rows that count from its start.

        Ranks that need the same images each give another `turn`, and so begin with different ones.
        """
        own = own or slice(0, len(tokens))
        if not (spans := [span for span in spans if span.start < own.stop and own.start < span.stop]):
            return None
        distinct = list({span.key: span for span in spans}.values())
        first = turn % len(distinct)
        with self._lock:
            found = self._fetch(distinct[first:] + distinct[:first])
        rows, values = [], []
        for span in spans:
            places = span.start + np.flatnonzero(tokens[span.start : span.stop] == self.vision.token_id)
            if len(places) != len(found[span.key]):
                raise InputError(
                    f"The tower of {self.folder} gives {len(found[span.key])} tokens for an image that was rendered "
                    f"as {len(places)}. Render it with this model's processor."
                )
            kept = slice(*places.searchsorted([own.start, own.stop]))
            rows.append(places[kept] - own.start)
            values.append(found[span.key][kept])
        return Features(send(np.concatenate(rows), self.device), torch.cat(values))

    def _fetch(self, spans: Sequence[ImageSpan]) -> dict[tuple[str, str], Tensor]:
        found = {}
        with ThreadPoolExecutor(PREPARED_AT_ONCE) as threads:
            for some in batched(spans, PREPARED_AT_ONCE):
                missing = [span for span in some if self._cache is None or self._key(span) not in self._cache]
                prepared = {span: threads.submit(_inputs, self._processor(span.settings), span) for span in missing}
                for span in some:
                    found[span.key] = self._cached(span, prepared[span].result() if span in prepared else None)
        return found

    def _cached(self, span: ImageSpan, inputs: Any) -> Tensor:
        if self._cache is None:
            return self._encode(inputs)
        with self._cache.lock(key := self._key(span)):
            if (features := self._cache.get(key)) is not None:
                return self._sent(features)
            self._cache.put(key, features := self._encode(inputs or _inputs(self._processor(span.settings), span)))
        return features

    @torch.no_grad()
    def _encode(self, inputs: Any) -> Tensor:
        """An image is encoded alone, so its features do not depend on what else is in the batch."""
        given = {name: self._sent(inputs[name]) for name in self.vision.inputs if name in inputs}
        if self.vision.has_grid:
            given |= self._grid_inputs(inputs["image_grid_thw"])
        output = self._tower.get_image_features(**given | {"pixel_values": given["pixel_values"].to(self.dtype)})
        sets = [output.pooler_output, *(output.deepstack_features if self.vision.deepstack else ())]
        return torch.stack([torch.cat([part.flatten(0, -2) for part in _parts(each)]) for each in sets], dim=1)

    def _grid_inputs(self, grid: Tensor) -> dict[str, Tensor]:
        """With its grid on the device, Qwen's tower would wait for it in every layer. So the host does that work."""
        from transformers import vision_utils

        visual = self._tower.visual
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            visual.num_grid_per_side,
            mode=visual.interpolation_mode,
            align_corners=visual.interpolation_align_corners,
            spatial_merge_size=visual.spatial_merge_size,
        )
        positions = vision_utils.get_vision_position_ids(grid, visual.spatial_merge_size)
        made = {"interp_indices": indices, "interp_weights": weights, "position_ids": positions}
        return {name: self._sent(tensor) for name, tensor in made.items()} | {"image_grid_thw": grid}

    def _sent(self, tensor: Tensor) -> Tensor:
        """A copy from pinned memory does not wait for the work that is already queued."""
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def _key(self, span: ImageSpan) -> str:
        named = [self._identity, self._processor(span.settings).to_json_string(), span.image.digest]
        return hashlib.sha256(json.dumps(named).encode()).hexdigest()[:40]

    @cached_property
    def _cache(self) -> FeatureCache | None:
        return FeatureCache(limit) if (limit := limit_bytes(LIMIT_VARIABLE)) else None

    @cached_property
    def _identity(self) -> str:
        """Hashes all that decides an image's features, but for the image and the processor."""
        tensors = (tensor.cpu().flatten().view(torch.uint8).numpy() for tensor in self._tower.state_dict().values())
        code = [
            zlib.crc32(Path(each).read_bytes()) for each in (__file__, Path(__file__).parent / "../models/image.py")
        ]
        parts = [*map(zlib.crc32, tensors), *code, read_config(str(self.folder)), version("transformers")]
        return hashlib.sha256(json.dumps([*parts, str(self.dtype), self.device.type]).encode()).hexdigest()

    @cached_property
    def _tower(self) -> Any:
        """transformers' model, with its other parts taken out before any weight is read."""
        from transformers import AutoConfig, AutoModelForImageTextToText  # takes seconds, which a run on text is spared

        from lorafit.models.sources import Sources, parameters_on_meta

        with parameters_on_meta():
            model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(self.folder), dtype=self.dtype)
        sources, tower = Sources(model, self._weights or base_tensors(self.folder)), model.base_model
        for name in {name for name, _ in tower.named_children()} - set(self.vision.modules):
            setattr(tower, name, None)
        weights = {
            name: sources[f"{model.base_model_prefix}.{name}"][...].to(self.device, empty.dtype, copy=True)
            for name, empty in tower.state_dict().items()
        }
        tower.load_state_dict(weights, assign=True)
        self._weights = None
        return tower.to(self.device).requires_grad_(False).eval()


def _inputs(processor: Any, span: ImageSpan) -> Any:
    return processor([[span.image.pixels()]], return_tensors="pt")


def _parts(features: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """Some families give one tensor, and others one for each image."""
    return [features] if isinstance(features, Tensor) else features
