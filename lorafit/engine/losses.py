"""The named losses.

A loss is a stateless function. After the `Targets` of a micro-batch, its positional parameters are per-target inputs,
which come from each Datum, and its keyword-only ones are options, which come from the call. It returns these targets'
share of the loss and of each metric; the shares are summed over micro-batches and ranks.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from lorafit.backends.protocol import LossFn, Targets
from lorafit.engine.datum import Batch, Floats
from lorafit.engine.dpo_loss import check_pairs, dpo
from lorafit.engine.policy_loss import policy
from lorafit.errors import InputError

type Loss = Callable[..., tuple[Tensor, dict[str, Tensor]]]


def cross_entropy(targets: Targets, weights: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    return -(weights * targets.logprobs).sum(), {}


def linearized(
    targets: Targets, gradient: Tensor, *, value: float, metrics: Mapping[str, float]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Stands in for a loss that the caller computed, with its `value`, `metrics` and `gradient` in the log-probs."""
    logprobs, share = targets.logprobs, len(targets.logprobs) / max(targets.batch_tokens, 1)
    shares = {name: logprobs.new_full((), total * share, dtype=torch.float64) for name, total in metrics.items()}
    return (gradient * (logprobs - logprobs.detach())).sum() + value * share, shares


LOSSES: dict[str, Loss] = {"cross_entropy": cross_entropy, "policy": policy, "dpo": dpo}
CHECKS: dict[Loss, Callable[[Batch, Mapping[str, Any]], None]] = {dpo: check_pairs}  # what else a loss needs of a call
NEEDS_INPUT = {"kl_coef": "reference"}  # options that have no effect without an input


def named_loss(name: str) -> Loss:
    if not isinstance(name, str) or name not in LOSSES:
        raise InputError(f"loss: {name!r} is not a loss; use {', '.join(LOSSES)} or a function of the log-probs")
    return LOSSES[name]


def checked_options(loss: Loss, batch: Batch, options: Mapping[str, Any]) -> dict[str, Any]:
    """Run in the caller's process: on the ranks, a wrong call would end the engine."""
    taken, required, types = _parameters(loss)
    name, inputs, checked = loss.__name__, batch.inputs, {}
    if unused := sorted({*inputs} - {*taken}):
        raise InputError(f"inputs.{unused[0]}: the loss {name} does not take it; it takes {', '.join(taken)}")
    if unknown := sorted(options.keys() - types.keys()):
        raise InputError(f"{unknown[0]}: is no option of the loss {name}, which has {', '.join(types) or 'none'}")
    if missing := sorted(required - {*inputs, *options}):
        place = "as a keyword" if missing[0] in types else "in the inputs of each Datum"
        raise InputError(f"loss: {name} needs `{missing[0]}` {place}")
    for option, value in options.items():
        if value and option in NEEDS_INPUT and NEEDS_INPUT[option] not in inputs:
            raise InputError(f"{option}: has no effect without `{NEEDS_INPUT[option]}` in the inputs of each Datum")
        try:
            checked[option] = types[option].validate_python(value)
        except ValidationError as error:
            raise InputError(f"{option}: {error.errors()[0]['msg']}, not {value!r}") from None
    if loss in CHECKS:
        CHECKS[loss](batch, checked)
    return checked


def bind(loss: Loss, inputs: Mapping[str, Floats], options: Mapping[str, Any], device: torch.device) -> LossFn:
    """The Trainer's LossFn for a batch with these inputs."""
    tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
    if device.type == "cuda":  # a copy from pinned memory does not wait for the work already queued
        tensors = {name: values.pin_memory().to(device, non_blocking=True) for name, values in tensors.items()}

    def loss_fn(targets: Targets) -> tuple[Tensor, dict[str, Tensor]]:
        value, metrics = loss(targets, **{name: values[targets.index] for name, values in tensors.items()}, **options)
        if targets.entropy is not None:
            metrics["entropy"] = targets.entropy.sum() / max(targets.batch_tokens, 1)
        return value, metrics

    return loss_fn


@cache
def _parameters(loss: Loss) -> tuple[list[str], set[str], dict[str, TypeAdapter[Any]]]:
    """The names of the inputs, those of all that has no default, and each option's type."""
    _, *parameters = inspect.signature(loss).parameters.values()
    types = {p.name: TypeAdapter(p.annotation) for p in parameters if p.kind == p.KEYWORD_ONLY}
    required = {p.name for p in parameters if p.default is p.empty}
    return [p.name for p in parameters if p.name not in types], required, types
