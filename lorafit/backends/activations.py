"""Two ways to keep fewer activations on the device: recompute a saved tensor, or offload it to the host."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from lorafit.plan.activations import HOST_BLOCK


def recompute_saved(tensor: Tensor, make: Callable[[], Tensor]) -> AbstractContextManager[None]:
    """Operations in this context do not keep `tensor`, or any view of it: backward calls `make` for it."""
    storage = tensor.untyped_storage()._cdata

    def pack(saved: Tensor) -> Any:
        if saved.untyped_storage()._cdata != storage:
            return saved.detach()
        return saved.shape, saved.stride(), saved.storage_offset()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        with torch.no_grad():
            return make().as_strided(*packed)

    return saved_tensors_hooks(pack, unpack)


def _in_blocks(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.view(-1).view(torch.uint8).split(HOST_BLOCK)


@dataclass(eq=False)
class _Offloaded:
    blocks: list[Tensor]
    shape: torch.Size
    dtype: torch.dtype
    before: "_Offloaded | None"  # the tensor that backward needs next
    fetched: Tensor | None = None


class HostOffload:
    """Offloads saved tensors to pinned host memory. Copies run on a side stream, a layer ahead of backward.

    Torch would round each tensor up to a power of two, and keep memory for each size. So a tensor lies in blocks of
    one size, which are used again. All copies are on one stream, so a block is free as soon as backward lets go of it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.bytes_out = self.bytes_in = self.host_bytes = 0
        self._free: list[Tensor] = []

    def offload_saved(self, wanted: Callable[[Tensor], bool]) -> AbstractContextManager[None]:
        last: _Offloaded | None = None

        def pack(saved: Tensor) -> Tensor | _Offloaded:
            nonlocal last
            if not wanted(saved):
                return saved.detach()
            parts = _in_blocks(saved.detach().contiguous())
            blocks = [self._block() for _ in parts]
            used = [block[: len(part)] for block, part in zip(blocks, parts, strict=True)]
            last = _Offloaded(used, saved.shape, saved.dtype, last)
            weakref.finalize(last, self._free.extend, blocks)
            self._copy(last.blocks, parts)
            self.bytes_out += saved.nbytes
            return last

        return saved_tensors_hooks(pack, self._unpack)

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        tensor, packed.fetched = self._fetch(packed), None
        if self.stream is not None:
            torch.cuda.current_stream().wait_stream(self.stream)
        if packed.before is not None:
            self._fetch(packed.before)
        return tensor

    def _fetch(self, offloaded: _Offloaded) -> Tensor:
        if offloaded.fetched is None:
            offloaded.fetched = torch.empty(offloaded.shape, dtype=offloaded.dtype, device=self.device)
            self._copy(_in_blocks(offloaded.fetched), offloaded.blocks)
            self.bytes_in += offloaded.fetched.nbytes
        return offloaded.fetched

    def _block(self) -> Tensor:
        if self._free:
            return self._free.pop()
        self.host_bytes += HOST_BLOCK
        return torch.empty(HOST_BLOCK, dtype=torch.uint8, pin_memory=self.stream is not None)

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())
            # The device's memory is then not reused before the copy ends.
            (sources if sources[0].is_cuda else targets)[0].record_stream(self.stream)
        with nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
