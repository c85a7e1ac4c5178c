"""What became of a source's rows, as warnings."""

from collections.abc import Iterator

from lorafit.config.data import DataConfig
from lorafit.data.listing import MAX_NAMED, listed
from lorafit.data.row import fold
from lorafit.data.store import Store
from lorafit.data.unused import HELD_OUT_ROW


def describe(store: Store, name: str, trained: bool) -> Iterator[str]:
    yield from store.notes[:MAX_NAMED]
    if len(store.notes) > MAX_NAMED:
        yield f"and {len(store.notes) - MAX_NAMED:,} more warnings about its files"
    for event, (count, first) in store.events.items():
        if trained or event != HELD_OUT_ROW:
            yield f"{count:,} of {store.row_count:,} rows: {event} (first: {first})"
    yield from (f"{name}: {loss}" for loss in _tokens_lost(store))
    yield from _unused_columns(store)


def idle_settings(data: DataConfig, stores: list[Store]) -> Iterator[str]:
    present = {name for store in stores for name in store.ignored}
    if absent := [name for name in data.ignore_columns if fold(name) not in present]:
        yield f"data.ignore_columns: no row has {listed(absent)}"
    if data.split_text and not any(store.split_pieces for store in stores):
        yield "data.split_text has no effect, as no row of text is longer than data.max_length"


def _tokens_lost(store: Store) -> Iterator[str]:
    whole = int(store.uncut_lengths.sum())
    if lost := whole - int(store.lengths.sum()):
        targets = store.targets + store.lost_targets
        of_targets = f", and {_share(store.lost_targets, targets, 'tokens to train on')}" if store.lost_targets else ""
        yield f"cutting and dropping rows loses {_share(lost, whole, 'tokens')}{of_targets}"


def _share(part: int, whole: int, what: str) -> str:
    return f"{part:,} of {whole:,} {what} ({'under 1%' if part < whole / 100 else format(part / whole, '.0%')})"


def _unused_columns(store: Store) -> Iterator[str]:
    if names := list(store.unused):
        subject = "the column {} is" if len(names) == 1 else "the columns {} are"
        yield (
            f"{subject.format(listed([name[:50] for name in names]))} not used in the example "
            f"(first: {store.unused[names[0]][1]}); data.columns.input adds one to the prompt, and "
            "data.ignore_columns silences this"
        )
