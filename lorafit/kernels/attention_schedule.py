"""The kernel calls that attention over a pack takes. They are worked out on the host, once for all the layers.

A pack is a forest of runs of tokens. A run that continues another sees the path that leads to it, so its call gets a
copy of those keys in front of its own, and causal attention is aligned to the last key.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorafit.kernels.choice import PLAIN, most_call_keys

CUDNN_FROM = 1024  # cuDNN is about twice as fast as flash on long sequences, but takes them one at a time
MASK_ROWS = 256  # a kernel that needs a mask gets this many queries at a time
FLASH_RUNS = 256  # in one call, as backward's workspace has 128 spare rows for each


class Bounds(NamedTuple):
    """Where each run of a variable-length call starts, then their total."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


class AttentionCall(NamedTuple):
    kernel: str
    rows: slice  # of the pack, that it computes
    queries: slice  # those, and any that follow them as padding
    keys: slice | Tensor  # a tensor of rows where they are not adjacent
    bounds: Bounds | None = None
    window: int | None = None


class AttentionSchedule(NamedTuple):
    calls: list[AttentionCall]  # in the order of their rows
    shares_keys: bool  # some key's gradient comes in several parts


class _TokenRun(NamedTuple):
    rows: range
    past: list[range]  # the rows of the ancestors that its first token sees, oldest first

    @property
    def key_count(self) -> int:
        return len(self.rows) + sum(map(len, self.past))


def cudnn_length(tokens: int) -> int:
    """cuDNN builds a plan for each new length, which takes longer than a step. This allows 16 to each doubling."""
    step = max(128, 2 ** (tokens.bit_length() - 5))
    return tokens + -tokens % step


@lru_cache(maxsize=32)  # a pipeline has several packs under way, and a model several kinds of layer
def schedule(table: bytes, window: int | None, kernels: tuple[str, ...], device: torch.device) -> AttentionSchedule:
    """`table` is the bytes of `attention`'s `runs`, and `kernels` are those that may be used, best first."""
    runs = list(_read_runs(table, window))
    tokens, calls = runs[-1].rows.stop, []
    for kernel, alike in groupby(runs, lambda run: _choose(run, window, kernels)):
        if kernel == "flash":
            calls += [_flash_call(batch, device) for batch in _flash_batches(alike, tokens)]
        elif kernel == "cudnn":
            calls += [_cudnn_call(run, tokens, device) for run in alike]
        else:
            calls += [call for run in alike for call in _tiles(kernel, run, window, device)]
    shares_keys = any(isinstance(call.keys, Tensor) or call.keys != call.queries for call in calls)
    return AttentionSchedule([call._replace(window=window) for call in calls], shares_keys)


def _read_runs(table: bytes, window: int | None) -> Iterator[_TokenRun]:
    lengths, parents = np.frombuffer(table, np.int64).reshape(-1, 2).T.tolist()
    starts = list(accumulate(lengths, initial=0))
    for start, length, parent in zip(starts, lengths, parents, strict=False):
        past, wanted = [], starts[-1] if window is None else window - 1
        while parent >= 0 and wanted:
            holder = bisect_right(starts, parent) - 1
            past.append(range(starts[holder], parent + 1)[-wanted:])
            parent, wanted = parents[holder], wanted - len(past[-1])
        yield _TokenRun(range(start, start + length), past[::-1])


def _is_windowed(run: _TokenRun, window: int | None) -> bool:
    return window is not None and window < run.key_count


def _choose(run: _TokenRun, window: int | None, kernels: tuple[str, ...]) -> str:
    if kernels[0] == "efficient" and run.past and _is_windowed(run, window):
        return PLAIN  # its backward pass puts the window in the wrong place when there are more keys than queries
    if kernels[0] != "cudnn":
        return kernels[0]
    # cuDNN needs a query for each key, so it spends a quarter of its work on padding where half the keys are past ones.
    pays = len(run.rows) >= CUDNN_FROM and run.key_count <= 2 * len(run.rows)
    return "cudnn" if (pays or kernels[1] == PLAIN) and not _is_windowed(run, window) else kernels[1]


def _cudnn_call(run: _TokenRun, tokens: int, device: torch.device) -> AttentionCall:
    rows = slice(run.rows.start, run.rows.stop)
    padded = slice(rows.start, rows.start + cudnn_length(len(run.rows)))
    if not run.past and padded.stop <= tokens:  # the next run's tokens serve as padding, with no copy
        return AttentionCall("cudnn", rows, padded, padded)
    return AttentionCall("cudnn", rows, rows, _keys([run], device))


def _flash_batches(runs: Iterator[_TokenRun], tokens: int) -> Iterator[list[_TokenRun]]:
    batch: list[_TokenRun] = []
    keys, most_keys = 0, most_call_keys(tokens)
    for run in runs:
        if len(batch) == FLASH_RUNS or keys + run.key_count > most_keys:
            yield batch
            batch, keys = [], 0
        batch.append(run)
        keys += run.key_count
    yield batch


def _flash_call(runs: Sequence[_TokenRun], device: torch.device) -> AttentionCall:
    rows = slice(runs[0].rows.start, runs[-1].rows.stop)
    queries, keys = [len(run.rows) for run in runs], [run.key_count for run in runs]
    starts = send(np.cumsum([[0, *queries], [0, *keys]], axis=1), device, np.int32)
    # Told that no run has more than one query, flash takes its decoding route, whose results lie otherwise.
    bounds = Bounds(starts[0], starts[1], max(2, *queries), max(2, *keys))
    return AttentionCall("flash", rows, rows, _keys(runs, device), bounds)


def _tiles(kernel: str, run: _TokenRun, window: int | None, device: torch.device) -> Iterator[AttentionCall]:
    is_causal = not run.past and not _is_windowed(run, window)
    needs_mask = kernel == PLAIN or (kernel == "cpu_flash" and not is_causal)
    size = MASK_ROWS if needs_mask else len(run.rows)
    path, past = _keys([run], device), run.key_count - len(run.rows)
    for start in range(0, len(run.rows), size):
        stop = min(start + size, len(run.rows))
        rows = slice(run.rows.start + start, run.rows.start + stop)
        first, last = 0 if window is None else max(0, past + start + 1 - window), past + stop
        keys = path[first:last] if isinstance(path, Tensor) else slice(path.start + first, path.start + last)
        yield AttentionCall(kernel, rows, rows, keys)


def _keys(runs: Sequence[_TokenRun], device: torch.device) -> slice | Tensor:
    if not any(run.past for run in runs):
        return slice(runs[0].rows.start, runs[-1].rows.stop)
    spans = [span for run in runs for span in (*run.past, run.rows)]
    return send(np.concatenate([np.arange(span.start, span.stop) for span in spans]), device, np.int32)


def send(values: np.ndarray, device: torch.device, dtype: type[np.integer] = np.int64) -> Tensor:
    """Copy to the device from pinned memory, which does not wait for the work already queued."""
    host = torch.from_numpy(values.astype(dtype, order="C"))
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
