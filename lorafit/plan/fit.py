"""Choosing each `auto` by memory, and finding the nearest settings that fit when these do not."""

import json
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

from lorafit.config.recompute import RecomputeConfig
from lorafit.models.families.spec import ModelShape
from lorafit.plan.gpus import NODE_GPUS, launch_flags
from lorafit.plan.layout import Layout
from lorafit.plan.memory import sampling_phase, training_phase
from lorafit.plan.parallel import AXES, by_nearness, fewest_ranks, workable_layouts
from lorafit.plan.plan import Plan
from lorafit.plan.recompute import recompute_ladder
from lorafit.plan.speed import StepTime, Workload

HEADROOM = 0.05  # of the GPU's memory, which `auto` leaves free for the estimate's error
GROWTH_LIMIT = 0.9  # of the rest: a larger micro-batch gains too little to fill the GPU for
GROWTH_GAIN = 1.03  # the least speed-up for which a micro-batch doubles
SLOW_HOST = 1.2  # hosts differ, so the device must set the pace even on one this many times slower than the model's
SHORT_EXAMPLE = 256  # tokens
RESTART_MARGIN = 0.1  # of the GPU's memory: a job restarts only once, so its next setting must free at least this
MOST_RANKS = 128  # in a suggestion


def resolve_autos(plan: Plan, limit: float | None = None) -> Plan:
    """The fastest choices whose training leaves the GPU its headroom and fits in `limit` GiB, or else the leanest."""
    plan = _leanest(plan)
    choices = recompute_ladder(plan)
    if plan.gpu_memory is None or (shape := plan.sizes) is None:
        return replace(plan, recompute=choices[0], offload_base=plan.config.rollout.offload_base is True)
    room = min((1 - HEADROOM) * plan.gpu_memory, math.inf if limit is None else limit)

    def needs(**changes: Any) -> float:
        return training_phase(replace(plan, **changes)).total

    plan = replace(plan, recompute=_least_recompute(choices, lambda choice: needs(recompute=choice) <= room))
    faster = _larger_micro_batches(plan, shape)
    larger = takewhile(lambda tokens: needs(micro_batch_tokens=tokens) <= GROWTH_LIMIT * room, faster)
    plan = replace(plan, micro_batch_tokens=max(larger, default=plan.micro_batch_tokens))
    return replace(plan, offload_base=_offloads_base(plan))


def leaner_plan(plan: Plan) -> Plan | None:
    """The plan to restart with after running out of memory; None if no `auto` is left to give way."""
    leaner = _leanest(plan)
    if plan.gpu_memory is not None and plan.sizes is not None:
        leaner = resolve_autos(plan, training_phase(plan).total - RESTART_MARGIN * plan.gpu_memory)
    return None if leaner.choices() == plan.choices() else leaner


def memory_advice(plan: Plan) -> str:
    """What to change after running out of memory, although the estimate said that the plan would fit."""
    general = "Close other programs that use the GPU, or lower data.max_length. docs/layouts.md has more ways."
    if plan.gpu_memory is None or plan.sizes is None:
        return f"Try recompute.granularity=full, a lower train.micro_batch_tokens or model.quantize=nf4. {general}"
    limit = min(training_phase(plan).total - RESTART_MARGIN * plan.gpu_memory, plan.gpu_memory)
    return "\n".join([*nearest_fits(plan, limit), general])


def nearest_fits(plan: Plan, limit: float | None = None) -> list[str]:
    """Lines with the overrides that would fit: recompute alone if it will do, otherwise each of the other remedies."""
    limit = limit or plan.gpu_memory
    assert limit is not None
    automatic = RecomputeConfig(offload=plan.config.recompute.offload).model_dump()
    free = _changed(plan, recompute=automatic)
    if plan.config.train.micro_batch_tokens != "auto" and plan.micro_batch_tokens > plan.config.largest_unit:
        free = _changed(free, train={"micro_batch_tokens": "auto"})
    if found := _first_fit([free], limit):
        return [_suggestion(plan, found)]
    offloaded = _changed(free, recompute={"offload": True})
    remedies: list[Iterable[Plan]] = [[offloaded], _other_layouts(free, limit)]
    if plan.config.model.quantize != "nf4":
        remedies.append([_changed(each, model={"quantize": "nf4"}) for each in (free, offloaded)])
    if plan.config.backend == "megatron" and plan.sizes and plan.sizes.experts and not plan.expert_form:
        remedies.append([_changed(each, model={"quantize_experts": True}) for each in (free, offloaded)])
    return [_suggestion(plan, found) for remedy in remedies if (found := _first_fit(remedy, limit))]


def _leanest(plan: Plan) -> Plan:
    config = plan.config
    stated = config.train.micro_batch_tokens
    return replace(
        plan,
        recompute=recompute_ladder(plan)[-1],
        micro_batch_tokens=config.largest_unit if stated == "auto" else stated,
        offload_base=plan.samples_beside and config.rollout.offload_base is not False,
    )


