"""Which adapters are in memory. The plan has room for some of the largest, and the least recently used wait on disk."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lorafit import Adapter, Engine, InputError, Policy
from lorafit.kernels.choice import RANK_MULTIPLE
from lorafit.plan.weights import FROZEN_BYTES, TRAINED_BYTES

KEPT_SAMPLERS = 32  # of each owner; the SDK never says when it is done with one
TOO_OLD = (
    f"This sampler's weights were dropped, as {KEPT_SAMPLERS} others of its model have been used since. "
    "To keep weights, name them with save_weights_for_sampler."
)


@dataclass(eq=False)
class Weights:
    """An adapter, which is made when it is first needed. Only the Engine's thread changes it."""

    rank: int
    make: Callable[[], Adapter] | None = None  # None for a snapshot, which exists only while it is open
    trainable: bool = False
    owner: str = ""  # the model of which it is a snapshot
    adapter: Adapter | None = None
    gone: str | None = None  # why it can no longer be used
    users: int = 0  # the samples that wait for it


class Pool:
    def __init__(self, engine: Engine, folder: Path) -> None:
        self._engine, self._folder, settings = engine, folder, engine.plan.settings
        self._room = settings.usage.adapters * self._size(Weights(settings.lora.rank, trainable=True))
        if engine.plan.merge_lora:  # the block that is served then keeps a copy
            self._room -= self._size(Weights(settings.lora.rank))
        self._open: dict[Weights, Adapter] = {}  # the least recently used comes first

    def policy(self, weights: Weights | None) -> Policy:
        return self._engine.base if weights is None else self.adapter(weights)

    def adapter(self, weights: Weights) -> Adapter:
        """Makes room for the adapter, which comes back from disk as the caller uses it."""
        if weights.gone:
            raise InputError(weights.gone)
        if weights.adapter is None:
            assert weights.make is not None
            self._make_room(weights)
            return self._add(weights, weights.make())
        if weights.adapter.is_offloaded:
            self._make_room(weights)
        self.touch(weights)
        return weights.adapter

    def snapshot(self, original: Weights, owner: str) -> Weights:
        adapter, weights = self.adapter(original), Weights(original.rank, owner=owner)
        if not adapter.is_finite():
            raise InputError("The adapter has diverged: the model's output is not finite. Load an earlier state.")
        self._make_room(weights, beside=original)
        self._add(weights, adapter.copy())
        return weights

    def touch(self, weights: Weights) -> None:
        if weights in self._open:
            self._open[weights] = self._open.pop(weights)

    def close(self, weights: Weights, why: str | None) -> None:
        """With no reason `why`, it can be made again."""
        weights.adapter, weights.gone = None, weights.gone or why
        if adapter := self._open.pop(weights, None):
            adapter.close()

    def close_snapshots(self, owner: str, why: str) -> None:
        for weights in [each for each in self._open if each.owner == owner]:
            self.close(weights, why)

    def _add(self, weights: Weights, adapter: Adapter) -> Adapter:
        self._open[weights] = weights.adapter = adapter
        samplers = [each for each in self._open if each.owner == weights.owner and not each.trainable]
        for old in samplers[:-KEPT_SAMPLERS]:
            if not old.users:
                self.close(old, None if old.make else TOO_OLD)
        return adapter

    def _make_room(self, weights: Weights, beside: Weights | None = None) -> None:
        held = [each for each, adapter in self._open.items() if not adapter.is_offloaded]
        excess = sum(map(self._size, [*held, weights])) - self._room
        for other in held:
            if excess > 0 and other is not beside:
                self._open[other].offload(self._folder)
                excess -= self._size(other)

    def _size(self, weights: Weights) -> int:
        """Bytes for each row and column of the adapted weights, as the plan counts them."""
        working = math.ceil(weights.rank / RANK_MULTIPLE) * RANK_MULTIPLE * FROZEN_BYTES  # at most
        return weights.rank * (TRAINED_BYTES if weights.trainable else FROZEN_BYTES) + working
