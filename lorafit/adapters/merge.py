"""Merges an adapter into the base's weights, with stochastic rounding.

A young adapter changes most weights by far less than the gap between two bf16 values, so rounding to the nearest
drops most of the update. Rounding up with a probability equal to the remainder keeps all of it on average. The noise
is the same on any device and for any shard of a tensor.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from hashlib import blake2b

import torch
from torch import Tensor

from lorafit.adapters.spec import AdapterSpec, Projection, Site, TableSite
from lorafit.errors import InputError
from lorafit.models.weights import Sliceable, Weights, expert_view, is_quantized, stack_name, with_own_tables

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of fp32's mantissa
MULTIPLIER = -0x61C8864F  # odd, and near 2**32 / the golden ratio; products wrap around in int32
LARGEST_BITS = 0x7FFF0000  # a NaN with a larger pattern would carry into the sign bit and become zero
ELEMENTS_AT_ONCE = 2**24  # 64 MiB of fp32 sums, and as much noise


def merged_tensors(
    base: Weights, spec: AdapterSpec, adapter: Mapping[str, Sliceable] | Weights
) -> Iterator[tuple[str, Tensor]]:
    """Yield the merged model a tensor at a time. An adapted weight keeps its type, but a quantised one gives bf16."""
    tensors = dict(adapter)
    pending = {f"{module}.weight": site for module, site in spec.sites.items()}
    root = next(iter(pending), "").partition(".")[0]  # which a checkpoint saved without its head leaves out
    stacks = defaultdict(list)
    for module in (module for module, site in spec.sites.items() if site.projection.is_expert):
        stacks[stack_name(module)].append(module)
    for name, stored in with_own_tables(base, spec.table_shapes, spec.unties):
        held_as = torch.bfloat16 if is_quantized(stored) else None
        if table := table_site(spec, name):
            yield name, merge_table(table, stored[:].to(dtype=held_as), tensors)
        elif site := pending.pop(name, None) or pending.pop(f"{root}.{name}", None):
            yield name, _merge_whole(stored[:].to(dtype=held_as), site, tensors, spec.dora)
        elif modules := stacks.get(name) or stacks.get(f"{root}.{name}"):
            stack = stored[:].to(dtype=held_as, copy=True)
            for site in (pending.pop(f"{module}.weight") for module in modules):
                weight = expert_view(stack, site.projection.module, site.projection.interleaved)
                weight.copy_(_merge_whole(weight, site, tensors, dora=False))
            yield name, stack
        else:
            yield name, stored[:]
    if pending:
        raise InputError(f"model.path: the base model has no {next(iter(pending))}, which the adapter changes.")


def table_site(spec: AdapterSpec, name: str) -> TableSite | None:
    """Find the site of the embedding or the head, if the checkpoint's tensor of this name is its matrix."""
    return next((site for site in spec.tables if name.endswith(".weight") and site.table.holds(name)), None)


@torch.no_grad()
def merge_table(site: TableSite, weight: Tensor, adapter: Mapping[str, Sliceable]) -> Tensor:
    """Return the base's `weight` as the adapter changes it, in the same type and on the same device."""
    table = site.table
    if weight.shape != (table.rows, table.hidden):
        expected = (table.stored_rows, table.hidden)
        raise InputError(f"model.path: {table.module} is {tuple(weight.shape)}, but the adapter's base had {expected}.")
    weight = adapter[site.saved_name][:].to(weight) if site.is_saved else weight
    tokens = list(site.tokens)
    rows = weight[tokens].float()
    if site.rank:
        a, b = (adapter[name][:].to(rows) for name in (site.a_name, site.b_name))
        as_linear = Site(Projection(table.module, table.hidden, table.rows), site.rank, site.scale, table.module)
        merged, rows = merge_block(as_linear, weight, a, b), rows.addmm(b[tokens], a, alpha=site.scale)
    else:
        merged = weight.clone()
    if tokens:
        merged[tokens] = (rows + adapter[site.rows_name][:].to(rows)).to(weight.dtype)
    return merged


@torch.no_grad()
def merge_block(
    site: Site, weight: Tensor, a: Tensor, b: Tensor, magnitude: Tensor | None = None, *, row: int = 0, column: int = 0
) -> Tensor:
    """Return `weight + site.scale * b @ a`, summed in fp32 and rounded stochastically to the weight's type.

    `weight` is the block of the site's whole weight that starts at (`row`, `column`). `a` has that block's columns,
    and `b` and DoRA's `magnitude` its rows. DoRA normalises whole rows, so its blocks must have every column.
    """
    if magnitude is not None and weight.shape[1] != site.projection.in_features:
        raise ValueError(f"DoRA needs whole rows of {site.projection.module}.")
    name, merged = f"{site.projection.module}.weight", weight.new_empty(weight.shape)
    a, b = (factor.to(weight.device, torch.float32) for factor in (a, b))
    step = max(ELEMENTS_AT_ONCE // weight.shape[1], 1)
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        exact = weight[rows].to(torch.float32, copy=True).contiguous().addmm_(b[rows], a, alpha=site.scale)
        if magnitude is not None:
            exact *= (magnitude[rows].to(exact) / exact.norm(dim=1))[:, None]
        merged[rows] = round_stochastically(exact, weight.dtype, name, row + first, column)
    return merged


def _merge_whole(weight: Tensor, site: Site, adapter: Mapping[str, Sliceable], dora: bool) -> Tensor:
    expected = (site.projection.out_features, site.projection.in_features)
    if weight.shape != expected:
        raise InputError(
            f"model.path: {site.projection.module} is {tuple(weight.shape)} in the base model, "
            f"but the adapter was trained on {expected}."
        )
    magnitude = adapter[site.magnitude_name][:] if dora else None
    return merge_block(site, weight, adapter[site.a_name][:], adapter[site.b_name][:], magnitude)


def round_stochastically(exact: Tensor, dtype: torch.dtype, name: str, row: int = 0, column: int = 0) -> Tensor:
    """`exact` is the fp32 block of the matrix `name` that starts at (`row`, `column`). It is overwritten."""
    if dtype not in DROPPED_BITS:
        return exact.to(dtype)
    dropped = DROPPED_BITS[dtype]
    seed = int.from_bytes(blake2b(name.encode(), digest_size=4).digest(), signed=True)
    rows = _index_hashes(row, exact.shape[0], 0, exact.device) ^ seed
    columns = _index_hashes(column, exact.shape[1], 1, exact.device)
    # Hashing rows and columns apart leaves one multiplication for each element, whose top bits are the noise.
    noise = (rows[:, None] ^ columns).mul_(MULTIPLIER).bitwise_right_shift_(32 - dropped).bitwise_and_(2**dropped - 1)
    exact.view(torch.int32).clamp_(max=LARGEST_BITS).add_(noise).bitwise_and_(-(2**dropped))
    return exact.to(dtype)


@lru_cache(maxsize=256)
def _index_hashes(start: int, count: int, axis: int, device: torch.device) -> Tensor:
    """Hash each index along an axis to an int32."""
    state = 2 * torch.arange(start, start + count, device=device) + axis
    for _ in range(3):
        state = (state ^ (state >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return (state - 2**31).int()
