"""The memory of the fullest GPU, in GiB, while it trains and while it samples."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from lorafit.models.families.spec import ModelShape
from lorafit.plan.activations import Activations
from lorafit.plan.gpus import GIB
from lorafit.plan.plan import Plan
from lorafit.plan.rollout import engine, served_adapter, vllm_memory_share
from lorafit.plan.teacher import placed_teacher, weight_bytes
from lorafit.plan.weights import (
    FROZEN_BYTES,
    adapter_bytes,
    base_bytes,
    one_adapter_bytes,
    parameter_count,
    stage_products,
)

# In GiB. These are allowances, where the rest is counted.
CUDA_CONTEXT = 1.0  # with the kernels and cuBLAS's workspace
NCCL_BUFFERS = 1.0
VLLM_WORKING = 2.0  # its activations and CUDA graphs
VLLM_CONTEXT = 1.5  # which it holds even asleep
SYNC_BUCKET = 0.5
# As shares of the activations and the log-prob chunk, whose sizes change with every pack.
FRAGMENTATION = 0.1
UNEVEN_ROUTING = 0.15  # under expert parallelism, for a pack that is routed more unevenly than the count allows

TRANSFORMERS_SEQUENCES = 64  # that its sampler decodes together

LABELS = {
    "base_weights": "base weights",
    "adapter_and_optimizer": "adapter and optimizer",
    "activations": "activations",
    "logprob_chunk": "log-prob chunk",
    "teacher": "teacher",
    "sampler": "sampler",
    "kv_cache": "KV cache",
    "reserve": "reserve (CUDA context, allocator)",
}


@dataclass(frozen=True)
class Phase:
    name: str
    rows: dict[str, float]
    capacity: float | None
    sampler_shortfall: float = 0  # what vLLM lacks within its own share of the GPU

    @property
    def total(self) -> float:
        return sum(self.rows.values())

    @property
    def left(self) -> float | None:
        return None if self.capacity is None else self.capacity - self.total

    def fits(self) -> bool:
        return (self.left or 0) >= 0 and not self.sampler_shortfall


def estimate(plan: Plan) -> list[Phase]:
    """Empty for a model whose sizes cannot be read from its config.json."""
    if plan.sizes is None:
        return []
    return [phase for phase in (training_phase(plan), sampling_phase(plan)) if phase]


def training_phase(plan: Plan) -> Phase:
    shape = plan.sizes
    assert shape is not None
    activations, stages, teacher = Activations(plan, shape), [], _teacher_bytes(plan, shape)
    for stage, layers in enumerate(stage_products(plan, shape)):
        peak = activations.peak(layers, stage)
        chunk = activations.chunk() if stage == plan.layout.pipeline - 1 else 0
        rows = {
            "base_weights": sum(base_bytes(plan, shape, layers, stage)) / GIB,
            "adapter_and_optimizer": adapter_bytes(plan, layers) / GIB,
            "activations": (peak - chunk) / GIB,
            "logprob_chunk": chunk / GIB,
            "reserve": _reserve(plan, peak / GIB),
        }
        if teacher:  # it scores before the student's pass, in the room that this then takes
            rows["teacher"] = (teacher.weights + teacher.adapter + max(teacher.working - peak, 0)) / GIB
        if plan.samples_beside and engine(plan.config) == "vllm":
            rows["sampler"] = VLLM_CONTEXT
        stages.append(Phase("training", rows, plan.gpu_memory))
    return max(stages, key=lambda phase: phase.total)


def sampling_phase(plan: Plan, sequences: int = 1) -> Phase | None:
    """vLLM's KV cache must hold this many sequences of full length. None if no GPU of ours samples."""
    config, shape = plan.config, plan.sizes
    if not config.samples or config.rollout.servers or shape is None:
        return None
    rows = _idle_trainer(plan, shape) if config.rollout.colocate else {"reserve": VLLM_CONTEXT}
    tensor = config.rollout.tensor
    weights = parameter_count(shape) * plan.value_bytes / tensor / GIB
    sequence = config.data.max_length * cache_values(shape, tensor) * plan.value_bytes / GIB
    if engine(config) == "transformers" or plan.gpu_memory is None:
        together = min(TRANSFORMERS_SEQUENCES, -(-plan.step_sequences // plan.layout.ranks))
        return Phase("sampling", rows | {"sampler": weights, "kv_cache": together * sequence}, plan.gpu_memory)
    rows = _beside_vllm(plan, shape)
    if not config.rollout.merge_lora:  # each tensor rank has one whole factor of a pair, so count both whole
        weights += served_adapter(config, plan.spec).slot_values(shape) * plan.value_bytes / GIB
    cache = vllm_share(plan) * plan.gpu_memory - weights - VLLM_WORKING
    rows |= {"sampler": weights + VLLM_WORKING, "kv_cache": max(cache, sequences * sequence)}
    return Phase("sampling", rows, plan.gpu_memory, sampler_shortfall=rows["kv_cache"] - cache)


def vllm_share(plan: Plan) -> float:
    """vLLM's `gpu_memory_utilization`."""
    taken = sum(_beside_vllm(plan, plan.sizes).values()) / plan.gpu_memory if plan.sizes and plan.gpu_memory else None
    return vllm_memory_share(plan.config, plan.offload_base, taken)


def _beside_vllm(plan: Plan, shape: ModelShape) -> dict[str, float]:
    """What a sampling GPU holds outside vLLM's share."""
    rollout = plan.config.rollout
    rows = _idle_trainer(plan, shape) if rollout.colocate else {"reserve": 0}
    return rows | {"reserve": rows["reserve"] + VLLM_CONTEXT + SYNC_BUCKET * rollout.merge_lora}


def _idle_trainer(plan: Plan, shape: ModelShape) -> dict[str, float]:
    stages = [
        {
            "base_weights": 0 if plan.offload_base else base_bytes(plan, shape, layers, stage)[0] / GIB,
            "adapter_and_optimizer": adapter_bytes(plan, layers) / GIB,
            "reserve": _reserve(plan, 0),
        }
        for stage, layers in enumerate(stage_products(plan, shape))
    ]
    rows = max(stages, key=lambda rows: sum(rows.values()))
    if teacher := _teacher_bytes(plan, shape):
        rows["teacher"] = (teacher.weights * (not plan.offload_base) + teacher.adapter) / GIB
    return rows


class TeacherBytes(NamedTuple):
    weights: float = 0  # of a second model, which go to the host with the base
    working: float = 0  # what that takes while it scores
    adapter: float = 0


def _teacher_bytes(plan: Plan, shape: ModelShape) -> TeacherBytes | None:
    if plan.teacher_spec:
        frozen = replace(plan, spec=plan.teacher_spec)
        stages = stage_products(frozen, shape)
        return TeacherBytes(adapter=max(one_adapter_bytes(frozen, layers, FROZEN_BYTES) for layers in stages))
    if (teacher := placed_teacher(plan)) is None or teacher.sizes is None:
        return None
    # Scoring keeps nothing from one layer to the next, so a model of one layer bounds it.
    activations, last = Activations(teacher, teacher.sizes), teacher.layout.pipeline - 1
    kinds = [layer for layers in stage_products(teacher, teacher.sizes) for layer, _ in groupby(layers)]
    held, gathered = weight_bytes(teacher)
    return TeacherBytes(held, gathered + max(activations.peak([layer], last) for layer in kinds))


def cache_values(shape: ModelShape, tensor: int) -> float:
    """Of one token on one GPU. The tensor ranks do not split a latent, or a single key head."""
    return sum(spec.mixer.cache_values(tensor) for spec in shape.specs)


def _reserve(plan: Plan, changing: float) -> float:
    if plan.gpu_memory is None:
        return 0
    fixed = CUDA_CONTEXT + NCCL_BUFFERS * (plan.layout.ranks > 1)
    return fixed + changing * (FRAGMENTATION + UNEVEN_ROUTING * (plan.layout.expert > 1))
