"""A frozen linear layer and its adapter together: `x W' + (x A') B'`, where ' is the transpose.

Adding the adapter's product to the output costs a pass over the output. Where the output is the wider side, one
product does both: `[x, x A'] [W, B]'`. For that, W is stored with spare columns, which hold B. The input's gradient is
the same sum on the transposes, so a weight with the wider input has spare rows, which hold A.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorafit.kernels.choice import spare_rank
from lorafit.kernels.operators import operator


def with_spare(out_features: int, in_features: int, rank: int) -> tuple[int, int]:
    """Return the shape in which to store a weight whose stacked A's have `rank` rows."""
    spare = spare_rank(out_features, in_features, rank)
    return (out_features, in_features + spare) if out_features > in_features else (out_features + spare, in_features)


def widened(stored: Tensor, lora_A: Tensor, lora_B: Tensor) -> Tensor:
    """Cut a weight that is stored `with_spare` to the spare rows or columns that this adapter takes."""
    return stored[: len(lora_B) + len(lora_A), : lora_A.shape[1] + len(lora_A)]


def spare_copy(stored: Tensor, lora_A: Tensor, lora_B: Tensor) -> Callable[[], object]:
    """Call the result whenever the adapter changes: it copies the adapter's factor into the spare part."""
    weight, lora_A, lora_B = widened(stored, lora_A, lora_B), lora_A.detach(), lora_B.detach()
    if len(stored) == len(lora_B):
        return partial(weight[:, lora_A.shape[1] :].copy_, lora_B)
    return partial(weight[len(lora_B) :].copy_, lora_A)


def lora_linear(x: Tensor, weight: Tensor, lora_A: Tensor, lora_B: Tensor) -> Tensor:
    """x: [tokens, in]; A: [rank, in]; B: [out, rank]; weight: [out, in], or `widened` after a `spare_copy`."""
    return _LoraLinearFunction.apply(x, weight, lora_A, lora_B)


class _LoraLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, lora_A: Tensor, lora_B: Tensor) -> Tensor:
        low = x @ lora_A.T
        ctx.save_for_backward(x, weight, lora_A, lora_B, low)
        return adapted_product(x, weight, low, lora_B)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor]:
        x, weight, lora_A, lora_B, low = ctx.saved_tensors
        grad_low = grad @ lora_B
        grad_x = adapted_product(grad, weight.T, grad_low, lora_A.T) if ctx.needs_input_grad[0] else None
        return grad_x, None, grad_low.T @ x, grad.T @ low


def adapted_product(x: Tensor, weight: Tensor, low: Tensor, lora_B: Tensor) -> Tensor:
    """Compute `x weight' + low B'`."""
    if weight.shape[1] > x.shape[1]:
        return torch.cat([x, low], dim=1) @ weight.T
    return _sum_of_products(x, weight[: len(lora_B)], low, lora_B)


@operator("sum_of_products")  # as the compiler would make the sum in a pass of its own
def _sum_of_products(x: Tensor, weight: Tensor, low: Tensor, lora_B: Tensor) -> Tensor:
    """The large product adds itself to the small one, so reading that is hidden behind its arithmetic."""
    return (low @ lora_B.T).addmm_(x, weight.T)


def lora_term(x: Tensor, lora_A: Tensor, lora_B: Tensor) -> Tensor:
    """Compute `(x A') B'` alone, to add to a product that is made in another way."""
    return _LoraTerm.apply(x, lora_A, lora_B)


class _LoraTerm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, lora_A: Tensor, lora_B: Tensor) -> Tensor:
        low = x @ lora_A.T
        ctx.save_for_backward(x, lora_A, lora_B, low)
        return _product(low, lora_B)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, lora_A, lora_B, low = ctx.saved_tensors
        grad_low = grad @ lora_B
        return _product(grad_low, lora_A.T), grad_low.T @ x, grad.T @ low


@operator("product")  # as the compiler would copy the other term for an addmm, and not fuse the sum with what follows
def _product(low: Tensor, lora_B: Tensor) -> Tensor:
    return low @ lora_B.T
