"""MXFP4 expanded in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

BLOCKS = 128  # for each program


def expand(blocks: Tensor, scales: Tensor, out: Tensor) -> None:
    """All the tensors must be contiguous."""
    _expand[(triton.cdiv(len(scales), BLOCKS),)](blocks, scales, out, len(scales), BLOCKS)


@triton.jit
def _expand(blocks, scales, out, count, BLOCKS: tl.constexpr):  # type: ignore[no-untyped-def]
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    pair = tl.load(blocks + block * 16 + tl.arange(0, 16)[None, :], block < count, 0).to(tl.int32)
    code = tl.interleave(pair & 15, pair >> 4)
    # A code is a sign, two bits of exponent and one of mantissa; with exponent 0 it is subnormal.
    exponent, mantissa = (code >> 1) & 3, code & 1
    quarters = tl.where(exponent == 0, 2 * mantissa, (2 + mantissa) << exponent)
    scale = (tl.load(scales + block, block < count, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    value = tl.where(code > 7, -0.25, 0.25) * quarters.to(tl.float32) * scale
    tl.store(out + block * 32 + tl.arange(0, 32)[None, :], value.to(out.dtype.element_ty), block < count)
