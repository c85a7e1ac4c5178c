"""Deciding each `auto` that trades speed for memory.

`resolve_autos` chooses recompute and the micro-batch size for one layout. `choose` also takes the layout,
`rollout.tensor` and `rollout.offload_base`. Their usual settings are data parallelism, 1 and false, and each stands if
it fits, unless another makes a step much faster. `plan_graphs` gives CUDA graphs a part of the memory that is left.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from lorafit.config.engine import RecomputeConfig
from lorafit.plan.gpus import GIB
from lorafit.plan.layout import Layout, layout_overrides, layout_problems, workable_layouts
from lorafit.plan.memory import Phase, estimate, host_phase, sampling_phase, training_phase
from lorafit.plan.plan import Plan
from lorafit.plan.recompute import NONE, recompute_ladder, recompute_problems
from lorafit.plan.rollout import vllm_tensor_sizes
from lorafit.plan.speed import (
    StepTime,
    Workload,
    decoding_seconds,
    sampling_seconds,
    sequences_at_once,
    step_seconds,
    step_time,
    training_seconds,
)

type Seconds = Callable[[Plan], float]

WORTH_A_CHANGE = 1.5  # the least estimated speed-up for which a setting that fits is given up
RESTART_MARGIN = 0.1  # a job restarts only once, so its next plan must free at least this share of the GPU
HEADROOM = 0.05  # `auto` leaves this share of the GPU free for the estimate's error
GROWTH_LIMIT = 0.9  # a micro-batch grows only within this share of the rest, since it gains little
GROWTH_GAIN = 1.03  # the least speed-up for which a micro-batch doubles
SLOW_HOST = 1.2  # hosts differ, so the device must set the pace even on one this many times slower than the model's
SHORT_EXAMPLE = 256  # tokens

GRAPH_MULTIPLE = 256  # replayed packs are padded to a multiple of this, so that few sizes are recorded
POOL_MARGIN = 1.25  # over the activations, for gaps between them
FREE_SHARE = 0.5  # the most that the pool takes of the memory that the plan leaves free


def choose(plan: Plan, limit: float | None = None) -> Plan:
    """Decide every `auto`, for training within `limit` GiB. If nothing fits, give the plan that needs least."""
    if plan.gpu_memory is None or plan.sizes is None:
        return resolve_autos(replace(plan, offload_base=plan.settings.rollout.offload_base is True))
    usual = fitted(plan if plan.settings.parallel.is_stated else replace(plan, layout=Layout(plan.layout.ranks)), limit)
    has_room = fits(usual, limit)
    if plan.settings.parallel.is_stated or (has_room and _result_follows_layout(plan)):
        return usual
    workload, layouts = Workload.full_length(plan), other_layouts(usual)
    to_beat = seconds_a_step(usual, workload) / WORTH_A_CHANGE if has_room else math.inf
    roomy = min(limit or math.inf, (1 - HEADROOM) * plan.gpu_memory)
    if found := fastest(plan, layouts, workload, to_beat, roomy):
        return found
    if has_room:
        return usual
    smallest = min([usual.layout, *layouts], key=lambda layout: _least_training(replace(plan, layout=layout)))
    is_trainers_fault = training_phase(usual).total > (limit or plan.gpu_memory)
    return fitted(replace(plan, layout=smallest), limit) if is_trainers_fault else usual


def fitted(plan: Plan, limit: float | None = None) -> Plan:
    """The plan at its own layout, with the other `auto`s decided."""
    found = _with_sampler(resolve_autos(plan, limit))
    if found.recompute.offload and plan.settings.recompute.offload is None and not _all_fit([host_phase(found)]):
        on_gpu = _with_sampler(resolve_autos(plan.changed(recompute={"offload": False}), limit))
        return replace(on_gpu, settings=plan.settings) if fits(on_gpu, limit) else found
    return found


def fits(plan: Plan, limit: float | None = None) -> bool:
    """Whether the plan fits the GPUs and the host, with training within `limit` GiB."""
    phases = estimate(plan)
    return _all_fit([*phases, host_phase(plan)]) and not (limit and phases and phases[0].total > limit)


def other_layouts(plan: Plan) -> list[Layout]:
    """The other layouts of the same GPUs that are known to work. Tensor ranks stay within a node."""
    settings, shape = plan.settings, plan.shape
    if shape is None:  # whether a family outside our table can be split is known only once it is built
        return []
    if settings.backend == "fsdp2" and (shape.delta_net or shape.family == "gpt_oss"):
        return []  # transformers has no plan that splits their mixers

    def works(layout: Layout) -> bool:
        if layout == plan.layout or plan.node_ranks % layout.tensor:
            return False
        teacher = plan.teacher if settings.teacher and settings.teacher.backend == "megatron" else None
        if teacher and layout_problems(teacher.settings, layout, teacher.sizes):
            return False
        return not any(recompute_problems(settings.recompute, max(layout.stage_layers(shape.layers))))

    return list(filter(works, workable_layouts(shape, plan.layout.ranks, settings.backend)))


def fastest(
    plan: Plan,
    layouts: Iterable[Layout],
    workload: Workload,
    to_beat: float,
    limit: float | None = None,
    fit: Callable[[Plan, float | None], Plan] = fitted,
) -> Plan | None:
    """The plan at the fastest of these layouts that fits, if that takes under `to_beat` seconds a step."""
    sampling, best = _least_sampling_seconds(plan, workload), None
    room = limit or plan.gpu_memory or math.inf
    if sampling >= to_beat or _least_base(plan) > room:
        return None
    # Fitting a layout to memory is slow, so first bound each by its time with all the memory that it could use.
    others = [replace(plan, layout=layout) for layout in layouts]
    bounds = [step_seconds(plan.settings, _least_training_seconds(other, workload), sampling) for other in others]
    for bound, other in sorted(zip(bounds, others, strict=True), key=lambda pair: pair[0]):
        if bound >= to_beat:
            break
        if _least_training(other) > room:
            continue
        other = fit(other, limit)
        if (seconds := seconds_a_step(other, workload)) < to_beat and fits(other, limit):
            best, to_beat = other, seconds
    return best


def seconds_a_step(plan: Plan, workload: Workload) -> float:
    step = step_time(plan, workload)
    return step_seconds(plan.settings, training_seconds(step), sampling_seconds(plan, step))


def sampler_settings(plan: Plan) -> Iterator[Plan]:
    """The plan with each `rollout.tensor` and `rollout.offload_base` that its GPUs allow, whether stated or not."""
    for tensor in _tensor_sizes(plan):
        for offload in (False, True) if plan.samples_beside else (False,):
            yield replace(plan, rollout_tensor=tensor, offload_base=offload)


def leaner_plan(plan: Plan) -> Plan | None:
    """The plan to restart with after running out of memory; None if no `auto` is left to give way."""
    if plan.gpu_memory is None or plan.sizes is None:
        offload_base = plan.samples_beside and plan.settings.rollout.offload_base is not False
        leaner = replace(leanest(plan), offload_base=offload_base)
    else:
        limit = training_phase(plan).total - RESTART_MARGIN * plan.gpu_memory
        leaner = fitted(plan, limit)
        if not (fits(leaner, limit) or plan.settings.parallel.is_stated):
            leaner = fastest(plan, other_layouts(plan), Workload.full_length(plan), math.inf, limit) or leaner
    return None if (leaner.layout, leaner.choices()) == (plan.layout, plan.choices()) else leaner


def reasons(plan: Plan) -> Iterator[str]:
    """A line for each setting that `choose` took in place of the usual one, in the words that would state it."""
    if plan.gpu is None or plan.sizes is None or not fits(plan):
        return
    rollout, data_parallel = plan.settings.rollout, Layout(plan.layout.ranks)
    if not plan.settings.parallel.is_stated and plan.layout != data_parallel:
        words = " ".join(layout_overrides(data_parallel, plan.layout))
        yield f"{words}: {_reason(plan, fitted(replace(plan, layout=data_parallel)), 'data parallelism alone')}."
    if rollout.tensor == "auto" and plan.rollout_tensor > 1:
        usual = _with_offload(replace(plan, rollout_tensor=1), _sampler_timer(plan))
        reason = _reason(plan, usual, "an engine on each GPU")
        yield f"rollout.tensor={plan.rollout_tensor}: {reason}{_demand(plan, usual)}."
    if rollout.offload_base == "auto" and plan.offload_base:
        usual = replace(plan, offload_base=False)
        yield f"rollout.offload_base=true: {_reason(plan, usual, 'the base on the GPU')}{_demand(plan, usual)}."


def _with_sampler(plan: Plan) -> Plan:
    rollout = plan.settings.rollout
    if not plan.settings.samples or rollout.servers:
        return plan
    seconds = _sampler_timer(plan)
    sizes = _tensor_sizes(plan) if rollout.tensor == "auto" else [rollout.tensor]
    return _preferred([_with_offload(replace(plan, rollout_tensor=size), seconds) for size in sizes], seconds)


def _with_offload(plan: Plan, seconds: Seconds) -> Plan:
    stated = plan.settings.rollout.offload_base
    if stated != "auto" or not plan.samples_beside:
        return replace(plan, offload_base=stated is True)
    resident, usage = replace(plan, offload_base=False), plan.settings.usage
    if usage.scores_while_sampling and _sampler_fits(resident) and _held_sequences(resident) >= usage.group_size:
        return resident
    return _preferred([resident, replace(plan, offload_base=True)], seconds)


def _preferred(candidates: list[Plan], seconds: Seconds) -> Plan:
    """Choose among plans that differ in the sampler. The first is the usual one, and the last leaves the most room."""
    fitting = list(filter(_sampler_fits, candidates))
    if not fitting:
        return candidates[-1]
    best = min(fitting, key=seconds)
    is_usual_enough = fitting[0] is candidates[0] and seconds(fitting[0]) < WORTH_A_CHANGE * seconds(best)
    return candidates[0] if is_usual_enough else best


def _sampler_timer(plan: Plan) -> Seconds:
    """A function that gives the seconds of a step, for plans that differ from this one only in their sampler."""
    step = step_time(plan, Workload.full_length(plan))
    training = training_seconds(step)
    return lambda other: step_seconds(plan.settings, training, sampling_seconds(other, step))


def _tensor_sizes(plan: Plan) -> list[int]:
    assert plan.sizes is not None
    gpus = plan.settings.rollout.own_gpus or plan.node_ranks
    return [size for size in vllm_tensor_sizes(plan.sizes) if gpus % size == 0] if plan.sampler == "vllm" else [1]


def _sampler_fits(plan: Plan) -> bool:
    return _all_fit([sampling_phase(plan), host_phase(plan)])


def _all_fit(phases: Iterable[Phase | None]) -> bool:
    return all(phase is None or phase.fits() for phase in phases)


def _result_follows_layout(plan: Plan) -> bool:
    """Dropout's masks, FP8's scales and Megatron's token dropping all depend on what a rank holds."""
    settings = plan.settings
    return bool(settings.lora.dropout or settings.model.quantize == "fp8" or settings.megatron.overrides)


