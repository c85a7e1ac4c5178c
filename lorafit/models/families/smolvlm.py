"""SmolVLM and Idefics3: a Llama that reads an image as tiles. They train on fsdp2."""

from typing import Any, ClassVar

from lorafit.models.families.llama import Llama
from lorafit.models.families.vision import Tower, Vision, text_width, vision_fields

USUAL_TILES = 17  # four by four, and the whole image


class SmolVlm(Llama):
    on_megatron: ClassVar[bool] = False


def smolvlm_vision(config_json: dict[str, Any]) -> Vision:
    sizes = {"num_hidden_layers": 12, "hidden_size": 1152, "intermediate_size": 3072}
    fields = vision_fields(config_json, **sizes, image_size=224, patch_size=32)
    width, merged = fields["hidden_size"], config_json.get("scale_factor", 2) ** 2
    patches = (fields["image_size"] // fields["patch_size"]) ** 2
    projector = width * (merged * text_width(config_json) + patches + 3 * fields["patch_size"] ** 2)
    token = config_json.get("image_token_id", 128257)
    return Vision(
        token_id=token,
        placeholder_id=token,
        processor="Idefics3Processor",  # SmolVLM2's own writes the same tokens, and needs a package for videos
        modules=("vision_model", "connector"),
        inputs=("pixel_values", "pixel_attention_mask"),
        tower=Tower.of(fields, projector=projector, patches_per_token=merged, tokens=USUAL_TILES * patches // merged),
        fixed=("max_image_size",),
    )
