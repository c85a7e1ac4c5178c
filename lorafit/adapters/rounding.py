"""Stochastic rounding to 16 bits, with noise that is the same on any device and for any shard of a tensor.

A young adapter changes most weights by far less than the gap between two bf16 values, so rounding to the nearest
drops most of the update. Rounding up with a probability equal to the remainder keeps all of it on average.
"""

from functools import lru_cache
from hashlib import blake2b

import torch
from torch import Tensor

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of fp32's mantissa
MULTIPLIER = -0x61C8864F  # odd, and near 2**32 / the golden ratio; products wrap around in int32
LARGEST_BITS = 0x7FFF0000  # a NaN with a larger pattern would carry into the sign bit and become zero


def round_stochastically(exact: Tensor, dtype: torch.dtype, name: str, row: int = 0, column: int = 0) -> Tensor:
    """`exact` is the fp32 block of the matrix `name` that starts at (`row`, `column`). It is overwritten."""
    if dtype not in DROPPED_BITS:
        return exact.to(dtype)
    dropped = DROPPED_BITS[dtype]
    seed = int.from_bytes(blake2b(name.encode(), digest_size=4).digest(), signed=True)
    rows = _index_hashes(row, exact.shape[0], 0, exact.device) ^ seed
    columns = _index_hashes(column, exact.shape[1], 1, exact.device)
    # Hashing rows and columns apart leaves one multiplication for each element, whose top bits are the noise.
    noise = (rows[:, None] ^ columns).mul_(MULTIPLIER).bitwise_right_shift_(32 - dropped).bitwise_and_(2**dropped - 1)
    exact.view(torch.int32).clamp_(max=LARGEST_BITS).add_(noise).bitwise_and_(-(2**dropped))
    return exact.to(dtype)


@lru_cache(maxsize=256)
def _index_hashes(start: int, count: int, axis: int, device: torch.device) -> Tensor:
    """An int32 for each index along an axis."""
    state = 2 * torch.arange(start, start + count, device=device) + axis
    for _ in range(3):
        state = (state ^ (state >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return (state - 2**31).int()
