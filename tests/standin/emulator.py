"""CUDA graphs on a CPU, with values, and with what makes real ones hard to get right.

Recorded operators do not run. Their results get memory from a pool, which hands out again whatever has been freed, and
starts as NaN. A replay runs no Python of the model's, and works on the recorded addresses. Streams are not emulated.
"""

from bisect import insort
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lorafit.kernels.replay import Recording, unowned

ALIGNMENT, SEGMENT = 512, 2**24  # bytes
WAITS = ("_local_scalar_dense", "nonzero", "masked_select")  # the host would wait for values that do not exist yet
NO_KERNEL = ("_unsafe_view", "set_", "lift_fresh")


@dataclass
class Segment:
    memory: torch.Tensor
    blocks: list = field(default_factory=list)  # (start, stop, the storage that has it), in order

    def first_gap(self, size):
        self.blocks = [block for block in self.blocks if not block[2].expired()]
        end = 0
        for start, stop, _ in self.blocks:
            if start - end >= size:
                break
            end = stop
        return end if end + size <= len(self.memory) else None


class Pool:
    """As torch's allocator, it takes another segment when none has room, and gives none back."""

    def __init__(self):
        self.segments = []

    def allocate(self, like):
        size = max(like.untyped_storage().nbytes(), 1)
        size += -size % ALIGNMENT
        for segment in self.segments:
            if (start := segment.first_gap(size)) is not None:
                break
        else:
            segment, start = Segment(torch.full([max(size, SEGMENT)], 255, dtype=torch.uint8)), 0
            self.segments.append(segment)
        storage = torch._C._construct_storage_from_data_pointer(
            segment.memory.data_ptr() + start, segment.memory.device, size
        )
        insort(segment.blocks, (start, start + size, StorageWeakRef(storage)), key=lambda block: block[0])
        return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())

    def holds(self, tensor):
        return any(0 <= tensor.data_ptr() - each.memory.data_ptr() < len(each.memory) for each in self.segments)


class Graph:
    """In the place of `torch.cuda.CUDAGraph`."""

    def __init__(self, emulator):
        self.emulator, self.calls, self.outside = emulator, [], []

    def capture_begin(self, pool, capture_error_mode):
        assert self.emulator.capturing is None, "a capture is under way"
        self.emulator.capturing, self.pool = self, pool

    def capture_end(self):
        assert self.emulator.capturing is self, "this graph is not being captured"
        self.emulator.capturing = None

    def record(self, operator, args, kwargs):
        addresses = tree_map_only(torch.Tensor, self._address, (args, kwargs))
        if operator._schema.is_mutable:
            self.calls.append((operator, *addresses, []))
            return kwargs.get("out", args[0])
        args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        shapes = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        result = tree_map_only(torch.Tensor, self.pool.allocate, shapes)
        if "empty" not in operator.__name__:
            self.calls.append((operator, *addresses, [unowned(x) for x in tree_leaves(result)]))
        return result

    @torch.no_grad()
    def replay(self):
        self.emulator.replays += 1
        if any(storage.expired() for storage in self.outside):
            raise RuntimeError("the graph reads memory that has been freed since it was recorded")
        for operator, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=False):
                output.copy_(value)

    def _address(self, tensor):
        if tensor.numel() and not self.pool.holds(tensor):
            self.outside.append(StorageWeakRef(tensor.untyped_storage()))
        return unowned(tensor.detach())


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Emulator(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.capturing, self.replays, self.pools = None, 0, []

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or torch.compile would run eagerly under this mode

    def new_pool(self):
        self.pools.append(Pool())
        return self.pools[-1]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if self.capturing is None or operator.is_view or name in NO_KERNEL or operator.namespace == "prim":
            return operator(*args, **kwargs)
        if name in WAITS:
            raise RuntimeError(f"{name} is not permitted while a stream is capturing")
        if operator.namespace == "lorafit":  # a GPU records the kernels that its body launches
            with self:
                return operator._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        return self.capturing.record(operator, args, kwargs)


@contextmanager
def emulated_graphs():
    """Meanwhile `torch.compile` traces and partitions as usual, but runs torch's operators in place of Inductor's."""
    emulator, begin, end = Emulator(), Recording.__enter__, Recording.__exit__

    def enter(recording):
        emulator.__enter__()
        return begin(recording)

    def leave(recording, *error):
        emulator.__exit__(*error)
        return end(recording, *error)

    def compile_without_kernels(function, options, compile=torch.compile):
        return compile(function, backend="aot_eager_decomp_partition")

    answers = [
        (torch.cuda, "CUDAGraph", partial(Graph, emulator)),
        (torch.cuda, "graph_pool_handle", emulator.new_pool),
        (torch, "compile", compile_without_kernels),
        (Recording, "__enter__", enter),
        (Recording, "__exit__", leave),
    ]
    with ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(patch.object(owner, name, answer))
        yield emulator
