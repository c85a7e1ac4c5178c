"""Everything that this rank trains of one adapter, in one flat fp32 buffer.

The kernels do not read that buffer. They read a working copy of each factor, in the base's dtype and in the layout that
suits them, which is made once a step. Factors of one shape lie together, so that a few launches serve all the layers.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, groupby
from types import EllipsisType
from typing import Any, NamedTuple
from weakref import WeakMethod

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.protocol import NamedTensors
from lorafit.backends.sharding import ALL, Index, Shard, gather_whole, is_first, layer_of
from lorafit.errors import InputError
from lorafit.world import World

ROW = 64  # a bucket is whole rows of this many values, for the norm
RUN_VALUES = 2**22  # bounds the gradients that wait to be added to the flat buffer


class Place(NamedTuple):
    """`local[local_index]` is `whole[global_index]`, for the whole tensor of this name."""

    name: str
    global_index: Index
    local_index: tuple[int | slice, ...]


class WorkingBlock(NamedTuple):
    """`working[target]` is `scale * local[source]`. The rest of a working copy is zero."""

    source: tuple[EllipsisType | slice, ...]  # each starts with `...`, so that it serves a stack of factors too
    target: tuple[EllipsisType | slice, ...]
    scale: float = 1.0


class Factor(NamedTuple):
    """A trained tensor as this rank holds it: parts of several named tensors, stacked."""

    shape: tuple[int, ...]
    places: list[Place]
    working: nn.Parameter
    blocks: tuple[WorkingBlock, ...]
    holders: tuple[dist.ProcessGroup, ...]  # over which its gradient is summed
    repeats: int  # how many times that sum counts each token


class _FactorStack:
    """Factors of one shape, which lie side by side in the flat buffer and in their working copy."""

    def __init__(self, factors: Sequence[Factor], start: int, device: torch.device) -> None:
        self.factors, first = factors, factors[0]
        self.shape = (len(factors), *first.shape)
        self.span = slice(start, start + math.prod(self.shape))
        self.working = torch.zeros(len(factors), *first.working.shape, dtype=first.working.dtype, device=device)
        for factor, view in zip(factors, self.working, strict=True):
            factor.working.data = view

    def part_of(self, buffer: Tensor) -> Tensor:
        return buffer[self.span].view(self.shape)


class FlatBuffer:
    """Factors with the same holders lie together in a bucket, whose gradient is summed in one collective."""

    def __init__(self, factors: Sequence[Factor], spec: AdapterSpec, world: World, trainable: bool) -> None:
        self.shapes, self.world = spec.shapes(), world
        self.buckets: dict[tuple[dist.ProcessGroup, ...], slice] = {}
        self._runs: list[_FactorStack] = []
        end = 0
        # Sorting by the groups' names makes every rank meet its collectives in the same order.
        for holders in sorted({f.holders for f in factors}, key=lambda groups: [g.group_name for g in groups]):
            start = end
            for alike in _alike([factor for factor in factors if factor.holders == holders]):
                self._runs.append(_FactorStack(alike, end, world.device))
                end = self._runs[-1].span.stop
            end += -end % ROW
            self.buckets[holders] = slice(start, end)
        self.values = torch.zeros(end, device=world.device)
        self.gradients = self.values.grad = torch.zeros_like(self.values) if trainable else None
        # A flat gradient is never None, and is rightly zero for A while B is, so only autograd can say that it came.
        self.reached: set[int] = set()
        self._places = {
            place.name: (run, number, place)
            for run in self._runs
            for number, factor in enumerate(run.factors)
            for place in factor.places
        }
        for number, run in enumerate(self._runs):
            for factor in run.factors:
                factor.working.register_post_accumulate_grad_hook(_calling(self._on_gradient, number))

    @torch.no_grad()
    def lay_out(self) -> None:
        """Bring the working copies up to date."""
        for run in self._runs:
            for source, target, scale in run.factors[0].blocks:
                torch.mul(run.part_of(self.values)[source], scale, out=run.working[target])

    def add_gradients(self) -> None:
        """Move the remaining gradients into the flat buffer. Call this after backward."""
        for run in self._runs:
            for number, factor in enumerate(run.factors):
                if factor.working.grad is not None:
                    self._add_gradients(run, slice(number, number + 1))

    def sum_gradients(self) -> Tensor:
        """Sum each bucket over its holders, and return this rank's share of the squared norm."""
        assert self.gradients is not None
        squares = self.gradients.new_zeros((), dtype=torch.float64)
        for holders, span in self.buckets.items():
            for group in holders:
                dist.all_reduce(self.gradients[span], group=group)
            if is_first(holders):
                # The sum goes row by row: on a CPU, one fp32 sum of millions of squares is off by more than 1e-4.
                rows = torch.linalg.vector_norm(self.gradients[span].view(-1, ROW), dim=1)
                squares += rows.double().square().sum()
        return squares

    def clear_gradients(self) -> None:
        assert self.gradients is not None
        self.gradients.zero_()
        self.reached.clear()
        for factor in self._factors():
            factor.working.grad = None  # left by a backward that failed

    @contextmanager
    def gradients_set_aside(self) -> Iterator[None]:
        """Start from a zero gradient within this context, and restore the earlier one afterwards."""
        assert self.gradients is not None
        self.add_gradients()
        kept, reached = self.gradients.clone(), set(self.reached)
        self.clear_gradients()
        try:
            yield
        finally:
            self.clear_gradients()
            self.gradients.copy_(kept)
            self.reached |= reached

    def gradient_norms(self) -> Tensor:
        """Return this rank's gradient norm for each stack of factors, so that large ones do not hide small ones."""
        assert self.gradients is not None
        return torch.stack([self.gradients[run.span].norm() for run in self._runs])

    @property
    def reached_factors(self) -> list[bool]:
        return [id(factor.working) in self.reached for factor in self._factors()]

    @reached_factors.setter
    def reached_factors(self, flags: list[bool]) -> None:
        self.reached = {id(factor.working) for factor, flag in zip(self._factors(), flags, strict=True) if flag}

    def unreached(self) -> list[str]:
        return [place.name for f in self._factors() if id(f.working) not in self.reached for place in f.places]

    def not_finite(self) -> list[str]:
        assert self.gradients is not None
        return [name for name in self._places if not self.local(self.gradients, name).isfinite().all()]

    def local(self, buffer: Tensor, name: str) -> Tensor:
        """This rank's shard of a named tensor, in a buffer laid out like `values`."""
        run, number, place = self._places[name]
        return run.part_of(buffer)[number, *place.local_index]

    def gather(self, buffers: dict[str, Tensor], only: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors on rank 0's CPU, a layer at a time. Each buffer's key is a suffix of its names."""
        mine = {name: place for name, (run, _, place) in self._places.items() if is_first(run.factors[0].holders)}
        for _, names in groupby(self.shapes if only is None else only, key=layer_of):
            wanted = [(name, suffix) for name in names for suffix in buffers]
            shards = [
                Shard(name + suffix, mine[name].global_index, self.local(buffers[suffix], name))
                for name, suffix in wanted
                if name in mine
            ]
            shapes = {name + suffix: self.shapes[name] for name, suffix in wanted}
            yield from gather_whole(shards, shapes, self.world, torch.device("cpu")).items()

    def scatter(self, tensors: NamedTensors, buffers: dict[str, Tensor]) -> set[str]:
        """Fill this rank's part of the buffers from whole tensors, and return the names of those that did not come."""
        wanted = {name + suffix: (name, buffer) for name in self.shapes for suffix, buffer in buffers.items()}
        for key, whole in tensors:
            if key not in wanted:
                raise InputError(f"The adapter being loaded has {key}, which this run does not train.")
            name, buffer = wanted.pop(key)
            if tuple(whole.shape) != self.shapes[name]:
                raise InputError(f"{key} has shape {tuple(whole.shape)}, but this run needs {self.shapes[name]}.")
            if name in self._places:
                index = self._places[name][2].global_index  # a tensor on disk takes only slices
                self.local(buffer, name).copy_(whole[index] if isinstance(index[0], slice) else whole[:][index])
        return set(wanted)

    def _factors(self) -> Iterator[Factor]:
        return (factor for run in self._runs for factor in run.factors)

    def _on_gradient(self, number: int) -> None:
        if all(factor.working.grad is not None for factor in self._runs[number].factors):
            self._add_gradients(self._runs[number], ALL)

    @torch.no_grad()
    def _add_gradients(self, run: _FactorStack, which: slice) -> None:
        assert self.gradients is not None
        parameters, first = [factor.working for factor in run.factors[which]], run.factors[0]
        self.reached.update(map(id, parameters))
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        stacked = torch.stack(gradients) if len(gradients) > 1 else gradients[0][None]
        for source, target, scale in first.blocks:
            run.part_of(self.gradients)[which][source].add_(stacked[target], alpha=scale / first.repeats)
        for parameter in parameters:
            parameter.grad = None


def _alike(factors: Sequence[Factor]) -> Iterator[Sequence[Factor]]:
    kinds = defaultdict(list)
    for factor in factors:
        kinds[factor.shape, factor.working.shape, factor.working.dtype, factor.blocks, factor.repeats].append(factor)
    for kind in kinds.values():
        yield from batched(kind, max(RUN_VALUES // kind[0].working.numel(), 1))


def _calling(method: Any, *args: Any) -> Any:
    """A hook that does not keep the method's object alive: a parameter's hooks are hidden from the collector."""
    weak = WeakMethod(method)
    return lambda _parameter: weak()(*args)  # type: ignore[misc]
