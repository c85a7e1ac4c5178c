"""Which files a folder or a glob stands for. Each file that is passed over is named in a note."""

import glob
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from lorafit.config.data import Source
from lorafit.config.paths import DATA_FILE
from lorafit.data.split_names import HELD_OUT, SPLIT_OF, split_of
from lorafit.data.text_file import format_of
from lorafit.errors import InputError

FORMATS = ".jsonl, .json, .csv or .tsv (any of them with .gz, .bz2, .xz or .zst), or .parquet"
# What Spark, Delta Lake, `datasets` and macOS leave beside the rows.
SIDE_FOLDERS = {"_temporary", "_delta_log", "__MACOSX"}
SIDE_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
MARKER = re.compile(r"_(SUCCESS|started|committed|(common_)?metadata)[_\d]*")
MAX_NAMED = 50


def files_in_folder(source: Source, key: str, notes: list[str]) -> list[Path]:
    """Where names tell splits apart, `data.train` and `data.eval` each get their own."""
    folder = Path(source.path)
    names = _data_names(folder, notes)
    if not names:
        raise InputError(f"data.{key}: {folder} holds no file that ends in {FORMATS}", *notes)
    chosen = _of_named_split(names, source.split) if source.split else _of_default_split(names, key)
    if not chosen:
        raise InputError(f"data.{key}: no file in {folder} has the split {source.split} in its name")
    if left := sorted(set(names) - set(chosen)):
        notes.append(f"{folder} holds several splits, so these were not read: {listed(left)}")
    return [folder / name for name in chosen]


def files_matching(pattern: str, key: str, notes: list[str]) -> list[Path]:
    """Of a glob, or of one file's path."""
    found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    matches, files = [Path(match) for match in found], []
    for match in matches:
        if DATA_FILE.fullmatch(match.name):  # Spark writes `rows.parquet` as a folder of parts
            files += [match / name for name in _data_names(match, notes)] if match.is_dir() else [match]
    if not files:
        raise InputError(f"data.{key}: {pattern} names no file that ends in {FORMATS}", *notes)
    read = {*files, *(folder for file in files for folder in file.parents)}
    if left := [match for match in matches if match not in read and not MARKER.fullmatch(match.name)]:
        notes.append(f"these match {pattern} but are not data files, so were not read: {listed(left)}")
    return list(dict.fromkeys(files))


def same_stems(files: list[Path]) -> list[Path]:
    """Those that differ from another only in their extensions, as `a.jsonl` and `a.jsonl.gz` do."""
    stems = [file.parent / file.name.lower().rpartition(format_of(file) or ".")[0] for file in files]
    counts = Counter(stems)
    return [file for file, stem in zip(files, stems, strict=True) if counts[stem] > 1]


def listed(names: Collection[object]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(map(str, list(names)[:MAX_NAMED])) + more


def _data_names(folder: Path, notes: list[str]) -> list[Path]:
    """The data files under a folder, relative to it."""
    found = [(parent / name).relative_to(folder) for parent, _, files in folder.walk(on_error=_fail) for name in files]
    names, left = [], []
    for name in sorted(found):
        hidden, is_data = any(part.startswith(".") for part in name.parts), DATA_FILE.fullmatch(name.name)
        if is_data and not (hidden or name.name in SIDE_FILES or SIDE_FOLDERS.intersection(name.parts)):
            names.append(name)
        elif is_data or not (hidden or MARKER.fullmatch(name.name)):
            left.append(name)
    if left:
        notes.append(f"these in {folder} are hidden or are not data files, so were not read: {listed(left)}")
    return names


def _fail(error: OSError) -> NoReturn:
    raise InputError(f"{error.filename}: cannot be read: {error.strerror}")


def _of_named_split(names: list[Path], split: str) -> list[Path]:
    wanted = split.lower()
    as_word = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])")
    if wanted not in SPLIT_OF:
        return [name for name in names if as_word.search(str(name).lower())]
    of_split = [name for name in names if split_of(name) == SPLIT_OF[wanted]]
    return [name for name in of_split if as_word.search(str(name).lower())] or of_split


def _of_default_split(names: list[Path], key: str) -> list[Path]:
    by_split: dict[str | None, list[Path]] = {}
    for name in names:
        by_split.setdefault(split_of(name), []).append(name)
    held_out = [by_split[split] for split in HELD_OUT if split in by_split]
    training = by_split.get("train") or by_split.get(None)
    if not (held_out and training):
        return names
    return training if key == "train" else held_out[0]
