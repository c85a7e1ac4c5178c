"""Qwen3-VL, which trains on fsdp2. Qwen3.5 takes images in the same way, but without deepstack."""

from typing import Any, ClassVar

from pydantic import PositiveInt

from lorafit.models.families.qwen3 import Qwen3
from lorafit.models.families.vision import Tower, Vision, text_width, vision_fields


class Qwen3VL(Qwen3):
    on_megatron: ClassVar[bool] = False

    num_key_value_heads: PositiveInt | None = 32


def qwen3_vl_vision(config_json: dict[str, Any]) -> Vision:
    layers = config_json["vision_config"].get("deepstack_visual_indexes", (8, 16, 24))
    return qwen_vision(config_json, config_json.get("image_token_id", 151655), len(layers))


def qwen3_5_vision(config_json: dict[str, Any]) -> Vision:
    return qwen_vision(config_json, config_json.get("image_token_id", 248056), deepstack=0)


def qwen_vision(config_json: dict[str, Any], token: int, deepstack: int) -> Vision:
    sizes = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
    fields = vision_fields(config_json, **sizes, patch_size=16, spatial_merge_size=2, num_position_embeddings=2304)
    width, merged, patch = fields["hidden_size"], fields["spatial_merge_size"] ** 2, fields["patch_size"] ** 2
    mergers = (1 + deepstack) * merged * width * (merged * width + text_width(config_json))
    embeddings = width * (fields["num_position_embeddings"] + 6 * patch)
    return Vision(
        token_id=token,
        placeholder_id=token,
        processor="Qwen3VLProcessor",
        modules=("visual",),
        inputs=("pixel_values", "image_grid_thw"),
        tower=Tower(fields["depth"], width, fields["intermediate_size"], mergers + embeddings, merged, None),
        fixed=("patch_size", "merge_size", "temporal_patch_size", "do_resize"),
        pixels_per_token=merged * patch,
        has_grid=True,
        deepstack=deepstack,
    )
