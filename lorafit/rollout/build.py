"""The Sampler that a recipe asks for."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lorafit.data.template import stop_token_ids
from lorafit.models.files import model_folder
from lorafit.plan.plan import Plan
from lorafit.plan.rollout import engine
from lorafit.rollout.embedded import TransformersSampler
from lorafit.rollout.protocol import Sampler
from lorafit.rollout.vllm.placement import place_vllm
from lorafit.world import World

log = logging.getLogger(__name__)


@contextmanager
def open_sampler(plan: Plan, world: World, tokenizer: Any) -> Iterator[Sampler]:
    """Open it before the Trainer is built: vLLM sizes its cache by the memory that is free. It starts at rest."""
    folder = model_folder(plan.config.model.path, plan.config.model.revision)
    stop_ids = stop_token_ids(tokenizer, plan.config.model)
    with ExitStack() as stack:
        if engine(plan.config) == "vllm":
            yield place_vllm(plan, world, folder, stop_ids, stack)
        else:
            log.info("Sampling with transformers.")
            yield TransformersSampler(plan, world, folder, tokenizer, stop_ids)
