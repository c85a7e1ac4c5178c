"""A checkpoint's tensors, read only as far as they are sliced, so that a rank reads only its own part."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lorafit.errors import InputError
from lorafit.models.files import read_json, weight_files
from lorafit.models.storage import INTERLEAVED_FAMILIES, STACKED_FAMILIES, Table, quantization_problem

SCALE_SUFFIX = "_scale_inv"
MXFP4_BLOCKS, MXFP4_SCALES = "_blocks", "_scales"
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits; the fourth is the sign
MEAN_OF_ROWS = 1024

STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
STACK_OF = {leaf: stack for stack, leaves in STACKS.items() for leaf in leaves}
HALF_OF = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


class Sliceable(Protocol):
    """A tensor, or one on disk. What a slice returns may be shared: copy it before changing it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any) -> Tensor: ...


type Weights = Iterable[tuple[str, Sliceable]]


@dataclass(frozen=True)
class StoredTensor:
    file: Any  # an open safetensors file
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file.get_slice(self.name).get_shape())

    def __getitem__(self, index: Any) -> Tensor:
        return self.file.get_slice(self.name)[index] if self.shape else self.file.get_tensor(self.name)


@dataclass(frozen=True)
class BlockScaledTensor:
    """An FP8 matrix with a scale for each block. Its slices are fp32."""

    values: StoredTensor
    scales: StoredTensor
    block: tuple[int, int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Tensor:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        row_blocks = torch.arange(self.shape[0])[rows] // self.block[0]
        column_blocks = torch.arange(self.shape[1])[columns] // self.block[1]
        return self.values[rows, columns].float() * self.scales[:].float()[row_blocks][:, column_blocks]


@dataclass(frozen=True)
class Mxfp4Tensor:
    """gpt-oss's experts, as the [experts, in, out] that they expand to. Its slices are bf16, which holds them exactly.

    `blocks` is [experts, out, in / 32, 16], two codes to a byte. `scales` has each block's power of two, plus 127.
    """

    blocks: StoredTensor
    scales: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        experts, fan_out, groups, size = self.blocks.shape
        return experts, 2 * groups * size, fan_out

    def __getitem__(self, index: Any) -> Tensor:
        indexes: tuple[Any, ...] = index if isinstance(index, tuple) else (index,)
        first, *rest = indexes
        if isinstance(first, int):
            return self._expert(first)[tuple(rest)]
        return torch.stack([self._expert(expert)[tuple(rest)] for expert in range(self.shape[0])[first]])

    def _expert(self, expert: int) -> Tensor:
        magnitudes, blocks = torch.tensor(FP4_MAGNITUDES), self.blocks[expert]
        codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(-2).int()
        values = torch.cat([magnitudes, -magnitudes])[codes] * torch.exp2(self.scales[expert] - 127.0)[..., None]
        return values.flatten(1).bfloat16().T


@dataclass(frozen=True)
class GrownTensor:
    """An embedding or an LM head with more rows. Each new one is the mean of the last, which are spare or rare tokens'.

    A mean row's logit is the mean of theirs, so a model all but never writes a token that it was not trained to.
    """

    stored: Sliceable
    rows: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, *self.stored.shape[1:]

    def __getitem__(self, index: Any) -> Tensor:
        rows, *rest = index if isinstance(index, tuple) else (index,)
        (start, stop, _), held = rows.indices(self.rows), self.stored.shape[0]
        if stop <= held:
            return self.stored[start:stop, *rest]
        last = self.stored[max(held - MEAN_OF_ROWS, 0) : held]
        added = last.double().mean(dim=0).to(last.dtype).expand(stop - max(start, held), *last.shape[1:])
        return torch.cat([self.stored[start:held] if start < held else last[:0], added])[:, *rest]


def with_grown_tables(weights: Weights, tables: Sequence[Table]) -> Iterator[tuple[str, Sliceable]]:
    for name, tensor in weights:
        table = next((each for each in tables if each.is_grown and each.holds(name)), None)
        yield name, GrownTensor(tensor, table.rows) if table and tensor.shape[0] == table.stored_rows else tensor


def with_own_tables(weights: Weights, tables: Sequence[Table], unties: bool) -> Iterator[tuple[str, Sliceable]]:
    """Grow the tables. With `unties`, a tied checkpoint's one matrix comes under the names of both."""
    stored = dict(with_grown_tables(weights, tables))
    matrices = [name for name in stored if name.endswith(".weight")] if unties else []
    missing = [table for table in tables if unties and not any(map(table.holds, matrices))]
    for name, tensor in stored.items():
        yield name, tensor
        if missing and name.endswith(".weight") and any(table.holds(name) for table in tables):
            yield f"{missing[0].module}.weight", tensor


def stored_table(folder: Path, table: Table, tables: Sequence[Table]) -> Sliceable:
    """Open the base's matrix of this table, with all of its rows. A tied checkpoint holds it under either name."""
    stored = {name: tensor for name, tensor in base_tensors(folder) if name.endswith(".weight")}
    holders = tables if table.is_tied else [table]
    if (name := next((name for each in holders for name in stored if each.holds(name)), None)) is None:
        raise InputError(f"model.path: the checkpoint has no {table.module}.weight.")
    return GrownTensor(stored[name], table.rows)


def is_quantized(tensor: Sliceable) -> bool:
    return isinstance(tensor, BlockScaledTensor | Mxfp4Tensor)


def stored_tensors(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """Open every tensor in these safetensors files, file by file."""
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        try:
            file = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is damaged or incomplete: {error}") from error
        tensors |= {name: StoredTensor(file, name) for name in file.offset_keys()}
    return tensors


def base_tensors(folder: Path) -> Iterator[tuple[str, Sliceable]]:
    """The model's weights under their names in the checkpoint. Quantised ones are expanded as they are read."""
    config = read_json(folder / "config.json")
    if problem := quantization_problem(config):
        raise InputError(problem)
    quantization = config.get("quantization_config") or {}
    stored, method = stored_tensors(weight_files(folder)), quantization.get("quant_method")
    scale_suffix = {"fp8": SCALE_SUFFIX, "mxfp4": MXFP4_SCALES}.get(str(method), ())
    for name, tensor in stored.items():  # a tensor's scales may be in another file
        if method == "fp8" and name + SCALE_SUFFIX in stored:
            yield name, BlockScaledTensor(tensor, stored[name + SCALE_SUFFIX], tuple(quantization["weight_block_size"]))
        elif method == "mxfp4" and name.endswith(MXFP4_BLOCKS):
            name = name.removesuffix(MXFP4_BLOCKS)
            if name + MXFP4_SCALES not in stored:
                raise InputError(f"model.path: the checkpoint has no {name}{MXFP4_SCALES}.")
            yield name, Mxfp4Tensor(tensor, stored[name + MXFP4_SCALES])
        elif not name.endswith(scale_suffix):
            yield name, tensor


def save_tensors(tensors: dict[str, Tensor], file: Path, metadata: dict[str, str]) -> None:
    """The same tensors give the same bytes. safetensors itself writes the metadata in another order each time."""
    save_file(tensors, file, metadata)
    with file.open("r+b") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(length)) | {"__metadata__": metadata}
        opened.seek(8)
        opened.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))


