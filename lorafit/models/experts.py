"""One expert's projections, within the two tensors in which a checkpoint stacks a layer's experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lorafit.models.storage import INTERLEAVED_FAMILIES, STACKED_FAMILIES
from lorafit.models.weights import Sliceable

STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
STACK_OF = {leaf: stack for stack, leaves in STACKS.items() for leaf in leaves}
HALF_OF = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


def stack_name(module: str) -> str:
    """Name the stacked tensor that would hold `<block>.<expert>.<leaf>`."""
    block, _, leaf = module.rsplit(".", 2)
    return f"{block}.{STACK_OF.get(leaf, leaf)}"


def own_rows(rows: Tensor, leaf: str, interleaved: bool) -> Tensor:
    """A view of gate's or up's rows among those of both. Down's rows are all its own."""
    if (half := HALF_OF.get(leaf)) is None:
        return rows
    return rows[half::2] if interleaved else rows.chunk(2)[half]


def expert_view(stack: Tensor, module: str, interleaved: bool) -> Tensor:
    """A view of the module's weight, as [out, in]."""
    _, expert, leaf = module.rsplit(".", 2)
    return own_rows(stack[int(expert)].t() if interleaved else stack[int(expert)], leaf, interleaved)


@dataclass(frozen=True)
class ExpertTensor:
    """A projection's weight as [out, in], or its bias. A slice reads that expert alone."""

    stack: Sliceable
    expert: int
    leaf: str
    interleaved: bool

    @property
    def shape(self) -> tuple[int, ...]:
        rows, *columns = self.stack.shape[:0:-1] if self.interleaved else self.stack.shape[1:]
        return rows // 2 if self.leaf in HALF_OF else rows, *columns

    def __getitem__(self, index: Any) -> Tensor:
        whole = self.stack[self.expert]
        return own_rows(whole.t() if self.interleaved else whole, self.leaf, self.interleaved)[index]


def by_expert(stored: Mapping[str, Sliceable], family: str) -> dict[str, Sliceable]:
    """Return the tensors, with `<block>.experts.<n>.gate_proj.weight` and its like in place of stacked experts."""
    tensors: dict[str, Sliceable] = {}
    for name, tensor in stored.items():
        block, _, stack = name.removesuffix("_bias").rpartition(".")
        if not (family in STACKED_FAMILIES and block.endswith(".experts") and stack in STACKS):
            tensors[name] = tensor
            continue
        kind, interleaved = "bias" if name.endswith("_bias") else "weight", family in INTERLEAVED_FAMILIES
        for expert in range(tensor.shape[0]):
            for leaf in STACKS[stack]:
                tensors[f"{block}.{expert}.{leaf}.{kind}"] = ExpertTensor(tensor, expert, leaf, interleaved)
    return tensors
