"""Supervised fine-tuning."""

import logging
from collections.abc import Sequence
from itertools import batched

from lorafit.config.lora import LoraConfig
from lorafit.config.schema import Config
from lorafit.data.dataset import Dataset, Splits
from lorafit.data.datum import Datum
from lorafit.data.sft import load_sft
from lorafit.engine.adapter import Policy
from lorafit.engine.engine import Engine
from lorafit.runs.comparison import Comparison, compare
from lorafit.tasks.epochs import train_in_order
from lorafit.tasks.run import Metrics, Run
from lorafit.tasks.task import Job

log = logging.getLogger(__name__)

EVAL_BATCH = 256

load_data = load_sft


def train(job: Job, engine: Engine, data: Splits[Datum]) -> None:
    config, rows = job.config, data.train
    run = Run(job, engine, data)
    order = rows.order(config)

    def make_batch(indices: list[int]) -> list[Datum]:
        """Weighted for the mean over all the step's target tokens."""
        examples = [rows[index] for index in indices]
        targets = sum(example.target_count for example in examples)
        return [Datum(example.tokens, example.is_target / targets) for example in examples]

    def forward_backward(batch: list[Datum]) -> Metrics:
        adapter.forward_backward(batch, "cross_entropy")
        return {}

    def evaluate() -> None:
        run.record_evaluation(_losses(adapter, run.held_out), [example.target_count for example in run.held_out])

    log.info("Loading the model, to train on %s examples.", f"{len(rows):,}")
    with run.adapter(rows.longest) as adapter:
        train_in_order(run, adapter, order, make_batch, forward_backward, evaluate)


def compare_with_base(config: Config, engine: Engine, held_out: Dataset[Datum], start: LoraConfig) -> Comparison:
    with engine.adapter_for(config, trainable=False) as adapter:
        base, tuned = _losses(engine.base, held_out), _losses(adapter, held_out)
    return compare("loss", base, tuned, [example.target_count for example in held_out])


def _losses(policy: Policy, examples: Sequence[Datum]) -> list[float]:
    """Each example's sum over its targets."""
    batches = batched((Datum(example.tokens, example.is_target) for example in examples), EVAL_BATCH)
    return [-logprobs.double().sum().item() for batch in batches for logprobs in policy.logprobs(batch)]
