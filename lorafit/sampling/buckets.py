"""Tensors packed into flat buffers, so that a sync costs one message for each bucket and not for each tensor."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from lorafit.models.weights import in_buckets
from lorafit.world import World

type Part = Iterable[tuple[str, Tensor]]

BUCKET_BYTES = 2**29
ALIGNMENT = 16  # in bytes, as in vLLM's packed transfers, which read a bucket as it is


@dataclass(frozen=True)
class Slot:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int  # in bytes

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Bucket:
    slots: list[Slot]
    data: Tensor  # uint8

    @classmethod
    def empty(cls, slots: list[Slot], device: torch.device) -> "Bucket":
        return cls(slots, torch.empty(slots[-1].end, dtype=torch.uint8, device=device))

    @classmethod
    def pack(cls, tensors: Mapping[str, Tensor], device: torch.device) -> "Bucket":
        slots: list[Slot] = []
        for name, tensor in tensors.items():
            start = math.ceil(slots[-1].end / ALIGNMENT) * ALIGNMENT if slots else 0
            slots.append(Slot(name, tuple(tensor.shape), tensor.dtype, start))
        bucket = cls.empty(slots, device)
        for name, view in bucket.tensors().items():
            view.copy_(tensors[name])
        return bucket

    def tensors(self) -> dict[str, Tensor]:
        """Returns views of `data`."""
        return {slot.name: self.data[slot.start : slot.end].view(slot.dtype).view(slot.shape) for slot in self.slots}

    def cpu(self) -> "Bucket":
        return replace(self, data=self.data.cpu())


def broadcast_buckets(world: World, parts: Iterable[Part]) -> Iterator[Bucket]:
    """Yields rank 0's tensors on every rank's device.

    Every rank must have as many `parts`, since producing the next may be a collective. Only rank 0's hold tensors.
    """
    for part in parts:
        packed = (Bucket.pack(tensors, world.device) for tensors in in_buckets(part, BUCKET_BYTES))
        while bucket := _broadcast(world, next(packed, None)):
            yield bucket


def _broadcast(world: World, bucket: Bucket | None) -> Bucket | None:
    slots = world.on_leader(lambda: bucket.slots if bucket else None)
    if slots and world.size > 1:
        bucket = bucket or Bucket.empty(slots, world.device)
        dist.broadcast(bucket.data, src=0)
    return bucket
