"""The text of a file, a piece at a time."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import webencodings

from lorafit.data.row import MAX_CHARACTERS, TOO_LARGE
from lorafit.errors import InputError

PIECE_BYTES = 1 << 20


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
    """`.csv` for `Rows.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def read_pieces(path: Path, translate: bool = True) -> Iterator[str]:
    """With `translate`, every line end comes back as a line feed. None is split between two pieces."""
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
    """Lines with their ends as written. `str.splitlines` would also split at characters that belong to the text."""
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
