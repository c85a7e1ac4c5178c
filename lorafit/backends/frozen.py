"""The forms in which a linear layer keeps its part of a frozen weight.

Each is filled a few rows at a time as the base loads, from the `columns` of the whole weight that it names.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lorafit.backends.sharding import length
from lorafit.kernels import choice, fp8, nf4
from lorafit.kernels.lora import with_spare


class PlainWeight(nn.Module):
    def __init__(self, rows: int, columns: slice, rank: int, dtype: torch.dtype, device: torch.device):
        super().__init__()
        self.out_features, self.in_features, self.columns = rows, length(columns), columns
        self.stored = nn.Buffer(torch.zeros(with_spare(rows, self.in_features, rank), dtype=dtype, device=device))
        self.spare = sum(self.stored.shape) - rows - self.in_features

    def load(self, rows: slice, values: Tensor) -> None:
        self.dense()[rows] = values

    def dense(self) -> Tensor:
        return self.stored[: self.out_features, : self.in_features]

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.dense().T


class Fp8Weight(nn.Module):
    def __init__(self, out_features: int, columns: slice, dtype: torch.dtype, device: torch.device):
        super().__init__()
        self.columns, self.dtype, in_features = columns, dtype, length(columns)
        self.kernel = choice.usable("fp8", device, dtype, math.gcd(out_features, in_features))[0]
        self.values = nn.Buffer(torch.empty(out_features, in_features, dtype=fp8.FP8, device=device))
        self.transposed = nn.Buffer(torch.empty(in_features, out_features, dtype=fp8.FP8, device=device))
        self.scales = nn.Buffer(torch.empty(out_features, device=device))

    def load(self, rows: slice, values: Tensor) -> None:
        quantized, scales = fp8.quantize_rows(values.to(self.values.device))
        self.values[rows], self.transposed[:, rows], self.scales[rows] = quantized, quantized.T, scales[:, 0]

    def dense(self) -> Tensor:
        return (self.values.float() * self.scales[:, None]).to(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return fp8.fp8_linear(x, self.values, self.transposed, self.scales, self.kernel)


class Nf4Weight(nn.Module):
    """It keeps the whole of each block that its columns touch, so a weight is rounded alike at every layout."""

    def __init__(self, rows: int, columns: slice, whole: int, dtype: torch.dtype, device: torch.device):
        super().__init__()
        block = whole if whole % nf4.BLOCK else nf4.BLOCK  # blocks that run on into the next row need whole rows
        self.columns = slice(columns.start - columns.start % block, columns.stop + -columns.stop % block)
        self.in_features, self.dtype = length(self.columns), dtype
        self.used = slice(columns.start - self.columns.start, columns.stop - self.columns.start)
        self.packed = nn.Buffer(torch.empty(rows * self.in_features // 2, dtype=torch.uint8, device=device))
        self.scales = nn.Buffer(torch.empty(rows * self.in_features // nf4.BLOCK, device=device))

    def load(self, rows: slice, values: Tensor) -> None:
        start, end = rows.start * self.in_features, rows.stop * self.in_features
        packed, scales = nf4.quantize(values.to(self.packed.device, self.dtype))
        self.packed[start // 2 : end // 2], self.scales[start // nf4.BLOCK : end // nf4.BLOCK] = packed, scales

    def dense(self) -> Tensor:
        return nf4.dequantize(self.packed, self.scales, self.in_features, self.dtype)[:, self.used]

    def forward(self, x: Tensor) -> Tensor:
        if length(self.used) < self.in_features:
            x = F.pad(x, (self.used.start, self.in_features - self.used.stop))
        return nf4.nf4_linear(x, self.packed, self.scales)


type FrozenWeight = PlainWeight | Fp8Weight | Nf4Weight


def frozen_weight(
    rows: int, columns: slice, whole: int, rank: int, quantize: str | None, dtype: torch.dtype, device: torch.device
) -> FrozenWeight:
    """`columns` are this rank's, of a weight that has `whole` of them. `rank` is of the A's to leave room for."""
    if quantize == "nf4":
        return Nf4Weight(rows, columns, whole, dtype, device)
    return Fp8Weight(rows, columns, dtype, device) if quantize else PlainWeight(rows, columns, rank, dtype, device)
