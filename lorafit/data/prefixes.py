"""The prefixes that token sequences have in common.

Sorted, sequences with a common prefix lie together, and each has its longest one with the sequence before it. So the
sorted order and the length of each such overlap describe the whole prefix tree.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lorafit.data.example import Example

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
    def __init__(self, batch: Sequence[Example], share: bool) -> None:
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
        """How many tokens these two examples share when they are in one pack."""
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
