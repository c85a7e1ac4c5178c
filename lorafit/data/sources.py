"""From an entry of `data.train` or `data.eval` to its files and rows."""

import glob
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lorafit.config.data import Source
from lorafit.config.paths import FILE_NAME, HUB_ID
from lorafit.data.arrow import read_dataset_rows, read_parquet_rows
from lorafit.data.csv_file import read_csv_rows
from lorafit.data.json_file import read_json_rows
from lorafit.data.row import Row
from lorafit.errors import InputError

DATA_FILE = re.compile(r".*\.(?:(jsonl?|ndjson|csv|tsv)(?:\.gz)?|parquet)", re.IGNORECASE | re.DOTALL)
FORMATS = ".jsonl, .json, .csv or .tsv (any of them gzipped), or .parquet"
DEFAULT_SPLITS = {"train": ("train",), "eval": ("validation", "valid", "val", "eval", "dev", "test")}


@dataclass(frozen=True)
class Table:
    """One source's rows, not read yet."""

    name: str
    files: list[Path]  # everything that the rows depend on
    dataset: Any = None  # where `datasets` has opened them
    notes: tuple[str, ...] = ()
    split: str = ""  # of a data set; it may be a slice of the files' rows

    @cached_property
    def fingerprint(self) -> str:
        """Of the files' bytes, so it is the same wherever they lie and however they are read. Checkpoints keep it."""
        digest = hashlib.sha256(self.split.encode())
        for path in self.files:
            try:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"{path}: cannot be read: {error.strerror}") from None
        return digest.hexdigest()

    def rows(self, mapping: Mapping[str, str]) -> Iterator[Row]:
        if self.dataset is not None:
            yield from read_dataset_rows(self.name, self.dataset)
            return
        for file in self.files:
            suffix = Path(file.name.lower().removesuffix(".gz")).suffix
            if suffix == ".parquet":
                yield from read_parquet_rows(file)
            elif suffix in (".csv", ".tsv"):
                yield from read_csv_rows(file, mapping)
            else:
                yield from read_json_rows(file)


def open_table(source: Source, key: str) -> Table:
    """`key` is train or eval."""
    path = Path(source.path)
    if not path.exists() and HUB_ID.fullmatch(source.path) and not FILE_NAME.fullmatch(source.path):
        return _from_hub(source, key)
    if source.config or source.revision or (source.split and not path.is_dir()):
        raise InputError(f"data.{key}: config and revision are for a hub id, and split also for a folder; not {path}")
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _from_disk(source, key)
    if path.is_dir():
        return _from_folder(source, key)
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(source.path, recursive=True)))  # noqa: PTH207
    files = [match for match in matches if match.is_file() and DATA_FILE.fullmatch(match.name)]
    if not files:
        raise InputError(f"data.{key}: {path} names no file that ends in {FORMATS}")
    return Table(source.path, files)


def _from_folder(source: Source, key: str) -> Table:
    folder = Path(source.path)
    names = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if DATA_FILE.fullmatch(file.name)]
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    if not names:
        raise InputError(f"data.{key}: {folder} holds no file that ends in {FORMATS}")
    held_out = [_named_for(names, split) for split in DEFAULT_SPLITS["eval"] if _named_for(names, split)]
    chosen, notes = names, []
    if source.split:
        chosen = _named_for(names, source.split)
    elif held_out and _named_for(names, "train"):  # never train on a test file that lies beside the training file
        chosen = held_out[0] if key == "eval" else _named_for(names, "train")
        left = ", ".join(str(name) for name in names if name not in chosen)
        notes.append(f"{folder} holds several splits, so these were not read: {left}")
    if not chosen:
        raise InputError(f"data.{key}: no file in {folder} has the split {source.split} in its name")
    return Table(source.path, [folder / name for name in chosen], notes=tuple(notes))


def _named_for(names: list[Path], split: str) -> list[Path]:
    return [name for name in names if re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", str(name).lower())]


def _from_disk(source: Source, key: str) -> Table:
    import datasets

    try:
        loaded = datasets.load_from_disk(source.path, keep_in_memory=False)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"data.{key}: {source.path} is not a whole save_to_disk folder: {error}") from error
    if source.split and not isinstance(loaded, dict):
        raise InputError(f"data.{key}: {source.path} has no splits; remove split")
    return _from_dataset(loaded, source, key)


def _from_hub(source: Source, key: str) -> Table:
    import datasets
    from datasets.exceptions import DatasetsError

    try:
        loaded = datasets.load_dataset(
            source.path, source.config, split=source.split, revision=source.revision, keep_in_memory=False
        )
    except (OSError, ValueError, RuntimeError, DatasetsError) as error:
        raise InputError(
            f"data.{key}: {source.path} is not a file or folder, and did not load from the hub: {error}\n"
            f"A config and a split are given as data.{key}='{{path: {source.path}, config: NAME, split: NAME}}'"
        ) from error
    return _from_dataset(loaded, source, key)


def _from_dataset(loaded: Any, source: Source, key: str) -> Table:
    split = source.split
    if isinstance(loaded, dict):
        wanted = [split] if split else [*DEFAULT_SPLITS[key], *(loaded if len(loaded) == 1 else ())]
        split = next((name for name in wanted if name in loaded), None)
        if split is None:
            raise InputError(f"data.{key}: {source.path} has the splits {', '.join(loaded)}; name one as its split")
        loaded = loaded[split]
    name = f"{source.path} ({split})" if split else source.path
    return Table(name, [Path(file["filename"]) for file in loaded.cache_files], loaded, split=split or "")
