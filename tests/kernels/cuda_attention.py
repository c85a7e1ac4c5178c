"""CPU kernels for torch's CUDA-only attention operators, with their layouts, masks and limits.

They put real numbers through our wrappers. What the CUDA kernels themselves compute, only a GPU shows.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.nn.functional as F


def scores_of(q, k, scale, window):
    """[heads, queries, keys] in float64, causal from the last key."""
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = scale * torch.einsum("qhd,khd->hqk", q.double(), widened(k, q))
    return scores.masked_fill((distance < 0) | (distance >= (window or len(k))), -torch.inf)


def widened(x, q):
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def forward(q, k, v, scale, window=None):
    scores = scores_of(q, k, scale, window)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), widened(v, q)).to(q.dtype), scores.logsumexp(-1).float()


def backward(grad, q, k, v, out, lse, scale, window=None):
    """From the `out` and `lse` that it is given, as a fused kernel does."""
    weights, grad = (scores_of(q, k, scale, window) - lse[..., None]).exp(), grad.double()
    slopes = torch.einsum("qhd,khd->hqk", grad, widened(v, q)) - (grad * out).sum(-1).T[..., None]
    slopes = scale * weights * slopes
    grad_k, grad_v = torch.einsum("hqk,qhd->khd", slopes, q.double()), torch.einsum("hqk,qhd->khd", weights, grad)
    grads = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (grad_k, grad_v))
    return tuple(x.to(q.dtype) for x in (torch.einsum("hqk,khd->qhd", slopes, widened(k, q)), *grads))


def rows(*tensors):
    return [x[0].transpose(0, 1) for x in tensors]


def heads_first(x):
    return x[None].transpose(1, 2)


def cudnn(q, k, v, bias, wants_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    assert causal and wants_lse and q.shape[2] == k.shape[2] and q.shape[2] % 128 == 0
    out, lse = forward(*rows(q, k, v), scale)
    return heads_first(out), lse[None, ..., None], *[q.new_empty(0)] * 2, q.shape[2], k.shape[2], *[q.new_empty(0)] * 3


def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, cq, ck, most_q, most_k, dropout, causal, *, scale=None):
    assert causal and lse.is_contiguous() and lse.shape == (*q.shape[:3], 1)
    assert most_q == most_k == q.shape[2] == k.shape[2] and grad.stride()[1:] == out.stride()[1:]
    return tuple(map(heads_first, backward(*rows(grad, q, k, v, out), lse[0, ..., 0], scale)))


def sequences(q, k, starts_q, starts_k, most_q, most_k):
    assert q.dtype == torch.bfloat16 and q.shape[2] <= 256 and starts_q.dtype == starts_k.dtype == torch.int32
    assert starts_q.is_contiguous() and starts_k.is_contiguous() and (starts_q[-1], starts_k[-1]) == (len(q), len(k))
    assert most_q >= max(2, starts_q.diff().max()) and most_k >= starts_k.diff().max()
    return zip(*([slice(*pair) for pair in pairwise(x.tolist())] for x in (starts_q, starts_k)), strict=True)


def flash_window(window_size_left=None, **_):
    return None if window_size_left is None else window_size_left + 1


def flash(q, k, v, cq, ck, most_q, most_k, dropout, causal, debug, *, scale=None, **window):
    assert causal
    parts = [
        forward(q[at], k[seen], v[seen], scale, flash_window(**window))
        for at, seen in sequences(q, k, cq, ck, most_q, most_k)
    ]
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1), *[q.new_empty(0)] * 3


def flash_backward(grad, q, k, v, out, lse, cq, ck, most_q, most_k, dropout, causal, rng, _, *, scale=None, **window):
    assert causal and lse.is_contiguous()
    parts = [
        backward(grad[at], q[at], k[seen], v[seen], out[at], lse[:, at], scale, flash_window(**window))
        for at, seen in sequences(q, k, cq, ck, most_q, most_k)
    ]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def efficient(q, k, v, bias, cq, ck, most_q, most_k, dropout, mask, wants_lse=False, *, scale=None, window_size=None):
    assert mask == 2 and wants_lse and q.shape[2] == k.shape[2]
    out, lse = forward(q[0], k[0], v[0], scale, window_size)
    lse = F.pad(lse, (0, -q.shape[1] % 32), value=torch.inf)
    return out[None], lse[None], *[q.new_empty(0)] * 2, q.shape[1], k.shape[1]


def efficient_backward(grad, q, k, v, bias, out, cq, ck, most_q, most_k, lse, *rest, scale=None, window_size=None):
    assert rest[3] == 2 and lse.is_contiguous() and lse.shape[2] % 32 == 0 and q.shape[2] == k.shape[2]
    grads = backward(grad[0], q[0], k[0], v[0], out[0], lse[0, :, : q.shape[1]], scale, window_size)
    return *(x[None] for x in grads), q.new_empty(0)


@contextmanager
def on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", cudnn, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward, "CPU")
        library.impl("_flash_attention_forward", flash, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        library.impl("_efficient_attention_forward", efficient, "CPU")
        library.impl("_efficient_attention_backward", efficient_backward, "CPU")
        yield
