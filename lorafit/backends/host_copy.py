"""The frozen base's copy in host memory, from which it returns to the device after a sampler has used its room.

The base never changes, so the copy is made once. The ranks of a machine that hold the same tensors share it.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lorafit.errors import RunError
from lorafit.world import World

type Holders = tuple[int, ...]  # ranks that have the same values in the same order


class _Copy(NamedTuple):
    device: Tensor  # all the bytes of one storage
    host: Tensor


class HostCopy:
    """All ranks must create this together. The tensors keep their identity and views: only their memory goes."""

    def __init__(self, tensors: Mapping[Holders, Iterable[Tensor]], world: World) -> None:
        self._copies: dict[torch.UntypedStorage, _Copy] = {}
        self._absent: set[torch.UntypedStorage] = set()
        machines = world.share(_machine())
        parts = {holders: part for holders, each in tensors.items() if (part := _storages(each))}
        with ExitStack() as files:
            made = {}
            for holders, part in parts.items():
                if world.rank == next(rank for rank in holders if machines[rank] == machines[world.rank]):
                    made[holders] = files.enter_context(_anonymous_file(sum(map(len, part))))
                    for copy in self._map(made[holders], part):
                        copy.host.copy_(copy.device)
            for machine, theirs in zip(machines, world.share(made), strict=True):
                for holders in theirs.keys() & parts.keys() - made.keys() if machine == machines[world.rank] else ():
                    self._map(theirs[holders], parts[holders])
            world.barrier()  # a file can be opened only while its maker has it open

    @property
    def is_released(self) -> bool:
        return bool(self._absent)

    def release(self) -> None:
        """Free the device's memory. Until `restore`, the tensors may be used only within `resident`."""
        self._release(self._copies)

    def restore(self) -> None:
        self._restore(list(self._absent))

    @contextmanager
    def resident(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        storages = {tensor.untyped_storage() for tensor in tensors} & self._absent
        self._restore(storages)
        try:
            yield
        finally:
            self._release(storages)

    def _release(self, storages: Iterable[torch.UntypedStorage]) -> None:
        for storage in storages:
            storage.resize_(0)
            self._absent.add(storage)

    def _restore(self, storages: Iterable[torch.UntypedStorage]) -> None:
        for storage in storages:
            device, host = self._copies[storage]
            storage.resize_(len(host))
            device.copy_(host, non_blocking=True)
            self._absent.remove(storage)

    def _map(self, path: Path, part: list[Tensor]) -> list[_Copy]:
        with path.open("r+b") as file:
            host = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        if part[0].is_cuda:
            self._pin(host)
        starts = accumulate(map(len, part), initial=0)
        copies = [_Copy(each, host[start : start + len(each)]) for each, start in zip(part, starts, strict=False)]
        self._copies |= {copy.device.untyped_storage(): copy for copy in copies}
        return copies

    def _pin(self, host: Tensor) -> None:
        """Pin the mapping in place. Torch's pinned allocator rounds up to a power of two, and cannot be shared."""
        runtime = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(host.data_ptr(), len(host), 0)):
            raise RunError(
                f"rollout.offload_base: CUDA could not pin {len(host) / 2**30:.1f} GiB of host memory (error {error}). "
                "Free some, or set rollout.offload_base=false."
            )
        weakref.finalize(self, _unpin, host).atexit = False


def _unpin(host: Tensor) -> None:
    torch.cuda.synchronize()  # a copy from it may be under way
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


def _storages(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return each distinct storage of the tensors as a tensor of bytes."""
    distinct = {tensor.untyped_storage(): tensor.detach() for tensor in tensors if tensor.numel()}
    return [x.as_strided([storage.nbytes() // x.itemsize], [1], 0).view(torch.uint8) for storage, x in distinct.items()]


def _machine() -> tuple[str, Path]:
    """Return a key that is equal for processes that can open each other's files in /proc."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").readlink()


@contextmanager
def _anonymous_file(size: int) -> Iterator[Path]:
    """Yield a file in memory. Unlike one in /dev/shm, only RAM limits it, and it cannot outlive a killed job."""
    # Some builds of Python lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"lorafit-base", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(descriptor, size)
        yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    finally:
        os.close(descriptor)
