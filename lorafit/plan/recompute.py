"""The `recompute` section against the model: what it leaves unsaid, and what `auto` may choose from."""

from collections.abc import Iterator
from typing import get_args

from lorafit.config.recompute import RecomputeConfig, RecomputeModule
from lorafit.models.families.spec import ModelShape

NONE = RecomputeConfig(granularity="none")


def recompute_problems(stated: RecomputeConfig, stage_layers: int | None) -> Iterator[str]:
    if stage_layers and (stated.num_layers or 0) > stage_layers:
        yield (
            f"recompute.num_layers: {stated.num_layers} is above the {stage_layers} layers of a pipeline stage. "
            f"Use at most {stage_layers}."
        )


def recompute_warnings(stated: RecomputeConfig, shape: ModelShape | None, backend: str) -> Iterator[str]:
    if backend == "fsdp2" and stated.method != "block" and (stated.num_layers or 1) > 1:
        yield "recompute.num_layers has no effect with recompute.method=uniform on fsdp2, which takes each layer alone."
    for module in stated.modules or ():
        if module not in _present_modules(shape):
            yield f"recompute.modules: this model has no {module}, so naming it has no effect."


def recompute_choices(
    stated: RecomputeConfig, shape: ModelShape | None, stage_layers: int | None
) -> list[RecomputeConfig]:
    """The settings that the section allows, each spelt out in full, fastest first."""
    if stated.granularity == "none":
        return [NONE]
    if stated.granularity == "selective":
        return [_selective(stated.modules, shape)]
    every_layer = RecomputeConfig(granularity="full", method="uniform", num_layers=1, offload=stated.offload)
    if stated.granularity == "full":
        layers = stated.num_layers or (stage_layers if stated.method == "block" else None) or 1
        return [every_layer.model_copy(update={"method": stated.method or "uniform", "num_layers": layers})]
    blocks = [every_layer.model_copy(update={"method": "block", "num_layers": n}) for n in range(1, stage_layers or 1)]
    return ([] if stated.offload else [NONE, _selective(None, shape)]) + [*blocks, every_layer]


def _selective(modules: list[RecomputeModule] | None, shape: ModelShape | None) -> RecomputeConfig:
    # Megatron's default is core_attn, which saves almost nothing when attention is fused.
    chosen = [module for module in _present_modules(shape) if module in (modules or ("layernorm", "mlp", "moe"))]
    return RecomputeConfig(granularity="selective", modules=chosen) if chosen else NONE


def _present_modules(shape: ModelShape | None) -> list[RecomputeModule]:
    experts = shape.experts if shape else None
    absent = {
        "mlp": shape is not None and not shape.mlp,
        "moe": not experts,
        "moe_act": not experts,
        "shared_experts": not (experts and experts.shared_width),
    }
    return [module for module in get_args(RecomputeModule) if not absent.get(module)]
