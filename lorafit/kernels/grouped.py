"""Every expert's linear layer as one grouped product, on tokens sorted by expert."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lorafit.kernels import choice
from lorafit.kernels.operators import operator


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor, kernel: str) -> Tensor:
    """x: [tokens, in], sorted by expert; weights: [experts, out, in]; ends: int32, where each expert's tokens end."""
    return _GroupedLinear.apply(x, weights, ends, kernel)


def best_kernel(operation: str, device: torch.device, dtype: torch.dtype, *sides: int) -> str:
    return choice.usable(operation, device, dtype, math.gcd(*sides))[0]


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor, kernel: str) -> Tensor:
        ctx.kernel, ctx.is_trained = kernel, weights.requires_grad
        ctx.save_for_backward(weights, ends, *[x] * ctx.is_trained)
        return _product(x, weights, ends, kernel)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        weights, ends, *x = ctx.saved_tensors
        grad_weights = _weight_gradient(grad, x[0], ends, ctx.kernel) if ctx.is_trained else None
        return _product(grad, weights.mT, ends, ctx.kernel), grad_weights, None, None


def _spans(ends: Tensor) -> list[slice]:
    """On a GPU this waits for the device."""
    return [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]


@operator("grouped_product")
def _product(x: Tensor, weights: Tensor, ends: Tensor, kernel: str) -> Tensor:
    if kernel == "cutlass":
        return torch._grouped_mm(x.contiguous(), weights.mT, offs=ends)
    y = x.new_empty(len(x), weights.shape[1])
    if kernel == "triton":
        from lorafit.kernels import grouped_triton

        grouped_triton.product(x.contiguous(), weights, ends, out=y)
    else:
        for rows, weight in zip(_spans(ends), weights, strict=True):
            torch.mm(x[rows], weight.T, out=y[rows])
    return y


@operator("grouped_weight_gradient")
def _weight_gradient(grad: Tensor, x: Tensor, ends: Tensor, kernel: str) -> Tensor:
    """An expert with no tokens gets zeros."""
    gradients = x.new_empty(len(ends), grad.shape[1], x.shape[1])
    if kernel == "triton":
        from lorafit.kernels import grouped_triton

        grouped_triton.weight_gradient(grad.contiguous(), x.contiguous(), ends, out=gradients)
    else:
        for rows, gradient in zip(_spans(ends), gradients, strict=True):
            torch.mm(grad[rows].T, x[rows], out=gradient)
    return gradients


@torch.library.register_fake(_product)
def _(x: Tensor, weights: Tensor, ends: Tensor, kernel: str) -> Tensor:
    return x.new_empty(x.shape[0], weights.shape[1])


@torch.library.register_fake(_weight_gradient)
def _(grad: Tensor, x: Tensor, ends: Tensor, kernel: str) -> Tensor:
    return x.new_empty(ends.shape[0], grad.shape[1], x.shape[1])
