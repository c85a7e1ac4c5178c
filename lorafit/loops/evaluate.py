"""Score the held-out rows with the adapter that `lora.from_adapter` names, then without it."""

import logging
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

from lorafit.adapters.init import initial_adapter
from lorafit.backends.single import Trainer, build_trainer
from lorafit.data.dataset import load_sft
from lorafit.data.example import Example
from lorafit.data.mixture import Dataset, Splits
from lorafit.data.prompts import load_prompts
from lorafit.errors import RunError
from lorafit.loops.job import Job
from lorafit.loops.sft import EVAL_BATCH
from lorafit.models.tokenizer import load_tokenizer
from lorafit.rollout.build import open_sampler
from lorafit.rollout.collect import Collector, open_scoring
from lorafit.rollout.policy import Policy
from lorafit.runs.comparison import FILE, Comparison, compare

log = logging.getLogger(__name__)


def evaluate(job: Job) -> None:
    config = job.plan.config
    comparison = _rewards(job) if config.task == "grpo" else _losses(job)
    if job.world.is_leader:
        Path(config.output_dir, FILE).write_text(comparison.model_dump_json())


def _losses(job: Job) -> Comparison:
    config = job.plan.config
    examples = _held_out(load_sft(config, load_tokenizer(config.model)))
    trainer = build_trainer(job.plan, job.world)
    base, adapter = (_example_losses(trainer, examples, adapter) for adapter in (False, True))
    return compare("loss", base, adapter, [example.target_count for example in examples])


def _example_losses(trainer: Trainer, examples: Sequence[Example], adapter: bool) -> list[float]:
    losses: list[float] = []
    for batch in batched(examples, EVAL_BATCH):
        logprobs = trainer.logprobs(batch, adapter=adapter).double()
        losses += [-part.sum().item() for part in logprobs.split([example.target_count for example in batch])]
    return losses


def _rewards(job: Job) -> Comparison:
    plan, config, world = job.plan, job.plan.config, job.world
    tokenizer = load_tokenizer(config.model)
    data = load_prompts(config, tokenizer)
    prompts = _held_out(data)
    with open_scoring(world, config.grpo, data) as score, open_sampler(plan, world, tokenizer) as sampler:
        trainer = build_trainer(plan, world)
        collector = Collector(config, Policy(trainer, sampler, world, plan.offload_base), score, tokenizer)

        def rewards() -> list[float | None]:
            with collector.policy.serving():
                return [group.samples[0].score.reward for group in collector.held_out_groups(prompts)]

        adapter = rewards()
        trainer.load_adapter(initial_adapter(trainer.spec, config.lora.init, config.train.seed))  # B is zero
        base = rewards()
    pairs = [(one, other) for one, other in zip(base, adapter, strict=True) if one is not None and other is not None]
    if not pairs:
        raise RunError("The reward failed on every held-out prompt.")
    if len(pairs) < len(prompts):
        log.warning("%d prompts are left out, as the reward failed on a completion.", len(prompts) - len(pairs))
    return compare("reward", [pair[0] for pair in pairs], [pair[1] for pair in pairs], [1] * len(pairs))


def _held_out[T](data: Splits[T]) -> Dataset[T]:
    assert data.eval is not None
    for note in data.eval.notes:
        log.warning("%s", note)
    log.info("Scoring %d held-out examples with and without the adapter.", len(data.eval))
    return data.eval
