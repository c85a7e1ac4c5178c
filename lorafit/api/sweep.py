"""The `sweep` keyword."""

import json
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from lorafit.api.objects import store_functions, store_rows
from lorafit.config.grid import MAX_POINTS, Axis
from lorafit.config.keywords import as_settings
from lorafit.config.yaml_text import dotted_items
from lorafit.errors import InputError

type Grid = Mapping[str, Any]


def axes_of(grid: Grid) -> list[Axis]:
    """Keys may be dotted, or nested as in a recipe. A value may be whatever the key's own keyword takes."""
    if not isinstance(grid, Mapping):
        raise InputError("sweep: give a dict of keys and their values, such as {'optimizer.lr': [1e-4, 3e-4]}")
    axes = []
    for key, values in dotted_items("", dict(grid)):
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"{key}: a sweep takes a list of values, not {values!r}")
        store = store_rows if key in ("data.train", "data.eval") else store_functions
        plain = as_settings(
            {"values": values if isinstance(values, set | frozenset) else list(islice(values, MAX_POINTS + 1))}
        )["values"]
        try:
            axes.append(Axis(key, json.loads(json.dumps([store(value, key) for value in plain]))))
        except TypeError as error:
            raise InputError(f"{key}: a swept value is not plain data: {error}") from None
    return axes
