"""Packs a batch into micro-batches of about equal size, and deals them to the data-parallel ranks.

A pack holds each common prefix once. When sequences are sorted, each has its longest common prefix with a neighbour.
So the sorted order and the length of each overlap describe the whole prefix tree.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorafit.data.datum import Datum
from lorafit.data.tokens import ImageSpan, grid_positions
from lorafit.errors import InputError

type Indices = NDArray[np.int64]

ALWAYS_SHARED = 64  # tokens
# Attention copies the keys of a pack that shares anything, so shorter prefixes must save this share of a batch.
WORTHWHILE = 1 / 32

BALANCED = 1.03  # the busiest rank's tokens over the mean
FINER = 0.75  # from one size of a tree's parts to the next that is tried
ATTEMPTS = 16


@dataclass(frozen=True)
class Tree:
    """Some examples of a batch, in sorted order."""

    members: list[int]  # indices into the batch
    shared: list[int]  # how many of each one's first tokens are computed with the member before it
    size: int  # the tokens left to compute


def _compared_tokens(batch: Sequence[Datum]) -> list[Indices]:
    """Returns each example's tokens, with a number for the image in place of those of each image.

    All images have the same ids. In this way two never share a prefix, and no prefix ends inside one.
    """
    numbers: dict[tuple[tuple[str, str], bytes], int] = {}
    compared = [example.tokens.copy() if example.images else example.tokens for example in batch]
    for example, tokens in zip(batch, compared, strict=True):
        for span in example.images:
            own = tokens[span.start : span.stop]
            own[:] = numbers.setdefault((span.key, own.tobytes()), -1 - len(numbers))
    return compared


class Prefixes:
    def __init__(self, batch: Sequence[Datum], share: bool) -> None:
        self._tokens = _compared_tokens(batch)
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
    positions: Indices  # from 0 in each example; [3, tokens] if an image has M-RoPE's rows and columns
    runs: Indices  # two numbers for each: its length, and the row of the token that it continues, or -1
    # These have an entry for each token that is a target of any example, in the order of their predictors.
    predictors: Indices  # the row that predicts it
    labels: Indices  # a token for each, or a row of them
    # These have an entry for each target of each example.
    sources: Indices  # its place in `predictors` and `labels`
    sequence: Indices  # its example's index in the batch
    index: Indices  # its place among all the batch's targets
    images: tuple[ImageSpan, ...] = ()  # each starts at a row of the pack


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
    labels = [batch[0].predicted[:0]]
    for member, shared, start, length in zip(tree.members, tree.shared, starts, lengths, strict=True):
        example, own = batch[member], np.arange(start, start + length)
        path = np.concatenate([path[:shared], own])
        tokens[own], positions[own] = example.tokens[shared:], np.arange(shared, len(example))
        parents[own] = np.concatenate([[-1], path])[shared:-1]
        targets.append(path[1:][example.is_target[1:].astype(bool)])
        labels.append(example.predicted[example.is_target])
        sequence.append(np.full(len(targets[-1]), member))
        index.append(np.arange(offsets[member], offsets[member + 1]))

    bounds = np.array([0, *starts[order][lengths[order] > 0][1:], size])
    runs = np.stack([np.diff(bounds), parents[bounds[:-1]]], axis=1).flatten()
    images, positions = _place_images(batch, tree, starts, positions)
    rows = np.concatenate(targets)
    # Examples that share a token share its log-prob too, unless each states targets of its own.
    has_own = any(example.targets is not None for example in batch)
    keys = parents[rows] * (size + len(rows)) + (np.arange(len(rows)) if has_own else rows)
    _, firsts, sources = np.unique(keys, return_index=True, return_inverse=True)
    return Pack(
        tokens,
        positions,
        runs,
        predictors=parents[rows[firsts]],
        labels=np.concatenate(labels)[firsts],
        sources=sources,
        sequence=np.concatenate(sequence),
        index=np.concatenate(index),
        images=images,
    )


def _place_images(
    batch: Sequence[Datum], tree: Tree, starts: Indices, positions: Indices
) -> tuple[tuple[ImageSpan, ...], Indices]:
    """Returns the pack's images, each from the example that holds it, and the positions that they lead to."""
    images: list[ImageSpan] = []
    for member, shared, start in zip(tree.members, tree.shared, starts.tolist(), strict=True):
        example = batch[member]
        images += [span.moved(start - shared) for span in example.images if span.start >= shared]
        if any(span.grid for span in example.images):
            positions = positions if positions.ndim == 2 else np.tile(positions, (3, 1))
            positions[:, start : start + len(example) - shared] = grid_positions(len(example), example.images)[
                :, shared:
            ]
    return tuple(images), positions


class _Part(NamedTuple):
    size: int  # distinct tokens, at most
    members: list[int]


