"""Grouped products in Triton. Each program finds its own expert, so the host never reads where the experts end."""

import triton
import triton.language as tl
from torch import Tensor


def product(x: Tensor, weights: Tensor, ends: Tensor, out: Tensor) -> None:
    """out[rows] = x[rows] @ weights[expert].T for each expert's rows. `x` and `out` are contiguous."""
    experts, outputs, inputs = weights.shape
    # Tiles of two-byte values; wider ones get half the depth, to fit the shared memory of any card.
    columns, depth = _tile(outputs, 128), _tile(inputs, 128 // x.element_size())
    is_large = columns == 128 and inputs > 64
    rows = 128 if is_large else 64
    row_tiles = triton.cdiv(len(x), rows) + experts  # at most: each expert's last tile may be part full
    _product[(row_tiles * triton.cdiv(outputs, columns),)](
        *(x, weights, ends, out, *weights.stride()),
        *(experts, triton.next_power_of_2(experts), outputs, inputs, rows, columns, depth),
        num_warps=8 if is_large else 4,
        num_stages=3,
    )


def weight_gradient(grad: Tensor, x: Tensor, ends: Tensor, out: Tensor) -> None:
    """out[expert] = grad[rows].T @ x[rows] for each expert's rows. All are contiguous."""
    experts, outputs, inputs = out.shape
    tall, wide = _tile(outputs, 128), _tile(inputs, 128)
    grid = (triton.cdiv(inputs, wide), triton.cdiv(outputs, tall), experts)
    _weight_gradient[grid](grad, x, ends, out, outputs, inputs, 128 // x.element_size(), tall, wide, num_stages=3)


def _tile(size: int, largest: int) -> int:
    return min(max(triton.next_power_of_2(size), 16), largest)  # tl.dot takes nothing under 16


@triton.jit
def _product(  # type: ignore[no-untyped-def]
    x,
    weights,
    ends,
    out,
    expert_stride,
    output_stride,
    input_stride,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    row_tile = tl.program_id(0) // tl.cdiv(OUTPUTS, COLUMNS)
    columns = tl.program_id(0) % tl.cdiv(OUTPUTS, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    slots = tl.arange(0, SLOTS)
    stops = tl.load(ends + slots, slots < EXPERTS, 0)
    starts = tl.load(ends + slots - 1, (slots > 0) & (slots < EXPERTS), 0)
    tiles = (stops - starts + ROWS - 1) // ROWS
    tiles_so_far = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_so_far <= row_tile).to(tl.int32), 0)
    if expert < EXPERTS:
        first = tl.sum(tl.where(slots == expert, starts + (row_tile - tiles_so_far + tiles) * ROWS, 0), 0)
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)
        is_row = rows[:, None] < tl.load(ends + expert)
        is_column = columns[None, :] < OUTPUTS
        weight = weights + expert.to(tl.int64) * expert_stride + columns[None, :] * output_stride
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            left = tl.load(x + rows[:, None] * INPUTS + inner[None, :], is_row & (inner[None, :] < INPUTS), 0.0)
            right = tl.load(weight + inner[:, None] * input_stride, is_column & (inner[:, None] < INPUTS), 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(out + rows[:, None] * OUTPUTS + columns[None, :], total.to(out.dtype.element_ty), is_row & is_column)


@triton.jit
def _weight_gradient(  # type: ignore[no-untyped-def]
    grad,
    x,
    ends,
    out,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
):
    expert = tl.program_id(2)
    inputs = (tl.program_id(0) * WIDE + tl.arange(0, WIDE))[None, :]
    outputs = (tl.program_id(1) * TALL + tl.arange(0, TALL))[:, None]
    stop = tl.load(ends + expert)
    total = tl.zeros((TALL, WIDE), tl.float32)
    for start in range(tl.load(ends + expert - 1, expert > 0, 0), stop, ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)
        left = tl.load(grad + rows[None, :] * OUTPUTS + outputs, (rows[None, :] < stop) & (outputs < OUTPUTS), 0.0)
        right = tl.load(x + rows[:, None] * INPUTS + inputs, (rows[:, None] < stop) & (inputs < INPUTS), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    place = out + expert.to(tl.int64) * (OUTPUTS * INPUTS) + outputs * INPUTS + inputs
    tl.store(place, total.to(out.dtype.element_ty), (outputs < OUTPUTS) & (inputs < INPUTS))
