"""Whether a table's quotes wrap its cells or belong to their text.

CSV has a rule for this. TSV is written both ways: spreadsheets and `csv` quote it, and `"\\t".join` does not.
"""

from enum import Enum, auto

from lorafit.data.table.header import Header
from lorafit.data.table.records import BadRecord
from lorafit.errors import InputError

AS_TEXT = "data.csv_quoting=none keeps quotes as text"
AS_SYNTAX = "data.csv_quoting=standard reads quotes as wrapping a cell"


class Quotes(Enum):
    """How a cell has them, if the file is read as quoted."""

    BROKEN = auto()  # it cannot be read that way
    BARE = auto()  # in an unwrapped cell, which no program that quotes would leave
    NEEDLESS = auto()  # around plain text
    AROUND_SEPARATOR = auto()  # a tab, or a comma, which Excel wraps in TSV too
    AROUND_LINES = auto()
    DOUBLED = auto()  # inside a wrapped cell, which only a program that quotes would write


def is_quoted(header: Header, notes: list[str]) -> bool:
    """Tries both readings on the whole file. Where both give whole rows, says which was taken, or refuses."""
    width = header.record.width
    if '"' in header.record.text or not all(record.fits(width) for record in header.body(quoted=False)):
        return True
    found = _first_lines(header)
    if found.keys() <= {Quotes.BARE} or (Quotes.DOUBLED in found and not found.keys() & {Quotes.BARE, Quotes.BROKEN}):
        return True
    is_tsv = header.dialect.separator == "\t"
    where = f"{header.source}, line {min(line for quotes, line in found.items() if quotes is not Quotes.BARE)}"
    if is_tsv and found.keys() & {Quotes.BROKEN, Quotes.BARE, Quotes.NEEDLESS}:
        notes.append(f"{where}: the file does not seem to quote its cells, so quotes are kept as text; {AS_SYNTAX}")
        return False
    if Quotes.AROUND_LINES in found and width > 1:
        doubt = f"{header.source}, line {found[Quotes.AROUND_LINES]}: a quote joins lines that could each be a row"
        if is_tsv:
            raise InputError(f"{doubt}; {AS_TEXT}, and {AS_SYNTAX}")
        notes.append(f"{doubt}; {AS_TEXT}")
    elif is_tsv:
        notes.append(f"{where}: quotes are read as wrapping a cell, and removed; {AS_TEXT}")
    return True


def _first_lines(header: Header) -> dict[Quotes, int]:
    """Each way that cells have quotes, and the first line where one does."""
    found: dict[Quotes, int] = {}
    width, last_line = header.record.width, header.record.last_line
    try:
        for record in header.body(quoted=True):
            if not record.fits(width):
                return found | {Quotes.BROKEN: record.line}
            last_line = record.last_line
            for cell in record.cells if '"' in record.text else ():
                if quotes := _quotes_of(cell, record.text):
                    found.setdefault(quotes, record.line)
    except BadRecord:
        return found | {Quotes.BROKEN: last_line + 1}
    return found


def _quotes_of(cell: str, record_text: str) -> Quotes | None:
    if not cell or '"' + cell.replace('"', '""') + '"' not in record_text:
        return Quotes.BARE if '"' in cell else None
    if '"' in cell:
        return Quotes.DOUBLED
    if "\n" in cell or "\r" in cell:
        return Quotes.AROUND_LINES
    return Quotes.AROUND_SEPARATOR if "," in cell or "\t" in cell else Quotes.NEEDLESS
