"""Stores tokenised rows in memory-mapped files, so that a data set need not fit in memory."""

import hashlib
import json
from array import array
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorafit.data.tokens import ImageSpan
from lorafit.models.image import Image, Stamp, stamp_of

type Counts = dict[str, tuple[int, str]]  # how many rows, and where the first is

STAMPS = "stamps.json"
TARGET_BIT = np.uint32(1 << 31)
TOKENS_AT_ONCE = 1 << 22
FINGERPRINTED = ("tokens", "extras", "index")  # Checkpoints keep a hash of these files, so their layout may not change.


class SplitMark(IntEnum):
    """What a row's `split` column says."""

    NONE = 0
    TRAIN = 1
    HELD_OUT = 2


class TokenRecord(NamedTuple):
    tokens: NDArray[np.integer]
    is_target: NDArray[np.bool_]
    extra: bytes = b""
    restated: bytes = b""  # It repeats the tokens in another form, so no fingerprint holds it.
    identity: bytes = b""  # whatever else tells this row from one with the same tokens
    images: tuple[ImageSpan, ...] = ()


@dataclass
class Encoded:
    records: list[TokenRecord] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # before any was cut or dropped
    events: list[str] = field(default_factory=list)  # each is counted, and completes "3 of 9 rows: ..."
    unused: list[str] = field(default_factory=list)  # the columns that a warning names
    lost_targets: int = 0  # tokens to train on that lay past the cut
    is_too_long: bool = False  # a prompt, which has no targets to lose, was dropped for its length
    is_split: bool = False  # the records are pieces of one text, and each is held out or not by itself


@dataclass(eq=False)
class Tally:
    """Counts what happened to some rows, for the warnings and refusals that a run gives."""

    row_count: int = 0
    targets: int = 0
    lost_targets: int = 0
    lost_rows: float = 0  # A row that is cut short counts by the share of its targets that it loses.
    split_pieces: int = 0  # the records that came from splitting a text
    image_count: int = 0
    events: Counts = field(default_factory=dict)
    unused: Counts = field(default_factory=dict)  # by column
    ignored: Counts = field(default_factory=dict)  # by column of data.ignore_columns

    def include(self, other: "Tally") -> None:
        for name in (each.name for each in fields(Tally)):
            if isinstance(total := getattr(self, name), dict):
                _count(total, getattr(other, name))
            else:
                setattr(self, name, total + getattr(other, name))


@dataclass(eq=False)
class Block(Tally):
    """The records of some rows, laid out as on disk."""

    tokens: bytearray = field(default_factory=bytearray)
    extras: bytearray = field(default_factory=bytearray)
    # Each record has three numbers: its tokens, its extra bytes, and 1 if it starts a row or is a piece of a text.
    index: array = field(default_factory=lambda: array("q"))
    restated: bytearray = field(default_factory=bytearray)  # a line for each record, if the encoder restates them
    lengths: array = field(default_factory=lambda: array("q"))
    identities: bytearray = field(default_factory=bytearray)  # 8 bytes for each row, which its copies share
    marks: bytearray = field(default_factory=bytearray)  # a SplitMark for each row
    kept: array = field(default_factory=lambda: array("q"))  # for each row that was read, how many rows it became
    problems: list[str] = field(default_factory=list)
    spans: bytearray = field(default_factory=bytearray)  # a line for each record, which is empty without images
    digests: bytearray = field(default_factory=bytearray)  # of the records' images
    contents: dict[str, bytes] = field(default_factory=dict)  # by digest, of the images that have no file of their own
    stamps: dict[str, Stamp] = field(default_factory=dict)  # by path, of the image files that the rows name

    def add(self, where: str, encoded: Encoded, mark: SplitMark = SplitMark.NONE) -> None:
        self.row_count += 1
        kept = sum(int(np.count_nonzero(record.is_target)) for record in encoded.records)
        self.targets += kept
        self.lost_targets += encoded.lost_targets
        self.lost_rows += encoded.lost_targets / (encoded.lost_targets + kept or 1) + encoded.is_too_long
        rows = [[piece] for piece in encoded.records] if encoded.is_split else list(filter(None, [encoded.records]))
        self.kept.append(len(rows))
        for row in rows:
            self.identities += _identity(row)
            self.marks.append(mark)
        self.split_pieces += len(encoded.records) * encoded.is_split
        self.lengths.extend(encoded.lengths)
        for number, (tokens, is_target, extra, restated, _, images) in enumerate(encoded.records):
            self._add_images(images)
            self.tokens += (tokens.astype(np.uint32) | is_target * TARGET_BIT).tobytes()
            self.extras += extra
            self.restated += restated and restated + b"\n"
            self.index.extend((len(tokens), len(extra), number == 0 or encoded.is_split))
        _count(self.events, dict.fromkeys(encoded.events, (1, where)))
        _count(self.unused, dict.fromkeys(encoded.unused, (1, where)))

    def _add_images(self, spans: tuple[ImageSpan, ...]) -> None:
        described = []
        for span in spans:
            image, place = span.image, [span.start, span.length, span.settings, span.grid]
            path = None if isinstance(image.source, bytes) else str(image.source)
            self.contents |= {} if path else {image.digest: image.content}
            self.digests += image.digest.encode()
            described.append([image.digest, image.width, image.height, path, image.stamp, *place])
        self.image_count += len(spans)
        self.spans += json.dumps(described).encode() + b"\n" if spans else b"\n"


