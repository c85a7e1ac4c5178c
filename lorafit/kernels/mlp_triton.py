"""SwiGLU's backward pass in Triton. A program takes a few columns of one split of the tokens."""

import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS, STAGES = 32, 64, 4  # the fastest of nine tilings on an H100


def swiglu_backward(*inputs: Tensor, grad_gate_up: Tensor, B_parts: Tensor, A_parts: Tensor) -> None:
    """`inputs` are the activation's gradient, gate_up, the first product's `low` and the gradient of the second's."""
    grad, _, low, grad_low = inputs
    (tokens, width), splits = grad.shape, len(B_parts)
    _backward[(triton.cdiv(width, COLUMNS), splits)](
        *(*inputs, grad_gate_up, B_parts, A_parts, tokens, triton.cdiv(tokens, splits * ROWS) * ROWS),
        *(width, B_parts.shape[2], low.shape[1], A_parts.shape[1], grad_low.shape[1], ROWS, COLUMNS, STAGES),
        num_stages=STAGES,
    )


@triton.jit(do_not_specialize=["tokens"])
def _backward(  # type: ignore[no-untyped-def]
    grad_active,
    gate_up,
    low,
    grad_low,
    grad_gate_up,
    B_parts,
    A_parts,
    tokens,
    span,
    WIDTH: tl.constexpr,
    RANK1: tl.constexpr,
    LOW_WIDTH: tl.constexpr,
    RANK2: tl.constexpr,
    GRAD_LOW_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    columns, split = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    ranks1, ranks2 = tl.arange(0, RANK1)[None, :], tl.arange(0, RANK2)[None, :]
    gate_sum, up_sum = tl.zeros((COLUMNS, RANK1), tl.float32), tl.zeros((COLUMNS, RANK1), tl.float32)
    A_sum = tl.zeros((COLUMNS, RANK2), tl.float32)
    dtype = grad_gate_up.dtype.element_ty
    for start in tl.range(split * span, tl.minimum(split * span + span, tokens), ROWS, num_stages=STAGES):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside, at = (rows < tokens) & (columns[None, :] < WIDTH), rows * (2 * WIDTH) + columns[None, :]
        gate = tl.load(gate_up + at, inside, 0.0).to(tl.float32)
        up = tl.load(gate_up + at + WIDTH, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_active + rows * WIDTH + columns[None, :], inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        grad_gate, grad_up = (grad * up * (sigmoid + silu * (1 - sigmoid))).to(dtype), (grad * silu).to(dtype)
        tl.store(grad_gate_up + at, grad_gate, inside)
        tl.store(grad_gate_up + at + WIDTH, grad_up, inside)
        first = tl.load(low + rows * LOW_WIDTH + ranks1, (rows < tokens) & (ranks1 < LOW_WIDTH), 0.0)
        gate_sum = tl.dot(tl.trans(grad_gate), first, gate_sum, input_precision="ieee")
        up_sum = tl.dot(tl.trans(grad_up), first, up_sum, input_precision="ieee")
        second = tl.load(grad_low + rows * GRAD_LOW_WIDTH + ranks2, (rows < tokens) & (ranks2 < GRAD_LOW_WIDTH), 0.0)
        A_sum = tl.dot(tl.trans((silu * up).to(dtype)), second, A_sum, input_precision="ieee")
    tall = columns[:, None]
    tl.store(B_parts + (split * 2 * WIDTH + tall) * RANK1 + ranks1, gate_sum, tall < WIDTH)
    tl.store(B_parts + (split * 2 * WIDTH + WIDTH + tall) * RANK1 + ranks1, up_sum, tall < WIDTH)
    tl.store(A_parts + (split * RANK2 + ranks2) * WIDTH + tall, A_sum, tall < WIDTH)
