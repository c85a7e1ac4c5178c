"""The product with a frozen weight in FP8.

The weight has a scale for each output and the input one for each token. Both are applied after the product, where the
compiler fuses them into the next operation, so the product itself is the fastest kind, with no scales.
"""

from typing import Any

import torch
from torch import Tensor

from lorafit.kernels import choice

FP8 = torch.float8_e4m3fn


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return FP8 values, and the fp32 scale of each row."""
    largest = torch.finfo(FP8).max
    scale = x.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / largest
    return (x * scale.reciprocal()).clamp(-largest, largest).to(FP8), scale


def _product(x: Tensor, weight: Tensor, dtype: torch.dtype, kernel: str) -> Tensor:
    values, scale = quantize_rows(x)
    if kernel == choice.PLAIN:
        return values.to(dtype) @ weight.to(dtype).T * scale
    one = scale.new_ones(())
    return torch._scaled_mm(values, weight.T, one, one, out_dtype=dtype, use_fast_accum=True) * scale


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: Tensor, scale: Tensor, kernel: str) -> Tensor:
        ctx.save_for_backward(transposed, scale)
        ctx.kernel = kernel
        return (_product(x, weight, x.dtype, kernel) * scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        transposed, scale = ctx.saved_tensors
        return _product(grad * scale, transposed, grad.dtype, ctx.kernel).to(grad.dtype), None, None, None, None


def fp8_linear(x: Tensor, weight: Tensor, transposed: Tensor, scale: Tensor, kernel: str) -> Tensor:
    """weight: [out, in]; scale: [out]. The tensor cores read FP8 along one axis only, so backward needs a transpose."""
    return _Fp8Linear.apply(x, weight, transposed, scale, kernel)
