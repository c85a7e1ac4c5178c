"""Records on disk, memory-mapped, so that all the ranks of a node share one copy."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lorafit.data.columns import Columns


class Record(NamedTuple):
    tokens: NDArray[np.integer]
    is_target: NDArray[np.bool_]
    extra: bytes = b""
    restated: bytes = b""  # what the tokens say, in another form; so it is no part of a fingerprint
    identity: bytes = b""  # whatever else tells this row from one with the same tokens


@dataclass
class Encoded:
    records: list[Record] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # before any was cut or dropped
    events: list[str] = field(default_factory=list)  # each is counted, and reads on from "3 rows: "
    lost_targets: int = 0  # tokens to train on that lay past the cut
    is_too_long: bool = False  # a prompt, which has no targets to lose, was dropped for its length
    is_split: bool = False  # the records are pieces of one text, and each is held out or not by itself


class Encoder(Protocol):
    def __call__(self, row: Columns) -> Encoded:
        """Raises BadRow."""


type Counts = dict[str, tuple[int, str]]  # how many rows, and the first

TARGET_BIT = np.uint32(1 << 31)


@dataclass
class Block:
    """The records of some rows, laid out as on disk."""

    row_count: int = 0
    tokens: bytearray = field(default_factory=bytearray)
    extras: bytearray = field(default_factory=bytearray)
    # For each record: its tokens, its extra bytes, and 1 if it is the first of its row, or a piece of a text.
    index: array = field(default_factory=lambda: array("q"))
    restated: bytearray = field(default_factory=bytearray)  # a line for each record, if the encoder restates them
    lengths: array = field(default_factory=lambda: array("q"))
    identities: bytearray = field(default_factory=bytearray)  # 8 bytes for each row, which its copies share
    lost_targets: int = 0
    lost_rows: float = 0  # a row that is cut short counts by the share of its targets that it loses
    split_pieces: int = 0  # records that came of splitting a text
    events: Counts = field(default_factory=dict)
    unused: Counts = field(default_factory=dict)  # by column
    ignored: set[str] = field(default_factory=set)  # those of data.ignore_columns that some row has
    problems: list[str] = field(default_factory=list)

    def add(self, where: str, encoded: Encoded, unused: Sequence[str] = ()) -> None:
        self.row_count += 1
        self.lost_targets += encoded.lost_targets
        kept = sum(np.count_nonzero(record.is_target) for record in encoded.records)
        self.lost_rows += encoded.lost_targets / (encoded.lost_targets + kept or 1) + encoded.is_too_long
        rows = [[piece] for piece in encoded.records] if encoded.is_split else filter(None, [encoded.records])
        self.identities += b"".join(map(_identity, rows))
        self.split_pieces += len(encoded.records) * encoded.is_split
        self.lengths.extend(encoded.lengths)
        for number, (tokens, is_target, extra, restated, _) in enumerate(encoded.records):
            self.tokens += (tokens.astype(np.uint32) | is_target * TARGET_BIT).tobytes()
            self.extras += extra
            self.restated += restated and restated + b"\n"
            self.index.extend((len(tokens), len(extra), number == 0 or encoded.is_split))
        _count(self.events, dict.fromkeys(encoded.events, (1, where)))
        _count(self.unused, dict.fromkeys(unused, (1, where)))

    def count_targets(self) -> int:
        return int(np.count_nonzero(np.frombuffer(self.tokens, np.uint32) >= TARGET_BIT))


def _identity(records: list[Record]) -> bytes:
    """Of what the model sees, so an id or a date in another column does not make a copy differ."""
    tokens = np.concatenate([record.tokens for record in records]).astype(np.uint32)
    return hashlib.blake2b(tokens.tobytes() + records[0].identity, digest_size=8).digest()


def _count(total: Counts, more: Counts) -> None:
    for event, (count, where) in more.items():
        earlier, first = total.get(event, (0, where))
        total[event] = (earlier + count, first)


def write_store(folder: Path, blocks: Iterable[Block], notes: list[str]) -> None:
    """`notes` may grow while the blocks are made."""
    total, targets = Block(), 0
    parts = {name: hashlib.sha256() for name in ("tokens", "extras", "index", "lengths", "restated", "identities")}
    for block in blocks:
        total.row_count += block.row_count
        total.lost_targets += block.lost_targets
        total.lost_rows += block.lost_rows
        total.split_pieces += block.split_pieces
        targets += block.count_targets()
        _count(total.events, block.events)
        _count(total.unused, block.unused)
        total.ignored |= block.ignored
        for name, digest in parts.items():
            with (folder / name).open("ab") as file:
                file.write(getattr(block, name))
            digest.update(getattr(block, name))
    fingerprint = hashlib.sha256(b"".join(parts[name].digest() for name in ("tokens", "extras", "index"))).hexdigest()
    summary = {
        "rows": total.row_count,
        "targets": targets,
        "lost_targets": total.lost_targets,
        "lost_rows": total.lost_rows,
        "split_pieces": total.split_pieces,
        "events": total.events,
        "unused": total.unused,
        "ignored": sorted(total.ignored),
        "notes": notes,
        "fingerprint": fingerprint,
    }
    (folder / "summary.json").write_text(json.dumps(summary))


class Store:
    def __init__(self, folder: Path, source_fingerprint: str) -> None:
        self.source_fingerprint = source_fingerprint
        summary = json.loads((folder / "summary.json").read_bytes())
        self.row_count: int = summary["rows"]
        self.targets: int = summary["targets"]
        self.lost_targets: int = summary["lost_targets"]
        self.lost_rows: float = summary["lost_rows"]
        self.split_pieces: int = summary["split_pieces"]
        self.events: Counts = summary["events"]
        self.unused: Counts = summary["unused"]
        self.ignored: list[str] = summary["ignored"]
        self.notes: list[str] = summary["notes"]
        self.fingerprint: str = summary["fingerprint"]
        self.uncut_lengths = _mapped(folder / "lengths", np.int64)
        self.identities = _mapped(folder / "identities", np.int64)  # by row number
        self._tokens = _mapped(folder / "tokens", np.uint32)
        self.extras = _mapped(folder / "extras", np.uint8)
        self._restated = _mapped(folder / "restated", np.uint8)
        self._line_ends = np.flatnonzero(self._restated == ord("\n"))
        self._index = _mapped(folder / "index", np.int64).reshape(-1, 3)
        self._ends = self._index[:, :2].cumsum(axis=0)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Record:
        (token_end, extra_end), (token_count, extra_size, _) = self._ends[index], self._index[index]
        tokens = np.asarray(self._tokens[token_end - token_count : token_end])
        extra = self.extras[extra_end - extra_size : extra_end].tobytes()
        return Record((tokens & ~TARGET_BIT).astype(np.int64), tokens >= TARGET_BIT, extra, self._line(index))

    def _line(self, index: int) -> bytes:
        if not len(self._line_ends):
            return b""
        return self._restated[self._line_ends[index - 1] + 1 if index else 0 : self._line_ends[index]].tobytes()

    @property
    def lengths(self) -> NDArray[np.integer]:
        return self._index[:, 0]

    def row_numbers(self) -> NDArray[np.integer]:
        """For each record, which of the kept rows it came from. A piece of a text counts as a row."""
        return self._index[:, 2].cumsum() - 1


def _mapped(path: Path, dtype: type[np.integer]) -> NDArray[np.integer]:
    return np.memmap(path, dtype, mode="r") if path.exists() and path.stat().st_size else np.empty(0, dtype)
