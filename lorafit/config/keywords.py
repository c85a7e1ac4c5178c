"""A Python call's keywords, as the settings of a recipe."""

import os
from collections.abc import Mapping
from typing import Any

ALONE = {"model": "model.path", "data": "data.train", "output": "output_dir"}  # the key that a plain value sets


def as_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """For the `flags` of `load_draft`. A keyword that is None was not given."""
    return {
        name if isinstance(value, Mapping) else ALONE.get(name, name): _plain(value)
        for name, value in keywords.items()
        if value is not None
    }


def _plain(value: Any) -> Any:
    """Only what YAML could have given."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if hasattr(value, "tolist"):  # numpy's and torch's numbers
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
