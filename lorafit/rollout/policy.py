"""The policy being trained, as the Sampler serves it."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from lorafit.backends.single import Trainer
from lorafit.errors import RunError
from lorafit.rl.samples import Completion
from lorafit.rollout.protocol import Request, Sampler
from lorafit.rollout.stopwatch import Stopwatch
from lorafit.rollout.weights import WeightSource
from lorafit.world import World


class Policy:
    def __init__(self, trainer: Trainer, sampler: Sampler, world: World, offload_base: bool = False) -> None:
        self.trainer, self.sampler, self.offload_base = trainer, sampler, offload_base
        self._name = world.on_leader(lambda: f"lorafit-{secrets.token_hex(4)}")  # servers outlive runs
        self._syncs = 0
        self._weights = WeightSource(trainer.plan, world)
        self.stopwatch = Stopwatch()

    @property
    def version(self) -> str:
        return f"{self._name}-{self._syncs}"

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Meanwhile the sampler has the adapter as it is now, and a colocated one has the GPUs."""
        with ExitStack() as offloading:
            with self.stopwatch.phase("sync"):
                if self.offload_base:
                    offloading.enter_context(self.trainer.base_offloaded())
                self._syncs += 1
                weights = self._weights.parts(self.trainer, self.sampler.needs)
                self.sampler.sync(self.trainer.spec, weights, self.version)
            yield
            with self.stopwatch.phase("sync"):
                self.sampler.rest()
                offloading.close()

    def sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        with self.stopwatch.phase("sample"):
            groups = self.sampler.sample(requests)
        if others := {completion.version for group in groups for completion in group} - {self.version}:
            raise RunError(
                f"The sampler answered with weights of version {min(others)!r}, not {self.version!r}. "
                "It has restarted, or another run is syncing to it."
            )
        return groups
