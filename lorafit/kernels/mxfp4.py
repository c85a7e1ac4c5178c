"""Expanding MXFP4: blocks of 32 four-bit floats, two to a byte, that share a power of two."""

import torch
from torch import Tensor

from lorafit.models.weights import FP4_MAGNITUDES

BLOCK = 32
PLAIN_BLOCKS = 2**19  # expanded at once by the plain kernel, whose indices are several times their size


def expand(blocks: Tensor, scales: Tensor, dtype: torch.dtype, kernel: str) -> Tensor:
    """blocks: [count, 16] and scales: [count], both uint8. Returns [count, 32]."""
    out = blocks.new_empty(len(blocks), BLOCK, dtype=dtype)
    if kernel == "triton":
        from lorafit.kernels import mxfp4_triton

        mxfp4_triton.expand(blocks, scales, out)
        return out
    magnitudes = torch.tensor(FP4_MAGNITUDES, dtype=dtype).to(blocks.device, non_blocking=True)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)  # a byte's low half comes first
    for codes, powers, part in zip(*(x.split(PLAIN_BLOCKS) for x in (blocks, scales, out)), strict=True):
        torch.index_select(pairs, 0, codes.flatten().int(), out=part.view(-1, 2))
        part.mul_(torch.exp2(powers - 127.0).to(dtype)[:, None])
    return out
