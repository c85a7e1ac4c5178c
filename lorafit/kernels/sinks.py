"""Attention with sinks: each head has one more logit in its softmax, which takes weight and gives no value."""

from typing import Any

import torch
from torch import Tensor

import lorafit.kernels.attention  # noqa: F401  (registers the operators)


def sink_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    runs: Tensor,
    sinks: Tensor,
    scale: float,
    window: int | None = None,
    kernel: str | None = None,
) -> Tensor:
    """As `attention`. `sinks` is [heads] in fp32, and frozen."""
    return _SinkAttention.apply(q, k, v, runs, sinks, scale, window, kernel)


class _SinkAttention(torch.autograd.Function):
    """A sink only enlarges the softmax's sum. Given that sum and the output, a kernel's own backward is exact."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        runs: Tensor,
        sinks: Tensor,
        scale: float,
        window: int | None,
        kernel: str | None,
    ) -> Tensor:
        out, lse = torch.ops.lorafit.attention(q, k, v, runs, scale, window, kernel)
        total = torch.logaddexp(lse, sinks[:, None])
        out = (out * (lse - total).exp().T[..., None]).to(q.dtype).contiguous()
        ctx.save_for_backward(q, k, v, out, total, runs)
        ctx.settings = scale, window, kernel
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_q, grad_k, grad_v = torch.ops.lorafit.attention_backward(grad, *ctx.saved_tensors, *ctx.settings)
        return grad_q, grad_k, grad_v, None, None, None, None, None