def share_out(
    lengths: Sequence[int], budget: int, ranks: int = 1, packing: bool = True, overlaps: Sequence[int] | None = None
) -> list[list[list[int]]]:
    """Returns each rank's packs, as indices of sequences.

    Ranks get the same number of packs, as their collectives must pair up, so a pack may be empty. A sequence longer
    than the budget has a pack to itself. With `overlaps`, the sequences are sorted, and each has that many tokens in
    common with the next. A tree is then split only to fit the budget, or to lighten the busiest rank.
    """
    leaves = [_Part(length, [index]) for index, length in enumerate(lengths)]
    if not packing:
        return _members(_deal(leaves, ranks))
    overlaps = overlaps or [0] * (len(leaves) - 1)
    trunk = min(overlaps, default=0)  # every pack holds it once
    starts = [0, *(index + 1 for index, overlap in enumerate(overlaps) if overlap == trunk), len(leaves)]
    trees = [_Tree(leaves[start:end], overlaps[start : end - 1], trunk, budget) for start, end in pairwise(starts)]
    tree_of = [tree for tree in trees for _ in tree.leaves]
    best = None
    for _ in range(ATTEMPTS):
        shares = _deal(_fill([part for tree in trees for part in tree.parts], trunk, budget, ranks), ranks)
        if best is None or BALANCED * max(_loads(shares)) < max(_loads(best)):
            best = shares
        if not (culprits := _to_split(shares, tree_of)):
            break
        for tree in culprits:
            tree.split(trunk + int(FINER * (tree.divisible - trunk)))
    return _members(best or shares)


class _Tree:
    """Sorted sequences that have more than the trunk in common."""

    def __init__(self, leaves: Sequence[_Part], overlaps: Sequence[int], trunk: int, largest: int) -> None:
        self.leaves, self.overlaps, self.trunk = leaves, overlaps, trunk
        self.split(largest)

    def split(self, largest: int) -> None:
        """Splits the tree into parts of at most this size. From the leaves up, each fork packs its branches tightly."""
        forks: list[tuple[int, list[_Part]]] = [(self.trunk, [])]  # on the path to a leaf: depth, and branches so far
        for leaf, overlap in zip(self.leaves, [*self.overlaps, self.trunk], strict=False):
            parts = [leaf]
            while forks[-1][0] > overlap:
                depth, branches = forks.pop()
                parts = [part for part in _fill(branches + parts, depth, largest) if part.members]
            if forks[-1][0] < overlap:
                forks.append((overlap, []))
            forks[-1][1].extend(parts)
        self.parts = forks[0][1]
        # The size of the largest part that a lower limit could split.
        self.divisible = max((size for size, members in self.parts if len(members) > 1 and size <= largest), default=0)


def _to_split(shares: list[list[_Part]], tree_of: Sequence[_Tree]) -> set[_Tree]:
    """For each rank that has too much, picks the tree whose parts are nearest to its excess, and larger if possible."""
    loads, culprits = _loads(shares), set()
    mean = sum(loads) / len(loads)
    for share, load in zip(shares, loads, strict=True):
        trees = [tree_of[member] for pack in share for member in pack.members if tree_of[member].divisible]
        if trees and load > BALANCED * mean:
            misses = [(tree.divisible < load - mean, abs(tree.divisible - (load - mean))) for tree in trees]
            culprits.add(trees[misses.index(min(misses))])
    return culprits


def _fill(parts: Sequence[_Part], common: int, budget: int, multiple: int = 1) -> list[_Part]:
    """Puts parts that share `common` tokens into as few packs as possible, in a multiple of `multiple`.

    The largest goes first, each into the emptiest pack; when one does not fit, `multiple` packs are added.
    """
    room = max(budget - common, 1)
    needed = max(sum(min(part.size - common, room) for part in parts), bool(parts))
    packs: list[list[int]] = [[] for _ in range(multiple * math.ceil(needed / (room * multiple)))]
    emptiest = [(0, number) for number in range(len(packs))]
    for size, members in sorted(parts, key=lambda part: -part.size):
        if size == common:  # it adds no token to the first, which is the largest
            packs[0] += members
            continue
        if emptiest[0][0] and emptiest[0][0] + size - common > room:
            for _ in range(multiple):
                heapq.heappush(emptiest, (0, len(packs)))
                packs.append([])
        filled, number = emptiest[0]
        packs[number] += members
        heapq.heapreplace(emptiest, (filled + size - common, number))
    return [_Part(common + filled if packs[number] else 0, packs[number]) for filled, number in emptiest]


def _deal(packs: Sequence[_Part], ranks: int) -> list[list[_Part]]:
    """Deals in rounds, giving the largest pack to the rank that has least so far."""
    waiting = sorted([*packs, *(_Part(0, []) for _ in range(-len(packs) % ranks))], reverse=True)
    shares: list[list[_Part]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for start in range(0, len(waiting), ranks):
        for rank, pack in zip(sorted(range(ranks), key=loads.__getitem__), waiting[start : start + ranks], strict=True):
            shares[rank].append(pack)
            loads[rank] += pack.size
    return shares


def _loads(shares: list[list[_Part]]) -> list[int]:
    return [sum(pack.size for pack in share) for share in shares]


def _members(shares: list[list[_Part]]) -> list[list[list[int]]]:
    return [[pack.members for pack in share] for share in shares]
