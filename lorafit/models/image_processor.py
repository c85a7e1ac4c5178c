"""The model's image processor under `model.image_kwargs`: its settings, its files, and the text that it writes."""

import json
import shutil
from collections.abc import Mapping
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image

from lorafit.config.engine import ModelConfig
from lorafit.errors import InputError
from lorafit.models.families import read_vision
from lorafit.models.families.vision import Vision
from lorafit.models.files import read_config, read_json, settings_folder

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
MOST_PIXELS = 1024 * 1024  # Qwen's own bound is 16 times this, or 16,384 tokens an image
SIZE_KEYS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen's edges count pixels
PROBE_SIZE = (256, 256)

_hub_folder = cache(settings_folder)  # each call asks the hub


class Expansion(NamedTuple):
    text: str  # what takes the place of the template's placeholder
    grid: tuple[int, int] | None  # the rows and columns of its tokens, under M-RoPE


def published_settings(model: ModelConfig) -> dict[str, Any] | None:
    """Returns the image processor's file. It is None if the family takes no images, or the model has no such file."""
    if read_vision(read_config(model.path, model.revision)) is None:
        return None
    folder = Path(model.path) if Path(model.path).is_dir() else _hub_folder(model.path, model.revision)
    nested = read_json(folder / PROCESSOR).get("image_processor") if (folder / PROCESSOR).is_file() else None
    return nested or (read_json(folder / PREPROCESSOR) if (folder / PREPROCESSOR).is_file() else None)


def image_settings(model: ModelConfig, stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns what replaces the processor's published settings: `model.image_kwargs`, over an adapter's `stored` ones.

    It includes the default bound on the pixels, and is what vLLM takes as `mm_processor_kwargs`. It needs no torch.
    """
    vision, settings = read_vision(read_config(model.path, model.revision)), dict(stored or {})
    if vision is None or (published := published_settings(model)) is None:
        return settings
    if vision.pixels_per_token and "size" not in settings:
        size = _with_pixels_as_size(published).get("size", {})
        most = min(size.get("longest_edge") or MOST_PIXELS, MOST_PIXELS)
        settings["size"] = {"shortest_edge": size.get("shortest_edge", vision.pixels_per_token), "longest_edge": most}
    stated = model.model_dump(mode="json")["image_kwargs"]
    for key, value in (_with_pixels_as_size(stated) if vision.pixels_per_token else stated).items():
        is_part = key == "size" and vision.pixels_per_token and isinstance(value, dict)
        settings[key] = settings[key] | value if is_part else value
    if vision.pixels_per_token:
        size = settings["size"]
        if not isinstance(size, dict) or not all(type(count) is int and count > 0 for count in size.values()):
            raise InputError("model.image_kwargs: give max_pixels and min_pixels as whole numbers, such as 1048576")
        settings["size"] = size | {"shortest_edge": min(size["shortest_edge"], size["longest_edge"])}
    return settings


def most_pixels(model: ModelConfig) -> int:
    """Returns the bound on an image's pixels, for a family that has one, without reading the processor's file."""
    size = _with_pixels_as_size(model.image_kwargs).get("size")
    stated = size.get("longest_edge") if isinstance(size, dict) else None
    return stated if isinstance(stated, int) else MOST_PIXELS


def _with_pixels_as_size(settings: Mapping[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in settings.items() if key not in SIZE_KEYS}
    edges = {edge: settings[key] for key, edge in SIZE_KEYS.items() if settings.get(key) is not None}
    size = rest.get("size") or {}
    return rest | {"size": size | edges} if edges and isinstance(size, dict) else rest


def write_processor(folder: Path, model: ModelConfig, settings: Mapping[str, Any]) -> None:
    """Copies the processor's published files, with the settings that training used."""
    if published_settings(model) is None:
        return
    for file in settings_folder(model.path, model.revision).glob("*processor_config.json"):
        shutil.copyfile(file, folder / file.name)
        fields = read_json(file)
        if (own := fields if file.name == PREPROCESSOR else fields.get("image_processor")) is not None:
            for key in SIZE_KEYS:  # they would win over `size`
                own.pop(key, None)
            own.update(settings)
            (folder / file.name).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def load_image_processor(folder: Path, settings: Mapping[str, Any]) -> Any:
    """Returns transformers' image processor, once it has taken a sample image with these settings."""
    from transformers import AutoImageProcessor

    try:
        published = AutoImageProcessor.from_pretrained(folder)
    except (OSError, ValueError) as error:
        raise InputError(f"model.path: the image processor in {folder} does not load: {error}") from error
    if unknown := settings.keys() - (known := published.valid_kwargs.__annotations__.keys()):
        raise InputError(f"model.image_kwargs.{min(unknown)}: the processor takes only {', '.join(sorted(known))}")
    fields = {key: value for key, value in published.to_dict().items() if key not in SIZE_KEYS}
    try:
        processor = type(published).from_dict(fields | dict(settings))
        processor([[PIL.Image.new("RGB", PROBE_SIZE)]], return_tensors="pt")
    except Exception as error:  # its checks raise errors of many kinds
        raise InputError(f"model.image_kwargs: the processor refuses {json.dumps(settings)}: {error}") from error
    return processor


class ImageProcessor:
    """Says which tokens stand for an image. They follow from its size alone, so no pixel is read for them."""

    def __init__(self, model: ModelConfig, vision: Vision, settings: Mapping[str, Any]) -> None:
        self.model, self.vision, self.settings = model, vision, settings
        self.expansion = lru_cache(maxsize=4096)(self._expansion)

    @cached_property
    def processor(self) -> Any:
        import transformers

        folder = settings_folder(self.model.path, self.model.revision)
        images = load_image_processor(folder, self.settings)
        try:
            processor = getattr(transformers, self.vision.processor).from_pretrained(folder)
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"model.path: the processor of {self.model.path} does not load: {error}") from error
        processor.image_processor = images
        return processor

    def _expansion(self, width: int, height: int) -> Expansion:
        """Raises ValueError for a size that the processor refuses."""
        processor, blank = self.processor, PIL.Image.new("RGB", (width, height))
        # A processor passes defaults of its own for some settings, which would win over the image processor's.
        settings = {"images_kwargs": dict(self.settings), "add_special_tokens": False}
        output = processor(text=[processor.image_token], images=[[blank]], **settings)
        text = processor.tokenizer.decode(output["input_ids"][0], clean_up_tokenization_spaces=False)
        if not self.vision.has_grid:
            return Expansion(text, None)
        _, rows, columns = (int(size) // processor.image_processor.merge_size for size in output["image_grid_thw"][0])
        return Expansion(text, (rows, columns))
