"""Opens the entries of `data.train` and `data.eval`, and picks the reader for each of their files."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lorafit.config.data import DataConfig, Source
from lorafit.config.paths import DOCUMENT, FILE_NAME, HUB_ID, WORKBOOK
from lorafit.data.readers import listing
from lorafit.data.readers.documents import read_document
from lorafit.data.readers.listing import HELD_OUT, SPLIT_WORDS, is_held_out, is_readme, listed, split_of
from lorafit.data.readers.table import read_table_rows
from lorafit.data.readers.text import format_of, read_json_rows
from lorafit.data.row import Row, fold, leaves
from lorafit.errors import InputError
from lorafit.models.image import SUFFIXES

type Key = Literal["train", "eval"]

PYTHON_OBJECTS = ("lorafit", "python", "objects")  # the folder of the cache that holds rows which were given in Python


@dataclass(frozen=True)
class Table:
    """One source's rows, not read yet."""

    source: Source
    files: list[Path]  # everything that the rows depend on
    notes: list[str]
    dataset: Any = None  # set if `datasets` has opened the rows
    split: str = ""  # the data set's split, which may be a slice of the files' rows
    sheets: list[str] = field(default_factory=list)  # a workbook's sheets, if not all are meant

    @property
    def is_documents(self) -> bool:
        return self.dataset is None and bool(DOCUMENT.fullmatch(self.files[0].name))

    @property
    def name(self) -> str:
        return f"{self.source.path} ({self.split})" if self.split else self.source.path

    @cached_property
    def fingerprint(self) -> str:
        """Checkpoints keep this hash of the files' bytes. Moving the files does not change it, nor do settings."""
        digest = hashlib.sha256(self.split.encode())
        for path in self.files:
            try:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            except OSError as error:
                raise InputError(f"{path}: cannot be read: {error.strerror}") from None
        return digest.hexdigest()

    @property
    def is_from_hub(self) -> bool:
        return self.dataset is not None and not Path(self.source.path).is_dir()

    def image_folders(self, data: DataConfig) -> list[Path]:
        """Returns the folder that the relative paths of images start from: one for a data set, or each file's."""
        if self.dataset is not None:
            return [Path(data.image_folder or self.source.path)]
        own = (Path.cwd() if file.parent.parts[-3:] == PYTHON_OBJECTS else file.parent for file in self.files)
        return [Path(data.image_folder or folder) for folder in own]

    def rows(self, data: DataConfig, notes: list[str]) -> Iterator[Row]:
        """Warnings about a whole file are added to `notes` as it is read."""
        folders = self.image_folders(data)
        if self.dataset is not None:
            from lorafit.data.readers.arrow import read_dataset_rows

            yield from (row._replace(folder=folders[0]) for row in read_dataset_rows(self.name, self.dataset))
            return
        for file, folder in zip(self.files, folders, strict=True):
            rows = self._file_rows(file, data, notes)
            for row in map(_with_image_column, rows) if file.name.lower().startswith("metadata.") else rows:
                yield row._replace(folder=folder)

    def _file_rows(self, file: Path, data: DataConfig, notes: list[str]) -> Iterator[Row]:
        mapping = data.columns_of(self.source)
        if self.is_documents:
            return read_document(file, mapping)
        if format_of(file) == ".xlsx":
            from lorafit.data.readers.workbook import read_workbook_rows

            return read_workbook_rows(file, self.sheets, mapping, data, notes)
        if format_of(file) == ".parquet":
            from lorafit.data.readers.arrow import read_parquet_rows

            return read_parquet_rows(file)
        if format_of(file) in (".csv", ".tsv"):
            return read_table_rows(file, mapping, data, notes)
        return read_json_rows(file)


def _with_image_column(row: Row) -> Row:
    """An image folder's metadata names each row's images in `file_name` or `file_names`."""
    if not isinstance(row.fields, dict) or not row.fields.keys().isdisjoint(("image", "images")):
        return row
    for key in row.fields.keys() & {"file_name", "file_names", "image_file_name", "images_file_names"}:
        if any(Path(str(name)).suffix.lower() in SUFFIXES for name in leaves(row.fields[key])):
            return row._replace(fields={"images" if name == key else name: each for name, each in row.fields.items()})
    return row


def open_sources(data: DataConfig, key: Key) -> list[Table]:
    return [_open_table(source, key, data) for source in data.sources(key)]


def open_tables(data: DataConfig) -> dict[Key, list[Table]]:
    """Opens every source, and adds notes about rows that may be on the wrong side of the split."""
    train, held_out = open_sources(data, "train"), open_sources(data, "eval")
    for table in train:
        # One file, given alone, is what the user means whatever its name.
        if len(train) > 1 or table.files != [Path(table.source.path)]:
            _note_held_out_names(table, train)
        if table.is_documents and is_readme(Path(table.source.path)) and not all(each.is_documents for each in train):
            table.notes.append(f"{table.name} is trained on, as a document; to read only the rows, name their folder")
    for table in held_out:
        _check_apart(table, train)
    formats = {format_of(file) for table in train + held_out for file in table.files}
    if data.columns and all(table.is_documents for table in train + held_out):
        train[0].notes.append("data.columns has no effect, as documents have no columns")
    is_unused = data.csv_quoting != "auto" or (data.csv_verbatim and ".xlsx" not in formats)
    if is_unused and formats.isdisjoint({".csv", ".tsv"}):
        train[0].notes.append("data.csv_quoting and data.csv_verbatim have no effect, as no file is CSV or TSV")
    return {"train": train, "eval": held_out}


