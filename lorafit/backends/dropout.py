"""Dropout whose mask follows from a row's number, so that it is the same however the rows are cut into tiles.

A call draws two numbers for each column from torch's generator, whatever the number of rows. They define a hash of the
row's number. So each tile of a product starts from the same state of the generator, and says which rows it has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor

ROW_RANGE, DRAW_RANGE = 2**31, 2**32  # a product of two such numbers, plus a third, fits in int64
MIXERS = (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39)


class CurrentTile:
    rows: ClassVar[Tensor | None] = None  # the tile's rows of this rank's tokens; None outside a tile


@contextmanager
def in_tile(rows: Tensor) -> Iterator[None]:
    torch._dynamo.maybe_mark_dynamic(rows, 0)
    CurrentTile.rows = rows
    try:
        yield
    finally:
        CurrentTile.rows = None


def row_numbers(count: int, device: torch.device) -> Tensor:
    """Number the `count` rows that a dense layer is being given."""
    return torch.arange(count, device=device) if CurrentTile.rows is None else CurrentTile.rows


def dropout(x: Tensor, rate: float, rows: Tensor, columns: slice, width: int) -> Tensor:
    """`x` has these rows and columns of an input `width` wide. Tensor ranks share a seed, and so cut one mask."""
    draws = torch.randint(DRAW_RANGE, (2, width + 1), device=x.device)
    slopes, offsets = draws[:, columns]
    # The hash is linear, so rows that are numbered in order are scrambled first.
    keys = (rows ^ draws[0, width]) & (ROW_RANGE - 1)
    for mixer in MIXERS:
        keys = keys * mixer & (ROW_RANGE - 1)
        keys = keys ^ (keys >> 15)
    uniform = (keys[:, None] * (slopes | 1)).add_(offsets).bitwise_and_(DRAW_RANGE - 1)
    kept = uniform >= round(rate * DRAW_RANGE)
    del uniform  # which is four times as large as x in bf16
    return x * kept / (1 - rate)
