"""Which checks a number of ranks allows, and the form of their results. It imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lorafit.models.families import read_shape
from lorafit.plan.layout import AXES, Layout, workable_layouts

PATIENCE = 420  # seconds for one check, compiling included
DENSE = {
    "model_type": "qwen3",
    "vocab_size": 101,  # a prime, so that tensor ranks get unequal parts of it
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "eos_token_id": 0,
}
EXPERTS = DENSE | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS: dict[str, dict[str, Any]] = {
    "dense": DENSE,
    "experts": EXPERTS,
    # This one is for bf16, where rounding would change some of a router's choices, and with them the gradient.
    "all experts": EXPERTS | {"num_experts_per_tok": 8},
}


class CheckResult(NamedTuple):
    check: str
    result: Literal["ok", "FAILED", "not run"]
    detail: str


@dataclass(frozen=True)
class KernelCheck:
    name: str = "kernels"


@dataclass(frozen=True)
class TrainingCheck:
    model: str
    layout: Layout
    backend: str = "megatron"
    dtype: str = "float32"
    compile: bool = False
    offload: bool = False

    @property
    def name(self) -> str:
        sizes = [f"{axis}={size}" for axis in ("data", *AXES) if (size := getattr(self.layout, axis)) > 1]
        options = ["compiled"] * self.compile + ["offload"] * self.offload
        return " ".join([self.backend, "dense" if self.model == "dense" else "MoE", self.dtype, *options, *sizes])


type Check = KernelCheck | TrainingCheck


def checks_for(ranks: int, gpu_dtype: str | None) -> Iterator[Check]:
    """Layouts run in float32, which hides nothing. A GPU then runs as it trains: compiled, in its dtype."""
    dense, experts = (list(workable_layouts(read_shape(config), ranks, "megatron")) for config in (DENSE, EXPERTS))
    experts = [layout for layout in experts if layout.pipeline == layout.context == 1]  # the dense model covers those
    data = Layout(ranks)
    yield KernelCheck()
    yield from (TrainingCheck("dense", layout) for layout in dense)
    yield TrainingCheck("dense", data, offload=True)
    yield from (TrainingCheck("experts", layout) for layout in experts)
    yield from (TrainingCheck("dense", each, "fsdp2") for each in workable_layouts(read_shape(DENSE), ranks, "fsdp2"))
    yield TrainingCheck("experts", data, "fsdp2")
    if gpu_dtype:
        mixture = "experts" if gpu_dtype == "float32" else "all experts"
        for model, layouts in (("dense", dense), (mixture, experts)):
            for layout in dict.fromkeys([data, max(layouts, key=_axes_used)]):
                yield TrainingCheck(model, layout, dtype=gpu_dtype, compile=True)
        yield TrainingCheck("dense", data, "fsdp2", gpu_dtype, compile=True)


def _axes_used(layout: Layout) -> tuple[int, int]:
    return sum(getattr(layout, axis) > 1 for axis in AXES), layout.tensor
