"""This rank's part of a frozen linear layer, in either backend, with a slot for the active adapter's part."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from lorafit.adapters.spec import Projection
from lorafit.backends.frozen import FrozenWeight, PlainWeight
from lorafit.backends.lora import Lora, stack_rows
from lorafit.backends.sharding import Split, length
from lorafit.kernels.grouped import best_kernel, grouped_linear
from lorafit.kernels.lora import spare_copy


class LoraLinear(nn.Module):
    """Projections that take the same input, as one matrix product. `stacks` lists them once, or for each expert."""

    lora: Lora | None = None

    def __init__(self, stacks: Sequence[Sequence[Projection]], split: Split) -> None:
        super().__init__()
        self.stacks, self.split = stacks, split
        self.spans, self.columns = stack_rows(stacks[0], split), split.columns(stacks[0][0].in_features)
        self.spare = 0

    def attach(self, lora: Lora | None) -> Callable[[], object] | None:
        """Make `lora` the active adapter. Call the function that this may return whenever its values change."""
        self.__dict__["lora"] = lora  # not as a submodule: the module tree is what gets sharded and offloaded
        return None

    def dense(self) -> Tensor:
        """Return the frozen weight as [stacks, rows, columns]."""
        raise NotImplementedError

    def weights(self) -> Iterator[tuple[Projection, Tensor]]:
        for weight, stack in zip(self.dense(), self.stacks, strict=True):
            yield from ((projection, weight[rows]) for projection, rows in zip(stack, self.spans, strict=True))


class DenseLoraLinear(LoraLinear):
    def __init__(self, stack: Sequence[Projection], split: Split, base: FrozenWeight) -> None:
        super().__init__([stack], split)
        self.base = base
        self.spare = base.spare if isinstance(base, PlainWeight) else 0

    def attach(self, lora: Lora | None) -> Callable[[], object] | None:
        super().attach(lora)
        if lora is None or not lora.widens:
            return None
        assert isinstance(self.base, PlainWeight)
        return spare_copy(self.base.stored, lora.lora_A, lora.lora_B)

    def dense(self) -> Tensor:
        return self.base.dense()[None]

    def multiply(self, x: Tensor) -> Tensor:
        return self.base(x) if self.lora is None else self.lora(x, self.base)


class GroupedLoraLinear(LoraLinear):
    """The same layer in each of this rank's experts. Its input is sorted by expert."""

    def __init__(
        self, stacks: Sequence[Sequence[Projection]], split: Split, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(stacks, split)
        rows, columns = self.spans[-1].stop, length(self.columns)
        self.kernel = best_kernel("grouped", device, dtype, rows, columns)
        self.stored: Tensor = nn.Buffer(torch.empty(len(stacks), rows, columns, dtype=dtype, device="meta"))

    def dense(self) -> Tensor:
        return self.stored

    def frozen(self, x: Tensor, ends: Tensor) -> Tensor:
        return grouped_linear(x, self.stored, ends, self.kernel)

    def forward(self, x: Tensor, ends: Tensor, rows: Tensor | None = None) -> Tensor:
        y = self.frozen(x, ends)
        return y if self.lora is None else y + self.lora.grouped(x, ends, rows)
