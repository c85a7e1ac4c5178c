"""Packs a batch into micro-batches in which each common prefix is held once.

When sequences are sorted, each has its longest common prefix with a neighbour. So the sorted order and the length of
each overlap describe the whole prefix tree.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lorafit.data.datum import Datum
from lorafit.data.packing.balance import share_out
from lorafit.errors import InputError

type Indices = NDArray[np.int64]

ALWAYS_SHARED = 64  # tokens
# Attention copies the keys of a pack that shares anything, so shorter prefixes must save this share of a batch.
WORTHWHILE = 1 / 32


@dataclass(frozen=True)
class Tree:
    """Some examples of a batch, in sorted order."""

    members: list[int]  # indices into the batch
    shared: list[int]  # how many of each one's first tokens are computed with the member before it
    size: int  # the tokens left to compute


class Prefixes:
    def __init__(self, batch: Sequence[Datum], share: bool) -> None:
        self._tokens = [example.tokens for example in batch]
        self.order = list(range(len(batch)))
        self._shortest: int | None = None
        if share:
            # Descending, so that an example which is the start of another follows it, and adds nothing.
            self.order.sort(key=lambda member: self._tokens[member].astype(np.int32).tobytes(), reverse=True)
            overlaps = [self._common(*pair) for pair in pairwise(self.order)]
            long = sum(overlap for overlap in overlaps if overlap >= ALWAYS_SHARED)
            pays = sum(overlaps) - long >= WORTHWHILE * (sum(map(len, batch)) - long)
            self._shortest = 1 if pays else ALWAYS_SHARED
        self._places = {member: place for place, member in enumerate(self.order)}

    def shared(self, first: int, second: int) -> int:
        """Returns how many tokens these two examples share when they are in one pack."""
        if self._shortest is None:
            return 0
        common = self._common(first, second)
        return common if common >= self._shortest else 0

    def tree(self, members: Iterable[int]) -> Tree:
        members = sorted(members, key=self._places.__getitem__)
        shared = [0, *(self.shared(*pair) for pair in pairwise(members))][: len(members)]
        return Tree(members, shared, sum(len(self._tokens[member]) for member in members) - sum(shared))

    def _common(self, first: int, second: int) -> int:
        one, other = self._tokens[first], self._tokens[second]
        length = min(len(one), len(other))
        differences = np.flatnonzero(one[:length] != other[:length])
        return int(differences[0]) if len(differences) else length


@dataclass(frozen=True)
class Pack:
    """A micro-batch. It holds a run of tokens for each example: those after the prefix that the example shares.

    Padding lengthens the last run: attention is causal, so no real token sees it.
    """

    tokens: Indices
    positions: Indices  # from 0 in each example
    runs: Indices  # two numbers for each: its length, and the row of the token that it continues, or -1
    # These have an entry for each token that is a target of any example, in the order of their predictors.
    predictors: Indices  # the row that predicts it
    labels: Indices
    # These have an entry for each target of each example.
    sources: Indices  # its place in `predictors` and `labels`
    sequence: Indices  # its example's index in the batch
    index: Indices  # its place among all the batch's targets


def plan_packs(
    batch: Sequence[Datum], budget: int, ranks: int = 1, packing: bool = True, share_prefixes: bool = True
) -> list[list[Tree]]:
    """Decides what each pack of each rank holds. The budget counts distinct tokens."""
    prefixes = Prefixes(batch, share=packing and share_prefixes)
    groups = defaultdict(list)
    for member in prefixes.order:
        group = batch[member].group
        groups[(member, None) if group is None else (None, group)].append(member)
    if not packing and len(groups) < len(batch):
        raise InputError("data.packing: a loss on pairs of examples needs it, and a model that can run on packs.")
    units = list(groups.values())
    sizes = [prefixes.tree(unit).size for unit in units]
    overlaps = [prefixes.shared(one[0], other[0]) for one, other in pairwise(units)]
    shares = share_out(sizes, budget, ranks, packing, overlaps)
    return [[prefixes.tree(member for unit in pack for member in units[unit]) for pack in share] for share in shares]


def computed_tokens(shares: Sequence[Sequence[Tree]]) -> int:
    """Returns what the ranks compute between them, without padding."""
    return sum(tree.size for share in shares for tree in share)


def target_offsets(batch: Sequence[Datum]) -> Indices:
    """Returns how many targets come before each example, then how many there are in all."""
    return np.cumsum([0, *(example.target_count for example in batch)])


def make_pack(batch: Sequence[Datum], tree: Tree, offsets: Indices, size: int) -> Pack:
    """Lays out the tree's examples, padded to `size` tokens."""
    lengths = np.array([len(batch[member]) for member in tree.members], np.int64) - np.array(tree.shared, np.int64)
    # Longest first, as attention takes the long runs one at a time and all the short ones together.
    order = np.argsort(-lengths, kind="stable")
    starts = np.empty_like(lengths)
    starts[order] = np.cumsum(lengths[order]) - lengths[order]

    tokens, positions = np.zeros((2, size), np.int64)
    parents = np.full(size, -1)
    path = nothing = np.zeros(0, np.int64)  # the rows of the latest example
    targets, sequence, index = [nothing], [nothing], [nothing]
    for member, shared, start, length in zip(tree.members, tree.shared, starts, lengths, strict=True):
        example, own = batch[member], np.arange(start, start + length)
        path = np.concatenate([path[:shared], own])
        tokens[own], positions[own] = example.tokens[shared:], np.arange(shared, len(example))
        parents[own] = np.concatenate([[-1], path])[shared:-1]
        targets.append(path[1:][example.is_target[1:].astype(bool)])
        sequence.append(np.full(len(targets[-1]), member))
        index.append(np.arange(offsets[member], offsets[member + 1]))

    bounds = np.array([0, *starts[order][lengths[order] > 0][1:], size])
    runs = np.stack([np.diff(bounds), parents[bounds[:-1]]], axis=1).flatten()
    rows = np.concatenate(targets)
    distinct = np.flatnonzero(np.bincount(rows, minlength=size))
    distinct = distinct[np.argsort(parents[distinct], kind="stable")]
    places = np.empty(size, np.int64)
    places[distinct] = np.arange(len(distinct))
    return Pack(
        tokens,
        positions,
        runs,
        predictors=parents[distinct],
        labels=tokens[distinct],
        sources=places[rows],
        sequence=np.concatenate(sequence),
        index=np.concatenate(index),
    )
