"""Routed experts: sorting tokens by expert and back without a wait for the device, and the grouped product between.

Experts in four bits are expanded a layer at a time for each use, and never kept.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorafit.kernels import choice, mxfp4, nf4
from lorafit.kernels.compile import operator

BLOCKS = {"mxfp4": mxfp4.BLOCK, "nf4": nf4.BLOCK}
NF4_VALUES = 2**26  # expanded in one call, as bitsandbytes counts them in 32 bits


class Routes(NamedTuple):
    """A token has a row for each of its experts, and the rows are sorted by expert."""

    tokens: Tensor  # each row's token
    experts: Tensor  # each row's expert
    rows: Tensor  # [tokens, experts of each]: each token's rows
    ends: Tensor


@operator("stable_sort")
def _stable_sort(x: Tensor) -> tuple[Tensor, Tensor]:
    """With torch's own sort, the compiler would make a new graph when a pack first has 32,767 rows."""
    values, order = x.sort(stable=True)
    return values, order


torch.library.register_fake(_stable_sort, lambda x: (x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.long)))


def sort_by_expert(chosen: Tensor, per_token: int) -> Routes:
    """chosen: [tokens, experts], true `per_token` times for each token."""
    experts, order = _stable_sort(chosen.to(torch.int8).topk(per_token, sorted=False).indices.flatten().int())
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))
    ends = chosen.sum(dim=0).cumsum(0).int()
    return Routes(order // per_token, experts, rows.view(-1, per_token), ends)


def spread(x: Tensor, routes: Routes) -> Tensor:
    """Copy each token to the rows of its experts."""
    return _Spread.apply(x, routes.tokens, routes.rows)


def collect(y: Tensor, routes: Routes) -> Tensor:
    """Sum each token's rows."""
    return _Collect.apply(y, routes.tokens, routes.rows)


# Each is the other's derivative, so both ways only read by index. Autograd would add atomically, in bf16.
class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return x[tokens]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.saved_tensors[0]].sum(dim=1), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return y[rows].sum(dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.saved_tensors[0]], None, None


def row_experts(ends: Tensor, rows: int) -> Tensor:
    """Find each row's expert from where the experts' rows end."""
    return torch.bucketize(torch.arange(rows, dtype=ends.dtype, device=ends.device), ends[:-1], right=True)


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


def expand(packed: Tensor, scales: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    """Expand [experts, out, in / 2] bytes, with a scale for each block, to [experts, out, in]."""
    shape = (*packed.shape[:2], 2 * packed.shape[2])
    if form == "mxfp4":
        kernel = choice.usable("mxfp4", packed.device, dtype)[0]
        return mxfp4.expand(packed.view(-1, mxfp4.BLOCK // 2), scales.flatten(), dtype, kernel).view(shape)
    out, step = packed.new_empty(shape, dtype=dtype), max(NF4_VALUES // (shape[1] * shape[2]), 1)
    for codes, factors, part in zip(packed.split(step), scales.split(step), out.split(step), strict=True):
        part.copy_(nf4.dequantize(codes.flatten(), factors.flatten(), shape[2], dtype).view_as(part))
    return out


# This is one operator, or the compiler would keep forward's expanded weights for backward.
@operator("quantized_grouped_product")
def quantized_grouped_linear(
    x: Tensor, packed: Tensor, scales: Tensor, ends: Tensor, form: str, kernel: str, transposed: bool
) -> Tensor:
    weights = expand(packed, scales, form, x.dtype)
    return grouped_linear(x, weights.mT if transposed else weights, ends, kernel)


@torch.library.register_fake(quantized_grouped_linear)
def _(x: Tensor, packed: Tensor, scales: Tensor, ends: Tensor, form: str, kernel: str, transposed: bool) -> Tensor:
    return x.new_empty(x.shape[0], 2 * packed.shape[2] if transposed else packed.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.form, ctx.kernel, ctx.transposed = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return quantized_grouped_linear(grad, *ctx.saved_tensors, ctx.form, ctx.kernel, not ctx.transposed), *[None] * 6


torch.library.register_autograd(quantized_grouped_linear, _differentiate, setup_context=_save)
