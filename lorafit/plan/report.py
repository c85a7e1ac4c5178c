"""What a user is told of a plan: its speed, what it assumes, plan.json, and what to change if it does not fit."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from lorafit.adapters.resolve import adapter_spec
from lorafit.config.engine import ParallelConfig, RecomputeConfig
from lorafit.plan.gpus import NODE_GPUS, find_gpus, launch_flags
from lorafit.plan.layout import AXES, Layout, by_nearness, layout_overrides, stated_layout, workable_layouts
from lorafit.plan.memory import Phase, estimate, host_phase, training_phase
from lorafit.plan.plan import Plan
from lorafit.plan.requirements import needed_packages
from lorafit.plan.rollout import vllm_tensor_sizes
from lorafit.plan.search import (
    HEADROOM,
    RESTART_MARGIN,
    choose,
    fastest,
    fits,
    fitted,
    other_layouts,
    resolve_autos,
    sampler_settings,
    seconds_a_step,
)
from lorafit.plan.speed import Workload, sampling_seconds, step_seconds, step_time, training_seconds
from lorafit.plan.teacher import placed_teacher

CLEARLY_FASTER = 1.2  # a smaller gain is within the model's error
MOST_RANKS = 128  # no suggestion asks for more
LENGTH_STEP = 256  # a suggested data.max_length is a multiple of this
MOST_HALVINGS = 3  # of an adapter's rank, in a remedy
SECTIONS = ("model", "lora", "data", "recompute", "train", "rollout")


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
    line = f"Node 0 has {ranks + own} GPUs: {ranks} for the trainer, and {own} more for the sampler."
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


def memory_advice(plan: Plan) -> str:
    """What to change after running out of memory, although the estimate said that the plan would fit."""
    general = "Close other programs that use the GPU, or lower data.max_length. docs/layouts.md has more ways."
    if plan.gpu_memory is None or plan.sizes is None:
        return f"Try recompute.granularity=full, a lower train.micro_batch_tokens or model.quantize=nf4. {general}"
    limit = min(training_phase(plan).total - RESTART_MARGIN * plan.gpu_memory, plan.gpu_memory)
    return "\n".join([*nearest_fits(plan, limit), general])


def nearest_fits(plan: Plan, limit: float | None = None) -> list[str]:
    """Lines with the overrides that would fit, for training within `limit` GiB.

    If it is enough to leave stated settings to the plan, no costlier remedy is named. A shorter length always is.
    """
    free = _unstated(plan)
    found = [_first_fit([free], limit)]
    if not found[0]:
        found = [_first_fit(_other_layouts(free, limit), limit)]
        if plan.settings.model.quantize != "nf4" and _can_quantize(plan):
            found.append(_first_fit([free.changed(model={"quantize": "nf4"})], limit))
        if plan.settings.backend == "megatron" and plan.sizes and plan.sizes.experts and not plan.expert_form:
            found.append(_first_fit([free.changed(model={"quantize_experts": True})] * _can_quantize(plan), limit))
        if not any(each and each.layout.ranks == plan.layout.ranks for each in found):
            found.append(_first_fit(_smaller_models(free), limit))
    return [_suggestion(plan, each) for each in (*found, _shortened(plan, limit)) if each]


def _unstated(plan: Plan) -> Plan:
    """The plan with recompute and a large micro-batch left to `auto`. Offload or tiles that were asked for stay."""
    stated = plan.settings.recompute
    recompute = RecomputeConfig(offload=stated.offload or None, tile_tokens=stated.tile_tokens or None)
    free = plan.changed(recompute=recompute.model_dump())
    if plan.settings.train.micro_batch_tokens != "auto" and plan.micro_batch_tokens > plan.settings.largest_unit:
        return free.changed(train={"micro_batch_tokens": "auto"})
    return free


def _smaller_models(plan: Plan) -> Iterator[Plan]:
    """The plan with ever lower ranks for its adapter, first on the base as it is and then on a quantised one."""
    lora, shape = plan.settings.lora, plan.shape
    if shape is None or lora.from_adapter:
        return
    key, rank = ("expert_rank", lora.expert_rank or lora.rank) if shape.experts else ("rank", lora.rank)
    can_round_experts = shape.experts and plan.settings.backend == "megatron" and not plan.expert_form
    quantized = plan.changed(model={"quantize": "nf4"} | ({"quantize_experts": True} if can_round_experts else {}))
    for base in (plan, quantized) if _can_quantize(plan) else (plan,):
        for halvings in range(min(rank.bit_length(), MOST_HALVINGS + 1)):
            smaller = base.changed(lora={key: rank >> halvings}) if halvings else base
            yield replace(
                smaller,
                spec=adapter_spec(smaller.settings.lora, shape.projections(), shape.tables(), smaller.settings.model),
            )


def _can_quantize(plan: Plan) -> bool:
    """vLLM must be given the quantised base. It cannot be with a quantised checkpoint, or on an outside server."""
    shape = plan.sizes
    is_stored_quantized = shape is not None and (shape.block_fp8 or bool(shape.experts and shape.experts.mxfp4))
    return not (plan.sampler == "vllm" and (is_stored_quantized or plan.settings.rollout.servers))


def _first_fit(candidates: Iterable[Plan], limit: float | None) -> Plan | None:
    for candidate in candidates:
        for variant in _samplers(candidate):
            if fits(chosen := choose(variant, limit), limit):
                return chosen
            if training_phase(chosen).total > (limit or chosen.gpu_memory or 0):
                break  # no other sampler would help
    return None


def _samplers(plan: Plan) -> Iterator[Plan]:
    """The plan, then with ever more room for the sampler."""
    yield plan
    rollout = plan.settings.rollout
    if not plan.settings.samples or rollout.servers:
        return
    arguments = {key: value for key, value in rollout.vllm_args.items() if key != "gpu_memory_utilization"}
    for key, value in {"offload_base": "auto", "vllm_args": arguments, "tensor": "auto"}.items():
        if getattr(rollout, key) != value:
            yield (plan := plan.changed(rollout={key: value}))
    if rollout.own_gpus and plan.sizes:
        more = (size for size in vllm_tensor_sizes(plan.sizes) if rollout.own_gpus < size <= NODE_GPUS)
        yield from (plan.changed(rollout={"tensor": size, "gpus": rollout.gpus and size}) for size in more)


def _other_layouts(plan: Plan, limit: float | None) -> Iterator[Plan]:
    """The plan with its layout left open: on the same ranks, then on twice as many, and so on."""
    if not limit and all(phase.fits() for phase in estimate(plan)):
        return  # it is the host that lacks memory
    ranks = plan.layout.ranks
    while ranks <= max(MOST_RANKS, plan.layout.ranks):
        nodes = -(-ranks // plan.node_gpus) if plan.nodes > 1 else 1
        host_memory = plan.host_memory if ranks == plan.layout.ranks else None
        free = replace(plan.changed(parallel=ParallelConfig().model_dump()), nodes=nodes, host_memory=host_memory)
        if plan.shape:
            yield replace(free, layout=Layout(ranks))
        else:  # the plan splits no family outside our table by itself, but the user may try
            for layout in by_nearness(workable_layouts(plan.sizes, ranks, plan.settings.backend), Layout(ranks)):
                yield replace(free.changed(parallel={axis: getattr(layout, axis) for axis in AXES}), layout=layout)
        ranks *= 2


def _shortened(plan: Plan, limit: float | None) -> Plan | None:
    """The plan at the longest `data.max_length` that fits its layout, with headroom if any length leaves that."""
    assert plan.gpu_memory is not None
    lengths = range((plan.settings.data.max_length - 1) // LENGTH_STEP * LENGTH_STEP, 0, -LENGTH_STEP)

    def at(length: int) -> Plan:
        shorter = plan.changed(data={"max_length": length})
        if plan.settings.samples and plan.settings.rollout.max_new_tokens >= length:
            return shorter.changed(rollout={"max_new_tokens": length // 2})
        return shorter

    for room in [limit] if limit else [(1 - HEADROOM) * plan.gpu_memory, plan.gpu_memory]:
        if lengths and fits(fitted(at(lengths[-1]), room), room):
            longest = lengths[bisect_left(lengths, True, key=lambda length: fits(fitted(at(length), room), room))]
            return choose(at(longest), limit)
    return None


def _suggestion(stated: Plan, found: Plan) -> str:
    words, layout = [], " ".join(layout_overrides(Layout(), found.layout))
    if found.settings.parallel != stated.settings.parallel:
        words += layout_overrides(stated.layout, found.layout)
    for name in SECTIONS:
        before = getattr(stated.settings, name)
        for key, value in getattr(found.settings, name):
            if value == getattr(before, key):
                continue
            if key == "vllm_args":  # it is never printed, as it may hold a key
                words.append("rollout.vllm_args.gpu_memory_utilization=null")
            else:
                value = found.rollout_tensor if key == "tensor" else value
                words.append(f"{name}.{key}={value if isinstance(value, str) else json.dumps(value)}")
    if found.layout.ranks != stated.layout.ranks:
        words.append(launch_flags(found.layout.ranks, stated.node_gpus))
    change = f"With {' '.join(words)}" if words else "As it is,"
    is_chosen = layout and not (stated.settings.parallel.is_stated or found.settings.parallel.is_stated)
    choices = f"{layout}, {found.choices()}" if is_chosen else found.choices()
    line = f"{change} it trains in {training_phase(found).total:.1f} GiB: {choices}."
    if found.settings.data.max_length < stated.settings.data.max_length:
        return f"{line} Longer rows are then {'left out' if stated.settings.samples else 'cut'}."
    return line
