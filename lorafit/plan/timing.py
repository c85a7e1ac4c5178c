"""The estimated seconds of a whole step: training with its other forward passes, and sampling."""

import math
from dataclasses import replace

from lorafit.config.engine import EngineSettings
from lorafit.plan.gpus import GIB, PCIE_LINK, TYPICAL_CARD
from lorafit.plan.memory import offloadable_bytes, sampling_phase
from lorafit.plan.plan import Plan
from lorafit.plan.sampler import key_bytes, most_sequences, sequence_bytes, state_bytes, weight_bytes
from lorafit.plan.speed import DECODE_LAYER_SECONDS, FORWARD_SHARE, HOST_LINK, PRODUCT_SHARE, StepTime, Workload
from lorafit.plan.teacher import placed_teacher
from lorafit.plan.weights import parameter_count


def step_time(plan: Plan, workload: Workload) -> StepTime:
    """A real card whose rates are not known is taken to have no NVLink, so that no layout is chosen that needs it."""
    shape = plan.sizes
    assert shape is not None and TYPICAL_CARD.rates is not None
    if plan.gpu and plan.gpu.capability and not plan.gpu.rates:
        plan = replace(plan, gpu=replace(plan.gpu, rates=replace(TYPICAL_CARD.rates, link=PCIE_LINK)))
    return StepTime(plan, shape, workload)


def step_seconds(settings: EngineSettings, training: float, sampling: float | None) -> float:
    return max(training, sampling or 0) if settings.rollout.overlap else training + (sampling or 0)


def training_seconds(step: StepTime) -> float:
    return step.seconds() * (1 + FORWARD_SHARE * step.plan.settings.usage.extra_forward_passes) + _teacher_seconds(step)


def sampling_seconds(plan: Plan, step: StepTime) -> float | None:
    """This includes the time to bring an offloaded base back. It is None if no GPU of ours samples.

    `step` supplies the card's rates and the workload, so its plan may have other sampler settings.
    """
    if (phase := sampling_phase(plan)) is None:
        return None
    # A merged sync reads the base from the host too.
    copied = offloadable_bytes(plan, step.shape) * (1 + plan.merge_lora) if plan.offload_base else 0
    return decoding_seconds(plan, step, phase.rows["kv_cache"] * GIB) + copied / HOST_LINK


def decoding_seconds(plan: Plan, step: StepTime, cache_bytes: float) -> float:
    """Every completion is taken to run to its limit. Each new token reads the weights, and its sequence's cache."""
    shape, length, tensor = step.shape, step.workload.length, plan.rollout_tensor
    new_tokens, sequences = plan.settings.rollout.max_new_tokens, math.ceil(step.workload.sequences / plan.engines)
    together = min(sequences, sequences_at_once(plan, cache_bytes, length))

    def tensor_sums(tokens: float) -> float:
        """A layer has two all-reduces, and each sends the hidden states twice."""
        return 2 * shape.layers * step.collective(2 * tokens * shape.hidden * plan.value_bytes, tensor)

    one_pass = weight_bytes(plan, shape, together) / step.bandwidth + tensor_sums(0)
    one_pass += shape.layers * DECODE_LAYER_SECONDS[plan.sampler]
    read_for_a_token = key_bytes(plan, shape, max(length - new_tokens / 2, 0)) + 2 * state_bytes(plan, shape)
    cache_reads = sequences * new_tokens * read_for_a_token / step.bandwidth
    arithmetic = 2 * parameter_count(shape, tokens=1) / tensor * sequences * length / (step.flops * PRODUCT_SHARE)
    return sequences / together * new_tokens * one_pass + cache_reads + arithmetic + tensor_sums(sequences * length)


def sequences_at_once(plan: Plan, cache_bytes: float, length: float) -> int:
    """How many sequences of this length an engine can decode together."""
    assert plan.sizes is not None
    most = most_sequences(plan, plan.sizes, cache_bytes)
    if plan.sampler == "transformers":
        return most
    return max(min(int(cache_bytes / sequence_bytes(plan, plan.sizes, length)), most), 1)


def _teacher_seconds(step: StepTime) -> float:
    """The teacher's forward pass. A server's takes none of our GPUs' time."""
    if teacher := placed_teacher(step.plan):
        return FORWARD_SHARE * step_time(teacher, step.workload).seconds() if teacher.sizes else 0
    stated = step.plan.settings.teacher
    return FORWARD_SHARE * step.seconds() if stated and stated.kind != "server" else 0
