"""This rank's part of a frozen linear layer in either backend (LoraLinear), and of one adapter on it (Lora).

A layer is one projection, or several stacked (q, k and v; gate and up). The stacked projections' A's make one matrix,
`lora_A`, and their scaled B's one block-diagonal matrix, `lora_B`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import ClassVar

import torch
from torch import Tensor, nn

from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.backends.flat import Factor, Place, WorkingBlock
from lorafit.backends.frozen import FrozenWeight, PlainWeight
from lorafit.backends.sharding import ALL, Side, Split, length
from lorafit.kernels import choice
from lorafit.kernels.experts import best_kernel, grouped_linear
from lorafit.kernels.lora import Adapted, lora_linear, lora_term, spare_copy, widened

ROW_RANGE, DRAW_RANGE = 2**31, 2**32  # a product of two such numbers, plus a third, fits in int64
MIXERS = (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39)


def stack_rows(projections: Sequence[Projection], split: Split) -> list[slice]:
    """Find where this rank's rows of each projection lie in the stacked weight."""
    places, end = [], 0
    for projection in projections:
        start, end = end, end + length(split.rows(projection.out_features))
        places.append(slice(start, end))
    return places


def stacked_rank(spec: AdapterSpec, projections: Sequence[Projection]) -> int:
    """Count the rows of all the projections' A's together."""
    sites = [spec.sites[projection.module] for projection in projections if projection.module in spec.sites]
    return sum({site.a_name: site.rank for site in sites}.values())


