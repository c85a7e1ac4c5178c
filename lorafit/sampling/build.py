"""The sampler that a plan asks for."""

import logging
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.models.files import model_folder
from lorafit.plan.plan import Plan
from lorafit.sampling.protocol import Answer, LocalSampler, Request
from lorafit.sampling.transformers_sampler import TransformersSampler
from lorafit.sampling.vllm.external_server import join_servers
from lorafit.sampling.vllm.managed_server import start_servers
from lorafit.sampling.vllm.sampler import VllmSampler
from lorafit.sampling.weights import Extent, Part
from lorafit.world import World

log = logging.getLogger(__name__)


@contextmanager
def open_sampler(plan: Plan, world: World) -> Iterator[LocalSampler]:
    """Open it before the Trainer, since vLLM sizes its cache by the memory that is free. It starts asleep."""
    folder, rollout = model_folder(plan.settings.model.path, plan.settings.model.revision), plan.settings.rollout
    if not rollout.colocate:
        if not world.is_leader:
            yield Follower()
            return
        world = replace(world, size=1)
    with ExitStack() as stack:
        if plan.sampler == "vllm":
            yield _start_vllm(plan, world, folder, stack)
        else:
            log.info("Sampling with transformers.")
            yield stack.enter_context(closing(TransformersSampler(plan, world, folder)))


class Follower:
    """When the sampler is not colocated, the ranks other than 0 only feed the sync."""

    engines = 0
    needs: Extent = "adapter"
    base_needs = None

    def load_base(self, projections: Sequence[Projection], weights: Iterable[Part]) -> None:
        deque(weights, maxlen=0)

    def sync(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        deque(weights, maxlen=0)

    def submit(self, engine: int, version: str, requests: Sequence[Request]) -> NoReturn:
        raise IndexError(engine)

    def interrupt(self, answers: Collection[Answer]) -> None:
        """It runs nothing."""

    def keep_only(self, versions: Collection[str]) -> None:
        """It holds nothing."""

    def sleep(self) -> None:
        """It holds nothing."""


def _start_vllm(plan: Plan, world: World, model: Path, stack: ExitStack) -> LocalSampler:
    """vLLM runs on the trainer's GPUs, on GPUs of its own, or outside the job. `stack` closes what is opened."""
    rollout = plan.settings.rollout
    servers, sync = join_servers(plan, world, stack) if rollout.servers else start_servers(plan, world, model, stack)
    sampler = stack.enter_context(closing(VllmSampler(servers, sync, world, plan.settings)))
    sampler.sleep()
    return sampler
