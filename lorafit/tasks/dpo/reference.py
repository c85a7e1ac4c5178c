"""Log-probs of whole pairs, and the reference's, which are computed once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lorafit.data.dataset import Dataset, Order
from lorafit.data.datum import Datum
from lorafit.data.pairs import Pair, as_examples
from lorafit.engine.adapter import Policy


def pair_logprobs(policy: Policy, pairs: Sequence[Pair], packing: bool) -> Tensor:
    """[pairs, 2]: the log-prob of the chosen reply and of the rejected one."""
    data = [Datum(side.tokens, side.is_target, group=side.group) for side in as_examples(pairs, packing)]
    return side_sums(policy.logprobs(data))


def side_sums(logprobs: Sequence[Tensor]) -> Tensor:
    return torch.stack([side.double().sum() for side in logprobs]).float().view(-1, 2)


class ReferenceLogprobs:
    """A pair is scored when it is first needed, so training starts at once and a short run scores only what it uses.

    It is always scored together with the rest of its batch of the first epoch. Rounding depends on what shares a pack,
    and in this way a resumed run gets the same bits without storing them.
    """

    def __init__(self, policy: Policy, pairs: Dataset[Pair], order: Order, batch_size: int, packing: bool) -> None:
        self._policy, self._pairs, self._batch_size, self._packing = policy, pairs, batch_size, packing
        self._first_epoch = np.array(order.indices(0, len(pairs)))
        # A weighted mixture repeats pairs within an epoch. Each is known by the place where it first comes.
        _, firsts, records = np.unique(pairs.records[self._first_epoch], return_index=True, return_inverse=True)
        self._places = firsts[records][self._first_epoch.argsort()]
        self._is_due = np.zeros(len(pairs), bool)
        self._is_due[firsts] = True
        self._values = torch.empty(len(pairs), 2)

    def of(self, indices: Sequence[int]) -> Tensor:
        places = self._places[list(indices)]
        for place in places:
            if self._is_due[place]:
                start = place - place % self._batch_size
                batch = start + np.flatnonzero(self._is_due[start : start + self._batch_size])
                pairs = [self._pairs[index] for index in self._first_epoch[batch]]
                self._values[batch], self._is_due[batch] = pair_logprobs(self._policy, pairs, self._packing), False
        return self._values[places]
