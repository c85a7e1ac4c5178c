"""What a user is told of a plan: its estimated speed, what it takes on trust, and plan.json."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lorafit.plan.gpus import NODE_GPUS, find_gpus, launch_flags
from lorafit.plan.host import host_phase
from lorafit.plan.layout import layout_overrides, stated_layout
from lorafit.plan.memory import Phase, estimate
from lorafit.plan.plan import Plan
from lorafit.plan.requirements import needed_packages
from lorafit.plan.search import fastest, fits, other_layouts, resolve_autos, sampler_settings, seconds_a_step
from lorafit.plan.speed import Workload
from lorafit.plan.teacher import placed_teacher
from lorafit.plan.timing import sampling_seconds, step_seconds, step_time, training_seconds

CLEARLY_FASTER = 1.2  # a smaller gain is within the model's error


@dataclass(frozen=True)
class FasterLayout:
    overrides: str
    speedup: float  # a step is this many times as fast


@dataclass(frozen=True)
class Forecast:
    tokens_per_second: float  # in training, over all GPUs
    training_seconds: float  # for one step
    sampling_seconds: float | None  # for one step; None if no GPU of ours samples
    step_seconds: float
    is_host_bound: bool
    faster_layout: FasterLayout | None


def forecast(plan: Plan, workload: Workload | None = None) -> Forecast | None:
    """Estimate the speed, by default at full length. None means that the card's rates or the sizes are not known."""
    if plan.gpu is None or plan.gpu.rates is None or plan.sizes is None:
        return None
    workload = workload or Workload.full_length(plan)
    step = step_time(plan, workload)
    training, sampling = training_seconds(step), sampling_seconds(plan, step)
    seconds = step_seconds(plan.settings, training, sampling)
    return Forecast(
        tokens_per_second=workload.tokens / training,
        training_seconds=training,
        sampling_seconds=sampling,
        step_seconds=seconds,
        is_host_bound=step.host > step.device,
        faster_layout=_faster_layout(plan, workload, seconds),
    )


def _faster_layout(plan: Plan, workload: Workload, seconds: float) -> FasterLayout | None:
    """A faster layout of the trainer or the sampler, which the plan passed over for a stated key or a small gain."""

    def with_fastest_sampler(other: Plan, limit: float | None) -> Plan:
        other = resolve_autos(other, limit)
        if not plan.settings.samples or plan.settings.rollout.servers:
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
    words, rollout = [], plan.settings.rollout
    if other.layout != plan.layout:
        stated = stated_layout(plan.settings, plan.layout.ranks)
        words += layout_overrides(stated, other.layout) or ["parallel.tensor=1"]
    if other.rollout_tensor != plan.rollout_tensor:
        words.append(f"rollout.tensor={other.rollout_tensor}")
        words += [f"rollout.gpus={rollout.own_gpus}"] if rollout.own_gpus and rollout.gpus is None else []
    if other.offload_base != plan.offload_base:
        words.append(f"rollout.offload_base={str(other.offload_base).lower()}")
    return words


def assumptions(plan: Plan, more_packages: Sequence[str] = ()) -> Iterator[str]:
    """What the plan takes on trust, so that `valid` claims no more than was checked."""
    settings, ranks = plan.settings, plan.layout.ranks
    if plan.gpu is None:
        yield "The run is on a CPU, as no GPU was found, and has memory enough. --gpu NAME plans for a GPU."
    elif plan.capability is None:
        yield "The GPU runs bfloat16 and FP8, as an H100 does. --gpu NAME checks that, and estimates the speed."
    node_gpus = NODE_GPUS if plan.is_elsewhere else len(find_gpus())
    if plan.gpu and not plan.host_memory and plan.nodes == 1 and ranks > node_gpus:
        yield f"The {ranks} ranks are on nodes of {node_gpus} GPUs. Start them with {launch_flags(ranks, node_gpus)}."
    if plan.gpu and (own := settings.rollout.own_gpus) and not plan.host_memory:
        yield _own_gpus(plan.node_ranks, own)
    packages = [*(requirement for _, _, requirement in needed_packages(plan)), *more_packages]
    packages += ["lorafit[vllm]"] if plan.sampler == "vllm" and not settings.rollout.servers else []
    if plan.is_elsewhere and packages:
        yield f"That machine has {' and '.join(packages)} installed."
    if plan.shape is None:
        yield "The model's own layers take lora.target_modules and the layout. That shows when it is built."
    if plan.teacher or (settings.teacher and settings.teacher.kind == "server"):
        yield "The teacher has the student's vocabulary. A run checks that before it loads weights."
    if settings.megatron.overrides:
        yield "Megatron takes megatron.overrides. It checks them when the job starts."
    if (host := host_phase(plan)) and host.capacity is None:
        yield f"A node has {math.ceil(host.total):,} GiB of host memory for the run. A run checks that as it starts."


def _own_gpus(ranks: int, own: int) -> str:
    line = f"Node 0 has {ranks + own} GPUs: {ranks} for the trainer, and {own} more for vLLM."
    if own < NODE_GPUS < ranks + own:
        return f"{line} On a node of {NODE_GPUS}, give --nproc {NODE_GPUS - own}."
    return line


def plan_record(plan: Plan, kernels: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The content of plan.json. `kernels` is what the run's check on its own card found, if it has run."""
    sampler = {"sampler": plan.sampler, "rollout_tensor": plan.rollout_tensor, "merge_lora": plan.merge_lora}
    return {
        "backend": plan.settings.backend,
        "loader": plan.loader,
        "dtype": plan.dtype,
        "compile": plan.compile,
        "layout": asdict(plan.layout) | {"data": plan.layout.data},
        "recompute": plan.recompute.model_dump(),
        "micro_batch_tokens": plan.micro_batch_tokens,
        "offload_base": plan.offload_base,
        **(sampler if plan.settings.samples else {}),
        "reasons": list(plan.reasons),
        **({"teacher_backend": teacher.settings.backend} if (teacher := placed_teacher(plan)) else {}),
        "kernels": kernels,
        "gpu": plan.gpu and plan.gpu.name,
        "capability": plan.capability,
        "gpu_memory_gib": plan.gpu_memory,
        "memory_gib": {phase.name: _figures(phase) for phase in estimate(plan)},
        "host_memory_gib": _figures(host) if (host := host_phase(plan)) else None,
    }


def _figures(phase: Phase) -> dict[str, float | None]:
    figures = phase.rows | {"total": phase.total, "left": phase.left}
    return {name: None if gib is None else round(gib, 6) for name, gib in figures.items()}
