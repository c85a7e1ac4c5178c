"""The losses of direct preference optimisation, as TRL defines them.

The batch is each pair's chosen sequence and then its rejected one. The two share a group, so a micro-batch has both or
neither.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from lorafit.backends.protocol import Targets
from lorafit.config.dpo import DpoLoss, Smoothing
from lorafit.engine.datum import Batch
from lorafit.errors import InputError


def dpo(
    targets: Targets,
    weights: Tensor,  # a pair's weight is the mean over its chosen targets
    reference_sum: Tensor,  # the reference's log-prob of the whole sequence
    sft_weights: Tensor | None = None,  # of a cross-entropy term
    *,
    beta: PositiveFloat = 0.1,
    variant: DpoLoss = "sigmoid",
    label_smoothing: Smoothing = 0.0,
) -> tuple[Tensor, dict[str, Tensor]]:
    def by_side(values: Tensor) -> Tensor:
        """[pairs, 2] sums. They are taken in fp64, so that the order of the tokens does not show in fp32."""
        zeros = values.new_zeros(targets.batch_sequences, dtype=torch.float64)
        return zeros.index_add(0, targets.sequence, values.double()).view(-1, 2)

    counts = by_side(torch.ones_like(weights))
    lengths, is_here = counts.clamp(min=1), counts[:, 0] > 0
    reference, pair_weights = ((by_side(values) / lengths).float() for values in (reference_sum, weights))
    logprobs = by_side(targets.logprobs).float()
    losses, figures = pair_losses(logprobs, reference, lengths.float(), beta, variant, label_smoothing)
    loss = (losses * pair_weights[:, 0]).sum()
    if sft_weights is not None:
        loss = loss - (sft_weights * targets.logprobs).sum()
    return loss, {name: (values * is_here).sum() / len(values) for name, values in figures.items()}


def pair_losses(
    logprobs: Tensor, reference: Tensor, lengths: Tensor, beta: float, variant: DpoLoss, label_smoothing: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """Each pair's loss and metrics, from [pairs, 2] sums over the targets of its chosen and rejected side."""
    ratios = logprobs - reference
    chosen, rejected = (ratios if variant == "sigmoid" else ratios / lengths).unbind(1)
    gap = chosen - rejected
    if variant == "ipo":
        losses = (gap - 1 / (2 * beta)) ** 2
    else:
        as_labelled, flipped = -logsigmoid(beta * gap), -logsigmoid(-beta * gap)
        losses = ((1 - label_smoothing) * as_labelled - label_smoothing * flipped) / (1 - 2 * label_smoothing)
    margin = beta * (ratios[:, 0] - ratios[:, 1]).detach()
    sides = dict(zip(("chosen_logprob", "rejected_logprob"), logprobs.detach().unbind(1), strict=True))
    return losses, {"accuracy": (margin > 0).float(), "margin": margin, **sides}


def check_pairs(batch: Batch, options: Mapping[str, Any]) -> None:
    chosen, rejected = batch.groups[::2], batch.groups[1::2]
    if chosen != rejected or None in chosen:
        raise InputError("data: the loss dpo takes each pair's chosen Datum, then its rejected one, in the same group")
    counts = np.add.reduceat(batch.is_target, np.cumsum([0, *batch.lengths[:-1]]))
    if not counts.all():
        raise InputError(f"data[{counts.argmin()}]: has no target, and each side of a pair needs one")
    if options.get("label_smoothing") and options.get("variant", "sigmoid") != "sigmoid":
        raise InputError(f"label_smoothing: is for the variant sigmoid, not {options['variant']}")
