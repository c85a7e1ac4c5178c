"""Which part of a whole, named tensor a rank holds, which ranks hold the same, and putting the parts together."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from lorafit.models.families.spec import Side
from lorafit.models.storage import Projection
from lorafit.world import World

ALL = slice(None)

type Index = tuple[slice | list[int], ...]


def share(size: int, group: ProcessGroup | None) -> slice:
    """Return this rank's equal part of `size` things."""
    each = size // group.size() if group else size
    start = each * group.rank() if group else 0
    return slice(start, start + each)


def length(part: slice) -> int:
    return part.stop - part.start


def is_first(holders: Iterable[ProcessGroup]) -> bool:
    """Several ranks may hold the same values. Only the first of them counts and saves those."""
    return all(group.rank() == 0 for group in holders)


def layer_of(name: str) -> int:
    """Read the layer's number from a module's or a tensor's name. Outside the layers it is -1."""
    return int(next(iter(re.findall(r"\.(\d+)\.", name)), -1))


@dataclass(frozen=True)
class Split:
    """How a linear layer is spread over ranks.

    An adapter factor that the split does not cut is whole on each tensor rank, which computes a share of its gradient.
    """

    along: Side | None = None
    tensor: ProcessGroup | None = None
    replicas: tuple[ProcessGroup, ...] = ()  # these hold the same part and see other tokens
    repeats: int = 1  # tensor ranks that each compute the whole gradient, rather than a share of it
    sections: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by module: runs of rows, each split alone

    def rows(self, size: int) -> slice:
        return share(size, self.tensor if self.along == "rows" else None)

    def row_pieces(self, projection: Projection, start: int = 0) -> list[tuple[slice, slice]]:
        """List this rank's runs of rows, as (local, global) slices. The local ones count from `start`."""
        pieces, before = [], 0
        sections = self.sections.get(projection.module) if self.tensor and self.tensor.size() > 1 else None
        for size in sections or (projection.out_features,):
            rows = self.rows(size)
            pieces.append((slice(start, start + length(rows)), slice(before + rows.start, before + rows.stop)))
            start, before = start + length(rows), before + size
        return pieces

    def row_index(self, projection: Projection) -> slice | list[int]:
        """This rank's rows of the whole weight."""
        pieces = [global_index for _, global_index in self.row_pieces(projection)]
        return pieces[0] if len(pieces) == 1 else [row for rows in pieces for row in range(rows.start, rows.stop)]

    def columns(self, size: int) -> slice:
        return share(size, self.tensor if self.along == "columns" else None)

    def holders(self, cut_by: Side) -> tuple[ProcessGroup, ...]:
        """List the groups whose ranks hold the same part of a tensor that a split along `cut_by` would cut."""
        groups = self.replicas if self.along == cut_by else (self.tensor, *self.replicas)
        return tuple(group for group in groups if group is not None and group.size() > 1)

    def sum_over_columns(self, sums: Tensor) -> Tensor:
        """Turn sums over this rank's columns into sums over whole rows."""
        if self.along == "columns" and self.tensor is not None and self.tensor.size() > 1:
            dist.all_reduce(sums, group=self.tensor)
        return sums


class Shard(NamedTuple):
    """The part `global_index` of the whole tensor of this name."""

    name: str
    global_index: Index
    values: Tensor


def gather_whole(
    shards: Sequence[Shard], shapes: Mapping[str, tuple[int, ...]], world: World, device: torch.device
) -> dict[str, Tensor]:
    """Put the ranks' shards together on rank 0's `device`. Each rank sends one bucket."""
    bucket = torch.cat([shard.values.flatten() for shard in shards]).to(device) if shards else torch.empty(0)
    contents = [(shard.name, shard.global_index, tuple(shard.values.shape)) for shard in shards]
    group = world.host_group if device.type == "cpu" else None
    listings = world.gather((contents, bucket.dtype))
    if shards and not world.is_leader:
        dist.send(bucket, 0, group)
    found = defaultdict(list)
    for rank, (listing, dtype) in enumerate(listings):
        sizes = [math.prod(shape) for _, _, shape in listing]
        if rank and listing:
            bucket = torch.empty(sum(sizes), dtype=dtype, device=device)
            dist.recv(bucket, rank, group)
        for (name, index, shape), values in zip(listing, bucket.split(sizes) if listing else (), strict=True):
            found[name].append((index, values.view(shape)))
    return {name: _assemble(shape, found[name]) for name, shape in shapes.items() if world.is_leader}


def _assemble(shape: tuple[int, ...], parts: list[tuple[Index, Tensor]]) -> Tensor:
    assert sum(values.numel() for _, values in parts) == math.prod(shape), "the ranks' shards must tile the tensor"
    whole = parts[0][1].new_empty(shape)
    for index, values in parts:
        whole[index] = values
    return whole
