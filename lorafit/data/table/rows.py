"""Rows of a table. A cell is text (`NA` and `008` stay as they are), or else a list of messages."""

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lorafit.config.data import DataConfig
from lorafit.data.columns import NAMES, TEXT_OR_MESSAGES, names_for, spells_messages
from lorafit.data.row import JSON, Row, Unreadable, fold, to_object
from lorafit.data.table.header import Header, find_header
from lorafit.data.table.quotes import AS_TEXT, is_quoted
from lorafit.data.table.records import BadRecord, Record
from lorafit.errors import InputError

TRIMMED = "spaces around a cell are removed; data.csv_verbatim=true keeps them"
CARRIAGE_RETURN = re.compile(r"\r\n?")


def read_table_rows(path: Path, mapping: Mapping[str, str], data: DataConfig, notes: list[str]) -> Iterator[Row]:
    """Warnings about the whole file are added to `notes`."""
    header = find_header(path, mapping, data.csv_quoting != "none", notes)
    if header is None:
        return
    quoted = is_quoted(header, notes) if data.csv_quoting == "auto" else data.csv_quoting == "standard"
    yield from rows_under(header, quoted, mapping, data, notes)


def rows_under(
    header: Header, quoted: bool, mapping: Mapping[str, str], data: DataConfig, notes: list[str]
) -> Iterator[Row]:
    names = _column_names(header, mapping)
    structured = names_for([*TEXT_OR_MESSAGES, "messages"], mapping)
    for record in _row_records(header, quoted, notes):
        pairs, warnings = [], {}
        for name, written in zip(names, record.cells, strict=False):
            cell = written if data.csv_verbatim else _with_line_feeds(written, record)
            # Spaces around one line of text are stray; in several lines they may be indentation.
            if not data.csv_verbatim and "\n" not in cell and cell != (trimmed := cell.strip()):
                cell, warnings[fold(name)] = trimmed, TRIMMED
            is_list = spells_messages(cell) and fold(name) in structured
            pairs.append((name, _parse_messages(cell, name) if is_list else cell))
        for column, remark in (record.remarks or {}).items():
            if isinstance(remark, Unreadable):
                pairs[column] = names[column], remark
            else:
                warnings[fold(names[column])] = remark
        yield Row(header.at(record), to_object(pairs), len(record.text), warnings)


def _column_names(header: Header, mapping: Mapping[str, str]) -> list[str]:
    known = [fold(name) for name in header.names if fold(name) in names_for(NAMES, mapping)]
    if repeated := [name for name in known if known.count(name) > 1]:
        raise InputError(f"{header.at(header.record)}: two columns are named {repeated[0]}; rename one")
    # pandas leaves the first column, its index, without a name.
    return [name or (f"column {number}" if number > 1 else "unnamed") for number, name in enumerate(header.names, 1)]


def _row_records(header: Header, quoted: bool, notes: list[str]) -> Iterator[Record]:
    names, repeats = header.names, []
    fenced = any(record.text.startswith("```") for record in header.above)
    try:
        for record in header.body(quoted):
            if fenced and record.text.strip() == "```":
                raise BadRecord(f"line {record.line}: a Markdown code fence is not a row; remove the line")
            if not record.fits(len(names)):
                raise InputError(
                    f"{header.at(record)}: the row has {len(record.cells)} cells and the header on line "
                    f"{header.record.line} has {len(names)}; put quotes around a cell that holds "
                    f"{header.dialect.separator!r} or a line break"
                )
            if _repeats_header(record, names):
                repeats.append(record.line)
            elif record.width or record.remarks:
                yield record
    except BadRecord as error:
        how = f'; a cell with a quote in it is put in quotes, and the quote doubled: "say ""hi""". Or {AS_TEXT}'
        raise InputError(f"{header.source}, {error}{'' if fenced else how}") from None
    if repeats:
        count = f"{len(repeats)}, from {header.unit} {repeats[0]}"
        notes.append(f"{header.source}: {header.unit}s that repeat the header are left out ({count})")


def _repeats_header(record: Record, names: list[str]) -> bool:
    """As in files joined with `cat`, where a byte-order mark may stand before the first cell's quote."""
    cells = [cell.strip('\ufeff"') if cell.startswith("\ufeff") else cell for cell in record.cells[: len(names)]]
    return [cell.strip() for cell in cells] == names


def _with_line_feeds(cell: str, record: Record) -> str:
    """Saving a file with another system's line ends changes those inside its cells too."""
    if "\r" not in cell:
        return cell
    return cell.replace("\r\n", "\n") if record.text.endswith("\n") else CARRIAGE_RETURN.sub("\n", cell)


def _parse_messages(cell: str, name: str) -> Any:
    """From JSON, or from Python's spelling, which pandas writes."""
    try:
        return ast.literal_eval(cell.strip()) if re.match(r"\s*\[\s*\{\s*'", cell) else JSON.decode(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        return Unreadable(f"{name} looks like a list of messages, but is not valid JSON ({error!s:.100})")
