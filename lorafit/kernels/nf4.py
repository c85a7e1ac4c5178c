"""The product with a frozen weight in bitsandbytes' NF4, which is dequantised for each use and never kept."""

from typing import Any

import torch
from torch import Tensor

from lorafit.errors import InputError
from lorafit.kernels.compile import operator

BLOCK = 64  # values that share a scale


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes, two to a byte, and the fp32 scale of each block."""
    try:
        import bitsandbytes  # noqa: F401  (importing it registers its operators)
    except ModuleNotFoundError as error:
        raise InputError("model.quantize: nf4 needs bitsandbytes. Install lorafit with its qlora extra.") from error

    if weight.numel() % BLOCK:
        raise InputError(f"model.quantize: nf4 cannot split a {list(weight.shape)} weight into blocks of {BLOCK}.")
    packed, scales = torch.ops.bitsandbytes.quantize_4bit(weight.contiguous(), BLOCK, "nf4", torch.uint8)
    return packed.flatten(), scales


def dequantize(packed: Tensor, scales: Tensor, in_features: int, dtype: torch.dtype) -> Tensor:
    shape = [2 * len(packed) // in_features, in_features]
    return torch.ops.bitsandbytes.dequantize_4bit(packed[:, None], scales, BLOCK, "nf4", shape, dtype).view(shape)


def rounded(weight: Tensor) -> Tensor:
    """Round a matrix to the values that NF4 keeps."""
    return dequantize(*quantize(weight), weight.shape[1], torch.float32).to(weight.dtype)


class _Nf4Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(packed, scales)
        ctx.in_features = x.shape[1]
        return x @ dequantize(packed, scales, x.shape[1], x.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        packed, scales = ctx.saved_tensors
        return _backward_product(grad, packed, scales, ctx.in_features), None, None


# This is an operator, or the compiler would keep forward's dequantised weight in place of making it again.
@operator("nf4_backward")
def _backward_product(grad: Tensor, packed: Tensor, scales: Tensor, in_features: int) -> Tensor:
    return grad @ dequantize(packed, scales, in_features, grad.dtype)


@torch.library.register_fake(_backward_product)
def _(grad: Tensor, packed: Tensor, scales: Tensor, in_features: int) -> Tensor:
    return grad.new_empty(grad.shape[0], in_features)


def nf4_linear(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    return _Nf4Linear.apply(x, packed, scales)