def _least_recompute(choices: list[RecomputeConfig], fits: Callable[[RecomputeConfig], bool]) -> RecomputeConfig:
    for choice in choices:
        if choice.granularity != "full" and fits(choice):
            return choice
    full = [choice for choice in choices if choice.granularity == "full"] or choices[-1:]
    return full[min(bisect_left(full, True, key=fits), len(full) - 1)]  # each keeps less than the one before


def _larger_micro_batches(plan: Plan, shape: ModelShape) -> Iterator[int]:
    """Doubling while that pays: while the host sets the pace, or reading the weights is much of the device's time."""
    config, workload = plan.config, Workload.full_length(plan)
    if config.train.micro_batch_tokens != "auto" or not plan.is_packed:
        return

    @cache
    def seconds(tokens: int) -> float:
        # Examples are often far shorter than data.max_length, and attention then hides none of the host's time.
        short = replace(workload, span=min(workload.span, SHORT_EXAMPLE))
        return StepTime(replace(plan, micro_batch_tokens=tokens), shape, short).seconds(SLOW_HOST)

    tokens, whole_share = plan.micro_batch_tokens, config.data.max_length * -(-workload.sequences // plan.layout.data)
    while (larger := min(2 * tokens, whole_share)) > tokens and seconds(tokens) > GROWTH_GAIN * seconds(larger):
        yield (tokens := larger)


def _offloads_base(plan: Plan) -> bool:
    """`auto` pays for the copies only when the KV cache would otherwise not hold a group at full length."""
    if not plan.offload_base or plan.config.rollout.offload_base is True:
        return plan.offload_base
    resident = sampling_phase(replace(plan, offload_base=False), plan.config.grpo.group_size)
    return resident is not None and not resident.fits()


def _first_fit(candidates: Iterable[Plan], limit: float) -> Plan | None:
    for candidate in candidates:
        if training_phase(_leanest(candidate)).total <= limit:
            for variant in _samplers(candidate):
                sampling = sampling_phase(_leanest(variant))
                if sampling is None or sampling.fits():
                    return resolve_autos(variant, limit)
    return None


def _samplers(plan: Plan) -> Iterator[Plan]:
    """The plan, then with ever more room for the sampler."""
    yield plan
    rollout, shape = plan.config.rollout, plan.sizes
    assert shape is not None
    if rollout.colocate:
        plan = _changed(plan, rollout={"offload_base": "auto"})
        yield plan
    arguments = {key: value for key, value in rollout.vllm_args.items() if key != "gpu_memory_utilization"}
    gpus, tensor = plan.layout.ranks if rollout.colocate else rollout.gpus or NODE_GPUS, rollout.tensor
    while gpus % tensor == 0 and shape.attention.heads % tensor == 0:
        yield _changed(plan, rollout={"tensor": tensor, "vllm_args": arguments})
        tensor *= 2


def _other_layouts(plan: Plan, limit: float) -> Iterator[Plan]:
    """On the same ranks, then on twice as many, and so on; the nearest first."""
    ranks, base = plan.layout.ranks, training_phase(replace(plan, layout=Layout())).rows["base_weights"]
    while ranks <= max(MOST_RANKS, plan.layout.ranks):
        layouts = workable_layouts(plan.sizes, ranks, plan.config.backend) if base / ranks < limit else ()
        # Sharing out the experts is the cheapest way to make room, so start from a node's worth of it.
        expert = max(plan.layout.expert, min(ranks, plan.node_gpus))
        for layout in by_nearness(layouts, replace(plan.layout, expert=expert)):
            # On Megatron, ranks that only repeat a smaller layout make no room.
            if ranks == plan.layout.ranks or plan.config.backend != "megatron" or fewest_ranks(layout) == ranks:
                yield on_layout(plan, layout)
        ranks *= 2


def on_layout(plan: Plan, layout: Layout) -> Plan:
    sizes = {axis: getattr(layout, axis) for axis in AXES} | {"sequence": "auto"}
    nodes = -(-layout.ranks // plan.node_gpus) if plan.nodes > 1 else 1
    return replace(_changed(plan, parallel=sizes), layout=layout, nodes=nodes)


def _changed(plan: Plan, **sections: dict[str, Any]) -> Plan:
    update = {name: getattr(plan.config, name).model_copy(update=keys) for name, keys in sections.items()}
    return replace(plan, config=plan.config.model_copy(update=update))


def _suggestion(stated: Plan, found: Plan) -> str:
    words = []
    for name in ("model", "recompute", "parallel", "train", "rollout"):
        before = getattr(stated.config, name)
        for key, value in getattr(found.config, name):
            if value == getattr(before, key):
                continue
            if key == "vllm_args":  # never echoed, as it may hold a key
                words.append("rollout.vllm_args.gpu_memory_utilization=null")
            else:
                words.append(f"{name}.{key}={value if isinstance(value, str) else json.dumps(value)}")
    if found.layout.ranks != stated.layout.ranks:
        words.append(launch_flags(found.layout.ranks, stated.node_gpus))
    change = f"With {' '.join(words)}" if words else "As it is,"
    return f"{change} it trains in {training_phase(found).total:.1f} GiB: {found.choices()}."
