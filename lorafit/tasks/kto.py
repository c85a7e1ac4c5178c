"""Kahneman-Tversky optimisation: learn from replies that are each labelled as desirable or not.

A reply's log-ratio is its log-prob under the policy less that under the reference. The loss pushes a desirable reply's
log-ratio above a baseline, and an undesirable one's below it. See Ethayarajh et al., 2024, arXiv:2402.01306.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import batched

import torch
from torch import Tensor

import lorafit
from lorafit import Datum, Policy, Rated, Run, Scores

EVAL_BATCH = 256


def train(run: Run) -> None:
    while run.continues():
        if run.evaluation_is_due:
            run.record_evaluation(evaluate(run, run.adapter))
            continue
        rows = run.take_rows()
        data, mismatched = [row.datum for row in rows], mismatched_replies(run, rows)
        # One call scores both, so that each prompt is run once.
        reference, reference_mismatched = reply_logprobs(run.reference, data + mismatched).split(len(rows))
        kl = kl_baseline(reply_logprobs(run.adapter, mismatched), reference_mismatched)
        # The loss runs in this process on the whole batch, so neither layout nor micro-batch size can change it.
        run.adapter.forward_backward(data, partial(mean_loss, run, rows, reference, kl))
        run.take_step(tokens=sum(map(len, data)))


def mismatched_replies(run: Run, rows: Sequence[Rated]) -> list[Datum]:
    """Each row's prompt, followed by the reply of the row before it."""
    return [row.with_reply_of(rows[number - 1], run.config.data.max_length) for number, row in enumerate(rows)]


def kl_baseline(logprobs: Tensor, reference: Tensor) -> float:
    """Estimate how far the policy has moved from the reference, on mismatched replies. No gradient goes through it.

    A policy that makes every reply likelier raises the baseline too, and so gains nothing.
    """
    if len(logprobs) == 1:  # an epoch's last batch may be one row, which has no other row's reply to take
        return 0.0
    return max((logprobs - reference).mean().item(), 0.0)


def row_figures(run: Run, rows: Sequence[Rated], log_ratios: Tensor, kl: float) -> dict[str, Tensor]:
    """Each row's loss and metrics. `log_ratios` and every result have the shape [rows]."""
    kto, desirable = run.config.kto, torch.tensor([row.desirable for row in rows])
    margin = kto.beta * torch.where(desirable, log_ratios - kl, kl - log_ratios)
    weights = torch.where(desirable, kto.desirable_weight, kto.undesirable_weight)
    accuracy = (margin.sign() + 1) / 2  # A tie counts as a half, or the start would seem to get every row wrong.
    return {"loss": weights * (1 - torch.sigmoid(margin)), "accuracy": accuracy, "margin": margin}


def label_means(run: Run, rows: Sequence[Rated], logprobs: Tensor, log_ratios: Tensor) -> dict[str, float]:
    """The mean log-prob and reward of each label's replies. A label that no row has is left out."""
    desirable, means = torch.tensor([row.desirable for row in rows]), {}
    for label, has_label in (("desirable", desirable), ("undesirable", ~desirable)):
        if has_label.any():
            means[f"{label}_logprob"] = logprobs[has_label].mean().item()
            means[f"{label}_reward"] = run.config.kto.beta * log_ratios[has_label].mean().item()
    return means


def mean_loss(
    run: Run, rows: Sequence[Rated], reference: Tensor, kl: float, token_logprobs: list[Tensor]
) -> tuple[Tensor, dict[str, float]]:
    logprobs = reply_sums(token_logprobs)
    figures = row_figures(run, rows, logprobs - reference, kl)
    loss, metrics = figures.pop("loss").mean(), {name: values.mean().item() for name, values in figures.items()}
    return loss, {**metrics, "kl": kl, **label_means(run, rows, logprobs, logprobs - reference)}


def evaluate(run: Run, policy: Policy) -> Scores:
    """The held-out rows count as one batch, with one baseline."""
    rows, (reference, reference_mismatched) = run.held_out, held_out_reference(run)
    logprobs, mismatched = held_out_reference(run) if policy is run.reference else held_out_logprobs(run, policy)
    kl = kl_baseline(mismatched, reference_mismatched)
    figures = row_figures(run, rows, logprobs - reference, kl)
    metrics = {"kl": kl, **label_means(run, rows, logprobs, logprobs - reference)}
    return Scores({name: values.tolist() for name, values in figures.items()}, metrics=metrics)


@lru_cache(maxsize=1)
def held_out_reference(run: Run) -> tuple[Tensor, ...]:
    return held_out_logprobs(run, run.reference)


def held_out_logprobs(run: Run, policy: Policy) -> tuple[Tensor, ...]:
    """The log-probs of the rows' own replies, and those of the mismatched ones."""
    rows, mismatched = run.held_out, mismatched_replies(run, run.held_out)
    data = [datum for row, other in zip(rows, mismatched, strict=True) for datum in (row.datum, other)]
    return torch.cat([reply_logprobs(policy, batch) for batch in batched(data, EVAL_BATCH)]).view(-1, 2).unbind(1)


def reply_logprobs(policy: Policy, data: Sequence[Datum]) -> Tensor:
    return reply_sums(policy.logprobs(data))


def reply_sums(token_logprobs: Sequence[Tensor]) -> Tensor:
    """The sums are taken in fp64, so that a long reply loses no precision."""
    return torch.stack([reply.double().sum() for reply in token_logprobs]).float()


if __name__ == "__main__":
    lorafit.main(train, "kto")
