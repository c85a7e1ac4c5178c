"""The adapter that a run starts from."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from lorafit.adapters.peft import read_adapter
from lorafit.adapters.peft_tables import rows_at
from lorafit.adapters.spec import AdapterSpec, TableSite
from lorafit.config.engine import LoraConfig, ModelConfig
from lorafit.models.files import model_folder
from lorafit.models.vocabulary import old_pieces
from lorafit.models.weights import GrownTensor, Sliceable, stored_table

type Tensors = Iterator[tuple[str, Tensor]]

ROW_NOISE = 0.002  # a tenth of what an embedding's values usually are


def starting_adapter(lora: LoraConfig, spec: AdapterSpec, seed: int, model: ModelConfig) -> Tensors:
    """Yield the tensors of `lora.from_adapter`, or fresh ones. The Trainer sets fresh DoRA magnitudes."""
    base = model_folder(model.path, model.revision) if spec.tables else None
    start = lora.from_adapter
    tensors = read_adapter(Path(start), spec, base) if start else initial_adapter(spec, lora.init, seed)
    owners = {site.rows_name: site for site in spec.tables if site.new_tokens and not site.rows_owner}
    for name, tensor in tensors:
        if (site := owners.get(name)) and base:
            _start_from_pieces(tensor, site, stored_table(base, site.table, spec.table_shapes), model)
        yield name, tensor


def _start_from_pieces(changes: Tensor, site: TableSite, frozen: Sliceable, model: ModelConfig) -> None:
    """Make each new token's row the mean of the rows that its text had before."""
    places = {token: place for place, token in enumerate(site.tokens)}
    for token, pieces in old_pieces(model, site.new_tokens, site.table.stored_rows).items():
        if pieces:
            changes[places[token]] = rows_at(frozen, pieces).mean(dim=0) - rows_at(frozen, [token])[0]


def on_more_rows(tensors: Tensors, spec: AdapterSpec) -> Tensors:
    """Extend a stored adapter's tensors, and their moments, to the rows of `spec`'s tables."""
    for name, tensor in tensors:
        for site in spec.tables:
            if name == site.saved_name:
                tensor = GrownTensor(tensor, site.table.rows)[:]
            elif name.startswith(site.b_name):
                tensor = torch.nn.functional.pad(tensor, (0, 0, 0, site.table.rows - len(tensor)))
        yield name, tensor


def initial_adapter(spec: AdapterSpec, init: str, seed: int) -> Tensors:
    """Yield a random A and a zero B for each site. Each depends on the seed and its name, not on the layout."""
    for module, site in spec.sites.items():
        if site.a_owner == module:
            yield site.a_name, _random_a(site.rank, site.projection.in_features, init, f"{seed}/{site.a_name}")
        yield site.b_name, torch.zeros(site.projection.out_features, site.rank, device="cpu")
    for each in spec.tables:
        if each.rank:
            kind = init if each.table.is_head else "normal"  # as PEFT starts an embedding's
            yield each.a_name, _random_a(each.rank, each.table.hidden, kind, f"{seed}/{each.a_name}")
            yield each.b_name, torch.zeros(each.table.rows, each.rank, device="cpu")
        if each.tokens and not each.rows_owner:
            yield each.rows_name, torch.zeros(len(each.tokens), each.table.hidden, device="cpu")


def _random_a(rank: int, fan_in: int, init: str, key: str) -> Tensor:
    generator = torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]))
    a = torch.empty(rank, fan_in, dtype=torch.float32, device="cpu")
    if init == "normal":
        return a.normal_(generator=generator)
    if init == "xavier":
        return torch.nn.init.xavier_normal_(a, generator=generator)
    return torch.nn.init.kaiming_uniform_(a, a=math.sqrt(5), generator=generator)


def random_adapter(spec: AdapterSpec) -> Tensors:
    """Yield an adapter that adds a few percent of its input's size to each output. Every rank gets the same."""
    generator = torch.Generator().manual_seed(0)
    sizes = {site.b_name: 0.1 / (site.scale * math.sqrt(site.rank)) for site in spec.sites.values()}
    for each in spec.tables:
        sizes[each.rows_name] = ROW_NOISE
        sizes[each.b_name] = (0.1 if each.table.is_head else ROW_NOISE) / (each.scale * math.sqrt(each.rank or 1))
    for name, tensor in initial_adapter(spec, "kaiming", seed=0):
        yield name, tensor.normal_(std=sizes[name], generator=generator) if name in sizes else tensor
