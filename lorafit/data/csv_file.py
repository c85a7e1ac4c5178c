"""Rows of a CSV or TSV file. Every cell is text: `NA` and `008` stay as they are."""

import csv
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from lorafit.data.columns import HOW_TO_MAP, NAMES, names_for
from lorafit.data.row import MAX_CHARACTERS, Row, fold
from lorafit.data.text_file import read_lines
from lorafit.errors import InputError

HEADER_WITHIN = 20  # lines


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    spaced: bool  # a space follows each separator


def read_csv_rows(path: Path, mapping: Mapping[str, str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    lines = read_lines(path)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    if not "".join(top).strip():
        return
    header = _find_header(path, top, names_for(NAMES, mapping))
    body = itertools.chain(top[header.line :], lines)
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    while True:
        where = f"{path}, line {header.line + reader.line_num + 1}"
        try:
            cells = [_trimmed(cell) for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(
                f'{where}: {error}; a cell with a quote in it is put in quotes, and the quote doubled: "say ""hi"""'
            ) from None
        if any(cells) and cells != header.names:  # joined files repeat their header
            _check_width(where, cells, header)
            fields = {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
            yield Row(where, fields, sum(map(len, cells)))


def _find_header(path: Path, top: list[str], known: set[str]) -> _Header:
    """The line and separator that give the most columns that we know. A title may stand above it."""
    separators = "\t,;|" if ".tsv" in path.name.lower() else ",\t;|"  # the first wins where there is one column
    candidates = [
        _split_header(number, line, separator)
        for number, line in enumerate(top, 1)
        for separator in separators
        if len(line) < MAX_CHARACTERS
    ]
    best = max(candidates, key=lambda header: len(known.intersection(map(fold, header.names))), default=None)
    if best is None or not _is_believable(best, candidates, known):
        first = next(line for line in top if line.strip()).strip()[:200]
        raise InputError(f"{path}: no header with a column that lorafit knows; the file begins {first!r}. {HOW_TO_MAP}")
    names = [fold(name) for name in best.names if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path}, line {best.line}: two columns are named {repeated[0]}; rename one")
    return best


def _is_believable(header: _Header, candidates: list[_Header], known: set[str]) -> bool:
    """One known word, under a line that is just as full, is more likely a cell under a header that we do not know."""
    matches = len(known.intersection(map(fold, header.names)))
    above = [other for other in candidates if other.separator == header.separator and other.line < header.line]
    as_full = any(sum(map(bool, other.names)) >= max(len(header.names), 2) for other in above)
    return matches > 1 or (matches == 1 and not as_full)


def _split_header(number: int, line: str, separator: str) -> _Header:
    names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return _Header(number, separator, [name.strip() for name in names], spaced=separator + " " in line)


def _trimmed(cell: str) -> str:
    """Spaces around one line of text are stray; in several lines they may be indentation."""
    return cell if "\n" in cell else cell.strip()


def _check_width(where: str, cells: list[str], header: _Header) -> None:
    width = max(index for index, name in enumerate(header.names, 1) if name)
    if cells[0].startswith("```") and len(cells) == 1 and "\n" not in cells[0]:
        raise InputError(f"{where}: a Markdown code fence is not a row; remove the line")
    if len(cells) < width or any(cells[width:]):
        raise InputError(
            f"{where}: the row has {len(cells)} cells and the header on line {header.line} has {width}; "
            f"put quotes around a cell that holds {header.separator!r} or a line break"
        )
