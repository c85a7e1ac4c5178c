"""A frozen linear layer and its adapter together: `x W' + (x A') B'`, where ' is the transpose.

Adding the adapter's product to the output costs a pass over the output. Where the output is the wider side, one
product does both: `[x, x A'] [W, B]'`. For that, W is stored with spare columns, which hold B. The input's gradient is
the same sum on the transposes, so a weight with the wider input has spare rows, which hold A.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafit.kernels.choice import spare_rank
from lorafit.kernels.compile import operator
from lorafit.kernels.pointwise import gated

SPLITS = 4  # of the tokens, each with its own partial sums, so that no sum is atomic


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


class Adapted(NamedTuple):
    """The arguments of `lora_linear`, and the rank of the stacked A's without padding."""

    weight: Tensor
    lora_A: Tensor
    lora_B: Tensor
    rank: int


def gated_mlp(x: Tensor, gate_up: Adapted, out: Adapted) -> Tensor:
    """Compute a gated MLP with adapters on both products, whose backward pass reads the wide tensors once.

    One kernel makes SwiGLU's gradient and the two factors' gradients that need those tensors. It makes the activation
    again as it goes, so forward need not keep it.
    """
    return _GatedMlp.apply(x, *gate_up[:3], *out[:3], _tile(gate_up.rank), _tile(out.rank))


def _tile(rank: int) -> int:
    return max(1 << (rank - 1).bit_length(), 16)  # Triton's products take powers of two from 16


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight1: Tensor,
        lora_A1: Tensor,
        lora_B1: Tensor,
        weight2: Tensor,
        lora_A2: Tensor,
        lora_B2: Tensor,
        rank1: int,
        rank2: int,
    ) -> Tensor:
        low1 = x @ lora_A1.T
        gate_up = adapted_product(x, weight1, low1, lora_B1)
        active = gated(gate_up)
        low2 = active @ lora_A2.T
        ctx.save_for_backward(x, weight1, lora_A1, lora_B1, weight2, lora_A2, lora_B2, low1, low2, gate_up)
        ctx.ranks = rank1, rank2
        return adapted_product(active, weight2, low2, lora_B2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight1, lora_A1, lora_B1, weight2, lora_A2, lora_B2, low1, low2, gate_up = ctx.saved_tensors
        rank1, rank2 = ctx.ranks
        grad_low2 = grad @ lora_B2
        grad_active = adapted_product(grad, weight2.T, grad_low2, lora_A2.T)
        grad_gate_up, B_parts, A_parts = _swiglu_backward(grad_active, gate_up, low1, grad_low2, rank1, rank2)
        grad_B1 = F.pad(B_parts.sum(dim=0).to(x.dtype), (0, lora_B1.shape[1] - rank1))
        grad_A2 = F.pad(A_parts.sum(dim=0).to(x.dtype), (0, 0, 0, lora_A2.shape[0] - rank2))
        grad_low1 = grad_gate_up @ lora_B1
        grad_x = adapted_product(grad_gate_up, weight1.T, grad_low1, lora_A1.T)
        return grad_x, None, grad_low1.T @ x, grad_B1, None, grad_A2, grad.T @ low2, None, None


def _outputs(
    grad: Tensor, gate_up: Tensor, low: Tensor, grad_low: Tensor, rank1: int, rank2: int
) -> tuple[Tensor, ...]:
    width = grad.shape[1]
    parts = (grad.new_empty(SPLITS, *shape, dtype=torch.float32) for shape in ((2 * width, rank1), (rank2, width)))
    return gate_up.new_empty(gate_up.shape), *parts


@operator("swiglu_backward")
def _swiglu_backward(
    grad: Tensor, gate_up: Tensor, low: Tensor, grad_low: Tensor, rank1: int, rank2: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradient of `gate_up`, and partial sums of those of the first layer's B and the second's A."""
    from lorafit.kernels import mlp_triton

    grad_gate_up, B_parts, A_parts = _outputs(grad, gate_up, low, grad_low, rank1, rank2)
    inputs = (x.contiguous() for x in (grad, gate_up, low, grad_low))
    mlp_triton.swiglu_backward(*inputs, grad_gate_up=grad_gate_up, B_parts=B_parts, A_parts=A_parts)
    return grad_gate_up, B_parts, A_parts


torch.library.register_fake(_swiglu_backward, _outputs)
