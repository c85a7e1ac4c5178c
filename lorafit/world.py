"""This process's place in the job, and the few things that ranks agree on outside a training step."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

# Ranks wait this long for the next command, or for the leader to save. A dead rank is the launcher's to notice.
PATIENCE = timedelta(days=365)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    host_group: dist.ProcessGroup  # it is gloo, so that waiting holds no GPU and trips no NCCL watchdog

    @classmethod
    def join(cls, store: dist.Store | None = None, rank: int = 0, size: int = 1) -> "World":
        """Join the ranks that meet through `store`. Without one, make a world of this process alone."""
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store or dist.HashStore(), rank=rank, world_size=size)
        host_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=PATIENCE))
        return cls(dist.get_rank(), dist.get_world_size(), device, host_group)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def on_leader[T](self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 alone and give its result to every rank."""
        box: list[Any] = [work() if self.is_leader else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] | None = [None] * self.size if self.is_leader else None
        dist.gather_object(value, values, dst=0, group=self.host_group)
        return values or []

    def share[T](self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.host_group)

    def any(self, flag: bool) -> bool:
        """Whether any rank raised the flag."""
        flags = torch.tensor(int(flag))
        if self.size > 1:
            dist.all_reduce(flags, group=self.host_group)
        return bool(flags)
