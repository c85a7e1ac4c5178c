"""The named losses.

A loss is a stateless function. After the `Targets` of a micro-batch, its positional parameters are per-target inputs,
which come from each Datum, and its keyword-only ones are options, which come from the call. It returns these targets'
share of the loss and of each metric; the shares are summed over micro-batches and ranks.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, TypeAdapter, ValidationError
from torch import Tensor
from torch.nn.functional import logsigmoid

from lorafit.backends.protocol import LossFn, Targets
from lorafit.config.engine import DpoLoss, Smoothing
from lorafit.data.datum import Floats
from lorafit.engine.arguments import Batch
from lorafit.errors import InputError
from lorafit.world import World

MAX_LOG_RATIO = 20.0  # keeps exp() and its gradient finite
TRUSTED_RATIOS = (0.5, 5.0)  # a token whose ratio lies outside is too far off the policy to learn from

# No ratio reaches the cap, and torch refuses a bound that float32 cannot hold.
Bound = Annotated[NonNegativeFloat, AfterValidator(lambda bound: min(bound, 1e30))]
type LossAndMetrics = tuple[Tensor, dict[str, Tensor]]
type Loss = Callable[..., LossAndMetrics]


def cross_entropy(targets: Targets, weights: Tensor, mask: Tensor | None = None) -> LossAndMetrics:
    """`mask` multiplies the weights, and a target whose mask is 0 is still scored."""
    return -((weights if mask is None else weights * mask) * targets.logprobs).sum(), {}


def linearized(targets: Targets, gradient: Tensor, *, value: float, metrics: Mapping[str, float]) -> LossAndMetrics:
    """Stands in for a loss that the caller computed, with its `value`, `metrics` and `gradient` in the log-probs."""
    logprobs, share = targets.logprobs, len(targets.logprobs) / max(targets.batch_tokens, 1)
    shares = {name: logprobs.new_full((), total * share, dtype=torch.float64) for name, total in metrics.items()}
    return (gradient * (logprobs - logprobs.detach())).sum() + value * share, shares


def policy(
    targets: Targets,
    weights: Tensor,
    advantage: Tensor,
    sampled: Tensor,  # the sampler's log-probs
    old: Tensor | None = None,  # the trainer's log-probs before its first step on these samples; None on that step
    reference: Tensor | None = None,  # the log-probs of the policy that the KL term pulls towards
    mask: Tensor | None = None,  # 0 leaves a target out of the loss, but not out of the metrics
    *,
    ratio: Literal["token", "sequence", "weight"] = "token",  # `weight` clips a token's weight, not its update
    clip_low: PositiveFloat = 0.2,
    clip_high: PositiveFloat = 0.2,
    dual_clip: Annotated[float, Field(gt=1)] | None = None,
    kl_coef: NonNegativeFloat = 0.0,
    kl_cap: PositiveFloat | None = None,
    tis_cap: PositiveFloat | None = 2.0,
) -> LossAndMetrics:
    """The clipped policy-gradient loss of PPO, GRPO, DAPO, GSPO and CISPO.

    It departs from the papers twice. Each token's term is multiplied by its truncated importance weight, which is the
    trainer's probability over the sampler's. So that this weight can be a token's own, GSPO has the paper's token form
    (GSPO-token), which equals GSPO in value and gradient when the weights are 1.
    """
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


# The next six have the formulas and the options' names that Tinker publishes. Their ratio is to the sampler.


def importance_sampling(targets: Targets, weights: Tensor, advantage: Tensor, sampled: Tensor) -> LossAndMetrics:
    return -(weights * advantage * _bounded(targets.logprobs - sampled).exp()).sum(), {}


def ppo(
    targets: Targets,
    weights: Tensor,
    advantage: Tensor,
    sampled: Tensor,
    *,
    clip_low_threshold: Bound = 0.8,
    clip_high_threshold: Bound = 1.2,
) -> LossAndMetrics:
    return _clipped(targets.logprobs - sampled, weights, advantage, clip_low_threshold, clip_high_threshold), {}


def gspo(
    targets: Targets,
    weights: Tensor,
    advantage: Tensor,
    sampled: Tensor,
    mask: Tensor,  # the targets over which a sequence's ratio is taken
    *,
    clip_low_threshold: Bound = 0.9997,
    clip_high_threshold: Bound = 1.0004,
) -> LossAndMetrics:
    logprobs, counted = targets.logprobs, (mask != 0).float()
    share = _sequence_mean(counted, targets)
    mean = _sequence_mean(counted * (logprobs.detach() - sampled), targets) / share.where(share > 0, 1)
    return _clipped(
        mean + (logprobs - logprobs.detach()), weights, advantage, clip_low_threshold, clip_high_threshold
    ), {}


def cispo(
    targets: Targets,
    weights: Tensor,
    advantage: Tensor,
    sampled: Tensor,
    *,
    clip_low_threshold: Bound = 0.0,
    clip_high_threshold: Bound = 4.0,
) -> LossAndMetrics:
    ratios = _bounded(targets.logprobs.detach() - sampled).exp().clamp(clip_low_threshold, clip_high_threshold)
    return -(weights * advantage * ratios * targets.logprobs).sum(), {}


def dro(
    targets: Targets, weights: Tensor, advantage: Tensor, sampled: Tensor, *, beta: NonNegativeFloat = 0.05
) -> LossAndMetrics:
    return (weights * (beta / 2 * (targets.logprobs - sampled) ** 2 - advantage * targets.logprobs)).sum(), {}


def masked_importance_sampling(
    targets: Targets,
    weights: Tensor,
    advantage: Tensor,
    sampled: Tensor,
    mask: Tensor,  # the targets that were sampled
    *,
    kl_coeff: NonNegativeFloat = 0.01,
    kl_estimator: Literal["k1", "k3"] = "k1",
) -> LossAndMetrics:
    """This has the KL term of Tinker's `stable_reinforce`, whose policy term is not published."""
    log_ratio = targets.logprobs - sampled
    ratios = _bounded(log_ratio).exp()
    kept = ratios.where((ratios >= TRUSTED_RATIOS[0]) & (ratios <= TRUSTED_RATIOS[1]), 0)
    kl = -log_ratio if kl_estimator == "k1" else _k3(log_ratio)
    return (weights * mask * (kl_coeff * kl - kept * advantage)).sum(), {}


