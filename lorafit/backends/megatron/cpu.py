"""What lets Megatron-Core run on a CPU over gloo. None of it is used where there is a GPU.

Megatron calls `torch.cuda` in places that need no GPU. Those calls are answered here, and only while Megatron runs, so
other libraries in the process see torch as it is.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import schedules
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import token_dispatcher
from torch import Tensor


class _Stream:
    """A stream or an event on which nothing is ever pending."""

    def wait_stream(self, _other: "_Stream") -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_Stream":
        return self


class _TorchForSchedules:
    """The schedules make one counter with `device="cuda"`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def zeros(self, *args: Any, **kwargs: Any) -> Tensor:
        kwargs["device"] = "cpu"
        return torch.zeros(*args, **kwargs)


def _to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and isinstance(tensor, Tensor) else tensor


def _uneven_all_gather(outputs: list[Tensor], tensor: Tensor, group: dist.ProcessGroup) -> None:
    """Gloo's all-gather wants equal parts, but the ranks that split an expert hold different numbers of tokens."""
    outputs[group.rank()].copy_(tensor)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


@contextmanager
def without_cuda(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        yield
        return
    all_gather = dist.all_gather

    def gather(outputs: list[Tensor], tensor: Tensor, group: Any = None, **kwargs: Any) -> Any:
        if all(output.shape == tensor.shape for output in outputs):
            return all_gather(outputs, tensor, group, **kwargs)
        return _uneven_all_gather(outputs, tensor, group)

    answers = [
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "Stream", _Stream),
        (torch.cuda, "current_stream", _Stream),
        (torch.cuda, "stream", nullcontext),
        (dist, "all_gather", gather),
        (random, "_get_cuda_rng_state", lambda *_, **__: None),  # recompute saves the CPU's generator as well
        (random, "_set_cuda_rng_state", lambda *_, **__: None),
        (schedules, "torch", _TorchForSchedules()),
        (token_dispatcher, "maybe_move_tensor_to_cpu", _to_host),
    ]
    with ExitStack() as stack:
        for owner, name, answer in answers:
            stack.enter_context(patch.object(owner, name, answer))
        yield