def _least_training(plan: Plan) -> float:
    return training_phase(leanest(plan)).total


def _least_base(plan: Plan) -> float:
    """The GiB that the base would take of each GPU if it were shared out evenly."""
    return training_phase(leanest(replace(plan, layout=Layout()))).rows["base_weights"] / plan.layout.ranks


def _least_training_seconds(plan: Plan, workload: Workload) -> float:
    """A lower bound: no recompute, one micro-batch's overhead, and a pipeline that idles as little as it can."""
    step = step_time(replace(plan, recompute=NONE, micro_batch_tokens=math.ceil(2 * workload.tokens)), workload)
    sequences = math.ceil(workload.sequences / plan.layout.data)
    idling = (sequences + plan.layout.pipeline - 1) / sequences
    return step.micro_batches * max(step.device, step.host) * idling + step.update


def _least_sampling_seconds(plan: Plan, workload: Workload) -> float:
    """A lower bound at any layout, as if the idle trainer held nothing. It is infinite if the sampler cannot fit."""
    if sampling_phase(plan) is None:
        return 0
    step, least = step_time(plan, workload), math.inf
    for other in sampler_settings(plan):
        phase = sampling_phase(other)
        assert phase and phase.capacity and phase.left is not None
        held = sum(phase.rows.get(row, 0) for row in ("base_weights", "adapter_and_optimizer", "teacher"))
        spare = held + phase.capacity / 100  # vLLM's share is a whole percent
        if spare >= max(phase.sampler_shortfall, -phase.left):
            least = min(least, decoding_seconds(other, step, (phase.rows["kv_cache"] + spare) * GIB))
    return least


