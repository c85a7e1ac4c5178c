"""Attention as its formula, with a tokens x tokens mask, to check the kernels against on small packs."""

import torch
from torch import Tensor

# For `attention`'s `runs`: sequences of several lengths, and a tree with branches on two levels.
FLAT = (200, -1, 1, -1, 55, -1)
TREE = (150, -1, 40, 99, 1, 99, 30, 159, 35, -1)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, runs: Tensor, scale: float, window: int | None = None) -> Tensor:
    """What `attention` computes, in the inputs' dtype."""
    parents = list(range(-1, len(q) - 1))
    start = 0
    for length, parent in runs.view(-1, 2).tolist():
        parents[start] = parent
        start += length
    sees = torch.zeros(len(q), len(q), dtype=torch.bool)
    rows, ancestors, parent_of = torch.arange(len(q)), torch.arange(len(q)), torch.tensor(parents)
    for _ in range(window or len(q)):
        sees[rows, ancestors] = True
        ancestors = parent_of[ancestors]
        rows, ancestors = rows[ancestors >= 0], ancestors[ancestors >= 0]
        if not len(rows):
            break
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = (scale * torch.einsum("qhd,khd->hqk", q, keys)).masked_fill(~sees.to(q.device), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values)
