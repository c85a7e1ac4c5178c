"""Reads a `.txt` or `.md` file as rows of text, and splits long texts at natural boundaries."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lorafit.data.columns import LEADING, NAMES, names_for
from lorafit.data.readers.table import HEADER_WITHIN
from lorafit.data.readers.text import format_of, read_pieces
from lorafit.data.row import Row, fold
from lorafit.errors import InputError

PASSAGE_CHARACTERS = 1 << 18
OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
# Best first: before a Markdown heading, and after a paragraph, a line, a sentence or a word.
BOUNDARIES = [
    re.compile(each) for each in (r"\n\n(?=#{1,6} )", r"\n[ \t]*\n", r"\n", r"[.!?](?=\s)|\u3002", r"\S(?=\s)")
]


class Passage(str):
    """A document, or as much of a long one as is tokenised at once."""

    is_last = True


def read_document(path: Path, mapping: Mapping[str, str]) -> Iterator[Row]:
    line = 1
    for passage in _passages(path):
        if line == 1 and format_of(path) == ".txt":
            _refuse_rows(path, passage, mapping)
        if passage.count("\0") > len(passage) / 4:
            raise InputError(f"{path}, line {line}: looks like UTF-16 without a byte-order mark; save it as UTF-8")
        yield Row(f"{path}, line {line}", {"text": passage}, len(passage))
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
    """Refuses a table or JSON that was saved as `.txt`, since its syntax would be trained on as text."""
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


def best_boundary(text: str, low: int, high: int) -> int:
    """Returns the last place of the best kind within these characters, or else their end."""
    for pattern in BOUNDARIES:
        if ends := [match.end() for match in pattern.finditer(text, low, high)]:
            return ends[-1]
    return high


def split_tokens(
    text: str, tokens: NDArray[np.integer], starts: NDArray[np.integer], most: int, bos: int | None
) -> Iterator[NDArray[np.integer]]:
    """Splits a text's tokens into examples of at most `most`. `starts` says where in the text each token begins.

    An example's first token is never a target. So it is BOS if the text has one, and otherwise the token before.
    """
    begin = 1
    while begin < len(tokens):
        end = min(begin + most - 1, len(tokens))
        if end < len(tokens):
            limit = max(min(end, len(tokens) - 2), begin + 1)  # EOS alone is no example
            place = best_boundary(text, starts[(begin + limit) // 2], starts[limit])
            # The bytes of one character may be several tokens, which start at the same place and so stay together.
            end = found if (found := int(starts.searchsorted(place))) > begin else limit
        yield np.append(tokens[0 if tokens[0] == bos else begin - 1], tokens[begin:end])
        begin = end
