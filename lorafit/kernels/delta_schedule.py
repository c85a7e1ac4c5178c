"""How a recurrence and a convolution follow a pack's tree. It is worked out on the host, once for all the layers.

A run that continues another needs the state at its parent. It takes the state at the last whole chunk of that path, and
runs the few tokens since then again. So short common prefixes need no state at all, and a pack has few levels.
"""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorafit.kernels.attention_schedule import send
from lorafit.kernels.choice import DELTA_CHUNK


class Level(NamedTuple):
    """Sequences that run in one call, longest first. Each starts from zero, or where one of the level before ended."""

    rows: Tensor | None  # of the pack, end to end; None where they are the pack as it lies
    parents: Tensor | None  # their places in the level before
    bounds: Tensor  # where each starts, then their total
    chunks: Tensor  # [chunks, 2]: each one's sequence and its place in that. fla would wait for the device to make it
    # For the plain kernel: every sequence's first chunk, then the second of those that have one, and so on.
    chunked: Tensor  # the level's tokens in that order, padded with their total
    unchunked: Tensor  # each token's place there
    counts: list[int]  # of first chunks, second chunks, ...


class DeltaSchedule(NamedTuple):
    levels: list[Level]
    places: Tensor | None  # of each of the pack's rows among the levels' results


class _Sequence(NamedTuple):
    rows: np.ndarray
    repeated: int  # how many of its first rows belong to another
    parent: int | None  # the row after which it takes the state


def _table(runs: bytes) -> tuple[list[int], list[int]]:
    lengths, parents = np.frombuffer(runs, np.int64).reshape(-1, 2).T.tolist()
    return list(accumulate(lengths, initial=0)), parents


@lru_cache(maxsize=32)  # a pipeline has several packs under way
def earlier_rows(runs: bytes, count: int, device: torch.device) -> Tensor:
    """Find the rows of each token's `count` nearest ancestors, oldest first. The pack's length stands for none."""
    starts, parents = _table(runs)
    parent_of = np.arange(-1, starts[-1])
    parent_of[starts] = [row if row >= 0 else starts[-1] for row in (*parents, -1)]
    rows = np.empty((starts[-1], count + 1), np.int64)
    rows[:, count] = np.arange(starts[-1])
    for column in reversed(range(count)):
        rows[:, column] = parent_of[rows[:, column + 1]]
    return send(rows[:, :count], device)


@lru_cache(maxsize=32)
def schedule(runs: bytes, device: torch.device) -> DeltaSchedule:
    """`runs` is the bytes of the tensor that `attention` takes."""
    levels: list[Level] = []
    waiting, done = _sequences(runs), 0
    places = np.empty(_table(runs)[0][-1], np.int64)
    ends: dict[int | None, int] = {None: 0}
    while waiting:
        ready = sorted((each for each in waiting if each.parent in ends), key=lambda each: -len(each.rows))
        waiting = [each for each in waiting if each.parent not in ends]
        levels.append(_level(ready, [ends[each.parent] for each in ready] if levels else None, len(places), device))
        for rows, repeated, _ in ready:
            places[rows[repeated:]] = done + np.arange(repeated, len(rows))
            done += len(rows)
        ends = {int(each.rows[-1]): place for place, each in enumerate(ready) if each.repeated < len(each.rows)}
    return DeltaSchedule(levels, None if len(levels) == 1 and levels[0].rows is None else send(places, device))


def _sequences(runs: bytes) -> list[_Sequence]:
    starts, parents = _table(runs)
    whole = []
    for start, stop, parent in zip(starts, starts[1:], parents, strict=False):
        spans = [np.arange(start, stop)]
        while parent >= 0:
            holder = bisect_right(starts, parent) - 1
            spans.append(np.arange(starts[holder], parent + 1))
            parent = parents[holder]
        path = np.concatenate(spans[::-1])
        chunks, repeated = divmod(len(path) - len(spans[0]), DELTA_CHUNK)
        first = chunks * DELTA_CHUNK
        whole.append(_Sequence(path[first:], repeated, int(path[first - 1]) if first else None))
    # Cut each after the rows whose state another takes.
    wanted, pieces = [each.parent for each in whole if each.parent is not None], []
    for rows, repeated, before in whole:
        cuts = repeated + 1 + np.flatnonzero(np.isin(rows[repeated:-1], wanted))
        for start, stop in pairwise([0, *cuts, len(rows)]):
            pieces.append(
                _Sequence(rows[start:stop], 0 if start else repeated, int(rows[start - 1]) if start else before)
            )
    return pieces


def _level(sequences: list[_Sequence], parents: list[int] | None, tokens: int, device: torch.device) -> Level:
    rows = np.concatenate([each.rows for each in sequences])
    bounds = np.cumsum([0, *(len(each.rows) for each in sequences)])
    has_chunk = np.arange(0, bounds[1], DELTA_CHUNK)[:, None] < np.diff(bounds)
    chunk, sequence = np.nonzero(has_chunk)
    chunked = (bounds[sequence] + chunk * DELTA_CHUNK)[:, None] + np.arange(DELTA_CHUNK)
    chunked = np.where(chunked < bounds[sequence + 1, None], chunked, len(rows)).flatten()
    return Level(
        rows=None if np.array_equal(rows, np.arange(tokens)) else send(rows, device),
        parents=None if parents is None else send(np.array(parents), device),
        bounds=send(bounds, device),
        chunks=send(np.argwhere(has_chunk.T), device),
        chunked=send(chunked, device),
        unchunked=send(np.argsort(chunked, kind="stable")[: len(rows)], device),
        counts=has_chunk.sum(axis=1).tolist(),
    )
