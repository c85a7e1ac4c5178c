"""Reads a file's text a piece at a time, and JSON rows from that, whether in one array or one after another."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import webencodings

from lorafit.data.row import JSON, MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, Row
from lorafit.errors import InputError

PIECE_BYTES = 1 << 20
BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # joining files with `cat` leaves their BOMs here
NOT_JSON = {"`": "a Markdown code fence", "/": "a comment", "#": "a comment"}


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def format_of(path: Path) -> str:
    """Returns the suffix under any compression's, such as `.csv` for `Rows.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def read_pieces(path: Path, translate: bool = True) -> Iterator[str]:
    """With `translate`, every line end comes back as a line feed. No line end is split between two pieces."""
    newlines = io.IncrementalNewlineDecoder(None, translate)
    line = 1
    try:
        with DECOMPRESSORS.get(path.suffix.lower(), lambda plain: plain.open("rb"))(path) as file:
            pieces, _ = webencodings.iter_decode(iter(lambda: file.read(PIECE_BYTES), b""), "utf-8", errors="strict")
            for piece in map(newlines.decode, pieces):
                line += piece.count("\n")
                yield piece
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise InputError(f"{path}, line {line}: is not {error.encoding.upper()} text; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None
    yield newlines.decode("", final=True)


def read_lines(path: Path) -> Iterator[str]:
    """Yields lines with their ends as written. `str.splitlines` would also split at characters of the text."""
    rest, count = "", 0
    for piece in read_pieces(path, translate=False):
        lines = io.StringIO(rest + piece, newline="").readlines()
        rest = lines.pop() if lines and not lines[-1].endswith(("\n", "\r")) else ""
        yield from lines
        count += len(lines)
        if len(rest) > MAX_CHARACTERS:
            raise InputError(f"{path}, line {count + 1}: {TOO_LARGE}")
    if rest:
        yield rest


def read_json_rows(path: Path) -> Iterator[Row]:
    cursor = _Cursor(path)
    array_line = None
    while character := cursor.peek():
        if character == "[" and array_line is None:
            array_line = cursor.line
            cursor.move_to(cursor.position + 1)
        elif character == "]" and array_line is not None:
            array_line = None
            cursor.move_to(cursor.position + 1)
        elif character in NOT_JSON:
            raise InputError(f"{cursor.where}: {NOT_JSON[character]} is not JSON; remove the line")
        else:
            yield cursor.take_row()
    if array_line is not None:
        raise InputError(f"{path}, line {array_line}: the array that opens here never closes; is the file cut short?")


class _Cursor:
    """A place in the file, with more than the largest row's worth of text in view."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pieces = read_pieces(path)
        self.text = ""
        self.position = 0
        self.line = 1
        self.at_last_piece = False

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position
        while len(self.text) - self.position <= MAX_CHARACTERS and not self.at_last_piece:
            piece = next(self.pieces, None)
            self.at_last_piece = piece is None
            self.text, self.position = self.text[self.position :] + (piece or ""), 0

    def peek(self) -> str:
        """Returns the next character that matters, or nothing at the end of the file."""
        self.move_to(self.position)
        while (gap := BETWEEN_ROWS.match(self.text, self.position)) and gap.end() > self.position:
            self.move_to(gap.end())
        return self.text[self.position : self.position + 1]

    def take_row(self) -> Row:
        try:
            fields, end = JSON.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            raise InputError(f"{self.where}: {self._explain(error)}") from None
        except RecursionError:
            raise InputError(f"{self.where}: {TOO_DEEP}") from None
        except ValueError:
            raise InputError(f"{self.where}: the row has a number with thousands of digits") from None
        row = Row(self.where, fields, end - self.position)
        if row.size > MAX_CHARACTERS:
            raise InputError(f"{self.where}: {TOO_LARGE}")
        self.move_to(end)
        return row

    def _explain(self, error: json.JSONDecodeError) -> str:
        out_of_view = error.msg.startswith("Unterminated string") and not self.at_last_piece
        if out_of_view or error.pos - self.position >= MAX_CHARACTERS:
            return TOO_LARGE
        line = self.line + self.text.count("\n", self.position, error.pos)
        near = self.text[max(self.position, error.pos - 20) : error.pos + 20]
        reason = error.msg.removesuffix(" at")
        if self.text[self.position : error.pos].rstrip().endswith(",") and self.text[error.pos :][:1] in ("}", "]"):
            reason = "a comma after the last item"
        return f"the row is not valid JSON: {reason} on line {line}, near {near!r}"
