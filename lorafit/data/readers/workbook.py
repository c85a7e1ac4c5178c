"""The sheets of an `.xlsx` file, as records of text."""

import datetime
import warnings
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser

from lorafit.config.data import DataConfig
from lorafit.data.readers.listing import listed
from lorafit.data.readers.table import HEADER_WITHIN, Dialect, Header, TableRecord, choose_header, no_header, rows_under
from lorafit.data.row import Row, Unreadable
from lorafit.errors import InputError

DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError)
CELLS = Dialect("\t", quoted=False, spaced=False)
PLAIN_FORMATS = ("general", "@", "yyyy-mm-dd")
FORMATTED = "a number or date is read as its value, such as 0.5 for 50%; to keep its spelling, store it as text"
NO_RESULT = "is a formula with no saved result; open the file in a spreadsheet and save it, or store the cell as text"


@dataclass(frozen=True)
class SheetHeader(Header):
    """Every record below it is in `below`, and is as wide as the sheet."""

    unit = "row"

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.record.cells]

    def body(self, quoted: bool) -> Iterator[TableRecord]:
        return iter(self.below)


def sheet_names(path: Path) -> list[str]:
    with _workbook(path) as book:
        return [sheet.title for sheet in book.worksheets]


def read_workbook_rows(
    path: Path, sheets: Sequence[str], mapping: Mapping[str, str], data: DataConfig, notes: list[str]
) -> Iterator[Row]:
    """Reads those of `sheets`, or of all, that have a header. A hidden sheet is read only if it is named alone."""
    with _workbook(path) as book:
        chosen = [sheet for sheet in book.worksheets if not sheets or sheet.title in sheets]
        is_calculated = _is_calculated(book)
        found = {sheet.title: list(_records(sheet, is_calculated)) for sheet in chosen}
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
def _workbook(path: Path) -> Iterator[Any]:
    """Opens it read-only, since otherwise openpyxl makes an object of every cell in a merged range."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles
            yield openpyxl.load_workbook(file, keep_links=False, read_only=True)
    except DAMAGE as error:
        fix = "save it as .xlsx, with no password"
        raise InputError(f"{path}: cannot be read as a workbook ({error}); {fix}") from None


def _is_calculated(book: Any) -> bool:
    """Programs that do not calculate write 0 as each formula's result, and ask for a calculation on loading."""
    files = book._archive
    return not any(b'fullCalcOnLoad="1"' in files.read(name) for name in files.namelist() if name == "xl/workbook.xml")


def _header(name: str, records: list[TableRecord], mapping: Mapping[str, str], notes: list[str]) -> Header | None:
    first = enumerate(records[:HEADER_WITHIN])
    possible = (SheetHeader(name, CELLS, record, records[:at], records[at + 1 :]) for at, record in first)
    return choose_header(possible, mapping, notes)


def _written_cells(sheet: Any, data_only: bool, merged: list[Any]) -> Iterator[Any]:
    """Yields only stored cells, where `iter_rows` makes all up to the last styled one. It adds ranges to `merged`."""
    book = sheet.parent
    with sheet._get_source() as source:
        formats = book._date_formats, book._timedelta_formats
        parser = WorkSheetParser(source, sheet._shared_strings, data_only, book.epoch, *formats)
        yield from (ReadOnlyCell(sheet, **cell) for _, cells in parser.parse() for cell in cells)
    merged += parser.merged_cells.mergeCell if parser.merged_cells else []


def _records(sheet: Any, is_calculated: bool) -> Iterator[TableRecord]:
    rows: defaultdict[int, dict[int, tuple[str, str | Unreadable | None]]] = defaultdict(dict)
    formulas = {(cell.row, cell.column) for cell in _written_cells(sheet, False, []) if cell.data_type == "f"}
    merged: list[Any] = []
    for cell in _written_cells(sheet, True, merged):
        text, remark = _text(cell.value), _remark(cell, (cell.row, cell.column) in formulas, is_calculated)
        if text.strip() or remark:
            rows[cell.row][cell.column] = text, remark
    filled = sorted(rows)
    for span in merged:  # a cell that spans rows belongs to each
        if top := rows.get(span.min_row, {}).get(span.min_col):
            for row in filled[bisect_left(filled, span.min_row) : bisect_right(filled, span.max_row or filled[-1])]:
                rows[row][span.min_col] = top
    columns = sorted({column for cells in rows.values() for column in cells})
    for row in sorted(rows):
        cells = [rows[row].get(column, ("", None)) for column in columns]
        texts, remarks = [text for text, _ in cells], {at: remark for at, (_, remark) in enumerate(cells) if remark}
        yield TableRecord(row, row, texts, "\t".join(texts), remarks)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return format(value, ".15g")  # as a spreadsheet shows it: 0.1 + 0.2 is 0.3
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else unescape(str(value))  # a carriage return is stored as _x000D_


def _remark(cell: Any, is_formula: bool, is_calculated: bool) -> str | Unreadable | None:
    if cell.data_type == "e":
        return Unreadable(f"the cell {cell.coordinate} holds the error {cell.value}")
    if is_formula and cell.data_type == "n" and (cell.value is None or (cell.value == 0 and not is_calculated)):
        return Unreadable(f"the cell {cell.coordinate} {NO_RESULT}")
    is_typed = cell.value is not None and cell.data_type in ("n", "d")
    return FORMATTED if is_typed and cell.number_format.lower() not in PLAIN_FORMATS else None
