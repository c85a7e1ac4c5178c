"""The forms in which a linear layer keeps its part of a frozen weight.

Each is filled a few rows at a time as the base loads, from the `columns` of the whole weight that it names.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lorafit.backends.sharding import length
from lorafit.kernels import choice, fp8, nf4
from lorafit.kernels.experts import BLOCKS, expand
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


def whole_blocks(columns: slice, whole: int, block: int) -> slice:
    block = whole if whole % block else block  # blocks that run on into the next row need whole rows
    return slice(columns.start - columns.start % block, columns.stop + -columns.stop % block)


class Nf4Weight(nn.Module):
    """A rank keeps the whole of each block that its columns touch, so every layout rounds a weight alike."""

    def __init__(self, rows: int, columns: slice, whole: int, dtype: torch.dtype, device: torch.device):
        super().__init__()
        self.columns = whole_blocks(columns, whole, nf4.BLOCK)
        self.in_features, self.dtype = length(self.columns), dtype
        self.used = slice(columns.start - self.columns.start, columns.stop - self.columns.start)
        self.packed = nn.Buffer(torch.empty(rows * self.in_features // 2, dtype=torch.uint8, device=device))
        self.scales = nn.Buffer(torch.empty(rows * self.in_features // nf4.BLOCK, device=device))

    def load(self, rows: slice, values: Tensor) -> None:
        start, end = rows.start * self.in_features, rows.stop * self.in_features
        packed, scales = nf4.quantize(values.to(self.packed.device, self.dtype))
        self.packed[start // 2 : end // 2], self.scales[start // nf4.BLOCK : end // nf4.BLOCK] = packed, scales

    def dense(self) -> Tensor:
        return nf4.dequantize(self._bytes(), self.scales, self.in_features, self.dtype)[:, self.used]

    def forward(self, x: Tensor) -> Tensor:
        if length(self.used) < self.in_features:
            x = F.pad(x, (self.used.start, self.in_features - self.used.stop))
        return nf4.nf4_linear(x, self._bytes(), self.scales)

    def _bytes(self) -> Tensor:
        """fsdp2 stores the packed bytes as bf16, as it shards only floating types."""
        return self.packed if self.packed.dtype == torch.uint8 else self.packed.view(torch.uint8)


class QuantizedExperts(nn.Module):
    """One weight of each of this rank's experts, in `mxfp4` or `nf4`. Like Nf4Weight, it keeps whole blocks."""

    def __init__(
        self, form: str, experts: int, rows: int, columns: slice, whole: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        block = BLOCKS[form]
        self.form, self.dtype, self.columns = form, dtype, whole_blocks(columns, whole, block)
        self.margins = columns.start - self.columns.start, self.columns.stop - columns.stop
        width = length(self.columns)
        self.packed = nn.Buffer(torch.empty(experts, rows, width // 2, dtype=torch.uint8, device=device))
        kind = torch.uint8 if form == "mxfp4" else torch.float32
        self.scales = nn.Buffer(torch.empty(experts, rows * width // block, dtype=kind, device=device))

    def load_nf4(self, expert: int, rows: slice, values: Tensor) -> None:
        packed, scales = nf4.quantize(values.to(self.packed.device, self.dtype))
        start = rows.start * length(self.columns) // nf4.BLOCK
        self.packed[expert, rows] = packed.view(len(values), -1)
        self.scales[expert, start : start + len(scales)] = scales

    def dense(self) -> Tensor:
        weights = expand(self.packed, self.scales, self.form, self.dtype)
        return weights[..., self.margins[0] : weights.shape[2] - self.margins[1]]

    def padded(self, x: Tensor) -> Tensor:
        return F.pad(x, self.margins) if any(self.margins) else x


type FrozenWeight = PlainWeight | Fp8Weight | Nf4Weight


def frozen_weight(
    rows: int, columns: slice, whole: int, rank: int, quantize: str | None, dtype: torch.dtype, device: torch.device
) -> FrozenWeight:
    """This rank holds `columns` of the weight's `whole`. A plain weight gets spare room for A's of this `rank`."""
    if quantize == "nf4":
        return Nf4Weight(rows, columns, whole, dtype, device)
    return Fp8Weight(rows, columns, dtype, device) if quantize else PlainWeight(rows, columns, rank, dtype, device)
