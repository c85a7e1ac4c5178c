"""A `.txt` or `.md` file as rows of text."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from lorafit.data.boundaries import best_boundary
from lorafit.data.columns import LEADING, NAMES, names_for
from lorafit.data.row import Row, fold
from lorafit.data.table.header import HEADER_WITHIN
from lorafit.data.text_file import format_of, read_pieces
from lorafit.errors import InputError

PASSAGE_CHARACTERS = 1 << 18
NUL = "the text holds NUL characters, as UTF-16 without a byte-order mark does; save it as UTF-8"
OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


class Passage(str):
    """A document, or as much of a long one as is tokenised at once."""

    is_last = True


def read_document(path: Path, mapping: Mapping[str, str]) -> Iterator[Row]:
    line = 1
    for passage in _passages(path):
        if line == 1 and format_of(path) == ".txt":
            _refuse_rows(path, passage, mapping)
        yield Row(f"{path}, line {line}", {"text": passage}, len(passage), {"text": NUL} if "\0" in passage else None)
        line += passage.count("\n")


def _passages(path: Path) -> Iterator[Passage]:
    rest = ""
    for piece in read_pieces(path):
        rest += piece
        while len(rest) > 2 * PASSAGE_CHARACTERS:
            end = best_boundary(rest, PASSAGE_CHARACTERS // 2, PASSAGE_CHARACTERS)
            end -= rest[end - 1] == "\n"  # it opens the next passage, whose first token may not be trained
            passage, rest = Passage(rest[:end]), rest[end:]
            passage.is_last = False
            yield passage
    yield Passage(rest)


def _refuse_rows(path: Path, text: str, mapping: Mapping[str, str]) -> None:
    """Excel saves tables as `.txt`, and people save JSON so. As text, their syntax would be trained on."""
    known, leading = names_for(NAMES, mapping), names_for(LEADING, mapping)
    advice = "To read its rows, rename it to end in {}; to train on it as text, in .md"
    if OPENS_JSON.match(text) and leading.intersection(map(fold, re.findall(r'"([^"\n]*)"\s*:', text))):
        raise InputError(f"{path}: a .txt file is a document, but this one holds JSON. {advice.format('.jsonl')}")
    for number, line in enumerate(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN], 1):
        names = {fold(cell.strip(' "')) for cell in re.split(r"[\t,;|]", line)}
        if names & leading and len(names & known) > 1:
            raise InputError(
                f"{path}, line {number}: a .txt file is a document, but this is a table's header. "
                + advice.format(".csv")
            )
