"""Finds which files a folder or a glob stands for, and which split a name stands for. Notes name skipped files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import NoReturn

from lorafit.config.data import Source
from lorafit.config.paths import DATA_KINDS, DOCUMENT, ROWS_FILE
from lorafit.data.readers.text import format_of
from lorafit.data.row import words_in
from lorafit.errors import InputError
from lorafit.models.image import SUFFIXES

FORMATS = ".jsonl, .json, .csv, .tsv, .txt or .md (any of them with .gz, .bz2, .xz or .zst), .parquet or .xlsx"
# What Spark, Delta Lake, `datasets` and macOS leave beside the rows.
SIDE_FOLDERS = {"_temporary", "_delta_log", "__MACOSX"}
SIDE_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
MARKER = re.compile(r"_(SUCCESS|started|committed|(common_)?metadata)[_\d]*")
MAX_NAMED = 50
# Held-out splits are in the order in which `data.eval` looks for them.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "validate"),
    "eval": ("eval", "evals", "evaluation"),
    "dev": ("dev",),
    "test": ("test", "tests", "testing", "holdout", "heldout"),
}
HELD_OUT = [split for split in SPLIT_WORDS if split != "train"]
SPLIT_OF = {
    word + ending: split for split, words in SPLIT_WORDS.items() for word in words for ending in ("", "set", "data")
}


def split_of(name: PurePath | str) -> str | None:
    """A folder named for a split decides, or else the last such word does: `my_train/test.csv` is test."""
    for folder in reversed(PurePath(name).parts[:-1]):
        if split := SPLIT_OF.get(folder.rpartition("=")[2].lower()):
            return split
    return next((SPLIT_OF[word] for word in reversed(words_in(str(name))) if word in SPLIT_OF), None)


def is_held_out(name: PurePath | str) -> bool:
    return split_of(name) in HELD_OUT


def files_in_folder(source: Source, key: str, notes: list[str]) -> list[Path]:
    """Where names tell splits apart, `data.train` and `data.eval` each get their own."""
    folder = Path(source.path)
    names = _data_names(folder, notes)
    if not names:
        raise InputError(f"data.{key}: {folder} holds no file that ends in {FORMATS}", *notes)
    chosen = _of_named_split(names, source.split) if source.split else of_default_split(names, key)
    if not chosen:
        raise InputError(f"data.{key}: no file in {folder} has the split {source.split} in its name")
    if left := sorted(set(names) - set(chosen)):
        notes.append(f"{folder} holds several splits, so these were not read: {listed(left)}")
    return [folder / name for name in chosen]


def files_matching(pattern: str, key: str, notes: list[str]) -> list[Path]:
    """Returns the data files that a glob matches, or the one file that a path names."""
    found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    matches, files = [Path(match) for match in found], []
    for match in _of_first_kind([match for match in matches if not _is_lock(match)]):
        # Spark writes `rows.parquet` as a folder of parts.
        files += [match / name for name in _data_names(match, notes)] if match.is_dir() else [match]
    if not files:
        raise InputError(f"data.{key}: {pattern} names no file that ends in {FORMATS}", *notes)
    read = {*files, *(folder for file in files for folder in file.parents)}
    if left := [match for match in matches if match not in read and not MARKER.fullmatch(match.name)]:
        notes.append(f"these match {pattern} but are not {_kind_name(files)}, so were not read: {listed(left)}")
    return list(dict.fromkeys(files))


def of_one_split(files: list[Path], pattern: str, key: str, notes: list[str]) -> list[Path]:
    """A glob that matches `train.jsonl` and `test.jsonl` gives `data.train` only the first."""
    root = os.path.commonpath([os.path.abspath(file.parent) for file in files])  # noqa: PTH100
    names = {Path(os.path.relpath(file, root)): file for file in files}
    chosen = [names[name] for name in of_default_split(list(names), key)]
    if left := sorted(set(files) - set(chosen)):
        notes.append(f"{pattern} matches several splits, so these were not read: {listed(left)}")
    return chosen


def same_stems(files: list[Path]) -> list[Path]:
    """Returns the files that differ from another only in their extensions, as `a.jsonl` and `a.jsonl.gz` do."""
    stems = [file.parent / file.name.lower().rpartition(format_of(file) or ".")[0] for file in files]
    counts = Counter(stems)
    return [file for file, stem in zip(files, stems, strict=True) if counts[stem] > 1]


def is_readme(file: Path) -> bool:
    return file.stem.lower() == "readme"


def listed(names: Collection[object]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(map(str, list(names)[:MAX_NAMED])) + more


def _data_names(folder: Path, notes: list[str]) -> list[Path]:
    """Returns the data files under a folder, relative to it."""
    found = [(parent / name).relative_to(folder) for parent, _, files in folder.walk(on_error=_fail) for name in files]
    shown = {name for name in found if not (_is_lock(name) or any(part.startswith(".") for part in name.parts))}
    names = _of_first_kind(sorted(n for n in shown if n.name not in SIDE_FILES and SIDE_FOLDERS.isdisjoint(n.parts)))
    passed = sorted(name for name in set(found) - set(names) if name.suffix.lower() not in SUFFIXES)
    if left := [n for n in passed if ROWS_FILE.fullmatch(n.name) or (n in shown and not MARKER.fullmatch(n.name))]:
        notes.append(f"these in {folder} are hidden or are not {_kind_name(names)}, so were not read: {listed(left)}")
    return names


def _of_first_kind(names: list[Path]) -> list[Path]:
    by_kind = ([name for name in names if kind.fullmatch(name.name)] for kind in DATA_KINDS)
    return next(filter(None, by_kind), [])


def _kind_name(read: list[Path]) -> str:
    return f"{' or '.join(sorted(set(map(format_of, read))))} files" if read else "data files"


def _is_lock(name: Path) -> bool:
    """Excel keeps a lock file beside a workbook that is open."""
    return name.name.startswith("~$")


def _fail(error: OSError) -> NoReturn:
    raise InputError(f"{error.filename}: cannot be read: {error.strerror}")


def _of_named_split(names: list[Path], split: str) -> list[Path]:
    wanted = split.lower()
    as_word = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])")
    if wanted not in SPLIT_OF:
        return [name for name in names if as_word.search(str(name).lower())]
    of_split = [name for name in names if split_of(name) == SPLIT_OF[wanted]]
    return [name for name in of_split if as_word.search(str(name).lower())] or of_split


def of_default_split(names: list[Path], key: str) -> list[Path]:
    by_split: dict[str | None, list[Path]] = {}
    for name in names:
        by_split.setdefault(split_of(name), []).append(name)
    held_out = [by_split[split] for split in HELD_OUT if split in by_split]
    training = by_split.get("train") or by_split.get(None)
    # Among documents, `training.md` and `testing.md` are topics.
    has_topics = any(DOCUMENT.fullmatch(name.name) and not is_readme(name) for name in by_split.get(None, ()))
    if not (held_out and training) or (has_topics and not any(split_of(name.parent) for name in held_out[0])):
        return names
    return training if key == "train" else held_out[0]
