"""Records on disk, memory-mapped, so that all the ranks of a node share one copy."""

import hashlib
import json
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lorafit.data.record import Encoded, Record

TARGET_BIT = np.uint32(1 << 31)


@dataclass
class Block:
    """The records of some rows, laid out as on disk."""

    row_count: int = 0
    tokens: bytearray = field(default_factory=bytearray)
    extras: bytearray = field(default_factory=bytearray)
    index: array = field(
        default_factory=lambda: array("q")
    )  # a record's tokens, its extra bytes, 1 if first of its row
    lengths: array = field(default_factory=lambda: array("q"))
    events: dict[str, tuple[int, str]] = field(default_factory=dict)  # how many rows, and the first
    problems: list[str] = field(default_factory=list)

    def add(self, where: str, encoded: Encoded) -> None:
        self.row_count += 1
        self.lengths.extend(encoded.lengths)
        for number, (tokens, is_target, extra) in enumerate(encoded.records):
            self.tokens += (tokens.astype(np.uint32) | is_target * TARGET_BIT).tobytes()
            self.extras += extra
            self.index.extend((len(tokens), len(extra), number == 0))
        _count(self.events, dict.fromkeys(encoded.events, (1, where)))


def _count(total: dict[str, tuple[int, str]], more: dict[str, tuple[int, str]]) -> None:
    for event, (count, where) in more.items():
        earlier, first = total.get(event, (0, where))
        total[event] = (earlier + count, first)


def write_store(folder: Path, blocks: Iterable[Block]) -> None:
    row_count, events = 0, Block().events
    parts = {name: hashlib.sha256() for name in ("tokens", "extras", "index", "lengths")}
    for block in blocks:
        row_count += block.row_count
        _count(events, block.events)
        for name, digest in parts.items():
            with (folder / name).open("ab") as file:
                file.write(getattr(block, name))
            digest.update(getattr(block, name))
    fingerprint = hashlib.sha256(b"".join(parts[name].digest() for name in ("tokens", "extras", "index"))).hexdigest()
    (folder / "summary.json").write_text(json.dumps({"rows": row_count, "events": events, "fingerprint": fingerprint}))


class Store:
    def __init__(self, folder: Path, source_fingerprint: str) -> None:
        self.source_fingerprint = source_fingerprint
        summary = json.loads((folder / "summary.json").read_bytes())
        self.row_count: int = summary["rows"]
        self.events: dict[str, tuple[int, str]] = summary["events"]
        self.fingerprint: str = summary["fingerprint"]
        self.uncut_lengths = _mapped(folder / "lengths", np.int64)
        self._tokens = _mapped(folder / "tokens", np.uint32)
        self._extras = _mapped(folder / "extras", np.uint8)
        self._index = _mapped(folder / "index", np.int64).reshape(-1, 3)
        self._ends = self._index[:, :2].cumsum(axis=0)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Record:
        (token_end, extra_end), (token_count, extra_size, _) = self._ends[index], self._index[index]
        tokens = np.asarray(self._tokens[token_end - token_count : token_end])
        extra = self._extras[extra_end - extra_size : extra_end].tobytes()
        return Record((tokens & ~TARGET_BIT).astype(np.int64), tokens >= TARGET_BIT, extra)

    @property
    def lengths(self) -> NDArray[np.integer]:
        return self._index[:, 0]

    def row_numbers(self) -> NDArray[np.integer]:
        """For each record, which of the kept rows it came from."""
        return self._index[:, 2].cumsum() - 1


def _mapped(path: Path, dtype: type[np.integer]) -> NDArray[np.integer]:
    return np.memmap(path, dtype, mode="r") if path.exists() and path.stat().st_size else np.empty(0, dtype)
