"""Attention over a pack, in which a token sees itself and its ancestors.

It is one operator that picks its kernels inside, so compiled code does not depend on what a pack holds.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafit.kernels import choice
from lorafit.kernels.attention_schedule import AttentionCall, AttentionSchedule, cudnn_length, schedule
from lorafit.kernels.compile import operator
from lorafit.kernels.replay import between_graphs

aten = torch.ops.aten
type Grads = tuple[Tensor, Tensor, Tensor]

IGNORED = 1e30  # as a query's lse, it makes all its weights zero, so backward takes nothing from a row of padding
CAUSAL_FROM_THE_END = 2  # the efficient kernel's mask type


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


class AttentionKernel(NamedTuple):
    """One of torch's attention kernels, behind the signature that they all get here.

    Tensors are [tokens, heads, size]; `lse`, the log of each softmax's sum, is [heads, tokens] in fp32. There may be
    more keys than queries: the last query sees the last key.
    """

    forward: Callable[[Tensor, Tensor, Tensor, AttentionCall, float], tuple[Tensor, Tensor]]
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, AttentionCall, float], Grads]


def _batched(x: Tensor) -> Tensor:
    """Reshape to [1, heads, tokens, size]."""
    return x[None].transpose(1, 2)


def _unbatched(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall, scale: float) -> tuple[Tensor, Tensor]:
    assert call.bounds is not None
    out, lse, *_ = aten._flash_attention_forward.default(
        q, k, v, *call.bounds, 0.0, True, False, **_flash_settings(scale, call.window)
    )
    return out, lse


def _flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: AttentionCall, scale: float
) -> Grads:
    assert call.bounds is not None
    rng = q.new_empty(2, dtype=torch.uint64)  # read only with dropout
    return aten._flash_attention_backward.default(
        grad, q, k, v, out, lse.contiguous(), *call.bounds, 0.0, True, rng, rng, **_flash_settings(scale, call.window)
    )


def _flash_settings(scale: float, window: int | None) -> dict[str, float]:
    return {"scale": scale} | ({} if window is None else {"window_size_left": window - 1, "window_size_right": 0})


class _Square(NamedTuple):
    """cuDNN takes as many queries as keys, at one of a few lengths. The call's own rows are `first:last` of those."""

    first: int
    last: int
    length: int

    @classmethod
    def of(cls, call: AttentionCall, q: Tensor, k: Tensor) -> "_Square":
        first = len(k) - len(q)
        return cls(first, first + call.rows.stop - call.rows.start, cudnn_length(len(k)))

    def padded(self, x: Tensor, before: int = 0) -> Tensor:
        if len(x) < self.length:
            x = F.pad(x, (0, 0, 0, 0, before, self.length - before - len(x)))
        return _batched(x)


def _cudnn_forward(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall, scale: float) -> tuple[Tensor, Tensor]:
    first, last, length = square = _Square.of(call, q, k)
    out, lse, *_rest = aten._scaled_dot_product_cudnn_attention.default(
        square.padded(q, first), square.padded(k), square.padded(v), None, True, 0.0, True, scale=scale
    )
    return _unbatched(out)[first:last], lse.reshape(-1, length)[:, first:last]


def _cudnn_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: AttentionCall, scale: float
) -> Grads:
    first, last, length = square = _Square.of(call, q, k)
    grad, q, out = (square.padded(x, first) for x in (grad, q, out))
    k, v = square.padded(k), square.padded(v)
    if last - first < length:
        lse = F.pad(lse, (first, length - last), value=IGNORED)
    lse = lse.contiguous()[None, :, :, None]
    rng = q.new_empty((), dtype=torch.int64)  # read only with dropout
    grad_q, grad_k, grad_v = aten._scaled_dot_product_cudnn_attention_backward.default(
        grad, q, k, v, out, lse, rng, rng, None, None, None, length, length, 0.0, True, scale=scale
    )
    return _unbatched(grad_q)[first:last], _unbatched(grad_k)[:last], _unbatched(grad_v)[:last]


def _for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    """The efficient kernel has no grouped heads."""
    return x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1).flatten(1, 2).contiguous()[None]


def _efficient_forward(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall, scale: float) -> tuple[Tensor, Tensor]:
    inputs = q[None], _for_each_query_head(k, q), _for_each_query_head(v, q)
    out, lse, *_rest = aten._efficient_attention_forward.default(
        *inputs,
        *(None, None, None, None, None, 0.0, CAUSAL_FROM_THE_END, True),
        **_efficient_settings(k, scale, call.window),
    )
    return out[0], lse[0, :, : len(q)]


