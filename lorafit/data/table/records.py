"""Lines of a table as records of cells."""

import csv
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from lorafit.data.row import MAX_CHARACTERS, Unreadable


class Dialect(NamedTuple):
    separator: str
    quoted: bool  # whether quotes wrap a cell, or are part of its text
    spaced: bool  # a space follows each separator


class Record(NamedTuple):
    line: int
    last_line: int
    cells: list[str]
    text: str  # as written
    remarks: Mapping[int, str | Unreadable] | None = None  # on a workbook's cells: a warning, or a fault

    @property
    def width(self) -> int:
        """Its cells, up to the last that holds something."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width

    def fits(self, width: int) -> bool:
        """Whether it could be a row, or a blank line, under a header of this width."""
        return not self.width or self.width <= width <= len(self.cells)


class BadRecord(Exception):
    """Reads on from the file's name."""


def parse_records(lines: Iterable[str], dialect: Dialect, first_line: int = 1, strict: bool = True) -> Iterator[Record]:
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
            yield Record(line, line + len(taken) - 1, cells, "".join(taken))
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise BadRecord(f"line {line}: {error}") from None
