"""The sheets of an `.xlsx` file, as records of text."""

import datetime
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from lorafit.config.data import DataConfig
from lorafit.data.listing import listed
from lorafit.data.row import Row, Unreadable
from lorafit.data.table.header import HEADER_WITHIN, Header, choose_header, no_header
from lorafit.data.table.records import Dialect, Record
from lorafit.data.table.rows import rows_under
from lorafit.errors import InputError

DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError)
CELLS = Dialect("\t", quoted=False, spaced=False)
PLAIN_FORMATS = ("general", "@", "yyyy-mm-dd")
FORMATTED = "a number or date is read as its value, such as 0.5 for 50%; to keep its spelling, store it as text"
ZERO = "a formula's result is 0, which programs also write where they do not calculate; save the file in a spreadsheet"
NO_RESULT = "is a formula with no saved result; open the file in a spreadsheet and save it, or store the cell as text"


@dataclass(frozen=True)
class SheetHeader(Header):
    """Every record below it is in `below`, and is as wide as the sheet."""

    unit = "row"

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.record.cells]

    def body(self, quoted: bool) -> Iterator[Record]:
        return iter(self.below)


def sheet_names(path: Path) -> list[str]:
    with _workbook(path, read_only=True) as book:
        return [sheet.title for sheet in book.worksheets]


def read_workbook_rows(
    path: Path, sheets: Sequence[str], mapping: Mapping[str, str], data: DataConfig, notes: list[str]
) -> Iterator[Row]:
    """Of those `sheets`, or else of all, that have a header. A hidden one is read only if it is named alone."""
    with _workbook(path, data_only=True) as results, _workbook(path) as formulas:
        chosen = [sheet for sheet in results.worksheets if not sheets or sheet.title in sheets]
        found = {sheet.title: list(_records(sheet, formulas[sheet.title])) for sheet in chosen}
        hidden = {sheet.title for sheet in chosen if sheet.sheet_state != "visible" and len(sheets) != 1}
    filled = {name: records for name, records in found.items() if records}
    headers = {
        name: header
        for name, records in filled.items()
        if name not in hidden and (header := _header(f"{path}, sheet {name}", records, mapping, notes))
    }
    if not headers and (visible := [name for name in filled if name not in hidden]):
        raise no_header(f"{path}, sheet {visible[0]}", filled[visible[0]][0].text)
    if left := [name for name in filled if name not in headers]:
        notes.append(f"{path}: these sheets are hidden or have no header, so were not read: {listed(left)}")
    if len(headers) > 1:
        notes.append(f"{path}: the sheets {listed(headers)} are all read; {{path: FILE, split: SHEET}} takes one")
    for header in headers.values():
        yield from rows_under(header, False, mapping, data, notes)


@contextmanager
def _workbook(path: Path, **options: bool) -> Iterator[Any]:
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles
            yield openpyxl.load_workbook(file, keep_links=False, **options)
    except DAMAGE as error:
        raise InputError(
            f"{path}: cannot be read as a workbook ({error}); save it as .xlsx, with no password"
        ) from None


def _header(name: str, records: list[Record], mapping: Mapping[str, str], notes: list[str]) -> Header | None:
    first = enumerate(records[:HEADER_WITHIN])
    possible = (SheetHeader(name, CELLS, record, records[:at], records[at + 1 :]) for at, record in first)
    return choose_header(possible, mapping, notes)


def _records(sheet: Any, formulas: Any) -> Iterator[Record]:
    rows: defaultdict[int, dict[int, tuple[str, str | Unreadable | None]]] = defaultdict(dict)
    # Not iter_rows(), which makes every cell up to the last that has a style, and that may be in the millionth row.
    for (row, column), cell in sheet._cells.items():
        text, remark = _text(cell.value), _remark(cell, formulas.cell(row, column).data_type == "f")
        if text.strip() or remark:
            rows[row][column] = text, remark
    for merged in sheet.merged_cells.ranges:  # a cell that spans rows belongs to each
        if top := rows.get(merged.min_row, {}).get(merged.min_col):
            for row in filter(rows.__contains__, range(merged.min_row, merged.max_row + 1)):
                rows[row][merged.min_col] = top
    columns = sorted({column for cells in rows.values() for column in cells})
    for row in sorted(rows):
        cells = [rows[row].get(column, ("", None)) for column in columns]
        texts, remarks = [text for text, _ in cells], {at: remark for at, (_, remark) in enumerate(cells) if remark}
        yield Record(row, row, texts, "\t".join(texts), remarks)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return format(value, ".15g")  # as a spreadsheet shows it: 0.1 + 0.2 is 0.3
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else unescape(str(value))  # a carriage return is stored as _x000D_


def _remark(cell: Any, is_formula: bool) -> str | Unreadable | None:
    if cell.data_type == "e":
        return Unreadable(f"the cell {cell.coordinate} holds the error {cell.value}")
    if is_formula and cell.data_type == "n" and not cell.value:
        return Unreadable(f"the cell {cell.coordinate} {NO_RESULT}") if cell.value is None else ZERO
    is_typed = cell.value is not None and cell.data_type in ("n", "d")
    return FORMATTED if is_typed and cell.number_format.lower() not in PLAIN_FORMATS else None
