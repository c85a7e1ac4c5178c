"""The adapter that a run starts from."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from lorafit.adapters.peft import read_adapter
from lorafit.adapters.spec import AdapterSpec
from lorafit.config.engine import LoraConfig


def starting_adapter(lora: LoraConfig, spec: AdapterSpec, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of `lora.from_adapter`, or fresh ones. The Trainer sets fresh DoRA magnitudes."""
    if lora.from_adapter:
        return read_adapter(Path(lora.from_adapter), spec)
    return initial_adapter(spec, lora.init, seed)


def initial_adapter(spec: AdapterSpec, init: str, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yield a random A and a zero B for each site. Each depends on the seed and its name, not on the layout."""
    for module, site in spec.sites.items():
        if site.a_owner == module:
            yield site.a_name, _random_a(site.rank, site.projection.in_features, init, f"{seed}/{site.a_name}")
        yield site.b_name, torch.zeros(site.projection.out_features, site.rank, device="cpu")


def _random_a(rank: int, fan_in: int, init: str, key: str) -> Tensor:
    generator = torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]))
    a = torch.empty(rank, fan_in, dtype=torch.float32, device="cpu")
    if init == "xavier":
        return torch.nn.init.xavier_normal_(a, generator=generator)
    return torch.nn.init.kaiming_uniform_(a, a=math.sqrt(5), generator=generator)


def random_adapter(spec: AdapterSpec) -> Iterator[tuple[str, Tensor]]:
    """Yield an adapter that adds a few percent of its input's size to each output. Every rank gets the same."""
    generator = torch.Generator().manual_seed(0)
    sizes = {site.b_name: 0.1 / (site.scale * math.sqrt(site.rank)) for site in spec.sites.values()}
    for name, tensor in initial_adapter(spec, "kaiming", seed=0):
        yield name, tensor.normal_(std=sizes[name], generator=generator) if name in sizes else tensor
