"""Direct preference optimisation: prefer each pair's chosen reply more than the starting policy does.

Tensors of shape [pairs, 2] hold the chosen side and then the rejected one.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

import lorafit
from lorafit import Datum, Pair, Policy, Run, Scores

EVAL_BATCH = 128

# The engine's own "dpo" loss is `pair_figures` run on the ranks, which saves a forward pass. If you change
# `pair_figures` in a copy of this file, set this to False.
LOSS_ON_THE_RANKS = True


def train(run: Run) -> None:
    dpo, known = run.config.dpo, ReferenceLogprobs(run)
    while run.continues():
        if run.evaluation_is_due:
            run.record_evaluation(evaluate(run, run.adapter))
            continue
        indices = run.take_indices()
        pairs, reference = [run.rows[index] for index in indices], known.of(indices)
        data = as_data(run, pairs)
        if LOSS_ON_THE_RANKS and run.engine.packing:  # only with packing can a micro-batch hold both sides
            sft_weights = [dpo.sft_weight / sum(pair.chosen.target_count for pair in pairs), 0] * len(pairs)
            totals = zip(reference.flatten().tolist(), sft_weights, strict=True)
            inputs = [{"reference_sum": total, "sft_weights": sft} for total, sft in totals]
            data = [
                Datum(side.tokens, side.weights / len(pairs), own, side.group, images=side.images)
                for side, own in zip(data, inputs, strict=True)
            ]
            run.adapter.forward_backward(
                data, "dpo", beta=dpo.beta, variant=dpo.loss, label_smoothing=dpo.label_smoothing
            )
        else:
            run.adapter.forward_backward(data, partial(mean_loss, run, pairs, reference))
        run.take_step(tokens=sum(map(len, data)))


def pair_figures(run: Run, pairs: Sequence[Pair], logprobs: Tensor, reference: Tensor) -> dict[str, Tensor]:
    """Each pair's loss and metrics, from the [pairs, 2] log-probs of whole replies."""
    dpo = run.config.dpo
    lengths = torch.tensor([[side.target_count for side in pair.sides] for pair in pairs])
    log_ratios = logprobs - reference
    chosen, rejected = (log_ratios if dpo.loss == "sigmoid" else log_ratios / lengths).unbind(1)
    gap = chosen - rejected
    if dpo.loss == "ipo":
        loss = (gap - 1 / (2 * dpo.beta)) ** 2
    else:
        flipped = dpo.label_smoothing  # the share of pairs that are taken to be the wrong way round
        loss = -((1 - flipped) * logsigmoid(dpo.beta * gap) - flipped * logsigmoid(-dpo.beta * gap)) / (1 - 2 * flipped)
    margin = dpo.beta * (log_ratios[:, 0] - log_ratios[:, 1])
    return {
        "loss": loss - dpo.sft_weight * logprobs[:, 0] / lengths[:, 0].float().mean(),
        "accuracy": (margin > 0).float(),
        "margin": margin,
        "chosen_logprob": logprobs[:, 0],
        "rejected_logprob": logprobs[:, 1],
    }


def mean_loss(
    run: Run, pairs: Sequence[Pair], reference: Tensor, logprobs: list[Tensor]
) -> tuple[Tensor, dict[str, float]]:
    figures = pair_figures(run, pairs, reply_sums(logprobs), reference)
    return figures.pop("loss").mean(), {name: values.mean().item() for name, values in figures.items()}


def evaluate(run: Run, policy: Policy) -> Scores:
    reference = held_out_reference(run)
    logprobs = reference if policy is run.reference else pair_logprobs(run, policy, run.held_out)
    figures = pair_figures(run, run.held_out, logprobs, reference)
    figures["accuracy"] += (figures["margin"] == 0) / 2  # Otherwise the start would seem to get every pair wrong.
    figures["chosen_likelier"] = (logprobs[:, 0] > logprobs[:, 1]).float()
    return Scores({name: values.tolist() for name, values in figures.items()})


@lru_cache(maxsize=1)
def held_out_reference(run: Run) -> Tensor:
    return pair_logprobs(run, run.reference, run.held_out)


def as_data(run: Run, pairs: Sequence[Pair]) -> list[Datum]:
    """The two sides of a pair share a group, which keeps them in one micro-batch where their prompt is run once."""
    return [
        Datum(side.tokens, side.is_target, group=number if run.engine.packing else None, images=side.images)
        for number, pair in enumerate(pairs)
        for side in pair.sides
    ]


def pair_logprobs(run: Run, policy: Policy, pairs: Sequence[Pair], batch_size: int = EVAL_BATCH) -> Tensor:
    return torch.cat([reply_sums(policy.logprobs(as_data(run, batch))) for batch in batched(pairs, batch_size)])


def reply_sums(logprobs: Sequence[Tensor]) -> Tensor:
    return torch.stack([side.double().sum() for side in logprobs]).float().view(-1, 2)


class ReferenceLogprobs:
    """The reference scores a pair once, when it is first needed, so training starts at once and later epochs are fast.

    A pair is always scored together with the rest of its batch of the first epoch. Rounding depends on what shares a
    micro-batch, and in this way a resumed run gets the same bits without storing them.
    """

    def __init__(self, run: Run) -> None:
        self.run, count = run, len(run.rows)
        self.first_epoch = np.array(run.order.indices(0, count))
        # A weighted mixture repeats pairs within an epoch. Each is known by the place where it first comes.
        _, firsts, records = np.unique(run.rows.records[self.first_epoch], return_index=True, return_inverse=True)
        self.places = firsts[records][self.first_epoch.argsort()]
        self.is_missing = np.zeros(count, bool)
        self.is_missing[firsts] = True
        self.values = torch.empty(count, 2)

    def of(self, indices: list[int]) -> Tensor:
        run, size = self.run, self.run.config.train.batch_size
        for place in self.places[indices]:
            if self.is_missing[place]:
                start = place - place % size
                batch = start + np.flatnonzero(self.is_missing[start : start + size])
                pairs = [run.rows[index] for index in self.first_epoch[batch]]
                self.values[batch], self.is_missing[batch] = pair_logprobs(run, run.reference, pairs, size), False
        return self.values[self.places[indices]]


if __name__ == "__main__":
    lorafit.main(train, "dpo")
