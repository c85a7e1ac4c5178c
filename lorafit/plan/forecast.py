"""What the speed model expects of a run, and which other settings of the same GPUs it expects to be clearly faster."""

from dataclasses import dataclass

from lorafit.plan.fit import resolve_autos
from lorafit.plan.parallel import layout_overrides, stated_layout
from lorafit.plan.plan import Plan
from lorafit.plan.search import fastest, fits, other_layouts, sampler_settings, seconds_a_step
from lorafit.plan.speed import Workload
from lorafit.plan.timing import sampling_seconds, step_seconds, step_time, training_seconds

CLEARLY_FASTER = 1.2  # a smaller gain is within the model's error


@dataclass(frozen=True)
class FasterLayout:
    overrides: str
    speedup: float  # of a step


@dataclass(frozen=True)
class Forecast:
    tokens_per_second: float  # of training, over all GPUs
    training_seconds: float  # of a step
    sampling_seconds: float | None  # for a step; None in SFT, and on servers that are not ours
    step_seconds: float
    is_host_bound: bool
    faster_layout: FasterLayout | None


def forecast(plan: Plan, workload: Workload | None = None) -> Forecast | None:
    """By default for sequences of full length. None where the card's rates or the model's sizes are not known."""
    if plan.gpu is None or plan.gpu.rates is None or plan.sizes is None:
        return None
    workload = workload or Workload.full_length(plan)
    step = step_time(plan, workload)
    training, sampling = training_seconds(step), sampling_seconds(plan, step)
    seconds = step_seconds(plan.config, training, sampling)
    return Forecast(
        tokens_per_second=workload.tokens / training,
        training_seconds=training,
        sampling_seconds=sampling,
        step_seconds=seconds,
        is_host_bound=step.host > step.device,
        faster_layout=_faster_layout(plan, workload, seconds),
    )


def _faster_layout(plan: Plan, workload: Workload, seconds: float) -> FasterLayout | None:
    """The trainer's or the sampler's. The plan passed it over as a setting was stated, or as it gains too little."""

    def with_fastest_sampler(other: Plan, limit: float | None) -> Plan:
        other = resolve_autos(other, limit)
        if not plan.config.samples or plan.config.rollout.servers:
            return other
        step = step_time(other, workload)
        ordered = sorted(sampler_settings(other), key=lambda each: sampling_seconds(each, step) or 0)
        return next(filter(fits, ordered), other)

    to_beat = seconds / CLEARLY_FASTER
    # Another sampler alone is the smaller change, so another layout must be clearly faster than that too.
    if best := fastest(plan, [plan.layout], workload, to_beat, fit=with_fastest_sampler):
        to_beat = seconds_a_step(best, workload) / CLEARLY_FASTER
    best = fastest(plan, other_layouts(plan), workload, to_beat, fit=with_fastest_sampler) or best
    return FasterLayout(" ".join(_overrides(plan, best)), seconds / seconds_a_step(best, workload)) if best else None


def _overrides(plan: Plan, other: Plan) -> list[str]:
    words, rollout = [], plan.config.rollout
    if other.layout != plan.layout:
        words += layout_overrides(stated_layout(plan.config, plan.layout.ranks), other.layout) or ["parallel.tensor=1"]
    if other.rollout_tensor != plan.rollout_tensor:
        words.append(f"rollout.tensor={other.rollout_tensor}")
        words += [f"rollout.gpus={rollout.own_gpus}"] if rollout.own_gpus and rollout.gpus is None else []
    if other.offload_base != plan.offload_base:
        words.append(f"rollout.offload_base={str(other.offload_base).lower()}")
    return words
