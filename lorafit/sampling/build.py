"""The sampler that a plan asks for."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from lorafit.models.files import model_folder
from lorafit.plan.plan import Plan
from lorafit.sampling.protocol import LocalSampler
from lorafit.sampling.transformers_sampler import TransformersSampler
from lorafit.sampling.vllm.placement import place_vllm
from lorafit.world import World

log = logging.getLogger(__name__)


@contextmanager
def open_sampler(plan: Plan, world: World, stop_ids: list[int]) -> Iterator[LocalSampler]:
    """Open it before the Trainer is built: vLLM sizes its cache by the memory that is free. It starts at rest."""
    folder = model_folder(plan.settings.model.path, plan.settings.model.revision)
    with ExitStack() as stack:
        if plan.sampler == "vllm":
            yield place_vllm(plan, world, folder, stop_ids, stack)
        else:
            log.info("Sampling with transformers.")
            yield stack.enter_context(closing(TransformersSampler(plan, world, folder, stop_ids)))
