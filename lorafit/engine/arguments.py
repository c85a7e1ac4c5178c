"""Checks a verb's arguments, and puts its Datums in the flat form in which they go to the ranks.

This runs in the caller's process. On the ranks, a wrong argument would end the engine.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorafit.data.datum import Datum, Floats, check_vocabulary
from lorafit.data.tokens import ImageSpan
from lorafit.errors import InputError
from lorafit.models.families.vision import Vision

LOST_IMAGE = bytes([True] * 32)  # No one types so many image tokens in a row, and those that are sampled are targets.


def check_number(name: str, value: Any, or_zero: bool = False) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or not (value or or_zero):
        raise InputError(f"{name}: give a number {'from' if or_zero else 'above'} 0, not {value!r}")
    return float(value)


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise InputError(f"{name}: give a whole number from {least}, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class Batch:
    """Data end to end. A few long arrays are much quicker to send than many short ones."""

    tokens: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    lengths: list[int]
    groups: list[int | None]
    inputs: dict[str, Floats]  # an entry for each target; the weights are among them
    images: list[tuple[ImageSpan, ...]]  # each Datum's
    targets: NDArray[np.int32] | None  # for each token, if any Datum has them

    @classmethod
    def of(cls, data: Sequence[Datum], max_length: int, vocabulary: int, nodes: int | None = None) -> "Batch":
        if not isinstance(data, Sequence) or not data or not all(isinstance(datum, Datum) for datum in data):
            raise InputError("data: give a list of at least one lorafit.Datum")
        for number, datum in enumerate(data):
            if (size := len(datum)) > max_length:
                raise InputError(f"data[{number}]: has {size} tokens, and the engine's max_length is {max_length}")
            if different := datum.inputs.keys() ^ data[0].inputs.keys():
                raise InputError(f"data[{number}]: give the input `{min(different)}` to every Datum, or to none")
            if datum.predicted.shape[1:] != data[0].predicted.shape[1:]:
                raise InputError(f"data[{number}]: give every Datum as many `targets` for each position")
            if datum.targets is not None:
                check_vocabulary(datum.targets[datum.is_target], vocabulary, f"data[{number}].targets")
        tokens = np.concatenate([datum.tokens for datum in data])
        if tokens.min() < 0 or tokens.max() >= vocabulary:
            for number, datum in enumerate(data):
                check_vocabulary(datum.tokens, vocabulary, f"data[{number}]")
        is_target = np.concatenate([datum.is_target for datum in data])
        inputs = {name: np.concatenate([datum.inputs[name] for datum in data]) for name in data[0].inputs}
        inputs["weights"] = np.concatenate([datum.weights for datum in data])[is_target]
        has_targets = any(datum.targets is not None for datum in data)
        targets = np.concatenate([datum.predicted for datum in data]).astype(np.int32) if has_targets else None
        lengths, groups = list(map(len, data)), [datum.group for datum in data]
        return cls(tokens.astype(np.int32), is_target, lengths, groups, inputs, _images_to_send(data, nodes), targets)

    def data(self) -> list[Datum]:
        """The Datums with weight 1 on each target. Their own weights stay in `inputs`, for the loss."""
        ends = np.cumsum(self.lengths).tolist()
        places = [slice(end - length, end) for end, length in zip(ends, self.lengths, strict=True)]
        return [
            Datum(self.tokens[at], self.is_target[at], group=group, targets=targets, images=images)
            for at, group, images in zip(places, self.groups, self.images, strict=True)
            for targets in [None if self.targets is None else self.targets[at]]
        ]


def _images_to_send(data: Sequence[Datum], nodes: int | None) -> list[tuple[ImageSpan, ...]]:
    """Each distinct image is sent once: as its file's path on one node, and as its bytes to several."""
    sent = {image: image.to_send(nodes == 1) for image in {span.image for datum in data for span in datum.images}}
    return [tuple(replace(span, image=sent[span.image]) for span in datum.images) for datum in data]


def check_images(data: Sequence[Datum], vision: Vision | None) -> None:
    """Refuses images that this model cannot take, and a Datum that has lost the images whose tokens it holds."""
    for number, datum in enumerate(data):
        if vision is None:
            if datum.images:
                raise InputError(f"data[{number}]: has images, and lorafit cannot show this model any")
            continue
        is_image_token = datum.tokens == vision.token_id
        fits = np.all if vision.has_grid else np.any  # other families put tokens of their own around the features
        if not all(fits(is_image_token[span.start : span.stop]) for span in datum.images):
            raise InputError(f"data[{number}]: an image's span is not where this model's image tokens are")
        if not datum.images and LOST_IMAGE in (is_image_token & ~datum.is_target).tobytes():
            raise InputError(
                f"data[{number}]: has an image's tokens, and not the image. Give Datum `images=` from the Datum or "
                "the prompt that the tokens came from."
            )
