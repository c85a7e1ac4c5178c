"""What the speed model expects of a run, and which other layout of the same GPUs it expects to be clearly faster."""

import math
from dataclasses import dataclass, replace

from lorafit.config.schema import Config
from lorafit.models.families.spec import ModelShape
from lorafit.plan.fit import on_layout, resolve_autos
from lorafit.plan.gpus import GIB
from lorafit.plan.layout import Layout
from lorafit.plan.memory import TRANSFORMERS_SEQUENCES, cache_values, estimate, sampling_phase
from lorafit.plan.parallel import layout_overrides, workable_layouts
from lorafit.plan.plan import Plan
from lorafit.plan.recompute import NONE, recompute_problems
from lorafit.plan.rollout import engine
from lorafit.plan.speed import DECODE_LAYER_SECONDS, FORWARD_SHARE, PRODUCT_SHARE, StepTime, Workload
from lorafit.plan.teacher import placed_teacher
from lorafit.plan.weights import parameter_count

CLEARLY_FASTER = 1.2  # a smaller gain is within the model's error


@dataclass(frozen=True)
class FasterLayout:
    overrides: str
    speedup: float  # of training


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
    step = StepTime(plan, plan.sizes, workload)
    training = step.seconds() * (1 + FORWARD_SHARE * _more_forward_passes(plan.config)) + _teacher_seconds(step)
    sampling = _sampling_seconds(step)
    return Forecast(
        tokens_per_second=workload.tokens / training,
        training_seconds=training,
        sampling_seconds=sampling,
        step_seconds=max(training, sampling or 0) if plan.config.rollout.overlap else training + (sampling or 0),
        is_host_bound=step.host > step.device,
        faster_layout=_faster_layout(plan, plan.sizes, workload, step.seconds()),
    )


def _more_forward_passes(config: Config) -> float:
    """In an average step. DPO scores a pair's reference once, and without packing runs the policy twice."""
    if config.task == "dpo":
        return 1 / (1 if config.train.steps else config.train.epochs) + (not config.data.packing)
    return config.grpo.kl_coef > 0


def _teacher_seconds(step: StepTime) -> float:
    """A forward pass, unless it is a server's."""
    if teacher := placed_teacher(step.plan):
        return FORWARD_SHARE * StepTime(teacher, teacher.sizes, step.workload).seconds() if teacher.sizes else 0
    return FORWARD_SHARE * step.seconds() * (step.plan.config.distill.kind in ("model", "adapter"))


def _sampling_seconds(step: StepTime) -> float | None:
    """With every completion run to its limit. Each new token reads the weights, and its sequence's KV cache."""
    plan, shape, workload, rollout = step.plan, step.shape, step.workload, step.plan.config.rollout
    if (phase := sampling_phase(plan)) is None:
        return None
    sampler, tensor, new_tokens = engine(plan.config), rollout.tensor, rollout.max_new_tokens
    sequences = math.ceil(workload.sequences / max((rollout.own_gpus or plan.layout.ranks) // tensor, 1))
    token_cache = cache_values(shape, tensor) * plan.value_bytes
    room = phase.rows["kv_cache"] * GIB // (workload.length * token_cache)
    together = max(min(sequences, room if sampler == "vllm" else TRANSFORMERS_SEQUENCES), 1)

    weights = parameter_count(shape, tokens=together) * plan.value_bytes / tensor
    one_pass = weights / step.bandwidth + shape.layers * DECODE_LAYER_SECONDS[sampler]
    cache_reads = sequences * new_tokens * max(workload.length - new_tokens / 2, 0) * token_cache / step.bandwidth
    arithmetic = 2 * parameter_count(shape, tokens=1) / tensor * sequences * workload.length
    return (
        math.ceil(sequences / together) * new_tokens * one_pass + cache_reads + arithmetic / step.flops / PRODUCT_SHARE
    )


def _faster_layout(plan: Plan, shape: ModelShape, workload: Workload, seconds: float) -> FasterLayout | None:
    if plan.shape is None:  # whether a family outside our table can be split is known only once it is built
        return None
    others = [on_layout(plan, layout) for layout in _usual_layouts(plan, shape) if layout != plan.layout]
    best, to_beat = None, seconds / CLEARLY_FASTER
    # Fitting a layout to memory is slow, so first bound each by its time with all the memory that it could use.
    for bound, other in sorted(((_least_seconds(each, shape, workload), each) for each in others), key=lambda x: x[0]):
        if bound >= to_beat:
            break
        if any(recompute_problems(other.config.recompute, other.stage_layers)):
            continue
        other = resolve_autos(other)
        time = StepTime(other, shape, workload).seconds()
        if time < to_beat and all(phase.fits() for phase in estimate(other)):
            best, to_beat = other, time
    return FasterLayout(" ".join(layout_overrides(plan.layout, best.layout)), seconds / to_beat) if best else None


def _usual_layouts(plan: Plan, shape: ModelShape) -> list[Layout]:
    """Tensor ranks within a node; experts over as much of a node as they can be; at most one more kind beside them."""
    stated, node = plan.layout, plan.node_gpus
    layouts = [each for each in workable_layouts(shape, stated.ranks, plan.config.backend) if each.tensor <= node]
    widest = max(each.expert for each in layouts if each.expert <= node)
    return [
        each
        for each in layouts
        if each.expert in (widest, stated.expert)
        and each.context in (1, stated.context)
        and (each.pipeline in (1, stated.pipeline) or (each.tensor == 1 and each.pipeline <= node))
    ]


def _least_seconds(plan: Plan, shape: ModelShape, workload: Workload) -> float:
    """With no recompute, and the best micro-batch: the largest, or in a pipeline one of the smaller ones."""
    sizes = [workload.tokens / 4**n for n in range(1 if plan.layout.pipeline == 1 else 4)]
    roomy = (replace(plan, recompute=NONE, micro_batch_tokens=math.ceil(size)) for size in sizes)
    return min(StepTime(each, shape, workload).seconds() for each in roomy)
