"""A Python call's keywords, as settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lorafit.config.explain import explain
from lorafit.config.paths import written_under
from lorafit.config.section import Section
from lorafit.errors import InputError

ALONE = {"model": "model.path", "data": "data.train", "output": "output_dir"}  # the key that a plain value sets


def as_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Turn keywords into the `flags` of `load_draft`. A keyword that is None was not given."""
    return {
        name if isinstance(value, Mapping) else ALONE.get(name, name): as_plain(value)
        for name, value in keywords.items()
        if value is not None
    }


def validated[S: Section](kind: type[S], keywords: Mapping[str, Any]) -> S:
    """Check keywords as a recipe's keys are checked. Paths are relative to the working folder."""
    tree = written_under(Path.cwd(), as_plain({name: value for name, value in keywords.items() if value is not None}))
    try:
        section = kind.model_validate(tree)
    except ValidationError as error:
        raise InputError(*(problem for each in explain(error, tree, kind).values() for problem in each)) from None
    if problems := list(section.problems()):
        raise InputError(*problems)
    return section


def as_plain(value: Any) -> Any:
    """Convert Python's other types to those that YAML could have given."""
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_plain, value), key=str)
    if hasattr(value, "tolist"):  # numpy's and torch's numbers
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
