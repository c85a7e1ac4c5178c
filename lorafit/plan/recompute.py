"""The `recompute` section against the model: what it leaves unsaid, and what `auto` may choose from."""

import re
from collections.abc import Iterator
from typing import get_args

from lorafit.config.engine import RecomputeConfig, RecomputeModule
from lorafit.models.families.spec import Attention, DeltaNet, Latent, ModelShape
from lorafit.plan.layout import Layout
from lorafit.plan.plan import Plan

NONE = RecomputeConfig(granularity="none", offload=False, tile_tokens=0)
EVERY_LAYER = NONE.model_copy(update={"granularity": "full", "method": "uniform", "num_layers": 1})
TILE_TOKENS = (4096, 1024)  # `auto` tries these; with smaller tiles the device would wait for the host
MOST_HEAD_GROUPS = 8
# With these of Megatron's settings, a token's routing or its gradient depends on the tokens that go with it.
WHOLE_PACK_OVERRIDES = re.compile(r"moe_.*(capacity|jitter|loss_coeff|force)")


def recompute_problems(stated: RecomputeConfig, stage_layers: int | None) -> Iterator[str]:
    if stage_layers and (stated.num_layers or 0) > stage_layers:
        yield (
            f"recompute.num_layers: {stated.num_layers} is above the {stage_layers} layers of a pipeline stage. "
            f"Use at most {stage_layers}."
        )


def tile_problems(plan: Plan) -> Iterator[str]:
    if plan.settings.recompute.tile_tokens and (reason := _why_no_tiles(plan)):
        yield f"recompute.tile_tokens: {reason}. Remove one of the two."


def _why_no_tiles(plan: Plan) -> str | None:
    if plan.settings.backend != "megatron":
        return f"backend {plan.settings.backend} cannot run in tiles"
    keys = (key for key, value in plan.settings.megatron.overrides.items() if value and WHOLE_PACK_OVERRIDES.match(key))
    return next((f"tiles would change the result of megatron.overrides.{key}" for key in keys), None)


def recompute_warnings(stated: RecomputeConfig, shape: ModelShape | None, backend: str) -> Iterator[str]:
    if backend == "fsdp2" and stated.method != "block" and (stated.num_layers or 1) > 1:
        yield "recompute.num_layers has no effect with recompute.method=uniform on fsdp2, which takes each layer alone."
    for module in stated.modules or ():
        if module not in _present_modules(shape):
            yield f"recompute.modules: this model has no {module}, so naming it has no effect."


def recompute_ladder(plan: Plan) -> list[RecomputeConfig]:
    """List the settings that the recipe allows, spelt out in full. Each is slower and leaner than the one before."""
    stated, ladder = plan.settings.recompute, _stated_choices(plan)
    if stated.granularity != "auto" or plan.gpu is None or plan.sizes is None:
        return ladder
    if stated.offload is None:
        ladder.append(ladder[-1].model_copy(update={"offload": True}))
    if stated.tile_tokens is None and not _why_no_tiles(plan):
        longest = plan.largest_pack / plan.layout.context
        ladder += [ladder[-1].model_copy(update={"tile_tokens": size}) for size in TILE_TOKENS if size < longest]
    return ladder


def _stated_choices(plan: Plan) -> list[RecomputeConfig]:
    """List the choices that use no more offload or tiles than the recipe states."""
    stated, shape, stage_layers = plan.settings.recompute, plan.sizes, plan.stage_layers
    if stated.granularity == "none":
        return [NONE]
    if stated.granularity == "selective":
        return [_selective(stated.modules, shape)]
    savings = {"offload": bool(stated.offload), "tile_tokens": stated.tile_tokens or 0}
    every_layer = EVERY_LAYER.model_copy(update=savings)
    if stated.tile_tokens:
        return [every_layer]
    if stated.granularity == "full":
        layers = stated.num_layers or (stage_layers if stated.method == "block" else None) or 1
        return [every_layer.model_copy(update={"method": stated.method or "uniform", "num_layers": layers})]
    blocks = [every_layer.model_copy(update={"method": "block", "num_layers": n}) for n in range(1, stage_layers or 1)]
    return ([] if stated.offload else [NONE, _selective(None, shape)]) + [*blocks, every_layer]


def head_groups(mixer: Attention | Latent | DeltaNet, layout: Layout) -> int:
    """In a run with tiles, a rank's heads attend in so many groups, one after the other. Each has whole key heads."""
    key_heads = (mixer.key_heads if isinstance(mixer, DeltaNet) else mixer.kv_heads) // layout.tensor
    if not key_heads or key_heads % layout.context:
        return 1
    return max(count for count in range(1, MOST_HEAD_GROUPS + 1) if key_heads // layout.context % count == 0)


def _selective(modules: list[RecomputeModule] | None, shape: ModelShape | None) -> RecomputeConfig:
    # Megatron's default is core_attn, which saves almost nothing when attention is fused.
    chosen = [module for module in _present_modules(shape) if module in (modules or ("layernorm", "mlp", "moe"))]
    return NONE.model_copy(update={"granularity": "selective", "modules": chosen}) if chosen else NONE


def _present_modules(shape: ModelShape | None) -> list[RecomputeModule]:
    experts = shape.experts if shape else None
    absent = {
        "mlp": shape is not None and not shape.mlp,
        "moe": not experts,
        "moe_act": not experts,
        "shared_experts": not (experts and experts.shared_width),
    }
    return [module for module in get_args(RecomputeModule) if not absent.get(module)]
