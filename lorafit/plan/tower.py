"""What a run on images holds beside the decoder: the frozen vision tower, and a micro-batch's features."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lorafit.models.families import read_vision, takes_no_images
from lorafit.models.image_processor import most_pixels
from lorafit.plan.plan import Plan

# For each patch, a layer holds this many copies of its width, with RoPE's in fp32, or else two of its MLP's.
WIDTH_COPIES = 16
FEATURE_COPIES = 2  # each image's own, and the micro-batch's


class TowerBytes(NamedTuple):
    weights: float = 0
    working: float = 0  # while it encodes the largest image
    features: float = 0  # of a micro-batch that is all images


def tower_bytes(plan: Plan) -> TowerBytes:
    """Each rank of the first pipeline stage has a whole tower, which encodes one image at a time."""
    if plan.vision is None or plan.sizes is None:
        return TowerBytes()
    vision, tower = plan.vision, plan.vision.tower
    tokens = tower.tokens or most_pixels(plan.settings.model) // (vision.pixels_per_token or 1)
    for_a_patch = max(WIDTH_COPIES * tower.width, 4 * tower.width + (2 + tower.gated) * tower.mlp_width)
    features = FEATURE_COPIES * (1 + vision.deepstack) * plan.largest_pack * plan.sizes.hidden / plan.layout.context
    working = min(tokens, plan.settings.data.max_length) * tower.patches_per_token * for_a_patch
    return TowerBytes(*(count * plan.value_bytes for count in (tower.parameters, working, features)))


def image_problems(plan: Plan, config_json: dict[str, Any]) -> Iterator[str]:
    if not config_json or not (stated := plan.settings.model.image_kwargs):
        return
    if (vision := read_vision(config_json)) is None:
        yield f"model.image_kwargs: {takes_no_images(config_json)}."
        return
    for key in sorted(stated.keys() & vision.fixed):
        yield f"model.image_kwargs.{key}: cannot change, as the tower and the count of an image's tokens depend on it."