def _efficient_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: AttentionCall, scale: float
) -> Grads:
    inputs = grad[None], q[None], _for_each_query_head(k, q), _for_each_query_head(v, q), None, out[None]
    lse = F.pad(lse, (0, -len(q) % 32), value=IGNORED).contiguous()[None]
    rng = torch.empty((), dtype=torch.int64)  # read only with dropout
    grad_q, grad_k, grad_v, _bias = aten._efficient_attention_backward.default(
        *inputs,
        *(None, None, len(q), len(k), lse, 0.0, rng, rng, CAUSAL_FROM_THE_END, False),
        **_efficient_settings(k, scale, call.window),
    )
    grad_k, grad_v = (x[0].unflatten(1, (k.shape[1], -1)).sum(dim=2) for x in (grad_k, grad_v))
    return grad_q[0], grad_k, grad_v


def _efficient_settings(k: Tensor, scale: float, window: int | None) -> dict[str, float]:
    return {"scale": scale} | ({"window_size": window} if window and window < len(k) else {})


def _mask(q: Tensor, k: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Make the mask to add to the scores of a few queries."""
    past, hidden = len(k) - len(q), q.new_full((len(q), len(k)), -torch.inf, dtype=dtype)
    return hidden.triu(past + 1) if window is None else hidden.triu(past + 1) + hidden.tril(past - window)


def _cpu_settings(q: Tensor, k: Tensor, scale: float, window: int | None) -> dict[str, Any]:
    is_causal = len(q) == len(k) <= (window or len(k))  # the kernel's own mask is aligned to the first key
    return {"is_causal": is_causal, "attn_mask": None if is_causal else _mask(q, k, window, q.dtype), "scale": scale}


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu.default(
        *map(_batched, (q, k, v)), 0.0, **_cpu_settings(q, k, scale, call.window)
    )
    return _unbatched(out), lse[0]


def _cpu_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: AttentionCall, scale: float
) -> Grads:
    grad_q, grad_k, grad_v = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        *map(_batched, (grad, q, k, v, out)), lse[None], 0.0, **_cpu_settings(q, k, scale, call.window)
    )
    return _unbatched(grad_q), _unbatched(grad_k), _unbatched(grad_v)


def _grouped(x: Tensor, groups: int) -> Tensor:
    """Reshape to [key heads, query heads of each, tokens, size], in fp32."""
    return x.float().transpose(0, 1).unflatten(0, (groups, -1))


def _ungrouped(x: Tensor, like: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1).to(like.dtype)


def _plain_forward(q: Tensor, k: Tensor, v: Tensor, call: AttentionCall, scale: float) -> tuple[Tensor, Tensor]:
    queries, keys, values = (_grouped(x, k.shape[1]) for x in (q, k, v))
    scores = (queries @ keys.mT).mul_(scale).add_(_mask(q, k, call.window, torch.float32))
    return _ungrouped(scores.softmax(dim=-1) @ values, q), scores.logsumexp(dim=-1).flatten(0, 1)


def _plain_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: AttentionCall, scale: float
) -> Grads:
    grads, queries, keys, values, outs = (_grouped(x, k.shape[1]) for x in (grad, q, k, v, out))
    scores = (queries @ keys.mT).mul_(scale).add_(_mask(q, k, call.window, torch.float32))
    weights = scores.sub_(lse.unflatten(0, (k.shape[1], -1))[..., None]).exp_()
    grad_scores = (grads @ values.mT).sub_((grads * outs).sum(dim=-1, keepdim=True)).mul_(weights).mul_(scale)
    grad_k, grad_v = (x.sum(dim=1, keepdim=True) for x in (grad_scores.mT @ queries, weights.mT @ grads))
    return _ungrouped(grad_scores @ keys, q), _ungrouped(grad_k, k), _ungrouped(grad_v, v)


KERNELS = {
    "cudnn": AttentionKernel(_cudnn_forward, _cudnn_backward),
    "flash": AttentionKernel(_flash_forward, _flash_backward),
    "efficient": AttentionKernel(_efficient_forward, _efficient_backward),
    "cpu_flash": AttentionKernel(_cpu_forward, _cpu_backward),
    "plain": AttentionKernel(_plain_forward, _plain_backward),
}