def _reason(plan: Plan, usual: Plan, name: str) -> str:
    for phase in (*estimate(usual), host_phase(usual)):
        if phase and not phase.fits():
            lacking = max(phase.sampler_shortfall, -(phase.left or 0))
            short = "the host" if phase.name == "host" else phase.name
            return f"with {name}, {short} is {lacking:.1f} GiB short of memory, and this is the fastest that fits"
    workload = Workload.full_length(plan)
    gain = seconds_a_step(usual, workload) / seconds_a_step(plan, workload)
    return f"a step is estimated to be {gain:.1f} times as fast as with {name}"


def _demand(plan: Plan, usual: Plan) -> str:
    if not _sampler_fits(usual):
        return ""
    now, before = (min(_held_sequences(each) * each.engines, plan.step_sequences) for each in (plan, usual))
    held = f"; the KV cache holds {now:,} of a step's {plan.step_sequences:,} sequences, in place of {before:,}"
    return held if now > before else ""


def _held_sequences(plan: Plan) -> int:
    """How many sequences of full length each vLLM engine holds at once."""
    phase = sampling_phase(plan)
    assert phase is not None
    return sequences_at_once(plan, phase.rows["kv_cache"] * GIB, plan.settings.data.max_length)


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
    """The plan with the recompute and the micro-batch size that take the least memory."""
    stated = plan.settings.train.micro_batch_tokens
    plan = replace(plan, micro_batch_tokens=plan.settings.largest_unit if stated == "auto" else stated)
    return replace(plan, recompute=recompute_ladder(plan)[-1])


