"""The grouped product with experts in four bits. A layer's are expanded for each use, and never kept."""

from typing import Any

import torch
from torch import Tensor

from lorafit.kernels import choice, mxfp4, nf4
from lorafit.kernels.grouped import grouped_linear
from lorafit.kernels.operators import operator

BLOCKS = {"mxfp4": mxfp4.BLOCK, "nf4": nf4.BLOCK}
NF4_VALUES = 2**26  # expanded in one call, as bitsandbytes counts them in 32 bits


def expand(packed: Tensor, scales: Tensor, form: str, dtype: torch.dtype) -> Tensor:
    """Expand [experts, out, in / 2] bytes, with a scale for each block, to [experts, out, in]."""
    shape = (*packed.shape[:2], 2 * packed.shape[2])
    if form == "mxfp4":
        kernel = choice.usable("mxfp4", packed.device, dtype)[0]
        return mxfp4.expand(packed.view(-1, mxfp4.BLOCK // 2), scales.flatten(), dtype, kernel).view(shape)
    out, step = packed.new_empty(shape, dtype=dtype), max(NF4_VALUES // (shape[1] * shape[2]), 1)
    for codes, factors, part in zip(packed.split(step), scales.split(step), out.split(step), strict=True):
        part.copy_(nf4.dequantize(codes.flatten(), factors.flatten(), shape[2], dtype).view_as(part))
    return out


# This is one operator, or the compiler would keep forward's expanded weights for backward.
@operator("quantized_grouped_product")
def quantized_grouped_linear(
    x: Tensor, packed: Tensor, scales: Tensor, ends: Tensor, form: str, kernel: str, transposed: bool
) -> Tensor:
    weights = expand(packed, scales, form, x.dtype)
    return grouped_linear(x, weights.mT if transposed else weights, ends, kernel)


@torch.library.register_fake(quantized_grouped_linear)
def _(x: Tensor, packed: Tensor, scales: Tensor, ends: Tensor, form: str, kernel: str, transposed: bool) -> Tensor:
    return x.new_empty(x.shape[0], 2 * packed.shape[2] if transposed else packed.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.form, ctx.kernel, ctx.transposed = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return quantized_grouped_linear(grad, *ctx.saved_tensors, ctx.form, ctx.kernel, not ctx.transposed), *[None] * 6


torch.library.register_autograd(quantized_grouped_linear, _differentiate, setup_context=_save)