class Lora(nn.Module):
    """`stacks` has the layer's projections: one list, or one for each of this rank's experts.

    The parameters are working copies, to which a FlatBuffer gives memory and values. `spare` is the base weight's.
    """

    def __init__(
        self,
        spec: AdapterSpec,
        stacks: Sequence[Sequence[Projection]],
        split: Split,
        spare: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__()
        first, spans = stacks[0], stack_rows(stacks[0], split)
        sites = {n: spec.sites[each.module] for n, each in enumerate(first) if each.module in spec.sites}
        by_owner = {site.a_owner: site.rank for site in sites.values()}
        starts = dict(zip(by_owner, accumulate(by_owner.values(), initial=0), strict=False))
        ranks = {n: slice(starts[site.a_owner], starts[site.a_owner] + site.rank) for n, site in sites.items()}
        own = {n: slice(site.rank) for n, site in sites.items()}  # the columns of B, which is as wide as the widest
        rank, total = max(by_owner.values()), sum(by_owner.values())
        self.columns, self.in_features = split.columns(first[0].in_features), first[0].in_features
        self.dropout, self.split = spec.dropout, split
        self.widens = total <= spare and "widened" in choice.usable("lora", device, dtype)
        self.stacked_rank, self.mlp_kernel = total, choice.usable("mlp", device, dtype, total)[0]
        self.grouped_kernel = best_kernel("grouped_lora", device, dtype)
        padded = choice.padded_rank(total, self.widens and device.type == "cuda")

        def factor(shape: tuple[int, ...], working: tuple[int, ...], cut_by: Side, *blocks: WorkingBlock) -> Factor:
            experts = (len(stacks),) if first[0].is_expert else ()
            unfilled = torch.empty((), dtype=dtype if len(shape) == 2 else torch.float32, device=device)
            parameter = nn.Parameter(unfilled.expand(*experts, *working))
            return Factor((*experts, *shape), [], parameter, blocks, split.holders(cut_by), split.repeats)

        rows, columns = spans[-1].stop, length(self.columns)
        a = factor((total, columns), (padded, columns), "columns", WorkingBlock((...,), (..., slice(total), ALL)))
        diagonal = (WorkingBlock((..., spans[n], own[n]), (..., spans[n], ranks[n]), sites[n].scale) for n in sites)
        b = factor((rows, rank), (rows, padded), "rows", *diagonal)
        magnitude = factor((rows,), (rows,), "rows", WorkingBlock((...,), (...,)))
        for expert, stack in enumerate(stacks):
            at = (expert,) if stack[0].is_expert else ()
            for n in sites:
                site, global_index = spec.sites[stack[n].module], split.row_index(stack[n])
                a.places.append(Place(site.a_name, (ALL, self.columns), (*at, ranks[n])))
                b.places.append(Place(site.b_name, (global_index, ALL), (*at, spans[n], own[n])))
                magnitude.places.append(Place(site.magnitude_name, (global_index,), (spans[n],)))
        self.factors = [a, b, magnitude] if spec.dora else [a, b]
        self.lora_A, self.lora_B, self.magnitude = a.working, b.working, magnitude.working if spec.dora else None
        if spec.dora:
            self.is_adapted = nn.Buffer(torch.zeros(rows, dtype=torch.bool, device=device))
            for n in sites:
                self.is_adapted[spans[n]] = True

    @property
    def drops(self) -> bool:
        return self.dropout > 0 and self.training

    def share_a(self, owner: "Lora") -> None:
        """Use the owner's A. fsdp2 calls q, k and v apart, and with `lora.type: fused` they have one A."""
        self.lora_A, self.factors = owner.lora_A, self.factors[1:]

    def forward(self, x: Tensor, base: FrozenWeight) -> Tensor:
        """Compute the whole layer except its bias. x: [tokens, in]."""
        if isinstance(base, PlainWeight) and not self.drops:
            y = lora_linear(x, self._weight(base), self.lora_A, self.lora_B)
        else:
            y = base(x) + lora_term(self._dropped(x), self.lora_A, self.lora_B)
        if self.magnitude is None:
            return y
        return (y * torch.where(self.is_adapted, self.magnitude / self.row_norms(base), 1)).to(y.dtype)

    def for_fusing(self, base: FrozenWeight, biased: bool) -> Adapted | None:
        """Return the layer as `gated_mlp` takes it, or None if that kernel cannot run it."""
        dora, quantized = self.magnitude is not None, not isinstance(base, PlainWeight)
        if not choice.fuses_mlp(self.mlp_kernel, quantized=quantized, biased=biased, dora=dora, dropout=self.dropout):
            return None
        assert isinstance(base, PlainWeight)
        return Adapted(self._weight(base), self.lora_A, self.lora_B, self.stacked_rank)

    def grouped(self, x: Tensor, ends: Tensor, rows: Tensor | None = None) -> Tensor:
        """Compute what the experts' adapters add. `rows` numbers the rows for dropout."""
        low = grouped_linear(self._dropped(x, rows), self.lora_A, ends, self.grouped_kernel)
        return grouped_linear(low, self.lora_B, ends, self.grouped_kernel)

    @torch.no_grad()
    def row_norms(self, base: FrozenWeight) -> Tensor:
        """Compute the row norms of `W + B A` without making the sum. DoRA treats them as constants."""
        weight, lora_A, lora_B = base.dense(), self.lora_A, self.lora_B
        across = 2 * (weight @ lora_A.T).float() + lora_B.float() @ (lora_A.float() @ lora_A.float().T)
        squares = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square() + (across * lora_B).sum(dim=1)
        return self.split.sum_over_columns(squares).sqrt()

    def _weight(self, base: PlainWeight) -> Tensor:
        return widened(base.stored, self.lora_A, self.lora_B) if self.widens else base.dense()

    def _dropped(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        if not self.drops:
            return x
        rows = row_numbers(x.shape[0], x.device) if rows is None else rows
        return dropout(x, self.dropout, rows, self.columns, self.in_features)


class LoraLinear(nn.Module):
    """Projections that take the same input, as one matrix product. `stacks` lists them once, or for each expert."""

    lora: Lora | None = None  # the active adapter's part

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


class CurrentTile:
    rows: ClassVar[Tensor | None] = None  # the tile's rows of this rank's tokens; None outside a tile


@contextmanager
def in_tile(rows: Tensor) -> Iterator[None]:
    torch._dynamo.maybe_mark_dynamic(rows, 0)
    CurrentTile.rows = rows
    try:
        yield
    finally:
        CurrentTile.rows = None


def row_numbers(count: int, device: torch.device) -> Tensor:
    """Number the `count` rows that a dense layer is being given."""
    return torch.arange(count, device=device) if CurrentTile.rows is None else CurrentTile.rows


def dropout(x: Tensor, rate: float, rows: Tensor, columns: slice, width: int) -> Tensor:
    """`x` has these rows and columns of an input `width` wide. Tensor ranks share a seed, and so cut one mask.

    The mask follows from a row's number, so it is the same however the rows are cut into tiles. A call draws two
    numbers for each column from torch's generator, whatever the number of rows, and they define a hash of the row's
    number. So each tile of a product starts from the same state of the generator, and says which rows it has.
    """
    draws = torch.randint(DRAW_RANGE, (2, width + 1), device=x.device)
    slopes, offsets = draws[:, columns]
    # The hash is linear, so rows that are numbered in order are scrambled first.
    keys = (rows ^ draws[0, width]) & (ROW_RANGE - 1)
    for mixer in MIXERS:
        keys = keys * mixer & (ROW_RANGE - 1)
        keys = keys ^ (keys >> 15)
    uniform = (keys[:, None] * (slopes | 1)).add_(offsets).bitwise_and_(DRAW_RANGE - 1)
    kept = uniform >= round(rate * DRAW_RANGE)
    del uniform  # which is four times as large as x in bf16
    return x * kept / (1 - rate)
