"""Writing a state or an adapter where a Python caller asks for it."""

import shutil
from collections.abc import Callable
from os import PathLike
from pathlib import Path

from lorafit.errors import InputError
from lorafit.runs.files import flush, is_vacant, scratch_path, writing

SHARDS = "state-*.safetensors"
# A file of each kind of folder, and words in it that show lorafit to have written it.
MARKS = {"checkpoint.json": b'"format_version"', "README.md": b"tags: [lora, lorafit,"}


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
