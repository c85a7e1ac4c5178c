"""The gated delta rule and the convolution before it, over a pack in which a token follows only its ancestors.

A head's state is a matrix. Each token decays it by `exp(g)`, moves what it holds under `k` the share `beta` of the way
to `v`, and reads it under `q`.

The schedule is worked out on the host, once for all the layers.
A run that continues another needs the state at its parent. It takes the state at the last whole chunk of that path, and
runs the few tokens since then again. So short common prefixes need no state at all, and a pack has few levels.
"""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lorafit.kernels import choice
from lorafit.kernels.attention_schedule import send
from lorafit.kernels.choice import DELTA_CHUNK

type _Results = tuple[Tensor, Tensor | None]  # a level's outputs, and its last states if they are wanted

FORGOTTEN = -30.0  # a decay below exp of this counts as zero: a CPU is many times slower on denormal numbers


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
            after = int(rows[start - 1]) if start else before
            pieces.append(_Sequence(rows[start:stop], 0 if start else repeated, after))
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


def convolve(x: Tensor, weight: Tensor, earlier: Tensor) -> Tensor:
    """Convolve each channel alone. x: [tokens, channels]; weight: [taps, channels], fp32; earlier: `earlier_rows`."""
    padded = F.pad(x.float(), (0, 0, 0, 1))
    total = padded[:-1] * weight[-1]
    for tap in range(earlier.shape[1]):
        total = total + padded.index_select(0, earlier[:, tap]) * weight[tap]
    return total.to(x.dtype)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, runs: Tensor, kernel: str | None = None
) -> Tensor:
    """q, k: [tokens, key heads, size], with k of unit length; v: [tokens, heads, size]; g, beta: [tokens, heads].

    `runs` is as in `attention`. `kernel` overrides the table's choice.
    """
    kernel = kernel or choice.usable("delta_rule", q.device, q.dtype, q.shape[2])[0]
    if kernel == choice.PLAIN and torch.is_grad_enabled():  # its fp32 intermediates are many times its inputs
        return checkpoint(_by_levels, q, k, v, g, beta, runs, kernel, use_reentrant=False, preserve_rng_state=False)
    return _by_levels(q, k, v, g, beta, runs, kernel)


def _by_levels(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, runs: Tensor, kernel: str) -> Tensor:
    levels, places = schedule(runs.numpy().tobytes(), q.device)
    results: list[Tensor] = []
    states = None
    for level in levels:
        inputs = [x if level.rows is None else x.index_select(0, level.rows) for x in (q, k, v, g, beta)]
        first = None if states is None or level.parents is None else states.index_select(0, level.parents)
        out, states = (_fla if kernel == "fla" else _plain)(inputs, first, level, level is not levels[-1])
        results.append(out)
    return results[0] if places is None else torch.cat(results).index_select(0, places)


def _fla(inputs: list[Tensor], first: Tensor | None, level: Level, is_continued: bool) -> _Results:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    out, states = chunk_gated_delta_rule(
        *(x[None] for x in inputs),
        scale=1.0,
        initial_state=first,
        output_final_state=is_continued,
        cu_seqlens=level.bounds,
        chunk_indices=level.chunks,
    )
    return out[0], states


def _decay(exponent: Tensor) -> Tensor:
    return F.threshold(exponent, FORGOTTEN, -torch.inf).exp()


def _plain(inputs: list[Tensor], state: Tensor | None, level: Level, is_continued: bool) -> _Results:
    """Within a chunk, what its tokens write is the solution of a triangular system. Only the chunks go in turn."""

    def chunked(x: Tensor) -> Tensor:
        """Reshape to [chunks, key heads, heads of each, tokens, size]. Padding neither decays nor writes."""
        rows = F.pad(x.flatten(1), (0, 0, 0, 1)).index_select(0, level.chunked).float()
        shape = len(rows) // DELTA_CHUNK, DELTA_CHUNK, key_heads, x.shape[1] // key_heads, -1
        return rows.view(shape).permute(0, 2, 3, 1, 4).contiguous()

    key_heads, heads = inputs[0].shape[1], inputs[2].shape[1]
    q, k, v, g, beta = map(chunked, inputs)
    total = g.cumsum(dim=3)
    since_start, until_end = _decay(total), _decay(total[..., -1:, :] - total)
    between = _decay((total - total.mT).tril()).tril()
    # The decays factor out of the system, so it is solved without them.
    identity = torch.eye(DELTA_CHUNK, device=q.device)
    solved = torch.linalg.solve_triangular(beta * (k @ k.mT), identity, upper=False, unitriangular=True) * beta.mT
    parts = (solved * between) @ v, solved, (q @ k.mT) * between, q, k, since_start, until_end

    outs, ended = [], []
    steps = zip(*(part.split(level.counts) for part in parts), [*level.counts[1:], 0], strict=True)
    for written, solved, scores, q, k, since_start, until_end, continuing in steps:
        if state is not None:
            written = written - since_start * (solved @ (k @ state))
        outs.append(scores @ written if state is None else scores @ written + since_start * (q @ state))
        if continuing or is_continued:
            added = k.mT @ (written * until_end)
            state = added if state is None else added + state * since_start[..., -1:, :]
            state, last = state.split([continuing, len(state) - continuing])
            ended.append(last)
    out = torch.cat(outs).permute(0, 3, 1, 2, 4).to(inputs[2].dtype).reshape(len(level.chunked), heads, -1)
    return out.index_select(0, level.unchunked), torch.cat(ended[::-1]) if is_continued else None


def stepwise_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, runs: Tensor) -> Tensor:
    """Compute the rule by its formula, a token at a time, to check the plain kernel against."""
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    states: list[Tensor] = []
    for length, parent in runs.view(-1, 2).tolist():
        state = states[parent] if parent >= 0 else v.new_zeros(*k.shape[1:], v.shape[2])
        for row in range(len(states), len(states) + length):
            state = state * g[row].exp()[:, None, None]
            error = v[row][:, None] - k[row][:, None] @ state
            states.append(state := state + k[row][..., None] * error * beta[row][:, None, None])
    return (q[:, :, None] @ torch.stack(states))[:, :, 0]
