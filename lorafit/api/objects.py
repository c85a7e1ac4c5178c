"""Rows and functions that exist only in the caller's memory, written to files that a recipe can name.

A file is named for its content and kept, so the run's saved config still works for a resume or for `lorafit eval`.
"""

import hashlib
import io
import json
import keyword
import os
import pickle
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import PIL.Image

from lorafit.config.data import Source
from lorafit.data.images import holds_image
from lorafit.errors import InputError
from lorafit.models.image import Image
from lorafit.runs.files import writing

LIMIT_BYTES = 10 * 2**30
SPARED_SECONDS = 14 * 24 * 3600  # a run that still needs its reward may be going
LOADER = '''\
"""Loads a function that was given to lorafit as an object."""

import pathlib as _pathlib
import pickle as _pickle
import sys as _sys

_sys.path += {folders!r}
{name} = _pickle.loads(_pathlib.Path(__file__).with_name({pickled!r}).read_bytes())
'''


def store_rows(data: Any, key: str = "data.train") -> Any:
    """Return the `data` keyword, with a file's path in place of each list of rows or table."""
    if hasattr(data, "iloc") and any(holds_image(value) for row in data.itertuples() for value in row):
        return store_rows(data.to_dict("records"), key)  # Parquet has no type for a PIL image
    if hasattr(data, "to_parquet"):  # a Dataset or a DataFrame
        content = io.BytesIO()
        data.to_parquet(content)
        return str(_store(content.getvalue(), ".parquet"))
    if isinstance(data, Mapping) and "path" not in data:
        return {**data} | {name: store_rows(data[name], f"data.{name}") for name in ("train", "eval") if name in data}
    if not isinstance(data, list | tuple):
        return data
    if any(isinstance(entry, Mapping) and not _is_source(entry) for entry in data):
        return str(_store(_json_lines(data, key), ".jsonl"))
    return [store_rows(entry, key) for entry in data]


def store_functions(value: Any, key: str) -> Any:
    """Return the section, with `file.py:function` in place of each function."""
    if isinstance(value, Mapping):
        return {name: store_functions(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [store_functions(item, key) for item in value]
    return _function_name(value, key) if callable(value) else value


def _is_source(entry: Mapping[str, Any]) -> bool:
    return "path" in entry and entry.keys() <= Source.model_fields.keys()


def _json_lines(rows: Sequence[Any], key: str) -> bytes:
    """Row n is on line n, so a message about a line also names the row."""
    lines = []
    for number, row in enumerate(rows, 1):
        try:
            lines.append(json.dumps(row, default=_as_json) + "\n")
        except (TypeError, ValueError, InputError) as error:
            raise InputError(f"{key}: row {number} is not plain data: {error}") from None
    return "".join(lines).encode()


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):  # such as a tokenizer's output
        return dict(value)
    if isinstance(value, PIL.Image.Image | Image | bytes):  # An image gets a file of its own, which the row names.
        return str(_store(Image.of(value).content, ".image", evicts=False))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _function_name(function: Callable[..., Any], key: str) -> str:
    import cloudpickle

    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)  # `func` is a partial's
    name = name if name.isidentifier() and not keyword.iskeyword(name) else "function"
    try:
        pickled = _store(cloudpickle.dumps(function), ".pickle")
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{key}: {name} runs in a process of its own, and cannot be sent there: {error}. "
            "Make such objects inside the function, or put it in a file and give file.py:function."
        ) from None
    folders = [str(Path(folder).absolute()) for folder in sys.path]  # the function's imports are found here
    return f"{_store(LOADER.format(folders=folders, name=name, pickled=pickled.name).encode(), '.py')}:{name}"


def _store(content: bytes, suffix: str, evicts: bool = True) -> Path:
    from huggingface_hub import cached_assets_path

    with writing(Path("the cache for rows and functions (HF_ASSETS_CACHE)")):
        folder = cached_assets_path("lorafit", "python", "objects")
        folder.chmod(0o700)  # a function may close over a key
        path = folder / f"{hashlib.sha256(content).hexdigest()[:24]}{suffix}"
        if not path.exists() or path.read_bytes() != content:
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(content)
            partial.replace(path)
        path.touch()
        if evicts:
            _evict(folder)
    return path


def _evict(folder: Path) -> None:
    """Remove the files that were given longest ago, until the rest fit."""
    with suppress(FileNotFoundError):  # another process is doing the same
        files = sorted((path.stat().st_mtime, path.stat().st_size, path) for path in folder.iterdir())
        total = sum(size for _, size, _ in files)
        for given, size, path in files:
            if total > LIMIT_BYTES and time.time() - given > SPARED_SECONDS:
                path.unlink()
                total -= size
