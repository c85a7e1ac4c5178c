"""The order of examples: a pure function of the seed and a position, so that a checkpoint holds one number."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Order:
    size: int
    seed: int
    shuffle: bool = True
    groups: NDArray[np.integer] | None = None  # numbered from 0; the examples of a group are shuffled as one

    def indices(self, position: int, count: int) -> list[int]:
        """The `count` examples that follow the first `position`, running on into later epochs."""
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
