"""Rows of Parquet files, `save_to_disk` folders and hub data sets."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from lorafit.data.row import JSON, Row, Struct, Unreadable, to_object
from lorafit.errors import InputError

type Convert = Callable[[Any], Any]

BATCH_ROWS = 64


def read_parquet_rows(path: Path) -> Iterator[Row]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from _rows(str(path), file.iter_batches(BATCH_ROWS))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path}: cannot be read as Parquet: {error}") from None


def read_dataset_rows(name: str, dataset: Any) -> Iterator[Row]:
    return _rows(name, dataset.with_format("arrow").iter(BATCH_ROWS))


def _rows(source: str, batches: Iterable[Any]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        size, names = batch.nbytes // max(len(batch), 1), batch.schema.names
        for values in zip(*map(_values, names, batch.columns), strict=True):
            number += 1
            yield Row(f"{source}, row {number}", to_object(list(zip(names, values, strict=True))), size)


def _values(name: str, column: Any) -> list[Any]:
    try:
        return list(map(_converter(column.type), column.to_pylist(maps_as_pydicts="strict")))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError, pyarrow.ArrowException) as error:
        if len(column) == 1:
            return [Unreadable(f"{name} cannot be read: {error}")]
        return [value for index in range(len(column)) for value in _values(name, column.slice(index, 1))]


def _converter(kind: Any) -> Convert:
    """Returns a function that turns what `to_pylist` gives for this Arrow type into the value that was stored."""
    convert = _value_converter(kind)
    return lambda value: value if value is None or convert is None else convert(value)


def _value_converter(kind: Any) -> Convert | None:
    if getattr(kind, "extension_name", None) == "arrow.json":
        return JSON.decode
    if pyarrow.types.is_float32(kind):  # widening a float32 of 0.1 would give 0.10000000149011612
        return lambda value: float(str(np.float32(value)))
    if pyarrow.types.is_struct(kind):
        converters = {field.name: _converter(field.type) for field in kind}
        # Arrow gives every object the keys of all the others, so a tool call would gain other calls' arguments.
        return lambda value: Struct({key: converters[key](item) for key, item in value.items()})
    if pyarrow.types.is_map(kind):
        convert = _converter(kind.item_type)
        return lambda value: {str(key): convert(item) for key, item in value.items()}
    if hasattr(kind, "value_field") and not pyarrow.types.is_primitive(kind.value_type):  # any kind of list
        convert = _converter(kind.value_type)
        return lambda value: [convert(item) for item in value]
    return None
