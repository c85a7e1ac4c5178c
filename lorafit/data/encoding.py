"""Tokenises the rows of one source, in several processes if they are many."""

import hashlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from lorafit.config.data import DataConfig
from lorafit.data.chat.template import UnfitTemplate
from lorafit.data.columns import Columns
from lorafit.data.images import ImageReader, UnfitModel
from lorafit.data.readers.listing import split_of
from lorafit.data.readers.sources import Table
from lorafit.data.row import BadRow, EmptyReply, Row, fold
from lorafit.data.store import Block, Encoded, SplitMark, write_store
from lorafit.data.unused import doubts, unused_columns
from lorafit.errors import InputError
from lorafit.processes import end_with_parent, new_lifeline

type Encoder = Callable[[Columns], Encoded]  # It raises BadRow for a row that cannot be used.
type Work = Callable[[list[Row]], Block]

CODE = Path(__file__).parent
READING_KEYS = {"ignore_columns", "allow_unused_columns", "csv_quoting", "csv_verbatim", "skip_bad_rows", "image_urls"}
CHUNK_ROWS = 256
CHUNK_CHARACTERS = 1 << 20
IMAGE_KEYS, IMAGE_CHARACTERS = {"image", "images"}, 1 << 15  # Checking an image takes as long as tokenising so many.
CHUNKS_BEFORE_FORKING = 4  # A small file is done before a pool would start.
MAX_WORKERS = 16
MAX_PROBLEMS = 10
EMPTY = "left out, with an empty reply"
FEW_EMPTY = 0.05  # of the rows; more suggest the wrong column, or a damaged file

_work: Work  # It is set only in a worker.


@dataclass(frozen=True)
class EncodingJob:
    table: Table
    data: DataConfig
    encoder: Encoder
    settings: list[Any]  # whatever else the encoder's result depends on
    image_refusal: str | None  # why the model takes no images
    only: frozenset[int] | None = None  # the places of the rows to take, if not all

    def key(self) -> str:
        """Hashes all that decides the result. That includes our own code, so that a bug fix takes effect."""
        code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(CODE.rglob("*.py"))]
        table = [self.table.name, self.table.files, self.table.fingerprint, self.table.image_folders(self.data)]
        reading = [self.data.columns_of(self.table.source), self.data.model_dump(include=READING_KEYS)]
        parts = [code, table, reading, self.settings, self.only and sorted(self.only)]
        return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]

    def write(self, folder: Path) -> None:
        notes: list[str] = []
        numbered = enumerate(self.table.rows(self.data, notes))
        rows = (row for place, row in numbered if self.only is None or place in self.only)
        with closing(_map_chunks(self._encode, _chunks(rows))) as blocks:
            write_store(folder, blocks if self.data.skip_bad_rows else _sound(blocks), notes)

    def _encode(self, rows: list[Row]) -> Block:
        block = Block()
        mapping = {} if self.table.is_documents else self.data.columns_of(self.table.source)
        ignored = set(map(fold, self.data.ignore_columns))
        readers = {folder: self._image_reader(folder, block) for folder in {row.folder for row in rows}}
        for row in rows:
            if ignored and isinstance(row.fields, dict):
                block.ignored |= dict.fromkeys(ignored.intersection(map(fold, row.fields)), (1, row.where))
            try:
                self._add(block, row, Columns(row.fields, mapping, ignored, readers[row.folder]))
            except (UnfitTemplate, UnfitModel) as error:
                raise InputError(f"{row.where}: {error}") from None
            except EmptyReply as error:
                block.add(f"{row.where}: {error}", Encoded(events=[EMPTY]))
            except BadRow as error:
                block.add(f"{row.where}: {error}", Encoded(events=["skipped by data.skip_bad_rows"]))
                block.problems.append(f"{row.where}: {error}")
        return block

    def _image_reader(self, folder: Path, block: Block) -> ImageReader:
        """A stranger's data set on the hub may not name the user's own pictures."""
        within: tuple[Path, ...] = ()
        if self.table.is_from_hub:
            from datasets.config import HF_DATASETS_CACHE
            from huggingface_hub.constants import HF_HUB_CACHE

            within = tuple(map(Path, filter(None, (HF_HUB_CACHE, HF_DATASETS_CACHE, self.data.image_folder))))
        return ImageReader(folder, self.data.image_urls, within, self.image_refusal, block.stamps)

    def _add(self, block: Block, row: Row, columns: Columns) -> None:
        encoded = self.encoder(columns)
        encoded.events += [warning for name, warning in (row.warnings or {}).items() if name in columns.used]
        encoded.events += doubts(columns)
        if encoded.records:
            encoded.unused = unused_columns(columns, strict=not self.data.allow_unused_columns)
        split = split_of(named) if isinstance(named := columns.values.get("split"), str) else None
        block.add(row.where, encoded, {None: SplitMark.NONE, "train": SplitMark.TRAIN}.get(split, SplitMark.HELD_OUT))


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += row.size + IMAGE_CHARACTERS * (isinstance(row.fields, dict) and not IMAGE_KEYS.isdisjoint(row.fields))
        if len(chunk) == CHUNK_ROWS or size > CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _sound(blocks: Iterable[Block]) -> Iterator[Block]:
    """Reads on after a bad row, so that several are reported at once."""
    problems: list[str] = []
    rows, empty, first_empty = 0, 0, ""
    for block in blocks:
        problems += block.problems
        count, first = block.events.get(EMPTY, (0, ""))
        rows, empty, first_empty = rows + block.row_count, empty + count, first_empty or first
        if len(problems) > MAX_PROBLEMS:
            advice = (
                "data.skip_bad_rows=true leaves bad rows out" if len(problems) < rows else "no row so far can be used"
            )
            raise InputError(*_first_of_each(problems), f"and more; {advice}")
        yield block
    if empty > FEW_EMPTY * rows:
        problems.append(
            f"{first_empty} ({empty:,} of {rows:,} rows have an empty reply; data.skip_bad_rows=true leaves them out)"
        )
    if problems:
        raise InputError(*problems)


def _first_of_each(problems: list[str]) -> list[str]:
    """Keeps one message for each kind of fault, so that a fault in every row is reported once."""
    first: dict[str, str] = {}
    for problem in problems:
        first.setdefault(problem.partition(": ")[2], problem)
    return list(first.values())[:MAX_PROBLEMS]


def _map_chunks(work: Work, chunks: Iterable[list[Row]]) -> Generator[Block]:
    chunks = iter(chunks)
    yield from map(work, itertools.islice(chunks, CHUNKS_BEFORE_FORKING))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, MAX_WORKERS)
    ours, lifeline = new_lifeline()
    # Forked workers share the tokenizer and the imports; started afresh, each would import torch.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work, lifeline))
    pending: deque[Future[Block]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(_run, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        with ours, lifeline:
            pool.shutdown(cancel_futures=True)


def _start_worker(work: Work, lifeline: Connection) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # the image processor uses it, and the parent's threads are not forked
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent(lifeline, spares_sessions=True)  # it starts no other process


def _run(chunk: list[Row]) -> Block:
    return _work(chunk)
