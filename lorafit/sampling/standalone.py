"""Loads a base model in this process for `chat` and `eval`, quantised as it was in training."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorafit.adapters.spec import Projection
from lorafit.backends.build import nf4_projections
from lorafit.backends.frozen import Nf4Weight
from lorafit.config.engine import ModelConfig
from lorafit.errors import InputError
from lorafit.kernels import nf4
from lorafit.models.weights import base_tensors
from lorafit.plan.gpus import GIB
from lorafit.sampling.transformers_model import TransformersModel

NF4_BYTES = 0.5 + 4 / nf4.BLOCK
USABLE = 0.9  # the share of memory that weights may take; the rest is for the adapter and the KV cache


class Nf4Linear(Nf4Weight):
    """The trainer's frozen weight, in the place of an nn.Linear. It is quantised on `device`."""

    def __init__(self, layer: Any, device: torch.device) -> None:
        rows, columns = layer.weight.shape
        super().__init__(rows, slice(0, columns), columns, layer.weight.dtype, device)
        self.load(slice(0, rows), layer.weight)
        self.bias = layer.bias

    @property
    def weight(self) -> Tensor:
        return self.dense()

    def forward(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)


def load_standalone(model: ModelConfig, folder: Path) -> TransformersModel:
    gpus = [USABLE * torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())]
    has_bf16 = bool(gpus) and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = getattr(torch, model.dtype if model.dtype != "auto" else "bfloat16" if has_bf16 else "float32")
    quantized = nf4_projections(model, folder)
    size = _size(folder, dtype, quantized)
    room = sum(gpus) or USABLE * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > room:
        advice = " model.dtype=bfloat16 halves that." if dtype == torch.float32 else ""
        raise InputError(
            f"{model.path} takes {size / GIB:.1f} GiB, and there is room for {room / GIB:.1f} "
            f"{'on the GPUs' if gpus else 'in memory'}.{advice}"
        )
    loaded, device = TransformersModel(folder, dtype, model.trust_remote_code), torch.device("cuda" if gpus else "cpu")
    for projection in quantized:
        if projection.is_expert:  # transformers runs a layer's experts from one plain tensor
            weight = loaded.weight(projection)
            weight.copy_(nf4.rounded(weight.to(device)))
        else:
            name = loaded.layer_name(projection)
            loaded.module.set_submodule(name, Nf4Linear(loaded.module.get_submodule(name), device).cpu())
    if gpus and size > gpus[0]:
        _spread(loaded.module, gpus)
    else:
        loaded.module.to(device)
    return loaded


def _size(folder: Path, dtype: torch.dtype, quantized: list[Projection]) -> float:
    values = sum(math.prod(tensor.shape) for _, tensor in base_tensors(folder))
    packed = sum(each.in_features * each.out_features for each in quantized if not each.is_expert)
    return (values - packed) * dtype.itemsize + packed * NF4_BYTES


def _spread(module: Any, room: list[float]) -> None:
    """Fills each GPU in turn with whole layers."""
    from accelerate import dispatch_model, infer_auto_device_map

    limits = {index: int(size) for index, size in enumerate(room)}
    places = infer_auto_device_map(module, limits, list(module._no_split_modules or ()))
    if "disk" in places.values():
        raise InputError("The model's layers do not fit on this machine's GPUs. Serve the adapter with vLLM.")
    dispatch_model(module, places)