def _least_recompute(choices: list[RecomputeConfig], fits: Callable[[RecomputeConfig], bool]) -> RecomputeConfig:
    for choice in choices:
        if choice.granularity != "full" and fits(choice):
            return choice
    full = [choice for choice in choices if choice.granularity == "full"] or choices[-1:]
    return full[min(bisect_left(full, True, key=fits), len(full) - 1)]  # each keeps less than the one before


def _larger_micro_batches(plan: Plan) -> Iterator[int]:
    """Double the size while that pays, as when the host sets the pace or reading the weights takes much of the time."""
    settings, workload = plan.settings, Workload.full_length(plan)
    if settings.train.micro_batch_tokens != "auto" or not plan.is_packed:
        return

    @cache
    def seconds(tokens: int) -> float:
        # Examples are often far shorter than data.max_length, and attention then hides none of the host's time.
        short = replace(workload, span=min(workload.span, SHORT_EXAMPLE))
        return step_time(replace(plan, micro_batch_tokens=tokens), short).seconds(SLOW_HOST)

    tokens = plan.micro_batch_tokens
    whole_share = settings.data.max_length * math.ceil(workload.sequences / plan.layout.data)
    while (larger := min(2 * tokens, whole_share)) > tokens and seconds(tokens) > GROWTH_GAIN * seconds(larger):
        yield (tokens := larger)


class GraphPlan(NamedTuple):
    tokens: int  # of the largest pack that is replayed
    pool_bytes: int


def plan_graphs(plan: Plan) -> GraphPlan | None:
    """Replay packs up to the size at which the device sets the pace anyway, as far as there is room."""
    if not plan.can_replay or plan.shape is None:
        return None
    phase, largest = training_phase(plan), plan.largest_pack
    bytes_a_token = POOL_MARGIN * phase.rows["activations"] * GIB / largest
    step = StepTime(replace(plan, micro_batch_tokens=largest), plan.shape, Workload(1, largest, SHORT_EXAMPLE))
    host_bound = largest * step.host / step.device
    room = FREE_SHARE * (phase.left or 0) * GIB / bytes_a_token
    tokens = int(min(largest + -largest % GRAPH_MULTIPLE, host_bound, room)) // GRAPH_MULTIPLE * GRAPH_MULTIPLE
    return GraphPlan(tokens, int(tokens * bytes_a_token)) if tokens > 0 else None
