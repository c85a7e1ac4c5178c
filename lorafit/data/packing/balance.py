"""Puts sequences into packs of about equal size, and deals the packs to the data-parallel ranks."""

import heapq
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

BALANCED = 1.03  # the busiest rank's tokens over the mean
FINER = 0.75  # from one size of a tree's parts to the next that is tried
ATTEMPTS = 16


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
