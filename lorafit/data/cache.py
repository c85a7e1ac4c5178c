"""Each source is tokenised once. The key is the content of all that decides its tokens, so no entry goes stale."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import cached_assets_path

from lorafit.data.columns import Columns
from lorafit.data.record import Encoded, Encoder
from lorafit.data.row import BadRow, Row
from lorafit.data.sources import Table
from lorafit.data.store import Block, Store, write_store
from lorafit.data.template import UnfitTemplate
from lorafit.data.workers import map_chunks
from lorafit.errors import InputError

CHUNK_ROWS = 256
CHUNK_CHARACTERS = 1 << 20
MAX_PROBLEMS = 10


@dataclass(frozen=True)
class Job:
    table: Table
    mapping: Mapping[str, str]
    encoder: Encoder
    skip_bad_rows: bool
    settings: list[Any]  # whatever else the encoder's result depends on

    def key(self) -> str:
        code = [_digest(file) for file in sorted(Path(__file__).parent.glob("*.py"))]  # it decides the tokens too
        table = [self.table.name, self.table.files, self.table.fingerprint]
        parts = [table, self.mapping, self.skip_bad_rows, self.settings, code]
        return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]

    def encode(self, rows: list[Row]) -> Block:
        block = Block()
        for where, fields, *_ in rows:
            try:
                block.add(where, self.encoder(Columns(fields, self.mapping)))
            except UnfitTemplate as error:
                raise InputError(f"{where}: {error}") from None
            except BadRow as error:
                block.add(f"{where}: {error}", Encoded(events=["skipped by data.skip_bad_rows"]))
                block.problems.append(f"{where}: {error}")
        return block


def cached_store(job: Job) -> Store:
    """Safe to call from every rank: one builds the entry while the others wait."""
    try:
        folder = cached_assets_path("lorafit", "tokens", job.key())
        with FileLock(folder / "lock"):
            if not (folder / "whole").exists():
                _build(job, folder)
        return Store(folder / "whole", job.table.fingerprint)
    except OSError as error:
        raise InputError(
            f"the token cache cannot be written ({error}); set HF_ASSETS_CACHE to another folder"
        ) from error


def _build(job: Job, folder: Path) -> None:
    partial = folder / "partial"
    shutil.rmtree(partial, ignore_errors=True)  # a killed build's
    partial.mkdir()
    try:
        with closing(map_chunks(job.encode, _chunks(job.table.rows(job.mapping)))) as blocks:
            write_store(partial, blocks if job.skip_bad_rows else _sound(blocks))
        for path in partial.iterdir():
            with path.open("ab") as file:
                os.fsync(file)  # or a crash of the machine could leave a short file under the finished name
        partial.rename(folder / "whole")
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += row.size
        if len(chunk) == CHUNK_ROWS or size > CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _sound(blocks: Iterable[Block]) -> Iterator[Block]:
    """Reads on after a bad row, so that several are reported at once."""
    problems: list[str] = []
    for block in blocks:
        problems += block.problems
        if len(problems) > MAX_PROBLEMS:
            raise InputError(*_first_of_each(problems), "and more; data.skip_bad_rows=true leaves bad rows out")
        yield block
    if problems:
        raise InputError(*problems)


def _first_of_each(problems: list[str]) -> list[str]:
    """A fault that every row has is said once."""
    first: dict[str, str] = {}
    for problem in problems:
        first.setdefault(problem.partition(": ")[2], problem)
    return list(first.values())[:MAX_PROBLEMS]


def _digest(path: Path) -> tuple[str, str]:
    try:
        with path.open("rb") as file:
            return str(path), hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
