"""What to change when a plan does not fit: the nearest settings that do, as the words of a command line."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace

from lorafit.config.engine import ParallelConfig, RecomputeConfig
from lorafit.plan.gpus import NODE_GPUS, launch_flags
from lorafit.plan.layout import AXES, Layout, by_nearness, layout_overrides, workable_layouts
from lorafit.plan.memory import estimate, training_phase
from lorafit.plan.plan import Plan
from lorafit.plan.rollout import vllm_tensor_sizes
from lorafit.plan.search import HEADROOM, RESTART_MARGIN, choose, fits, fitted

MOST_RANKS = 128  # no suggestion asks for more
LENGTH_STEP = 256  # a suggested data.max_length is a multiple of this
SECTIONS = ("model", "data", "recompute", "train", "rollout")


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
    return [_suggestion(plan, each) for each in (*found, _shortened(plan, limit)) if each]


def _unstated(plan: Plan) -> Plan:
    """The plan with recompute and a large micro-batch left to `auto`. Offload or tiles that were asked for stay."""
    stated = plan.settings.recompute
    recompute = RecomputeConfig(offload=stated.offload or None, tile_tokens=stated.tile_tokens or None)
    free = plan.changed(recompute=recompute.model_dump())
    if plan.settings.train.micro_batch_tokens != "auto" and plan.micro_batch_tokens > plan.settings.largest_unit:
        return free.changed(train={"micro_batch_tokens": "auto"})
    return free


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
