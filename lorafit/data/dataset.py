"""Makes the training and held-out sets from their sources, and says what became of their rows."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorafit.config.data import DataConfig
from lorafit.config.schema import Config
from lorafit.data.cache import cached_store
from lorafit.data.chat.renderer import Renderer
from lorafit.data.encoding import Encoder, EncodingJob
from lorafit.data.readers.listing import MAX_NAMED, is_held_out, listed
from lorafit.data.readers.sources import Key, open_sources, open_tables
from lorafit.data.row import fold
from lorafit.data.store import SplitMark, Store, TokenRecord
from lorafit.errors import InputError

type Indices = NDArray[np.integer]

MAX_MIXTURE = 50_000_000
KEEP_MARKED = "data.ignore_columns=[split] keeps them"


@dataclass(frozen=True, eq=False)
class Order:
    size: int
    seed: int
    shuffle: bool = True
    groups: NDArray[np.integer] | None = None  # numbered from 0; the examples of a group are shuffled as one

    def indices(self, position: int, count: int) -> list[int]:
        """Returns the `count` examples that follow the first `position`, running on into later epochs."""
        places = [divmod(place, self.size) for place in range(position, position + count)]
        if not self.shuffle:
            return [offset for _, offset in places]
        return [int(_shuffled(self, epoch)[offset]) for epoch, offset in places]


@lru_cache(maxsize=2)
def _shuffled(order: Order, epoch: int) -> NDArray[np.integer]:
    if order.groups is None:
        return permutation(order.size, order.seed, epoch)
    return np.argsort(permutation(int(order.groups.max()) + 1, order.seed, epoch)[order.groups], kind="stable")


@lru_cache(maxsize=2)
def permutation(size: int, seed: int, epoch: int) -> NDArray[np.integer]:
    # RandomState's stream is frozen. Generator's may change with numpy, which would reorder a resumed run.
    return np.random.RandomState([seed, epoch]).permutation(size)


class Dataset[T](Sequence[T]):
    """Examples by index, read from disk as they are asked for."""

    def __init__(
        self, stores: list[Store], picks: Indices, decode: Callable[[TokenRecord], T], notes: list[str]
    ) -> None:
        self.stores = stores
        self.notes = notes  # sentences on what was cut, dropped or left out
        self.records = picks  # each example's index in the stores laid end to end; a weighted mixture repeats some
        self._starts = _starts(stores)
        self._decode = decode
        content = "".join(store.fingerprint for store in stores).encode() + picks.astype("<i8").tobytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()  # of the tokens, so a moved file keeps it
        sources = "".join(store.source_fingerprint for store in stores)
        self.source_fingerprint = hashlib.sha256(sources.encode()).hexdigest()  # of the files, however they are read

    def __len__(self) -> int:
        return len(self.records)

    @property
    def lengths(self) -> Indices:
        """How many tokens each example has. No example is read for it."""
        return np.concatenate([store.lengths for store in self.stores])[self.records]

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    @property
    def has_images(self) -> bool:
        return any(store.image_count for store in self.stores)

    def source_rows(self) -> list[frozenset[int]]:
        """For each source, the places in it of the rows that these examples came from."""
        is_taken = np.zeros(sum(map(len, self.stores)), dtype=bool)
        is_taken[self.records] = True
        parts = zip(self.stores, np.split(is_taken, self._starts[1:]), strict=True)
        return [frozenset(store.source_rows()[taken].tolist()) for store, taken in parts]

    def order(self, config: Config) -> Order:
        """A conversation's examples follow one another, so that a batch computes their common start once."""
        order = Order(len(self), config.train.seed, config.data.shuffle)
        if config.data.split_turns or all(len(store.identities) == len(store) for store in self.stores):
            return order
        firsts = np.cumsum([0, *(len(store.identities) for store in self.stores)])
        rows = np.concatenate([first + store.row_numbers() for first, store in zip(firsts, self.stores, strict=False)])
        # A weighted mixture repeats rows, and each repeat is shuffled by itself.
        by_record = np.argsort(self.records, kind="stable")
        repeats = np.empty_like(by_record)
        repeats[by_record] = np.arange(len(self)) - self.records[by_record].searchsorted(self.records[by_record])
        return replace(order, groups=np.unique(rows[self.records] + repeats * firsts[-1], return_inverse=True)[1])

    def sample(self, count: int | None) -> "Dataset[T]":
        """Returns at most `count` of the examples, and the same ones every time."""
        kept = permutation(len(self), seed=0, epoch=2**32 - 2) < (count or len(self))
        return Dataset(self.stores, self.records[kept], self._decode, self.notes)

    def distinct(self) -> "Dataset[T]":
        """Returns the first of each set of examples whose rows are copies of one another."""
        firsts = np.unique(_identities(self.stores)[self.records], return_index=True)[1]
        return Dataset(self.stores, self.records[np.sort(firsts)], self._decode, self.notes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        store = int(np.searchsorted(self._starts, self.records[index], side="right")) - 1
        return self._decode(self.stores[store][self.records[index] - self._starts[store]])


@dataclass(frozen=True)
class Splits[T]:
    train: Dataset[T]
    eval: Dataset[T] | None
    renderer: Renderer  # which made the tokens


def load_splits[T](
    data: DataConfig,
    encoder: Encoder,
    renderer: Renderer,
    settings: list[Any],
    decode: Callable[[TokenRecord], T],
    takes_documents: bool = False,
) -> Splits[T]:
    jobs = {
        key: [EncodingJob(table, data, encoder, settings, renderer.image_refusal) for table in tables]
        for key, tables in open_tables(data).items()
    }
    for key in () if takes_documents else jobs:
        if documents := [job.table.name for job in jobs[key] if job.table.is_documents]:
            raise InputError(
                f"data.{key}: {documents[0]} is plain text, which only `lorafit sft` trains on. "
                "Give rows with named columns, as in a .csv or .jsonl file."
            )
    stores, picks, notes = _load("train", jobs["train"])
    held_out = None
    if data.eval_fraction:
        chosen = _held_out(stores, picks, data.eval_fraction, data.deduplicate_eval)
        held_out, picks = Dataset(stores, chosen, decode, []), [np.setdiff1d(each, chosen, True) for each in picks]
    elif data.eval:
        eval_stores, eval_picks, eval_notes = _load("eval", jobs["eval"])
        held_out = Dataset(eval_stores, np.concatenate(eval_picks), decode, eval_notes)
    if held_out:
        picks = _apart_from(held_out, stores, picks, data, notes)
    notes += _idle_settings(data, [*stores, *(held_out.stores if held_out else ())])
    sources = data.sources("train")
    if not sources[0].weight:
        return Splits(Dataset(stores, np.concatenate(picks), decode, notes), held_out, renderer)
    if emptied := [source.path for source, indices in zip(sources, picks, strict=True) if not len(indices)]:
        raise InputError(f"data.train: every row of {emptied[0]} is held out, so it cannot have a weight; remove it")
    counts = _weighted_counts([len(indices) for indices in picks], [source.weight or 0 for source in sources])
    for source, indices, count in zip(sources, picks, counts, strict=True):
        if count > len(indices):
            notes.append(f"data.train: its weight repeats {source.path} {count / len(indices):.3g} times an epoch")
    return Splits(Dataset(stores, _interleaved(picks, counts), decode, notes), held_out, renderer)


def load_held_out[T](
    data: DataConfig,
    encoder: Encoder,
    renderer: Renderer,
    settings: list[Any],
    decode: Callable[[TokenRecord], T],
    like: Dataset[Any] | None,
) -> Dataset[T]:
    """Reads only held-out rows: those of `data.eval`, or exactly those that another reading gave as `like`.

    Another encoder may drop other rows, so drawing `data.eval_fraction` again could pick some that were trained on.
    """
    tables = open_sources(data, "eval" if data.eval else "train")
    places: Sequence[frozenset[int] | None] = like.source_rows() if like else [None] * len(tables)
    pairs = zip(tables, places, strict=True)
    jobs = [EncodingJob(t, data, encoder, settings, renderer.image_refusal, only) for t, only in pairs if only != set()]
    stores, picks, notes = _load("eval", jobs)
    return Dataset(stores, np.concatenate(picks), decode, notes)


def _load(key: Key, jobs: list[EncodingJob]) -> tuple[list[Store], list[Indices], list[str]]:
    """Returns each source's store, which of its records belong to this split, and the warnings about them all."""
    stores: list[Store] = []
    picks, notes = [], []
    for job in jobs:
        store = cached_store(job)
        found = [*job.table.notes, *_describe(store, job.table.name)]
        records = _records_of_split(store, key, job, found)
        found = [f"data.{key}: {note}" for note in found]
        if not len(records):
            rest = " left to use" if store.row_count else ""
            raise InputError(f"data.{key}: {job.table.name} has no rows{rest}", *found)
        picks.append(sum(map(len, stores)) + records)
        stores.append(store)
        notes += found
    return stores, picks, notes


def _records_of_split(store: Store, key: Key, job: EncodingJob, notes: list[str]) -> Indices:
    """Applies a `split` column: held-out rows leave data.train, and beside them training rows leave data.eval."""
    everything = np.arange(len(store))
    if (
        job.only
        or SplitMark.HELD_OUT not in store.marks
        or (key == "train" and is_held_out(job.table.source.split or ""))
    ):
        return everything
    is_other = store.marks == (SplitMark.HELD_OUT if key == "train" else SplitMark.TRAIN)
    rows = f"{np.count_nonzero(is_other):,} rows of {job.table.name}"
    if not job.data.deduplicate_eval:
        notes += [f"the split column marks {rows} as held out, but they are trained on"] * (key == "train")
        return everything
    if is_other.any():
        marked = "held out" if key == "train" else "training rows"
        notes.append(f"the split column marks {rows} as {marked}, so they are left out; {KEEP_MARKED}")
    return everything[~is_other[store.row_numbers()]]


def _starts(stores: list[Store]) -> Indices:
    return np.cumsum([0, *map(len, stores[:-1])])


def _identities(stores: list[Store]) -> Indices:
    """Returns a number for each record, which the copies of its row share."""
    return np.concatenate([store.identities[store.row_numbers()] for store in stores])


def _held_out(stores: list[Store], picks: list[Indices], fraction: float, distinct: bool) -> Indices:
    """Holds out that share of each source's rows. Whole rows go, so no turn of a held-out chat is trained on."""
    chosen, taken = [], np.empty(0, np.int64)
    for start, store, records in zip(_starts(stores), stores, picks, strict=True):
        rows = np.unique(store.row_numbers()[records - start])
        if distinct:
            rows = rows[np.sort(np.unique(store.identities[rows], return_index=True)[1])]
        count = max(1, round(len(rows) * fraction))
        if count >= len(rows):
            raise InputError(f"data.eval_fraction: {fraction} of {len(rows)} different rows leaves none to train on")
        rows = rows[permutation(len(rows), seed=0, epoch=2**32 - 1) < count]
        if distinct:
            rows = rows[~np.isin(store.identities[rows], taken)]
            taken = np.append(taken, store.identities[rows])
        chosen.append(start + np.flatnonzero(np.isin(store.row_numbers(), rows)))
    return np.concatenate(chosen)


def _apart_from(
    held_out: Dataset[Any], stores: list[Store], picks: list[Indices], data: DataConfig, notes: list[str]
) -> list[Indices]:
    """Returns each source's picks, less the copies of held-out rows."""
    is_copy = np.isin(_identities(stores), _identities(held_out.stores)[held_out.records])
    copies, total = sum(np.count_nonzero(is_copy[indices]) for indices in picks), sum(map(len, picks))
    if not copies:
        return picks
    if copies == total:
        notes.append("data.eval has every training row, so its scores, such as eval_loss, are not held out")
    elif not data.deduplicate_eval:
        notes.append(f"data.train: {copies:,} examples are copies of held-out rows, so the scores are too good")
    else:
        notes.append(f"data.train: {copies:,} of {total:,} examples are copies of held-out rows, and are left out")
        return [indices[~is_copy[indices]] for indices in picks]
    return picks


def _weighted_counts(sizes: list[int], weights: list[float]) -> list[int]:
    """Returns the shortest epoch with these shares in which every example appears."""
    scale = max(size / weight for size, weight in zip(sizes, weights, strict=True))
    if not math.isfinite(scale) or scale * sum(weights) > max(MAX_MIXTURE, 2 * sum(sizes)):
        raise InputError(f"data.train: these weights make an epoch of over {MAX_MIXTURE:,} examples; even them out")
    return [round(scale * weight) for weight in weights]


def _interleaved(picks: list[Indices], counts: list[int]) -> Indices:
    """Each source is spread evenly over the epoch, so that the shares hold without shuffling too."""
    repeated = np.concatenate([np.resize(indices, count) for indices, count in zip(picks, counts, strict=True)])
    times = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return repeated[np.argsort(times, kind="stable")]


def _describe(store: Store, name: str) -> Iterator[str]:
    """Yields the warnings about one source: its files, its rows, the tokens that it loses and its unused columns."""
    yield from store.notes[:MAX_NAMED]
    if len(store.notes) > MAX_NAMED:
        yield f"and {len(store.notes) - MAX_NAMED:,} more warnings about its files"
    for event, (count, first) in store.events.items():
        yield f"{count:,} of {store.row_count:,} rows: {event} (first: {first})"
    whole = int(store.uncut_lengths.sum())
    if lost := whole - int(store.lengths.sum()):
        targets = store.targets + store.lost_targets
        of_targets = f", and {_share(store.lost_targets, targets, 'tokens to train on')}" if store.lost_targets else ""
        yield f"{name}: cutting and dropping rows loses {_share(lost, whole, 'tokens')}{of_targets}"
    if columns := list(store.unused):
        subject = "the column {} is" if len(columns) == 1 else "the columns {} are"
        yield (
            f"{subject.format(listed([column[:50] for column in columns]))} not used in the example "
            f"(first: {store.unused[columns[0]][1]}); data.columns.input adds one to the prompt, and "
            "data.ignore_columns silences this"
        )


def _idle_settings(data: DataConfig, stores: list[Store]) -> Iterator[str]:
    present = {name for store in stores for name in store.ignored}
    if absent := [name for name in data.ignore_columns if fold(name) not in present]:
        yield f"data.ignore_columns: no row has {listed(absent)}"
    if data.split_text and not any(store.split_pieces for store in stores):
        yield "data.split_text has no effect, as no row of text is longer than data.max_length"


def _share(part: int, whole: int, what: str) -> str:
    return f"{part:,} of {whole:,} {what} ({'under 1%' if part < whole / 100 else format(part / whole, '.0%')})"
