"""Train the adapter to prefer each pair's chosen reply more than the policy that it started from does."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from itertools import batched

import torch
from torch import Tensor

from lorafit.config.dpo import DpoConfig
from lorafit.config.lora import LoraConfig
from lorafit.config.schema import Config
from lorafit.data.dataset import Dataset, Order, Splits
from lorafit.data.datum import Datum
from lorafit.data.pairs import Pair, as_examples, load_pairs
from lorafit.engine.adapter import Adapter, Policy
from lorafit.engine.engine import Engine
from lorafit.engine.losses import pair_losses
from lorafit.runs.comparison import Comparison, compare
from lorafit.tasks.dpo.reference import ReferenceLogprobs, pair_logprobs, side_sums
from lorafit.tasks.epochs import train_in_order
from lorafit.tasks.run import Metrics, Run
from lorafit.tasks.task import Job

log = logging.getLogger(__name__)

EVAL_BATCH = 128

load_data = load_pairs


def train(job: Job, engine: Engine, data: Splits[Pair]) -> None:
    config, pairs = job.config, data.train
    run = Run(job, engine, data)
    order = Order(len(pairs), config.train.seed, config.data.shuffle)

    def make_batch(indices: list[int]) -> list[Datum]:
        return _as_data([pairs[index] for index in indices], known.of(indices), config.dpo.sft_weight, packing)

    def evaluate() -> None:
        figures = held_out.figures(held_out.logprobs(adapter), held_out_reference())
        means = {name: values.double().mean().item() for name, values in figures.items() if name != "loss"}
        run.record_evaluation(figures["loss"].tolist(), metrics=means)

    log.info("Loading the model, to train on %s pairs.", f"{len(pairs):,}")
    with run.adapter(min(pairs.longest, config.data.max_length)) as adapter, run.reference() as reference:
        packing = engine.packing
        known = ReferenceLogprobs(reference, pairs, order, config.train.batch_size, packing)
        held_out = _HeldOut(run.held_out, config.dpo, packing)
        held_out_reference = cache(lambda: held_out.logprobs(reference))
        forward_backward = partial(_in_one_pass if packing else _in_two_passes, adapter, config.dpo)
        train_in_order(run, adapter, order, make_batch, forward_backward, evaluate)


def compare_with_base(config: Config, engine: Engine, held_out: Dataset[Pair], start: LoraConfig) -> Comparison:
    """The base is the run's reference, against which its loss is defined."""
    pairs = _HeldOut(held_out, config.dpo, engine.packing)
    started = config.model_copy(update={"lora": start})
    with engine.adapter_for(started, trainable=False) if start.from_adapter else engine.base as policy:
        reference = pairs.logprobs(policy)
    with engine.adapter_for(config, trainable=False) as adapter:
        tuned = pairs.logprobs(adapter)
    before, after = (
        pairs.figures(logprobs, reference) | {"chosen_likelier": (logprobs[:, 0] > logprobs[:, 1]).float()}
        for logprobs in (reference, tuned)
    )
    loss, *more = (compare(name, before[name].tolist(), after[name].tolist(), [1] * len(held_out)) for name in after)
    return loss.model_copy(update={"more": more})


def _as_data(pairs: Sequence[Pair], reference: Tensor, sft_weight: float, packing: bool) -> list[Datum]:
    """Weighted for the mean over pairs, and the SFT term for the mean over the chosen replies' tokens."""
    sft_weights = [sft_weight / sum(pair.chosen.target_count for pair in pairs), 0] * len(pairs)
    return [
        Datum(side.tokens, side.is_target / len(pairs), {"reference_sum": total, "sft_weights": sft}, side.group)
        for side, total, sft in zip(as_examples(pairs, packing), reference.flatten().tolist(), sft_weights, strict=True)
    ]


def _in_one_pass(adapter: Adapter, dpo: DpoConfig, data: list[Datum]) -> Metrics:
    adapter.forward_backward(data, "dpo", beta=dpo.beta, variant=dpo.loss, label_smoothing=dpo.label_smoothing)
    return {}


def _in_two_passes(adapter: Adapter, dpo: DpoConfig, data: list[Datum]) -> Metrics:
    """Without packing no micro-batch holds both sides, so the loss is computed here from a first forward pass."""
    reference = torch.tensor([datum.inputs["reference_sum"][0] for datum in data]).view(-1, 2)
    lengths = torch.tensor([datum.target_count for datum in data]).view(-1, 2)
    metrics: Metrics = {}

    def mean_loss(logprobs: list[Tensor]) -> Tensor:
        figures = _figures(side_sums(logprobs), reference, lengths, dpo)
        loss = figures.pop("loss").mean()
        metrics.update({name: values.mean().item() for name, values in figures.items()})
        return loss

    adapter.forward_backward(data, mean_loss)
    return metrics


def _figures(logprobs: Tensor, reference: Tensor, lengths: Tensor, dpo: DpoConfig) -> dict[str, Tensor]:
    """A value for each pair, whose mean is the metric."""
    losses, figures = pair_losses(logprobs, reference, lengths, dpo.beta, dpo.loss, dpo.label_smoothing)
    return {"loss": losses - dpo.sft_weight * logprobs[:, 0] / lengths[:, 0].float().mean(), **figures}


class _HeldOut:
    def __init__(self, pairs: Sequence[Pair], dpo: DpoConfig, packing: bool) -> None:
        self._pairs, self._dpo, self._packing = pairs, dpo, packing
        self._lengths = torch.tensor([[side.target_count for side in pair.sides] for pair in pairs])

    def logprobs(self, policy: Policy) -> Tensor:
        return torch.cat([pair_logprobs(policy, batch, self._packing) for batch in batched(self._pairs, EVAL_BATCH)])

    def figures(self, logprobs: Tensor, reference: Tensor) -> dict[str, Tensor]:
        return _figures(logprobs, reference, self._lengths, self._dpo)
