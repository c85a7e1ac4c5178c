"""This rank's part of a frozen linear layer, and how it loads. The collectives around it are the Branch's."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from lorafit.backends.frozen import frozen_weight
from lorafit.backends.lora import stack_rows, stacked_rank
from lorafit.backends.megatron.parts import Parts, Slot
from lorafit.backends.products import DenseProduct, GroupedProduct
from lorafit.backends.sharding import Side


class Linear(DenseProduct):
    """One product for all the `modules`, whose outputs lie side by side."""

    def __init__(self, parts: Parts, modules: Sequence[str], along: Side | None, bias: bool = False) -> None:
        stack, split = [parts.projections[module] for module in modules], parts.split(along)
        rows, whole, rank = stack_rows(stack, split)[-1].stop, stack[0].in_features, stacked_rank(parts.spec, stack)
        quantize = parts.plan.config.model.quantize
        base = frozen_weight(rows, split.columns(whole), whole, rank, quantize, parts.dtype, parts.device)
        super().__init__(stack, split, base)
        self.bias = nn.Buffer(parts.empty(rows).zero_()) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.multiply(x)
        return y if self.bias is None else y + self.bias

    def slots(self) -> Iterator[Slot]:
        split = self.split
        # Outputs of a split by columns are summed over the tensor ranks, so only one of them adds the bias.
        adds_bias = split.along != "columns" or split.tensor is None or split.tensor.rank() == 0
        for projection, span in zip(self.stacks[0], self.spans, strict=True):
            shape = (projection.out_features, projection.in_features)
            index = (split.rows(shape[0]), self.base.columns)
            yield Slot(f"{projection.module}.weight", shape, index, partial(self.base.load, span))
            if self.bias is not None and adds_bias:
                yield Slot(f"{projection.module}.bias", shape[:1], index[:1], self.bias[span].copy_)


class ExpertLinear(GroupedProduct):
    def __init__(self, parts: Parts, experts: Sequence[str], names: Sequence[str], along: Side) -> None:
        stacks = [[parts.projections[f"{expert}.{name}"] for name in names] for expert in experts]
        super().__init__(stacks, parts.split(along, is_expert=True), parts.dtype, parts.device)
        self.stored = torch.empty_like(self.stored, device=parts.device)

    def slots(self) -> Iterator[Slot]:
        for projection, weight in self.weights():
            shape = (projection.out_features, projection.in_features)
            yield Slot(f"{projection.module}.weight", shape, (self.split.rows(shape[0]), self.columns), weight.copy_)
