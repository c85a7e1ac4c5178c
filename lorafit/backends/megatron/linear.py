"""This rank's part of a frozen linear layer, and how it loads. The collectives around it are the Branch's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from lorafit.backends.frozen import QuantizedExperts, frozen_weight
from lorafit.backends.lora import DenseLoraLinear, GroupedLoraLinear, stack_rows, stacked_rank
from lorafit.backends.megatron.config import BuildContext, WeightSlot
from lorafit.backends.sharding import ALL, Split, share
from lorafit.kernels import mxfp4
from lorafit.kernels.experts import quantized_grouped_linear, row_experts
from lorafit.kernels.lora import Adapted
from lorafit.models.weights import MXFP4_BLOCKS, MXFP4_SCALES, stack_name


def _adds_bias(split: Split) -> bool:
    """Outputs of a split by columns are summed over the tensor ranks, so only one of them adds the bias."""
    return split.along != "columns" or split.tensor is None or split.tensor.rank() == 0


class ParallelLinear(DenseLoraLinear):
    """The layer's stack of projections of this name, as one product. Their outputs lie side by side."""

    def __init__(self, build: BuildContext, layer: int, name: str) -> None:
        spec = build.stack(layer, name)
        stack, split = build.shape.stack_projections(layer, spec), build.split(spec.along)
        if spec.sections:
            split = replace(split, sections={stack[0].module: spec.sections})
        rows, whole, rank = stack_rows(stack, split)[-1].stop, stack[0].in_features, stacked_rank(build.spec, stack)
        quantize = build.plan.settings.model.quantize
        base = frozen_weight(rows, split.columns(whole), whole, rank, quantize, build.dtype, build.device)
        super().__init__(stack, split, base)
        self.bias = nn.Buffer(build.empty(rows).zero_()) if spec.bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.multiply(x)
        return y if self.bias is None else y + self.bias

    def for_fusing(self) -> Adapted | None:
        return None if self.lora is None else self.lora.for_fusing(self.base, biased=self.bias is not None)

    def slots(self) -> Iterator[WeightSlot]:
        for projection, span in zip(self.stacks[0], self.spans, strict=True):
            shape = (projection.out_features, projection.in_features)
            for local_index, global_index in self.split.row_pieces(projection, span.start):
                index = (global_index, self.base.columns)
                yield WeightSlot(f"{projection.module}.weight", shape, index, partial(self.base.load, local_index))
                if self.bias is not None and _adds_bias(self.split):
                    yield WeightSlot(f"{projection.module}.bias", shape[:1], index[:1], self.bias[local_index].copy_)


class ExpertLinear(GroupedLoraLinear):
    def __init__(self, build: BuildContext, layer: int, name: str) -> None:
        assert build.shape.experts is not None
        spec, self.count = build.stack(layer, name), build.shape.experts.count
        self.mine = share(self.count, build.groups.ep)
        stacks = [build.shape.stack_projections(layer, spec, expert) for expert in range(self.count)[self.mine]]
        super().__init__(stacks, build.split(spec.along, is_expert=True), build.dtype, build.device)
        size = len(stacks), self.spans[-1].stop
        self.bias = nn.Buffer(build.empty(*size).zero_()) if spec.bias else None
        self.quantized = None
        if form := build.plan.expert_form:
            del self.stored
            self.quantized = QuantizedExperts(form, *size, self.columns, spec.inputs, build.dtype, build.device)
        else:
            self.stored = torch.empty_like(self.stored, device=build.device)

    def dense(self) -> Tensor:
        return self.stored if self.quantized is None else self.quantized.dense()

    def frozen(self, x: Tensor, ends: Tensor) -> Tensor:
        if (base := self.quantized) is None:
            return super().frozen(x, ends)
        return quantized_grouped_linear(base.padded(x), base.packed, base.scales, ends, base.form, self.kernel, False)

    def forward(self, x: Tensor, ends: Tensor, tokens: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """`tokens` has the number of each row's token, for dropout.

        `weights` are what each row of `x` has been multiplied by, and so must its bias be.
        """
        rows = None if tokens is None else tokens * self.count + self.mine.start + row_experts(ends, x.shape[0])
        y = super().forward(x, ends, rows)
        if self.bias is None:
            return y
        bias = self.bias[row_experts(ends, y.shape[0])]
        return y + (bias if weights is None else (bias * weights[:, None]).to(y.dtype))

    def slots(self) -> Iterator[WeightSlot]:
        base = self.quantized
        if base is not None and base.form == "mxfp4":
            yield from self._mxfp4_slots(base)
        for expert, stack in enumerate(self.stacks):
            for projection, span in zip(stack, self.spans, strict=True):
                name, shape = projection.module, (projection.out_features, projection.in_features)
                rows = self.split.rows(shape[0])
                if base is None:
                    yield WeightSlot(f"{name}.weight", shape, (rows, self.columns), self.stored[expert, span].copy_)
                elif base.form == "nf4":
                    load = partial(base.load_nf4, expert, span)
                    yield WeightSlot(f"{name}.weight", shape, (rows, base.columns), load)
                if self.bias is not None and _adds_bias(self.split):
                    yield WeightSlot(f"{name}.bias", shape[:1], (rows,), self.bias[expert, span].copy_)

    def _mxfp4_slots(self, base: QuantizedExperts) -> Iterator[WeightSlot]:
        """The checkpoint's bytes are kept as they are. Its rows alternate between gate and up."""
        first, together = self.stacks[0][0], len(self.spans)
        name, rows = stack_name(first.module), self.split.rows(together * first.out_features)
        shape = (self.count, together * first.out_features, first.in_features // mxfp4.BLOCK)
        global_index = (self.mine, rows, slice(base.columns.start // mxfp4.BLOCK, base.columns.stop // mxfp4.BLOCK))

        def fill(target: Tensor, values: Tensor) -> None:
            apart = values.to(target.device).flatten(2).unflatten(1, (-1, together)).transpose(1, 2)
            target.view(apart.shape).copy_(apart)

        in_bytes = (*shape, mxfp4.BLOCK // 2)
        yield WeightSlot(name + MXFP4_BLOCKS, in_bytes, (*global_index, ALL), partial(fill, base.packed))
        yield WeightSlot(name + MXFP4_SCALES, shape, global_index, partial(fill, base.scales))
