"""The gated delta rule and the convolution before it, over a pack in which a token follows only its ancestors.

A head's state is a matrix. Each token decays it by `exp(g)`, moves what it holds under `k` the share `beta` of the way
to `v`, and reads it under `q`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lorafit.kernels import choice
from lorafit.kernels.choice import DELTA_CHUNK
from lorafit.kernels.delta_schedule import Level, schedule

FORGOTTEN = -30.0  # a decay below exp of this counts as zero: a CPU is many times slower on denormal numbers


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


def _fla(inputs: list[Tensor], first: Tensor | None, level: Level, is_continued: bool) -> tuple[Tensor, Tensor | None]:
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


def _plain(
    inputs: list[Tensor], state: Tensor | None, level: Level, is_continued: bool
) -> tuple[Tensor, Tensor | None]:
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
