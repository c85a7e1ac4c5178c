"""How a family takes images. Its tower and projector are transformers' own, and stay frozen."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Tower:
    """The sizes that the memory plan goes by."""

    layers: int
    width: int
    mlp_width: int
    projector: int  # parameters outside the layers
    patches_per_token: int
    tokens: int | None  # the most that it encodes at once; None where `size` bounds the pixels instead
    gated: bool = False  # its MLP has three matrices

    @classmethod
    def of(cls, fields: dict[str, Any], **others: Any) -> "Tower":
        """Takes the layers' sizes from a `vision_config` that has the usual names."""
        return cls(fields["num_hidden_layers"], fields["hidden_size"], fields["intermediate_size"], **others)

    @property
    def parameters(self) -> int:
        return self.layers * self.width * (4 * self.width + (2 + self.gated) * self.mlp_width) + self.projector


@dataclass(frozen=True)
class Vision:
    token_id: int  # within an image's span, these tokens take its features
    placeholder_id: int  # what the chat template writes for an image, and the processor expands
    processor: str  # transformers' class
    modules: tuple[str, ...]  # the tower and the projector, within the base model
    inputs: tuple[str, ...]  # what `get_image_features` takes of the processor's output
    tower: Tower
    fixed: tuple[str, ...]  # the processor's settings that `model.image_kwargs` may not change
    pixels_per_token: int | None = None  # if an image keeps its size, up to a bound on its pixels
    has_grid: bool = False  # M-RoPE: an image's tokens have a row and a column
    deepstack: int = 0  # further sets of features, which are added after the first layers
    bidirectional: Literal["all", "sliding"] | None = None  # the layers in which an image's tokens all see each other
    token_types: str | None = None  # the keyword by which transformers' own attention learns of those tokens
    margin: str = ""  # the text that the processor puts on each side of an image


def vision_fields(config_json: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Returns `vision_config`, over transformers' defaults for the family."""
    return defaults | {key: value for key, value in config_json["vision_config"].items() if value is not None}


def text_width(config_json: dict[str, Any]) -> int:
    return (config_json.get("text_config") or {}).get("hidden_size", 4096)
