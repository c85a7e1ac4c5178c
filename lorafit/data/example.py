"""What a Trainer trains on."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.integer]
    is_target: NDArray[np.bool_]  # unshifted: token i is predicted from those before it, so the first never is
    group: int | None = None  # examples of a batch with the same number stay in one pack, as a loss on pairs needs

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def target_count(self) -> int:
        return int(self.is_target[1:].sum())
