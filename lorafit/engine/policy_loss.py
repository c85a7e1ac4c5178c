"""The clipped policy-gradient loss of PPO, GRPO, DAPO, GSPO and CISPO.

Two departures from the papers. Each token's term is multiplied by its truncated importance weight, the trainer's
probability over the sampler's. So that this weight can be a token's own, GSPO has the paper's token form (GSPO-token),
which is equal to GSPO in value and gradient when the weights are 1.
"""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from lorafit.backends.protocol import Targets

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite


def policy(
    targets: Targets,
    weights: Tensor,
    advantage: Tensor,
    sampled: Tensor,  # the sampler's log-probs
    old: Tensor | None = None,  # the trainer's, before the first step on these samples; None means that this is it
    reference: Tensor | None = None,  # those of the policy that the KL term pulls towards
    mask: Tensor | None = None,  # 0 leaves a target out of the loss, but not out of the metrics
    *,
    ratio: Literal["token", "sequence", "weight"] = "token",  # `weight` clips a token's weight, not its update
    clip_low: PositiveFloat = 0.2,
    clip_high: PositiveFloat = 0.2,
    kl_coef: NonNegativeFloat = 0.0,
    tis_cap: PositiveFloat | None = 2.0,
) -> tuple[Tensor, dict[str, Tensor]]:
    logprobs = targets.logprobs
    old = logprobs.detach() if old is None else old

    log_ratio = logprobs - old
    if ratio == "sequence":
        log_ratio = _sequence_mean(log_ratio.detach(), targets) + logprobs - logprobs.detach()
    free = _bounded(log_ratio).exp()
    limited = free.clamp(1 - clip_low, 1 + clip_high)
    if ratio == "weight":
        losses, clipped = -limited.detach() * advantage * logprobs, limited != free
    else:
        clipped = limited * advantage < free * advantage
        losses = -torch.where(clipped, limited, free) * advantage

    mismatch = old - sampled
    if tis_cap is not None:
        losses = losses * mismatch.exp().clamp(max=tis_cap)
    metrics = {"rollout_kl": _k3(mismatch), "clip_fraction": clipped}
    if reference is not None:
        metrics["kl"] = _k3(reference - logprobs)
        losses = losses + kl_coef * metrics["kl"]
    shares = {name: values.detach().sum() / targets.batch_tokens for name, values in metrics.items()}
    return (losses * (weights if mask is None else weights * mask)).sum(), shares


def _sequence_mean(values: Tensor, targets: Targets) -> Tensor:
    zeros = values.new_zeros(targets.batch_sequences)
    sums, lengths = (zeros.index_add(0, targets.sequence, each) for each in (values, torch.ones_like(values)))
    return sums[targets.sequence] / lengths[targets.sequence]


def _k3(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r: an estimate of the KL divergence that is never negative."""
    log_ratio = _bounded(log_ratio)
    return log_ratio.expm1() - log_ratio


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
