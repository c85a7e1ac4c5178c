"""Sorting tokens by expert and back, without a wait for the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorafit.kernels.operators import operator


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
        grad_up = grad * torch.nn.functional.silu(scaled) / slope * (up.abs() <= limit)
        return torch.cat([grad_gate, grad_up], dim=-1), None, None