def _clipped(log_ratio: Tensor, weights: Tensor, advantage: Tensor, low: float, high: float) -> Tensor:
    ratios = _bounded(log_ratio).exp()
    return -(weights * torch.minimum(ratios * advantage, ratios.clamp(low, high) * advantage)).sum()


def _sequence_mean(values: Tensor, targets: Targets) -> Tensor:
    zeros = values.new_zeros(targets.batch_sequences)
    sums, lengths = (zeros.index_add(0, targets.sequence, each) for each in (values, torch.ones_like(values)))
    return sums[targets.sequence] / lengths[targets.sequence]


def _k3(log_ratio: Tensor) -> Tensor:
    """Returns r - 1 - log r, an estimate of the KL divergence that is never negative."""
    log_ratio = _bounded(log_ratio)
    return log_ratio.expm1() - log_ratio


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def dpo(
    targets: Targets,
    weights: Tensor,  # a pair's weight is the mean over its chosen targets
    reference_sum: Tensor,  # the reference's log-prob of the whole sequence
    sft_weights: Tensor | None = None,  # the weights of an added cross-entropy term
    *,
    beta: PositiveFloat = 0.1,
    variant: DpoLoss = "sigmoid",
    label_smoothing: Smoothing = 0.0,
) -> LossAndMetrics:
    """The losses of direct preference optimisation, as TRL defines them.

    The batch holds each pair's chosen sequence and then its rejected one. The two share a group, so a micro-batch has
    both or neither.
    """

    def by_side(values: Tensor) -> Tensor:
        """Returns [pairs, 2] sums, taken in fp64, so that the order of the tokens does not show in fp32."""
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
) -> LossAndMetrics:
    """Returns each pair's loss and metrics, from [pairs, 2] sums over the targets of its chosen and rejected side."""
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


LOSSES: dict[str, Loss] = {
    loss.__name__: loss
    for loss in (cross_entropy, policy, dpo, importance_sampling, ppo, gspo, cispo, dro, masked_importance_sampling)
}


def named_loss(name: str) -> Loss:
    if not isinstance(name, str) or name not in LOSSES:
        raise InputError(f"loss: {name!r} is not a loss; use {', '.join(LOSSES)} or a function of the log-probs")
    return LOSSES[name]


