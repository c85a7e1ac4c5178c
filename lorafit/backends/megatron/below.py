"""Layers below the lowest adapted one run forward only: they keep nothing, and backward skips them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def bypassed(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Meanwhile Megatron's stack, and its recompute, find these layers doing nothing."""
    for layer in layers:
        layer.forward = lambda hidden_states, **_: (hidden_states, None)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def run_frozen(layers: Sequence[nn.Module], hidden: Tensor, **inputs: Any) -> Tensor:
    """What the `bypassed` layers would have made of `hidden`."""
    return _Frozen.apply(hidden, layers, inputs)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, layers: Sequence[nn.Module], inputs: dict[str, Any]) -> Tensor:
        hidden = hidden.detach()
        for layer in layers:
            hidden, _ = type(layer).forward(layer, hidden, **inputs)
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None  # nothing below is trained, but a pipeline's earlier stages expect a tensor
