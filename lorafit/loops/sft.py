"""Supervised fine-tuning."""

import logging
import math
from collections.abc import Sequence
from itertools import batched

from torch import Tensor

from lorafit.backends.protocol import Targets
from lorafit.backends.single import Trainer, build_trainer
from lorafit.data.dataset import load_sft
from lorafit.data.example import Example
from lorafit.data.order import Order
from lorafit.loops.job import Job
from lorafit.loops.run import Run
from lorafit.models.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

EVAL_BATCH = 256


def sft_loss(targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean over all the step's target tokens, however they are split over micro-batches and ranks."""
    return -targets.logprobs.sum() / targets.batch_tokens, {}


def held_out_loss(trainer: Trainer, examples: Sequence[Example]) -> float:
    total, count = 0.0, 0
    for batch in batched(examples, EVAL_BATCH):
        logprobs = trainer.logprobs(batch)
        total, count = total - logprobs.double().sum().item(), count + len(logprobs)
    return total / count


def train(job: Job) -> None:
    config, size = job.plan.config, job.plan.config.train.batch_size
    tokenizer = load_tokenizer(config.model)
    data = load_sft(config, tokenizer)
    rows, held_out = data.train, data.eval
    run = Run(job, data)

    log.info("Loading the model, to train on %s examples.", f"{len(rows):,}")
    trainer = build_trainer(job.plan, job.world)
    run.rehearse(trainer, rows.longest)
    run.restore(trainer)

    order = Order(len(rows), config.train.seed, config.data.shuffle)
    position = run.progress.get("position", 0)
    end = position + (config.train.steps - run.step) * size if config.train.steps else config.train.epochs * len(rows)
    steps = run.step + math.ceil(max(end - position, 0) / size)
    evaluate = (lambda: {"eval_loss": held_out_loss(trainer, held_out)}) if held_out else None

    def batch_at(start: int) -> list[Example]:
        return [rows[index] for index in order.indices(start, min(size, end - start))] if start < end else []

    with run.training(trainer, tokenizer, steps, evaluate):
        batch = batch_at(position)
        while run.continues():
            trainer.forward_backward(batch, sft_loss)
            position, tokens = position + len(batch), sum(map(len, batch))
            batch = batch_at(position)  # while the GPU works
            run.end_step(trainer.step(run.lr), tokens, {"position": position})
