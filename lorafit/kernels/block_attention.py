"""Attention in which the tokens of a block, such as a Gemma image, also see the later tokens of their block.

Fused kernels know only causal masks and windows. So causal attention runs as usual, and a block's rows are computed
again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lorafit.kernels.attention_schedule import send


class Block(NamedTuple):
    rows: slice  # of the pack
    keys: Tensor  # the rows of its ancestors, oldest first, and then its own


def find_blocks(runs: NDArray[np.int64], blocks: Sequence[slice], device: torch.device) -> list[Block]:
    """`runs` is `attention`'s. Each block lies within one run."""
    lengths, parents = runs.reshape(-1, 2).T
    starts, found = np.cumsum(lengths) - lengths, []
    for rows in sorted(blocks, key=lambda rows: rows.start):
        path, last = [], rows.stop - 1
        while last >= 0:
            run = starts.searchsorted(last, side="right") - 1
            path.append(np.arange(starts[run], last + 1))
            last = parents[run]
        found.append(Block(rows, send(np.concatenate(path[::-1]), device)))
    return found


def with_blocks(
    causal: Tensor, q: Tensor, k: Tensor, v: Tensor, blocks: Sequence[Block], scale: float, window: int | None
) -> Tensor:
    """Returns `attention`'s output with the blocks' rows replaced. A window limits only how far back a token sees."""
    pieces, end = [], 0
    for rows, keys in blocks:
        count, mask = rows.stop - rows.start, None
        if window is not None and window < len(keys):
            keys = keys[-(count + window - 1) :]
            mask = q.new_ones(count, len(keys), dtype=torch.bool).triu(len(keys) - count - window + 1)
        # The kernel that takes a mask has no grouped heads.
        own = (x.index_select(0, keys).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        queries, block_keys, values = (x.transpose(0, 1)[None] for x in (q[rows], *own))
        out = F.scaled_dot_product_attention(queries, block_keys, values, mask, scale=scale)
        pieces += [causal[end : rows.start], out[0].transpose(0, 1)]
        end = rows.stop
    return torch.cat([*pieces, causal[end:]])
