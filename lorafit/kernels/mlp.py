"""A gated MLP with adapters on both products, whose backward pass reads the wide tensors once.

One kernel makes SwiGLU's gradient and the two factors' gradients that need those tensors. It makes the activation again
as it goes, so forward need not keep it.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafit.kernels.lora import adapted_product
from lorafit.kernels.operators import operator
from lorafit.kernels.pointwise import gated

SPLITS = 4  # of the tokens, each with its own partial sums, so that no sum is atomic


class Adapted(NamedTuple):
    """The arguments of `lora_linear`, and the rank of the stacked A's without padding."""

    weight: Tensor
    lora_A: Tensor
    lora_B: Tensor
    rank: int


def gated_mlp(x: Tensor, gate_up: Adapted, out: Adapted) -> Tensor:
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
