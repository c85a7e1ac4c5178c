"""Sharing a Sampler's work among the ranks."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from lorafit.adapters.spec import AdapterSpec
from lorafit.rl.samples import Completion
from lorafit.rollout.buckets import Part
from lorafit.rollout.protocol import Request, Sampler
from lorafit.rollout.weights import Extent
from lorafit.world import World


def spread(
    world: World,
    stride: int,
    requests: Sequence[Request],
    sample: Callable[[Sequence[Request]], list[list[Completion]]],
) -> list[list[Completion]]:
    """Deal the requests to every `stride`-th rank, and give all the answers to all."""
    hands = world.size // stride
    mine = [] if world.rank % stride else requests[world.rank // stride :: hands]
    answers = world.share(sample(mine) if mine else [])[::stride]
    return [answers[index % hands][index // hands] for index in range(len(requests))]


class LeaderSampler:
    """A Sampler that rank 0 alone drives. The others wait on the host, where no collective times out."""

    def __init__(self, world: World, build: Callable[[World], Sampler]) -> None:
        self.world = world
        if world.is_leader:
            self.sampler = build(replace(world, size=1))
        self.engines = world.on_leader(lambda: self.sampler.engines)

    @property
    def needs(self) -> Extent:
        return self.world.on_leader(lambda: self.sampler.needs)

    def sync(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        if not self.world.is_leader:
            deque(weights, maxlen=0)  # rank 0 gathers them from every rank
        self.world.on_leader(lambda: self.sampler.sync(spec, weights, version))

    def sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        return self.world.on_leader(lambda: self.sampler.sample(requests))

    def rest(self) -> None:
        self.world.on_leader(lambda: self.sampler.rest())