def _note_held_out_names(table: Table, train: list[Table]) -> None:
    if table.source.split:
        return
    if table.dataset is not None:
        names: list[Any] = [table.name] if is_held_out(table.split) else []
    else:
        folders = [file.absolute().parent for each in train if each.dataset is None for file in each.files]
        root = os.path.commonpath(folders)  # the folders above this say nothing of one file
        names = [name for file in table.files if is_held_out(name := file.absolute().relative_to(root))]
    if names:
        table.notes.append(f"these are named as held-out rows, but are trained on: {listed(names)}")


def _check_apart(table: Table, train: list[Table]) -> None:
    """A source with no held-out split may stand in with its train split, unless that is trained on."""
    # Slices of one split, such as train[:90%] and train[90%:], have the same files.
    trained = {file.resolve() for other in train if other.split == table.split for file in other.files}
    shared = [file for file in table.files if file.resolve() in trained]
    folder = Path(table.source.path)
    in_folder = [file.relative_to(folder) for file in table.files] if table.dataset is None and folder.is_dir() else []
    splits = {split_of(name) for name in in_folder} or {split_of(table.split)}
    fell_back = not table.source.split and splits == {"train"}
    if shared and fell_back:
        raise InputError(
            f"data.eval: {table.source.path} has only a train split, which data.train reads; "
            "hold some of it out with data.eval_fraction, in place of data.eval"
        )
    if fell_back:
        table.notes.append(f"{table.source.path} has no validation or test split, so its train split is read")


def _open_table(source: Source, key: Key, data: DataConfig) -> Table:
    path = Path(source.path)
    if not path.exists() and HUB_ID.fullmatch(source.path) and not FILE_NAME.fullmatch(source.path):
        return _from_hub(source, key)
    is_workbook = WORKBOOK.fullmatch(path.name) and path.is_file()
    if source.config or source.revision or (source.split and not (path.is_dir() or is_workbook)):
        raise InputError(
            f"data.{key}: config and revision are for a hub id, and split also for a folder or a workbook; not {path}"
        )
    if is_workbook:
        return _from_workbook(source, key)
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _from_disk(source, key)
    notes: list[str] = []
    if path.is_dir():
        files = listing.files_in_folder(source, key, notes)
    else:
        files = listing.files_matching(source.path, key, notes)
        if data.deduplicate_eval:
            files = listing.of_one_split(files, source.path, key, notes)
    if copies := listing.same_stems(files):
        notes.append(f"these may be the same rows in several formats, and all are read: {listed(copies)}")
    return Table(source, files, notes)


def _from_workbook(source: Source, key: Key) -> Table:
    """Treats the workbook's sheets as its splits."""
    from lorafit.data.readers.workbook import sheet_names

    path = Path(source.path)
    names = sheet_names(path)
    if source.split:
        if not (chosen := [name for name in names if fold(name) == fold(source.split)]):
            raise InputError(f"data.{key}: {path} has the sheets {listed(names)}; name one as its split")
    elif len(chosen := [name.name for name in listing.of_default_split(list(map(Path, names)), key)]) == len(names):
        return Table(source, [path], [])
    left = [] if source.split else [name for name in names if name not in chosen]
    notes = [f"{path} holds several splits, so these sheets were not read: {listed(left)}"] if left else []
    return Table(source, [path], notes, split=", ".join(chosen), sheets=chosen)


def _from_disk(source: Source, key: Key) -> Table:
    import datasets

    try:
        loaded = datasets.load_from_disk(source.path, keep_in_memory=False)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"data.{key}: {source.path} is not a whole save_to_disk folder: {error}") from error
    if source.split and not isinstance(loaded, dict):
        raise InputError(f"data.{key}: {source.path} has no splits; remove split")
    return _from_dataset(loaded, source, key)


def _from_hub(source: Source, key: Key) -> Table:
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


def _from_dataset(loaded: Any, source: Source, key: Key) -> Table:
    split, notes = source.split, []
    if isinstance(loaded, dict):
        usual = [word for name in (["train"] if key == "train" else HELD_OUT) for word in SPLIT_WORDS[name]]
        wanted = [split] if split else [*usual, *(loaded if len(loaded) == 1 else ())]
        split = next((name for name in wanted if name in loaded), None)
        if split is None:
            raise InputError(f"data.{key}: {source.path} has the splits {', '.join(loaded)}; name one as its split")
        others = [name for name in loaded if name != split and not is_held_out(name)]
        if others and key == "train" and not source.split:
            notes.append(f"{source.path} has other splits, which were not read: {listed(others)}")
        loaded = loaded[split]
    return Table(source, [Path(file["filename"]) for file in loaded.cache_files], notes, loaded, split or "")
