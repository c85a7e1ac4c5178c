"""Attention over a pack, in which a token sees itself and its ancestors.

It is one operator that picks its kernels inside, so compiled code does not depend on what a pack holds.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafit.kernels import choice
from lorafit.kernels.attention_kernels import KERNELS, Grads
from lorafit.kernels.attention_schedule import AttentionCall, AttentionSchedule, schedule
from lorafit.kernels.operators import operator
from lorafit.kernels.replay import between_graphs


def attention(
    q: Tensor, k: Tensor, v: Tensor, runs: Tensor, scale: float, window: int | None = None, kernel: str | None = None
) -> Tensor:
    """q, k, v: [tokens, heads, size], with fewer heads in k and v if they are grouped.

    `runs` is int64 and on the CPU, so that choosing kernels does not wait for the device. It has two numbers for each
    run of tokens in turn: its length, and the row of the token that it continues, or -1 where it starts a sequence.
    With a `window`, a token sees only the `window - 1` ancestors nearest to it. `kernel` overrides the table's choice.
    """
    size, value_size = q.shape[2], v.shape[2]
    if size == value_size:
        return _forward(q, k, v, runs, scale, window, kernel)[0]
    q, k, v = (F.pad(x, (0, max(size, value_size) - x.shape[2])) for x in (q, k, v))  # fused kernels want one size
    return _forward(q, k, v, runs, scale, window, kernel)[0][..., :value_size]


def _schedule(q: Tensor, runs: Tensor, window: int | None, kernel: str | None) -> AttentionSchedule:
    kernels = (kernel, choice.PLAIN) if kernel else tuple(choice.usable("attention", q.device, q.dtype, q.shape[2]))
    return schedule(runs.numpy().tobytes(), window, kernels, q.device)


def _take(x: Tensor, rows: slice | Tensor) -> Tensor:
    return x[rows] if isinstance(rows, slice) else x.index_select(0, rows)


def _add(total: Tensor, rows: slice | Tensor, part: Tensor) -> None:
    if isinstance(rows, slice):
        total[rows.start : rows.start + len(part)].add_(part)
    else:
        total.index_add_(0, rows, part.float())


def _join(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(tuple(parts), dim)).contiguous()


def _forward_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)


def _backward_outputs(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Grads:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@operator("attention")
@between_graphs(_forward_outputs)
def _forward(
    q: Tensor, k: Tensor, v: Tensor, runs: Tensor, scale: float, window: int | None, kernel: str | None
) -> tuple[Tensor, Tensor]:
    results = [
        KERNELS[call.kernel].forward(q[call.queries], _take(k, call.keys), _take(v, call.keys), call, scale)
        for call in _schedule(q, runs, window, kernel).calls
    ]
    return _join([out for out, _ in results]), _join([lse for _, lse in results], dim=1)


@operator("attention_backward")
@between_graphs(_backward_outputs)
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    runs: Tensor,
    scale: float,
    window: int | None,
    kernel: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    calls, shares_keys = _schedule(q, runs, window, kernel)
    grad = grad.contiguous()

    def differentiate(call: AttentionCall) -> Grads:
        at, keys, values = call.queries, _take(k, call.keys), _take(v, call.keys)
        return KERNELS[call.kernel].backward(grad[at], q[at], keys, values, out[at], lse[:, call.rows], call, scale)

    if not shares_keys:
        grad_q, grad_k, grad_v = map(_join, zip(*map(differentiate, calls), strict=True))
        return grad_q, grad_k, grad_v
    # A key's gradient is summed in fp32, a call at a time, so that only one call's copies are held.
    sum_k, sum_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))

    def accumulate(call: AttentionCall) -> Tensor:
        grad_q, grad_k, grad_v = differentiate(call)
        _add(sum_k, call.keys, grad_k)
        _add(sum_v, call.keys, grad_v)
        return grad_q

    return _join([accumulate(call) for call in calls]), sum_k.to(k.dtype), sum_v.to(v.dtype)


torch.library.register_fake(_forward, _forward_outputs)
torch.library.register_fake(_backward, _backward_outputs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, runs, *ctx.settings = inputs
    ctx.save_for_backward(q, k, v, *output, runs)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None, None


torch.library.register_autograd(_forward, _differentiate, setup_context=_save)


def sink_attention(
    q: Tensor, k: Tensor, v: Tensor, runs: Tensor, sinks: Tensor, scale: float, window: int | None = None
) -> Tensor:
    """Compute `attention` with one more logit for each head, which gives no value. `sinks`: [heads], fp32."""
    return _SinkAttention.apply(q, k, v, runs, sinks, scale, window)


class _SinkAttention(torch.autograd.Function):
    """A sink only enlarges the softmax's sum. Given that sum and the output, a kernel's own backward is exact."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: Tensor, sinks: Tensor, scale: float, window: int | None
    ) -> Tensor:
        out, lse = _forward(q, k, v, runs, scale, window, None)
        total = torch.logaddexp(lse, sinks[:, None])
        out = (out * (lse - total).exp().T[..., None]).to(q.dtype).contiguous()
        ctx.save_for_backward(q, k, v, out, total, runs)
        ctx.settings = scale, window, None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None, None