def checked_options(loss: Loss, batch: Batch, options: Mapping[str, Any]) -> dict[str, Any]:
    """This runs in the caller's process. On the ranks, a wrong call would end the engine."""
    taken, required, types = _parameters(loss)
    name, inputs, checked = loss.__name__, batch.inputs, {}
    if inputs["weights"].ndim > 1 and loss is not cross_entropy:
        raise InputError(f"targets: the loss {name} takes one for each position; use cross_entropy, or a function")
    if unused := sorted({*inputs} - {*taken}):
        raise InputError(f"inputs.{unused[0]}: the loss {name} does not take it; it takes {', '.join(taken)}")
    if unknown := sorted(options.keys() - types.keys()):
        raise InputError(f"{unknown[0]}: is no option of the loss {name}, which has {', '.join(types) or 'none'}")
    if missing := sorted(required - {*inputs, *options}):
        place = "as a keyword" if missing[0] in types else "in the inputs of each Datum"
        raise InputError(f"loss: {name} needs `{missing[0]}` {place}")
    for option, value in options.items():
        if value and option == "kl_coef" and "reference" not in inputs:
            raise InputError("kl_coef: has no effect without `reference` in the inputs of each Datum")
        try:
            checked[option] = types[option].validate_python(value)
        except ValidationError as error:
            raise InputError(f"{option}: {error.errors()[0]['msg']}, not {value!r}") from None
    bounds = {key: parameter.default for key, parameter in inspect.signature(loss).parameters.items()} | checked
    if bounds.get("clip_low_threshold", 0) > bounds.get("clip_high_threshold", 0):
        raise InputError(
            "clip_low_threshold: is above clip_high_threshold; both are bounds on the ratio, such as 0.8 and 1.2"
        )
    if loss is dpo:
        check_pairs(batch, checked)
    return checked


def bind(loss: Loss, inputs: Mapping[str, Floats], options: Mapping[str, Any], device: torch.device) -> LossFn:
    """Returns the Trainer's LossFn for a batch with these inputs."""
    tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
    if device.type == "cuda":  # a copy from pinned memory does not wait for the work already queued
        tensors = {name: values.pin_memory().to(device, non_blocking=True) for name, values in tensors.items()}

    def loss_fn(targets: Targets) -> LossAndMetrics:
        value, metrics = loss(targets, **{name: values[targets.index] for name, values in tensors.items()}, **options)
        if targets.entropy is not None:
            metrics["entropy"] = targets.entropy.sum() / max(targets.batch_tokens, 1)
        return value, metrics

    return loss_fn


def value_of(loss: Loss, batch: Batch, logprobs: Sequence[Tensor], options: Mapping[str, Any]) -> float:
    """The loss of a whole batch, from each Datum's log-probs."""
    loss_fn = bind(loss, batch.inputs, checked_options(loss, batch, options), torch.device("cpu"))
    sequence = torch.repeat_interleave(torch.tensor([len(each) for each in logprobs]))
    targets = Targets(
        torch.cat(list(logprobs)), None, sequence, torch.arange(len(sequence)), len(sequence), len(logprobs)
    )
    return loss_fn(targets)[0].item()


class Recorder:
    """A LossFn that also keeps the log-probs which it is given, if this rank `reports` them."""

    def __init__(self, loss_fn: LossFn, reports: bool) -> None:
        self._loss_fn, self._reports = loss_fn, reports
        self._found: list[tuple[Tensor, Tensor]] = []

    def __call__(self, targets: Targets) -> LossAndMetrics:
        if self._reports:
            self._found.append((targets.index, targets.logprobs.detach()))
        return self._loss_fn(targets)

    def logprobs(self, world: World) -> Floats:
        """Those of all the batch's targets, in order. Every rank must call it, and it waits for the device."""
        own = [(index.cpu().numpy(), values.cpu().numpy()) for index, values in self._found]
        if not (found := [part for parts in world.share(own) for part in parts]):
            return np.empty(0, np.float32)
        index, values = map(np.concatenate, zip(*found, strict=True))
        return values[index.argsort()]


@cache
def _parameters(loss: Loss) -> tuple[list[str], set[str], dict[str, TypeAdapter[Any]]]:
    """Returns the names of the inputs, the names that have no default, and each option's type."""
    _, *parameters = inspect.signature(loss).parameters.values()
    types = {p.name: TypeAdapter(p.annotation) for p in parameters if p.kind == p.KEYWORD_ONLY}
    required = {p.name for p in parameters if p.default is p.empty}
    return [p.name for p in parameters if p.name not in types], required, types
