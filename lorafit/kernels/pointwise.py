"""The norm, rotation and activation between the products, written plainly for the compiler to fuse."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _FrozenNorm(torch.autograd.Function):
    """Keeps only its input for backward, where autograd would keep fp32 copies of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        inverse = torch.rsqrt((wide * wide).mean(dim=-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, inverse)
        return (wide * inverse).to(x.dtype) * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight, inverse = ctx.saved_tensors
        unit, scaled = x * inverse, grad.float() * weight
        return ((scaled - unit * (scaled * unit).mean(dim=-1, keepdim=True)) * inverse).to(x.dtype), None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _FrozenNorm.apply(x, weight, eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE, pairing each value with that half a head on. x: [tokens, heads, size]; cos: [tokens, size / 2]."""
    if (turned := 2 * cos.shape[1]) < x.shape[2]:  # some families turn only the start of each head
        return torch.cat([rotate(x[..., :turned], cos, sin), x[..., turned:]], dim=2)
    halves = x.unflatten(2, (2, -1))
    signs = torch.arange(-1, 2, 2, device=x.device, dtype=x.dtype)[:, None]
    return (halves * cos[:, None, None] + halves.flip(2) * (sin[:, None, None] * signs)).flatten(2)


def gated(gate_up: Tensor) -> Tensor:
    """Compute SwiGLU, for a caller that has its own backward."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class _SwiGLU(torch.autograd.Function):
    """Keeps only its input for backward, and writes both halves' gradient in one tensor."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return gated(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        gate, up = ctx.saved_tensors[0].chunk(2, dim=-1)
        return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)], dim=-1)


def swiglu(gate_up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate_up)


def clamped_swiglu(gate_up: Tensor, slope: float, limit: float) -> Tensor:
    """gpt-oss's activation."""
    return _ClampedSwiGLU.apply(gate_up, slope, limit)


class _ClampedSwiGLU(torch.autograd.Function):
    """Keeps only its input for backward."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, slope: float, limit: float) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.slope, ctx.limit = slope, limit
        gate, up = gate_up.chunk(2, dim=-1)
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(slope * gate) * (up.clamp(-limit, limit) + 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (gate, up), slope, limit = ctx.saved_tensors[0].chunk(2, dim=-1), ctx.slope, ctx.limit
        scaled = slope * gate.clamp(max=limit)
        grad_gate = torch.ops.aten.silu_backward(grad * (up.clamp(-limit, limit) + 1), scaled) * (gate <= limit)
        grad_up = grad * F.silu(scaled) / slope * (up.abs() <= limit)
        return torch.cat([grad_gate, grad_up], dim=-1), None, None
