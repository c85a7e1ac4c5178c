"""The recipe's `recompute` section."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from lorafit.config.section import Section

RecomputeModule = Literal["core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts"]

SMALLEST_TILE = 4  # tokens: tiles are then never of one token, which would be compiled apart


class RecomputeConfig(Section):
    granularity: Literal["auto", "none", "selective", "full"] = "auto"
    """How much of the forward pass is run again, to save memory (gradient checkpointing). `auto` takes the least that
    fits, and goes on to `offload` and then to tiles where those are left unset."""
    method: Literal["uniform", "block"] | None = None
    """With `full`. `uniform` (the default) recomputes every layer; `block`, the first `num_layers` of each stage."""
    num_layers: PositiveInt | None = None
    """With `full`: layers between kept inputs (`uniform`) or layers recomputed (`block`), within a pipeline stage."""
    modules: list[RecomputeModule] | None = Field(None, min_length=1)
    """With `selective`: the parts to recompute, by Megatron's names."""
    offload: bool | None = None
    """With `full` or `auto`: keep the layers' inputs in host memory. Unset, only `auto` does, if nothing less fits."""
    tile_tokens: NonNegativeInt | None = None
    """With `full` or `auto`, on Megatron: run everything but attention on at most this many tokens at a time, for long
    sequences. 0 is never. Unset, only `auto` does, if nothing less fits."""

    def problems(self) -> Iterator[str]:
        given = {"method": self.method, "num_layers": self.num_layers, "modules": self.modules}
        if self.granularity != "auto":  # with these, `auto` chooses among the kinds of full recompute
            given |= {"offload": self.offload, "tile_tokens": self.tile_tokens}
        for key, value in given.items():
            needed = "selective" if key == "modules" else "full"
            if value and self.granularity != needed:
                yield (
                    f"recompute.{key}: has no effect when recompute.granularity is {self.granularity}; "
                    f"remove it, or set recompute.granularity={needed}"
                )
        if self.tile_tokens and self.tile_tokens < SMALLEST_TILE:
            yield f"recompute.tile_tokens: is a number of tokens, at least {SMALLEST_TILE}; try 4096, or 0 for no tiles"
        if self.tile_tokens and (self.method == "block" or (self.num_layers or 1) > 1):
            yield (
                "recompute.tile_tokens: tiles recompute every layer by itself; "
                "remove recompute.method and recompute.num_layers"
            )
