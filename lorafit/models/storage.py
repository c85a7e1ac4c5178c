"""How a checkpoint stores its linear layers, as far as config.json tells. Imports no torch."""

import re
from dataclasses import dataclass, field
from typing import Any

# The families that publish a layer's routed experts as two tensors, `experts.gate_up_proj` and `experts.down_proj`.
STACKED_FAMILIES = {"qwen3_5_moe", "qwen3_5_moe_text", "gemma4", "gemma4_text", "gpt_oss"}
INTERLEAVED_FAMILIES = {"gpt_oss"}


@dataclass(frozen=True)
class Projection:
    module: str
    in_features: int
    out_features: int
    is_expert: bool = False  # a routed expert; shared experts are ordinary projections
    # Older checkpoints lack these two, and their adapters still fit.
    stacked: bool = field(default=False, compare=False)  # the family publishes a layer's experts in two tensors
    interleaved: bool = field(default=False, compare=False)  # as gpt-oss's: [in, out], and gate and up alternate

    @property
    def leaf(self) -> str:
        return self.module.rpartition(".")[2]


WRAPPER_PREFIX = re.compile(r"^(?:model\.|language_model\.|text_model\.)+")  # what holds a checkpoint's text decoder


@dataclass(frozen=True)
class Table:
    """The embedding or the LM head. A model has both, in that order, even if they are tied."""

    module: str
    rows: int
    stored_rows: int  # in the checkpoint; the rest were added for new tokens
    hidden: int
    is_head: bool
    is_tied: bool

    @property
    def leaf(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def is_grown(self) -> bool:
        return self.rows > self.stored_rows

    def holds(self, name: str) -> bool:
        """Whether this is the checkpoint's name for its weight or its bias. Checkpoints differ in their prefixes."""
        module = WRAPPER_PREFIX.sub("", name.rpartition(".")[0])
        return f".{self.module}".endswith(f".{module}")


def quantization_problem(config: dict[str, Any]) -> str | None:
    quantization = config.get("quantization_config") or {}
    method = quantization.get("quant_method")
    is_block_fp8 = method == "fp8" and quantization.get("weight_block_size")
    if not quantization or is_block_fp8 or (method == "mxfp4" and config.get("model_type") == "gpt_oss"):
        return None
    return (
        f"model.path: this checkpoint is quantised ({method}), and only block-FP8 ones and gpt-oss's MXFP4 can be "
        "read. Name the unquantised model; model.quantize=nf4 quantises it as it loads."
    )
