"""What our submodules are built from, and how they say which of the checkpoint's tensors they need."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.megatron.config import stage_range
from lorafit.backends.sharding import ALL, Split
from lorafit.models.families.spec import ModelShape, Side, Stack
from lorafit.plan.plan import Plan


class WeightSlot(NamedTuple):
    """`fill` takes the part `global_index` of the checkpoint's tensor of this name and shape."""

    name: str
    shape: tuple[int, ...]
    global_index: tuple[slice, ...]
    fill: Callable[[Tensor], object]

    @classmethod
    def whole(cls, name: str, target: Tensor) -> "WeightSlot":
        return cls(name, tuple(target.shape), (ALL,), target.copy_)


@dataclass(frozen=True)
class BuildContext:
    plan: Plan
    shape: ModelShape
    spec: AdapterSpec
    groups: ProcessGroupCollection
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.plan.dtype)

    @property
    def layers(self) -> range:
        return stage_range(self.shape, self.plan.layout, self.groups.pp.rank())

    def layer_of(self, name: str) -> int:
        """Find which of the model's layers Megatron means by a name such as `decoder.layers.5.mlp`."""
        return self.layers[int(name.split(".")[2]) // 2]

    def stack(self, layer: int, name: str) -> Stack:
        return self.shape.specs[layer].stacks(self.shape.hidden)[name]

    def recomputes(self, module: str) -> bool:
        return module in (self.plan.recompute.modules or ())

    def split(self, along: Side | None, is_expert: bool = False) -> Split:
        if is_expert:
            return Split(along, self.groups.expt_tp, (self.groups.expt_dp,))
        return Split(along, self.groups.tp, (self.groups.dp_cp,))

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)
