"""The recipe's `recompute` section."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, PositiveInt

from lorafit.config.section import Section

RecomputeModule = Literal["core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts"]


class RecomputeConfig(Section):
    granularity: Literal["auto", "none", "selective", "full"] = "auto"
    """How much of the forward pass is run again, to save memory. `auto` takes the least that fits."""
    method: Literal["uniform", "block"] | None = None
    """With `full`. `uniform` (the default) recomputes every layer; `block`, the first `num_layers` of each stage."""
    num_layers: PositiveInt | None = None
    """With `full`: layers between kept inputs (`uniform`) or layers recomputed (`block`), within a pipeline stage."""
    modules: list[RecomputeModule] | None = Field(None, min_length=1)
    """With `selective`: the parts to recompute, by Megatron's names."""
    offload: bool = False
    """With `full`: keep the layers' inputs in host memory."""

    def problems(self) -> Iterator[str]:
        given = {"method": self.method, "num_layers": self.num_layers, "modules": self.modules, "offload": self.offload}
        if self.granularity == "auto":
            del given["offload"]  # the plan then chooses among the kinds of full recompute
        for key, value in given.items():
            needed = "selective" if key == "modules" else "full"
            if value and self.granularity != needed:
                yield (
                    f"recompute.{key}: has no effect when recompute.granularity is {self.granularity}; "
                    f"remove it, or set recompute.granularity={needed}"
                )
