"""Reads CSV and TSV files as rows. A cell is text (`NA` and `008` stay as they are), or else a list of messages.

The header is the first record that gives rows a shape, so a title may stand above it.
"""

import ast
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lorafit.config.data import DataConfig
from lorafit.data.columns import HOW_TO_MAP, LEADING, NAMES, TEXT_OR_MESSAGES, names_for, spells_messages
from lorafit.data.readers.text import format_of, read_lines
from lorafit.data.row import JSON, MAX_CHARACTERS, Row, Unreadable, fold, to_object
from lorafit.errors import InputError

HEADER_WITHIN = 20  # records
IMAGE_COLUMNS = {"image", "images", "file_name"}  # an image may be a row's whole prompt
AS_TEXT = "data.csv_quoting=none keeps quotes as text"
AS_SYNTAX = "data.csv_quoting=standard reads quotes as wrapping a cell"
FORMULA_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"}
TRIMMED = "spaces around a cell are removed; data.csv_verbatim=true keeps them"
CARRIAGE_RETURN = re.compile(r"\r\n?")
WRAPPED_CELLS = [re.compile(r'["\t\r\n]'), re.compile(r'["\t\r\n,]')]  # in TSV, by Python's csv and by Excel


class Dialect(NamedTuple):
    separator: str
    quoted: bool  # whether quotes wrap a cell, or are part of its text
    spaced: bool  # a space follows each separator


class TableRecord(NamedTuple):
    line: int
    last_line: int
    cells: list[str]
    text: str  # as written
    remarks: Mapping[int, str | Unreadable] | None = None  # on a workbook's cells: a warning, or a fault

    @property
    def width(self) -> int:
        """The number of its cells, up to the last that holds something."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width

    def fits(self, width: int) -> bool:
        """Returns whether it could be a row, or a blank line, under a header of this width."""
        return not self.width or self.width <= width <= len(self.cells)


class BadRecord(Exception):
    """A record cannot be parsed. The message follows the file's name."""


@dataclass(frozen=True)
class Header:
    source: str  # the file, or its sheet
    dialect: Dialect
    record: TableRecord
    above: list[TableRecord]
    below: list[TableRecord]  # the first few

    unit = "line"

    def at(self, record: TableRecord) -> str:
        return f"{self.source}, {self.unit} {record.line}"

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.record.cells[: self.record.width]]

    def body(self, quoted: bool) -> Iterator[TableRecord]:
        lines = itertools.islice(read_lines(Path(self.source)), self.record.last_line, None)
        return parse_records(lines, self.dialect._replace(quoted=quoted), self.record.last_line + 1)

    def rows_above(self) -> list[TableRecord]:
        """Returns records that are passed over, though they are as full as a row."""
        full = max(self.record.width, 2)
        return [record for record in self.above if sum(bool(cell.strip()) for cell in record.cells) >= full]


def read_table_rows(path: Path, mapping: Mapping[str, str], data: DataConfig, notes: list[str]) -> Iterator[Row]:
    """Warnings about the whole file are added to `notes`."""
    if header := choose_header(_possible_headers(path, data.csv_quoting != "none"), mapping, notes):
        quoted = _is_quoted(header, notes) if data.csv_quoting == "auto" else data.csv_quoting == "standard"
        yield from rows_under(header, quoted, mapping, data, notes)
    elif first_line := next(filter(str.strip, read_lines(path)), ""):  # an empty file needs no header
        raise no_header(str(path), first_line)


def parse_records(
    lines: Iterable[str], dialect: Dialect, first_line: int = 1, strict: bool = True
) -> Iterator[TableRecord]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    taken: list[str] = []

    def take() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(
        take(),
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=strict,
    )
    line = first_line
    try:
        for cells in reader:
            yield TableRecord(line, line + len(taken) - 1, cells, "".join(taken))
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise BadRecord(f"line {line}: {error}") from None


def no_header(source: str, first_line: str) -> InputError:
    return InputError(
        f"{source}: no header with a column such as {', '.join(LEADING)}; it begins {first_line.strip()[:200]!r}. "
        + HOW_TO_MAP
    )


def choose_header(possible: Iterable[Header], mapping: Mapping[str, str], notes: list[str]) -> Header | None:
    known, leading = names_for(NAMES, mapping) | IMAGE_COLUMNS, names_for(LEADING, mapping) | IMAGE_COLUMNS

    def known_count(header: Header) -> int:
        return len(known.intersection(map(fold, header.names)))

    candidates = [
        header
        for header in possible
        if leading.intersection(map(fold, header.names))
        # One known word under a full record is more likely a cell, under a header that we do not know.
        and (known_count(header) > 1 or not header.rows_above())
    ]
    if not candidates:
        return None
    first, *later = sorted(candidates, key=lambda header: (header.record.line, -known_count(header)))
    header = next((other for other in later if _is_title(first, other)), first)
    if header is not first or header.rows_above():
        unit, line = header.unit, header.record.line
        notes.append(f"{header.source}: the header is on {unit} {line}, and the {unit}s above it are not read")
    for other in later:
        is_next = other.record.line == header.record.last_line + 1 and other.dialect == header.dialect
        if is_next and known_count(other) > 1 and other.names != header.names:
            notes.append(f"{other.at(other.record)}: looks like a second header, but is read as a row")
    if header.record.width == 1 and not _has_one_column(header):
        # A lone name shows no separator. Where Excel separates with semicolons, it leaves commas unquoted.
        same = (other for other in later if other.record == header.record)
        if whole := next(filter(_has_one_column, same), None):
            separator = header.dialect.separator
            notes.append(f"{header.source}: the header names one column, so each {separator!r} is read as text")
            return whole
    return header