def in_buckets(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Group the tensors into buckets of at most `most_bytes`. A larger tensor goes alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > most_bytes:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def stack_name(module: str) -> str:
    """Name the stacked tensor that would hold `<block>.<expert>.<leaf>`."""
    block, _, leaf = module.rsplit(".", 2)
    return f"{block}.{STACK_OF.get(leaf, leaf)}"


def own_rows(rows: Tensor, leaf: str, interleaved: bool) -> Tensor:
    """A view of gate's or up's rows among those of both. Down's rows are all its own."""
    if (half := HALF_OF.get(leaf)) is None:
        return rows
    return rows[half::2] if interleaved else rows.chunk(2)[half]


def expert_view(stack: Tensor, module: str, interleaved: bool) -> Tensor:
    """A view of the module's weight, as [out, in]."""
    _, expert, leaf = module.rsplit(".", 2)
    return own_rows(stack[int(expert)].t() if interleaved else stack[int(expert)], leaf, interleaved)


@dataclass(frozen=True)
class ExpertTensor:
    """A projection's weight as [out, in], or its bias. A slice reads that expert alone."""

    stack: Sliceable
    expert: int
    leaf: str
    interleaved: bool

    @property
    def shape(self) -> tuple[int, ...]:
        rows, *columns = self.stack.shape[:0:-1] if self.interleaved else self.stack.shape[1:]
        return rows // 2 if self.leaf in HALF_OF else rows, *columns

    def __getitem__(self, index: Any) -> Tensor:
        whole = self.stack[self.expert]
        return own_rows(whole.t() if self.interleaved else whole, self.leaf, self.interleaved)[index]


def by_expert(stored: Mapping[str, Sliceable], family: str) -> dict[str, Sliceable]:
    """Return the tensors, with `<block>.experts.<n>.gate_proj.weight` and its like in place of stacked experts."""
    tensors: dict[str, Sliceable] = {}
    for name, tensor in stored.items():
        block, _, stack = name.removesuffix("_bias").rpartition(".")
        if not (family in STACKED_FAMILIES and block.endswith(".experts") and stack in STACKS):
            tensors[name] = tensor
            continue
        kind, interleaved = "bias" if name.endswith("_bias") else "weight", family in INTERLEAVED_FAMILIES
        for expert in range(tensor.shape[0]):
            for leaf in STACKS[stack]:
                tensors[f"{block}.{expert}.{leaf}.{kind}"] = ExpertTensor(tensor, expert, leaf, interleaved)
    return tensors
