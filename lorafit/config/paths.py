"""Paths in a recipe are relative to the recipe; on the command line, to the working folder."""

import glob
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
FILE_NAME = re.compile(
    r"(?i).*\.(jsonl?|ndjson|[ct]sv|parquet|arrow|gz|bz2|xz|zst|txt|md|xlsx|jinja|j2|py|safetensors)"
)
ROWS_FILE = re.compile(r"(?is).*\.((jsonl?|ndjson|[ct]sv)(\.(gz|bz2|xz|zst))?|parquet)")
WORKBOOK = re.compile(r"(?is).*\.xlsx")
DOCUMENT = re.compile(r"(?is).*\.(txt|md)(\.(gz|bz2|xz|zst))?")
# A folder or a glob stands for the first kind that it has: beside rows, a README is no data, and a workbook is a copy.
DATA_KINDS = (ROWS_FILE, WORKBOOK, DOCUMENT)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.*", "*.json", "*.jinja", "*.model", "merges.txt")


class Written(str):
    """Text that a user wrote, and the folder that it is relative to if it turns out to be a path."""

    folder: Path

    @classmethod
    def under(cls, folder: Path, text: str) -> "Written":
        written = cls(text)
        written.folder = folder
        return written

    def as_path(self) -> str:
        # resolve() would follow a link, whose own name and suffix are the ones that the user means.
        return os.path.normpath(self.folder / os.path.expanduser(self))  # noqa: PTH111


def written_under(folder: Path, value: Any) -> Any:
    """Mark all the text in a tree of settings as relative to this folder."""
    if isinstance(value, dict):
        return {key: written_under(folder, item) for key, item in value.items()}
    if isinstance(value, list):
        return [written_under(folder, item) for item in value]
    return Written.under(folder, value) if isinstance(value, str) else value


def absolute(value: Any) -> Any:
    """Make a path absolute. It need not exist."""
    if not isinstance(value, Written):
        return value
    if not value.strip():
        raise ValueError("is empty; give a path")
    return value.as_path()


def existing(value: Any) -> Any:
    """Make a path or a pattern absolute, and refuse one that names nothing."""
    path = absolute(value)
    if isinstance(value, Written) and not _names_something(path):
        raise ValueError(f"{path} does not exist; a relative path here starts from {value.folder}")
    return path


def existing_or_hub_id(value: Any) -> Any:
    """What is on disk wins over the hub."""
    if isinstance(value, Written) and HUB_ID.fullmatch(value) and not FILE_NAME.fullmatch(value):
        return value.as_path() if _names_something(value.as_path()) else str(value)
    return existing(value)


def adapter_path(value: Any) -> Any:
    """Find the folder of an adapter that is named by its folder, its run or its hub id."""
    if not isinstance(value, Written):
        return value
    is_local = os.path.exists(value.folder / value.partition("/")[0])  # noqa: PTH110
    if "/" in value and HUB_ID.fullmatch(value) and not is_local:
        return _fetched_adapter(str(value))
    folder = Path(existing(value))
    is_run = not (folder / ADAPTER_CONFIG).is_file() and (folder / "adapter" / ADAPTER_CONFIG).is_file()
    return str(folder / "adapter" if is_run else folder)


def _fetched_adapter(repo: str) -> str:
    """The hub's cache names the folder by its commit, so a stored recipe keeps meaning these weights."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return snapshot_download(repo, allow_patterns=list(ADAPTER_FILES), ignore_patterns="*/*")
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        folder = f"{repo} does not exist as a folder"
        raise ValueError(
            f"{folder}, and the hub has no such adapter or is out of reach ({type(error).__name__})"
        ) from None


def python_object(value: Any) -> Any:
    """Check the form `file.py:name`, and that the file exists."""
    if not isinstance(value, str):
        return value
    file, _, name = value.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise ValueError(f"write {value} as file.py:name")
    return f"{existing(Written.under(value.folder, file))}:{name}" if isinstance(value, Written) else value


def _names_something(path: str) -> bool:
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH110, PTH207


NewPath = Annotated[str, BeforeValidator(absolute)]
ExistingPath = Annotated[str, BeforeValidator(existing)]
AdapterPath = Annotated[str, BeforeValidator(adapter_path)]
PythonObject = Annotated[str, BeforeValidator(python_object)]
PathOrHubId = Annotated[str, BeforeValidator(existing_or_hub_id)]