def _has_one_column(header: Header) -> bool:
    try:
        return all(len(record.cells) <= len(header.record.cells) for record in header.body(header.dialect.quoted))
    except BadRecord:
        return False


def _possible_headers(path: Path, quoted: bool) -> Iterator[Header]:
    """Tries each of the first records as the header, under each separator."""
    separators = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"  # the first wins where there is one column
    for separator, lines in zip(separators, itertools.tee(read_lines(path), len(separators)), strict=True):
        records: list[TableRecord] = []
        with suppress(BadRecord):  # the separator may be the wrong one; reading the rows reports a real fault
            parsed = parse_records(lines, Dialect(separator, quoted, spaced=True), strict=False)
            records.extend(itertools.islice(parsed, 2 * HEADER_WITHIN))
        for index, record in enumerate(records[:HEADER_WITHIN]):
            dialect = Dialect(separator, quoted, spaced=separator + " " in record.text)
            yield Header(str(path), dialect, record, records[:index], records[index + 1 :])


def _is_title(first: Header, later: Header) -> bool:
    """Returns whether `first` is a title with a known word in it, such as "Text", above the real header."""
    rows = [record for record in first.below if record.width and record.line <= later.record.line]
    if first.record.width > 1 and (not rows or any(record.fits(first.record.width) for record in rows)):
        return False
    width = later.record.width
    return width > 1 and bool(later.below) and all(record.fits(width) for record in later.below)


def _is_quoted(header: Header, notes: list[str]) -> bool:
    """Decides whether quotes wrap the cells. In CSV they do, but TSV is written both with and without quoting."""
    if '"' in header.record.text or not _fits(header, quoted=False):
        return True
    is_tsv = header.dialect.separator == "\t"
    opening = (record for record in header.body(quoted=False) if any(cell.startswith('"') for cell in record.cells))
    if (first := next(opening, None)) is None:  # Both readings give the same cells.
        return True
    if not _fits(header, quoted=True) or (is_tsv and not all(map(_is_as_written, header.body(quoted=True)))):
        if is_tsv:
            notes.append(f"{header.at(first)}: the cells are not quoted, so quotes are kept as text; {AS_SYNTAX}")
        return not is_tsv
    # Both readings give whole rows. Only a program that quotes its cells would double a quote.
    if any('"' in cell and '""' in record.text for record in header.body(quoted=True) for cell in record.cells):
        return True
    joined = next((record for record in header.body(quoted=True) if record.last_line > record.line), None)
    if joined and header.record.width > 1:
        doubt = f"{header.at(joined)}: a quote joins lines that could each be a row; {AS_TEXT}"
        if is_tsv:
            raise InputError(f"{doubt}, and {AS_SYNTAX}")
        notes.append(doubt)
    elif is_tsv:
        notes.append(f"{header.at(first)}: quotes are read as wrapping a cell, and removed; {AS_TEXT}")
    return True


def _fits(header: Header, quoted: bool) -> bool:
    try:
        return all(record.fits(header.record.width) for record in header.body(quoted))
    except BadRecord:
        return False


def _is_as_written(record: TableRecord) -> bool:
    """Checks that a program which quotes TSV would have written these cells in just this way."""
    spellings = (
        "\t".join('"' + cell.replace('"', '""') + '"' if wrapped.search(cell) else cell for cell in record.cells)
        for wrapped in WRAPPED_CELLS
    )
    return not record.width or record.text.rstrip("\r\n") in spellings


def rows_under(
    header: Header, quoted: bool, mapping: Mapping[str, str], data: DataConfig, notes: list[str]
) -> Iterator[Row]:
    names = _column_names(header, mapping)
    structured = names_for([*TEXT_OR_MESSAGES, "messages"], mapping)
    for record in _row_records(header, quoted, notes):
        pairs, warnings = list[tuple[str, Any]](), {}
        for name, written in zip(names, record.cells, strict=False):
            cell = written if data.csv_verbatim else _with_line_feeds(written, record)
            # Spaces around one line of text are stray; in several lines they may be indentation.
            if not data.csv_verbatim and "\n" not in cell and cell != (trimmed := cell.strip()):
                cell, warnings[fold(name)] = trimmed, TRIMMED
            if cell in FORMULA_ERRORS and not (data.csv_verbatim or data.allow_unused_columns):
                fix = "if that is meant as text, set data.csv_verbatim=true"
                pairs.append((name, Unreadable(f"{name} is the spreadsheet error {cell}; {fix}")))
                continue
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


def _row_records(header: Header, quoted: bool, notes: list[str]) -> Iterator[TableRecord]:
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


def _repeats_header(record: TableRecord, names: list[str]) -> bool:
    """Files joined with `cat` repeat their header, maybe with a byte-order mark before the first cell's quote."""
    cells = [cell.strip('\ufeff"') if cell.startswith("\ufeff") else cell for cell in record.cells[: len(names)]]
    return [cell.strip() for cell in cells] == names


def _with_line_feeds(cell: str, record: TableRecord) -> str:
    """Saving a file with another system's line ends changes those inside its cells too."""
    if "\r" not in cell:
        return cell
    return cell.replace("\r\n", "\n") if record.text.endswith("\n") else CARRIAGE_RETURN.sub("\n", cell)


def _parse_messages(cell: str, name: str) -> Any:
    """Parses JSON, or Python's spelling, which pandas writes."""
    try:
        return ast.literal_eval(cell.strip()) if re.match(r"\s*\[\s*\{\s*'", cell) else JSON.decode(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        return Unreadable(f"{name} looks like a list of messages, but is not valid JSON ({error!s:.100})")
