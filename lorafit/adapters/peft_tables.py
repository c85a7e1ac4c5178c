"""An adapter's tensors for the embedding and the LM head, to and from PEFT's keys.

Outside PEFT's files both tables are [tokens, hidden], with `B` by token and `A` by feature, as for any weight. PEFT
holds the embedding's two factors transposed, each under the other's letter.
"""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafit.adapters.peft_config import (
    KEY_PREFIX,
    PICKLED_FILE,
    WEIGHTS_FILE,
    AdapterHeader,
    decoder_name,
    folds_rows,
    whole_tables,
)
from lorafit.adapters.spec import AdapterSpec, TableSite
from lorafit.adapters.tables import ROWS, TableKeys
from lorafit.errors import InputError
from lorafit.models.storage import Table
from lorafit.models.weights import GrownTensor, Sliceable, stored_table, stored_tensors

ROWS_AT_ONCE = 8192


def adapter_tensors(folder: Path) -> Mapping[str, Sliceable]:
    """Open an adapter's tensors under PEFT's keys. A pickled file is read as tensors alone, so it runs no code."""
    if (folder / WEIGHTS_FILE).is_file() or not (file := folder / PICKLED_FILE).is_file():
        return stored_tensors([folder / WEIGHTS_FILE])
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(f"{file} is damaged, or holds more than tensors ({type(error).__name__})") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{file} should hold tensors by name, as PEFT saves them")
    return {str(name): tensor.detach() for name, tensor in tensors.items()}


def by_decoder_name(folder: Path) -> dict[str, Sliceable]:
    return {decoder_name(key.removeprefix(KEY_PREFIX)): tensor for key, tensor in adapter_tensors(folder).items()}


def as_one_lora(site: TableSite, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return an A and a B that hold the trained rows too: k rows are exactly k more ranks, with a one-hot B."""
    a, b = torch.zeros(0, site.table.hidden), torch.zeros(site.table.rows, 0)
    if site.rank:
        a, b = tensors[site.a_name], tensors[site.b_name]
    if not site.tokens:
        return a, b
    one_hot = torch.zeros(site.table.rows, len(site.tokens))
    one_hot[site.tokens, range(len(site.tokens))] = 1 / site.scale
    return torch.cat([a, tensors[site.rows_name]]), torch.cat([b, one_hot], dim=1)


def table_tensors(spec: AdapterSpec, tensors: Mapping[str, Tensor], base: Path | None) -> Iterator[tuple[str, Tensor]]:
    """Yield the tables' tensors under PEFT's keys. The `base` is read only for what is not a plain LoRA."""
    is_folded, wholes = folds_rows(spec), whole_tables(spec)

    def frozen(site: TableSite) -> Sliceable:
        assert base is not None
        return tensors[site.saved_name] if site.is_saved else stored_table(base, site.table, spec.table_shapes)

    for site in spec.tables:
        module, whole = site.table.module, "weight"
        if site.rank or (is_folded and site.tokens):
            (a, b), whole = as_one_lora(site, tensors), "base_layer.weight"
            factors = {"lora_A.weight": a, "lora_B.weight": b}
            factors = factors if site.table.is_head else {"lora_embedding_A": b.T, "lora_embedding_B": a.T}
            yield from ((f"{module}.{name}", factor.contiguous()) for name, factor in factors.items())
        elif site.tokens:
            whole = "token_adapter.base_layer.weight"
            if not site.rows_owner:
                yield f"{module}.{ROWS}", rows_at(frozen(site), site.tokens) + tensors[site.rows_name]
        if site in wholes:
            yield f"{module}.{whole}", frozen(site)[:].clone()


def read_tables(
    header: AdapterHeader, stored: Mapping[str, Sliceable], spec: AdapterSpec, base: Path | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tables' tensors under the names of `spec`. A token that the file lacks gets no change."""
    for site in spec.tables:
        table, keys = site.table, TableKeys.of(header, site.table, spec.table_shapes)
        saved = GrownTensor(stored[keys.whole], table.rows) if site.is_saved and keys.whole else None
        rows = torch.zeros(0, table.hidden)
        if keys.a and keys.b:
            a, b = (stored[key][:].float() if table.is_head else stored[key][:].float().T for key in (keys.a, keys.b))
            rows = a[site.rank :]
            if site.rank:
                yield site.a_name, a[: site.rank].contiguous()
                yield site.b_name, F.pad(b[:, : site.rank], (0, 0, 0, table.rows - len(b))).contiguous()
        if keys.rows and not site.rows_owner:
            assert base is not None
            frozen = saved or stored_table(base, table, spec.table_shapes)
            rows = stored[keys.rows][:].float() - rows_at(frozen, keys.tokens)
        if site.tokens and not site.rows_owner:
            yield site.rows_name, F.pad(rows, (0, 0, 0, len(site.tokens) - len(rows))).contiguous()
        if saved:
            yield site.saved_name, saved[:]


def is_stored_table(header: AdapterHeader, key: str, base: Path, table: Table, tables: Sequence[Table]) -> bool:
    """Whether the adapter's whole matrix is the base's, as far as it goes, in either one's precision."""
    own, bases = by_decoder_name(header.folder)[key], stored_table(base, table, tables)
    for start in range(0, own.shape[0], ROWS_AT_ONCE):
        rows = slice(start, min(start + ROWS_AT_ONCE, own.shape[0]))
        if not torch.equal(theirs := own[rows], bases[rows].to(theirs.dtype)):
            return False
    return True


def rows_at(table: Sliceable, tokens: Sequence[int]) -> Tensor:
    """Read these rows in fp32. A tensor on disk takes only slices."""
    return torch.cat([table[token : token + 1] for token in tokens]).float()
