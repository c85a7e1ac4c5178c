"""Answers, for the rest of the process, what Python code asks of the CUDA driver and of the other ranks."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import random as megatron_random
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.standin.limits import flash


class DeviceGuard(nullcontext):
    def __init__(self, *_):
        super().__init__()


def properties(card):
    return SimpleNamespace(
        name=card.name,
        gcnArchName=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory_gib << 30,
        multi_processor_count=card.processors,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=card.shared_memory,
        shared_memory_per_multiprocessor=card.shared_memory + 1024,
        L2_cache_size=40 << 20,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
    )


def returning(value=None):
    """A new function each time: Dynamo tells torch's functions apart by identity."""
    return lambda *_, **__: value


def replace_driver(device):
    card = device.card

    class Stream:
        """Or an event."""

        cuda_stream = 0
        __init__ = wait_stream = wait_event = record = wait = returning()

        def record_event(self, *_):
            return self

        def synchronize(self):
            device.wait("synchronize")

    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties(card),
        "is_bf16_supported": card.capability >= (8, 0),
        "is_current_stream_capturing": False,
        "max_memory_allocated": 0,
        "memory_allocated": 0,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "current_stream": Stream(),
        "stream": nullcontext(),
        "cudart": SimpleNamespace(cudaHostRegister=returning(0), cudaHostUnregister=returning(0)),
    } | dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "set_rng_state", "reset_peak_memory_stats"])
    for name, value in answers.items():
        setattr(torch.cuda, name, returning(value))
    for name, base in {"Stream": Stream, "Event": Stream, "device": DeviceGuard, "_DeviceGuard": DeviceGuard}.items():
        setattr(torch.cuda, name, type(name, (base,), {}))
    torch.cuda.synchronize = lambda *_: device.wait("synchronize")
    torch.cuda.amp.common.amp_definitely_not_available = returning(False)
    megatron_random._get_cuda_rng_state, megatron_random._set_cuda_rng_state = returning(), returning()

    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # so torch.tensor(device="cuda") is a copy that the Device sees
    torch.autograd.set_multithreading_enabled(False)
    FakeTensorMode.avoid_device_init = True
    _complete_fake_tensors(device)
    F.scaled_dot_product_attention = _choosing_flash(card, F.scaled_dot_product_attention)


def _choosing_flash(card, plain):
    """With no driver to ask, torch would make dense scores where on a GPU it takes flash attention."""

    def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        if attn_mask is not None or any(flash(card.capability, *(x.transpose(1, 2) for x in (q, k, v)), None, None)):
            return plain(q, k, v, attn_mask, dropout_p, is_causal, **options)
        return torch._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=options.get("scale"))[0]

    return attention


def _complete_fake_tensors(device):
    symbolic_tolist = FakeTensor.tolist

    def tolist(tensor):
        if tensor.fake_mode is not device.fake:  # the compiler's own
            return symbolic_tolist(tensor)
        device.wait("tolist")
        return device.read(tensor).tolist()

    def data_ptr(tensor):
        """Distinct for each storage, and aligned as the real one would be."""
        return (tensor.untyped_storage()._cdata << 9) + tensor.storage_offset() * tensor.itemsize

    FakeTensor.tolist, FakeTensor.data_ptr = tolist, data_ptr
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.record_stream = returning()
    torch.utils.swap_tensors = _swap


def _swap(first, second):
    """torch's own refuses a fake tensor, to which its mode holds a weak reference."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    for slot in getattr(type(first), "__slots__", ()):
        if hasattr(first, slot) and hasattr(second, slot):
            mine, theirs = getattr(first, slot), getattr(second, slot)
            setattr(first, slot, theirs), setattr(second, slot, mine)
    torch._C._swap_tensor_impl(first, second)


def join_ranks(device, rank, ranks):
    """Be one rank of a job whose other ranks hold the same objects as this one."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    device.host_group = dist.new_group()

    def gather(values, value, group=None, **_):
        if group is not device.host_group:
            device.wait("objects sent through NCCL")
        if values is not None:
            values[:] = [value] * len(values)

    dist.all_gather_object = gather
    dist.gather_object = lambda value, values=None, **options: gather(values, value, **options)
