"""A table's header: the first record that gives rows a shape. A title may stand above it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lorafit.data.columns import HOW_TO_MAP, LEADING, NAMES, names_for
from lorafit.data.row import fold
from lorafit.data.table.records import BadRecord, Dialect, Record, parse_records
from lorafit.data.text_file import format_of, read_lines
from lorafit.errors import InputError

HEADER_WITHIN = 20  # records


@dataclass(frozen=True)
class Header:
    source: str  # the file, or its sheet
    dialect: Dialect
    record: Record
    above: list[Record]
    below: list[Record]  # the first few

    unit = "line"

    def at(self, record: Record) -> str:
        return f"{self.source}, {self.unit} {record.line}"

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.record.cells[: self.record.width]]

    def body(self, quoted: bool) -> Iterator[Record]:
        lines = itertools.islice(read_lines(Path(self.source)), self.record.last_line, None)
        return parse_records(lines, self.dialect._replace(quoted=quoted), self.record.last_line + 1)

    def rows_above(self) -> list[Record]:
        """Records that are passed over, though they are as full as a row."""
        full = max(self.record.width, 2)
        return [record for record in self.above if sum(bool(cell.strip()) for cell in record.cells) >= full]


def find_header(path: Path, mapping: Mapping[str, str], quoted: bool, notes: list[str]) -> Header | None:
    """None for a file with nothing in it."""
    header = choose_header(_possible_headers(path, quoted), mapping, notes)
    if header is None and (first_line := next(filter(str.strip, read_lines(path)), "")):
        raise no_header(str(path), first_line)
    return header


def no_header(source: str, first_line: str) -> InputError:
    return InputError(
        f"{source}: no header with a column such as {', '.join(LEADING)}; it begins {first_line.strip()[:200]!r}. "
        + HOW_TO_MAP
    )


def choose_header(possible: Iterable[Header], mapping: Mapping[str, str], notes: list[str]) -> Header | None:
    known, leading = names_for(NAMES, mapping), names_for(LEADING, mapping)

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
    """Each of the first records, under each separator."""
    separators = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"  # the first wins where there is one column
    for separator, lines in zip(separators, itertools.tee(read_lines(path), len(separators)), strict=True):
        records = _first_records(lines, Dialect(separator, quoted, spaced=True))
        for index, record in enumerate(records[:HEADER_WITHIN]):
            dialect = Dialect(separator, quoted, spaced=separator + " " in record.text)
            yield Header(str(path), dialect, record, records[:index], records[index + 1 :])


def _first_records(lines: Iterable[str], dialect: Dialect) -> list[Record]:
    records: list[Record] = []
    with suppress(BadRecord):  # the separator may be the wrong one; reading the rows reports a real fault
        records.extend(itertools.islice(parse_records(lines, dialect, strict=False), 2 * HEADER_WITHIN))
    return records


def _is_title(first: Header, later: Header) -> bool:
    """Whether `first` is a title with a known word in it, such as "Text", above the real header."""
    rows = [record for record in first.below if record.width and record.line <= later.record.line]
    if first.record.width > 1 and (not rows or any(record.fits(first.record.width) for record in rows)):
        return False
    width = later.record.width
    return width > 1 and bool(later.below) and all(record.fits(width) for record in later.below)
