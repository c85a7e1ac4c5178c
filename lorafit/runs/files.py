"""Writes that leave either the old content or the new, whenever the process or the machine dies.

In a run folder, `ownership.py` decides what may be removed.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import IO

from lorafit.errors import InputError, RunError

PARTIAL = ".lorafit-partial"
RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")
# Loaders open these first, so they arrive last in a folder that is filled in place.
ENTRY_POINTS = ("config.json", "adapter_config.json", "checkpoint.json")
SHARDS = "state-*.safetensors"
# These words in these files show that lorafit wrote a saved state or an export.
MARKS = {"checkpoint.json": b'"format_version"', "README.md": b"tags: [lora, lorafit,"}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full disk is a message, not a traceback."""
    try:
        yield
    except OSError as error:
        raise RunError(f"{path} could not be written: {error.strerror or error}") from error
    except Exception as error:
        if not (code := RUST_OS_ERROR.search(str(error))):  # tokenizers and safetensors do not raise OSError
            raise
        raise RunError(f"{path} could not be written: {os.strerror(int(code[1]))}") from error


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` for `open`. What a run writes may hold rows or keys, so only its owner may read it."""
    return os.open(path, flags, 0o600)


def open_log(path: Path) -> IO[bytes]:
    """Opens the private file to which a child process appends what it prints."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return open(path, "ab", opener=open_private)


def replace_text(path: Path, text: str, private: bool = True) -> None:
    partial = scratch_path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch(0o600 if private else 0o666)
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
            flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def is_vacant(path: Path) -> bool:
    """Whether `path` is missing or an empty folder. A new volume counts as empty, though it has `lost+found`."""
    if not path.is_dir():
        return not path.exists()
    return all(entry.name in ("lost+found", PARTIAL) for entry in path.iterdir())


@contextmanager
def new_folder(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a folder to fill, whose content appears at `path` once it is whole and on disk.

    An empty folder at `path` is filled and not replaced, since it may be a mount point or a shell's working folder.
    """
    with writing(path):
        if not is_vacant(path):
            raise InputError(f"{path} is not an empty folder. Name a new one.")
        in_place = path.is_dir()
        partial = path / PARTIAL if in_place else scratch_path(path)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(0o700 if private else 0o777, parents=True)
        try:
            yield partial
            for entry in [*partial.rglob("*"), partial]:
                if entry.is_file():  # safetensors makes its files private, and a server may run as another user
                    entry.chmod(partial.stat().st_mode & 0o666)
                flush(entry)
            if in_place:
                for entry in sorted(partial.iterdir(), key=lambda entry: entry.name in ENTRY_POINTS):
                    entry.rename(path / entry.name)
            else:
                partial.rename(path)
            flush(partial.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def scratch_path(path: Path, suffix: str = PARTIAL) -> Path:
    return path.with_name(f".{path.name}{suffix}")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_saved(place: str | PathLike[str], write: Callable[[Path], object]) -> Path:
    """`write` makes a whole folder. It replaces one only if lorafit wrote that, and it holds nothing else."""
    path = Path(place).expanduser().absolute()
    if is_vacant(path):
        write(path)
        return path
    refusal = InputError(f"{path} holds files other than those that would be written again. Name a new folder.")
    if not any((path / name).is_file() and mark in (path / name).read_bytes() for name, mark in MARKS.items()):
        raise refusal
    folder = path.resolve()
    scratch = scratch_path(folder)
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        write(scratch / "new")
        if _names(folder) - _names(scratch / "new"):
            raise refusal
        with writing(path):
            folder.rename(scratch / "old")
            (scratch / "new").rename(folder)
            flush(folder.parent)
    finally:
        if folder.exists():  # otherwise the scratch folder holds the only copies
            shutil.rmtree(scratch, ignore_errors=True)
    return path


def _names(folder: Path) -> set[str]:
    return {entry.name for entry in folder.iterdir() if not entry.match(SHARDS)}