def _identity(records: list[TokenRecord]) -> bytes:
    """Hashes what the model sees, so an id or a date in another column does not make a copy differ."""
    tokens = np.concatenate([record.tokens for record in records]).astype(np.uint32)
    images = "".join(span.image.digest for record in records for span in record.images).encode()
    return hashlib.blake2b(tokens.tobytes() + records[0].identity + images, digest_size=8).digest()


def _count(total: Counts, more: Counts) -> None:
    for event, (count, where) in more.items():
        earlier, first = total.get(event, (0, where))
        total[event] = (earlier + count, first)


def write_store(folder: Path, blocks: Iterable[Block], notes: list[str]) -> None:
    """Writes the blocks end to end. `notes` is written last, since reading the rows adds to it."""
    total, digests = Tally(), {name: hashlib.sha256() for name in FINGERPRINTED}
    images, stamps = hashlib.sha256(), dict[str, Stamp]()
    for block in blocks:
        total.include(block)
        for name in (*FINGERPRINTED, "lengths", "restated", "identities", "marks", "kept", "spans"):
            with (folder / name).open("ab") as file:
                file.write(getattr(block, name))
        for name, digest in digests.items():
            digest.update(getattr(block, name))
        for name, content in block.contents.items():
            (folder / name).write_bytes(content)
        images.update(block.digests)
        stamps |= block.stamps
    parts = [*digests.values(), *[images] * bool(total.image_count)]
    fingerprint = hashlib.sha256(b"".join(digest.digest() for digest in parts)).hexdigest()
    summary = {"tally": asdict(total), "notes": notes, "fingerprint": fingerprint}
    (folder / STAMPS).write_text(json.dumps(stamps))
    (folder / "summary.json").write_text(json.dumps(summary))


def has_changed_images(folder: Path) -> bool:
    """Returns whether an image file that the stored rows name has changed, gone or appeared."""
    return any(stamp_of(path) != stamp for path, stamp in json.loads((folder / STAMPS).read_bytes()).items())


class _Lines:
    """A file with a line for each record, or an empty one."""

    def __init__(self, path: Path) -> None:
        self._text = _mapped(path, np.uint8)
        self._ends = np.flatnonzero(self._text == ord("\n"))

    def __getitem__(self, index: int) -> bytes:
        if len(self._ends) == len(self._text):
            return b""
        return self._text[self._ends[index - 1] + 1 if index else 0 : self._ends[index]].tobytes()


class Store(Tally):
    """The records of one source, read from memory-mapped files."""

    def __init__(self, folder: Path, source_fingerprint: str) -> None:
        summary = json.loads((folder / "summary.json").read_bytes())
        super().__init__(**summary["tally"])
        self.notes: list[str] = summary["notes"]
        self.fingerprint: str = summary["fingerprint"]
        self.source_fingerprint = source_fingerprint
        self.marks = _mapped(folder / "marks", np.uint8)  # by row number
        self.uncut_lengths = _mapped(folder / "lengths", np.int64)
        self.identities = _mapped(folder / "identities", np.int64)  # by row number
        self._kept = _mapped(folder / "kept", np.int64)
        self._tokens = _mapped(folder / "tokens", np.uint32)
        self.extras = _mapped(folder / "extras", np.uint8)
        self._folder, self._restated, self._spans = folder, _Lines(folder / "restated"), _Lines(folder / "spans")
        self._index = _mapped(folder / "index", np.int64).reshape(-1, 3)
        self.lengths = self._index[:, 0]
        self._ends = self._index[:, :2].cumsum(axis=0)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> TokenRecord:
        (token_end, extra_end), (token_count, extra_size, _) = self._ends[index], self._index[index]
        tokens = np.asarray(self._tokens[token_end - token_count : token_end])
        extra = self.extras[extra_end - extra_size : extra_end].tobytes()
        ids, is_target = (tokens & ~TARGET_BIT).astype(np.int64), tokens >= TARGET_BIT
        return TokenRecord(ids, is_target, extra, self._restated[index], images=self._images(index))

    def _images(self, index: int) -> tuple[ImageSpan, ...]:
        spans = []
        for digest, width, height, path, stamp, start, length, settings, grid in json.loads(self._spans[index] or "[]"):
            file = Path(path) if path else self._folder / digest
            image = Image(digest, width, height, file, stamp if path else stamp_of(file))
            spans.append(ImageSpan(image, start, length, settings, grid and tuple(grid)))
        return tuple(spans)

    def distinct_tokens(self) -> set[int]:
        starts = range(0, len(self._tokens), TOKENS_AT_ONCE)
        parts = (np.unique(self._tokens[start : start + TOKENS_AT_ONCE] & ~TARGET_BIT) for start in starts)
        return {token for part in parts for token in part.tolist()}

    def row_numbers(self) -> NDArray[np.integer]:
        """Returns the number of the kept row that each record came from. A piece of a text counts as a row."""
        return self._index[:, 2].cumsum() - 1

    def source_rows(self) -> NDArray[np.integer]:
        """Returns the place of each record's row among all the rows that were read, counting from 0."""
        return np.repeat(np.arange(len(self._kept)), self._kept)[self.row_numbers()]


def _mapped(path: Path, dtype: type[np.integer]) -> NDArray[np.integer]:
    return np.memmap(path, dtype, mode="r") if path.exists() and path.stat().st_size else np.empty(0, dtype)
