"""Choosing recompute and the size of a micro-batch for a layout, by the GPU's memory."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

from lorafit.config.recompute import RecomputeConfig
from lorafit.plan.memory import training_phase
from lorafit.plan.plan import Plan
from lorafit.plan.recompute import recompute_ladder
from lorafit.plan.speed import Workload
from lorafit.plan.timing import step_time

HEADROOM = 0.05  # of the GPU's memory, which `auto` leaves free for the estimate's error
GROWTH_LIMIT = 0.9  # of the rest: a larger micro-batch gains too little to fill the GPU for
GROWTH_GAIN = 1.03  # the least speed-up for which a micro-batch doubles
SLOW_HOST = 1.2  # hosts differ, so the device must set the pace even on one this many times slower than the model's
SHORT_EXAMPLE = 256  # tokens


def resolve_autos(plan: Plan, limit: float | None = None) -> Plan:
    """The fastest choices whose training leaves the GPU its headroom and fits in `limit` GiB, or else the leanest."""
    plan = leanest(plan)
    choices = recompute_ladder(plan)
    if plan.gpu_memory is None or plan.sizes is None:
        return replace(plan, recompute=choices[0])
    room = min((1 - HEADROOM) * plan.gpu_memory, math.inf if limit is None else limit)

    def needs(**changes: Any) -> float:
        return training_phase(replace(plan, **changes)).total

    plan = replace(plan, recompute=_least_recompute(choices, lambda choice: needs(recompute=choice) <= room))
    faster = _larger_micro_batches(plan)
    larger = takewhile(lambda tokens: needs(micro_batch_tokens=tokens) <= GROWTH_LIMIT * room, faster)
    return replace(plan, micro_batch_tokens=max(larger, default=plan.micro_batch_tokens))


def leanest(plan: Plan) -> Plan:
    """With the choices that take the least memory."""
    stated = plan.config.train.micro_batch_tokens
    plan = replace(plan, micro_batch_tokens=plan.config.largest_unit if stated == "auto" else stated)
    return replace(plan, recompute=recompute_ladder(plan)[-1])


def _least_recompute(choices: list[RecomputeConfig], fits: Callable[[RecomputeConfig], bool]) -> RecomputeConfig:
    for choice in choices:
        if choice.granularity != "full" and fits(choice):
            return choice
    full = [choice for choice in choices if choice.granularity == "full"] or choices[-1:]
    return full[min(bisect_left(full, True, key=fits), len(full) - 1)]  # each keeps less than the one before


def _larger_micro_batches(plan: Plan) -> Iterator[int]:
    """Doubling while that pays: while the host sets the pace, or reading the weights is much of the device's time."""
    config, workload = plan.config, Workload.full_length(plan)
    if config.train.micro_batch_tokens != "auto" or not plan.is_packed:
        return

    @cache
    def seconds(tokens: int) -> float:
        # Examples are often far shorter than data.max_length, and attention then hides none of the host's time.
        short = replace(workload, span=min(workload.span, SHORT_EXAMPLE))
        return step_time(replace(plan, micro_batch_tokens=tokens), short).seconds(SLOW_HOST)

    tokens, whole_share = plan.micro_batch_tokens, config.data.max_length * -(-workload.sequences // plan.layout.data)
    while (larger := min(2 * tokens, whole_share)) > tokens and seconds(tokens) > GROWTH_GAIN * seconds(larger):
        yield (tokens := larger)
