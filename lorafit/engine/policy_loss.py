"""The clipped policy-gradient loss of PPO, GRPO, DAPO, GSPO and CISPO.

Two departures from the papers. Each token's term is multiplied by its truncated importance weight, the trainer's
probability over the sampler's. So that this weight can be a token's own, GSPO has the paper's token form (GSPO-token),
which is equal to GSPO in value and gradient when the weights are 1.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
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
    dual_clip: Annotated[float, Field(gt=1)] | None = None,
    kl_coef: NonNegativeFloat = 0.0,
    kl_cap: PositiveFloat | None = None,
    tis_cap: PositiveFloat | None = 2.0,
) -> tuple[Tensor, dict[str, Tensor]]:
    logprobs = targets.logprobs
    old = logprobs.detach() if old is None else old

    log_ratio = logprobs - old
    if ratio == "sequence":
        log_ratio = _sequence_mean(log_ratio.detach(), targets) + logprobs - logprobs.detach()
    ratios = _bounded(log_ratio).exp()  # `ratio` is the option's public name
    clipped_ratios = ratios.clamp(1 - clip_low, 1 + clip_high)
    if ratio != "weight":  # PPO takes whichever is worse
        clipped_ratios = torch.where(clipped_ratios * advantage < ratios * advantage, clipped_ratios, ratios)
    if dual_clip is not None:  # PPO's clip puts no upper bound on a bad token's ratio (arXiv 1912.09729)
        clipped_ratios = torch.where(advantage < 0, clipped_ratios.clamp(max=dual_clip), clipped_ratios)
    losses = -clipped_ratios.detach() * advantage * logprobs if ratio == "weight" else -clipped_ratios * advantage

    mismatch = old - sampled
    if tis_cap is not None:
        losses = losses * mismatch.exp().clamp(max=tis_cap)
    metrics = {"rollout_kl": _k3(mismatch), "clip_fraction": clipped_ratios != ratios}
    if reference is not None:
        metrics["kl"] = _k3(reference - logprobs)
        losses = losses + kl_coef * (metrics["kl"] if kl_cap is None else metrics["kl"].clamp(max=kl_cap))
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
