"""Memory in GiB: of the fullest GPU while it trains and while it samples, and of the fullest node's host."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from lorafit.models.families.spec import ModelShape
from lorafit.plan.activations import Activations, offloaded_bytes
from lorafit.plan.gpus import GIB
from lorafit.plan.plan import Plan
from lorafit.plan.sampler import TRANSFORMERS_SEQUENCES, held_bytes, least_cache_bytes, most_sequences, sequence_bytes
from lorafit.plan.teacher import placed_teacher, weight_bytes
from lorafit.plan.tower import tower_bytes
from lorafit.plan.weights import adapter_bytes, base_bytes, host_copy_bytes, one_adapter_bytes, stage_products

# These are allowances, in GiB. Everything else is counted.
CUDA_CONTEXT = 1.0  # with the kernels and cuBLAS's workspace
NCCL_BUFFERS = 1.0
VLLM_WORKING = 2.0  # its activations and CUDA graphs
VLLM_CONTEXT = 1.5  # vLLM holds this even while it sleeps
SYNC_BUCKET = 0.5
MOST_SHARE = 0.9  # vLLM takes at most this share of a GPU
SHARE_MARGIN = 0.05  # this share of a colocated GPU is left for what the idle trainer holds beyond its estimate
# These are shares of the activations and the log-prob chunk, whose sizes change with every pack.
FRAGMENTATION = 0.1
UNEVEN_ROUTING = 0.15  # under expert parallelism, for a pack that is routed more unevenly than the count allows

LABELS = {
    "base_weights": "base weights",
    "adapter_and_optimizer": "adapter and optimizer",
    "activations": "activations",
    "logprob_chunk": "log-prob chunk",
    "vision_tower": "vision tower",
    "teacher": "teacher",
    "sampler": "sampler",
    "kv_cache": "KV cache",
    "reserve": "reserve (CUDA context, allocator)",
    "offloaded_base": "offloaded base",
    "offloaded_activations": "offloaded activations",
    "sleeping_sampler": "sleeping sampler",
    "sync_tables": "embedding and head for the sync",
    "processes": "processes",
}

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
PROCESS_GIB = 2.0  # an allowance for each rank and each of vLLM's workers, with torch and CUDA's libraries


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

    def parts(self) -> str:
        """The rows in one line, without the negligible ones."""
        return ", ".join(f"{LABELS[key]} {gib:.1f}" for key, gib in self.rows.items() if gib >= 0.05)


def estimate(plan: Plan) -> list[Phase]:
    """The phases of a step. There are none for a model whose sizes cannot be read from its config.json."""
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
            "adapter_and_optimizer": adapter_bytes(plan, layers, stage) / GIB,
            "activations": (peak - chunk) / GIB,
            "logprob_chunk": chunk / GIB,
            "reserve": _reserve(plan, peak / GIB),
        }
        if plan.vision and stage == 0:  # it encodes before a pack's pass, beside only the packs that a pipeline holds
            tower, is_idle = tower_bytes(plan), plan.layout.pipeline == 1
            rows["vision_tower"] = (tower.weights + tower.features + max(tower.working - peak * is_idle, 0)) / GIB
        if teacher:  # it scores before the student's pass, so the two use the same room
            rows["teacher"] = (teacher.weights + teacher.adapter + max(teacher.working - peak, 0)) / GIB
        if plan.samples_beside and plan.sampler == "vllm":
            rows["sampler"] = VLLM_CONTEXT
        stages.append(Phase("training", rows, plan.gpu_memory))
    return max(stages, key=lambda phase: phase.total)


def sampling_phase(plan: Plan) -> Phase | None:
    """vLLM's KV cache takes the rest of its share, which must hold one sequence. Outside servers have no phase."""
    settings, shape = plan.settings, plan.sizes
    if not settings.samples or settings.rollout.servers or shape is None:
        return None
    weights = (held_bytes(plan, shape) + tower_bytes(plan).weights) / GIB
    if plan.sampler == "transformers" or plan.gpu_memory is None:
        rows = _idle_trainer(plan, shape) if settings.rollout.colocate else {"reserve": VLLM_CONTEXT}
        together = min(TRANSFORMERS_SEQUENCES, math.ceil(plan.step_sequences / plan.layout.ranks))
        cache = together * sequence_bytes(plan, shape, settings.data.max_length) / GIB
        return Phase("sampling", rows | {"sampler": weights, "kv_cache": cache}, plan.gpu_memory)
    rows = _beside_vllm(plan, shape)
    cache = _share(plan, sum(rows.values())) * plan.gpu_memory - weights - VLLM_WORKING
    rows |= {"sampler": weights + VLLM_WORKING, "kv_cache": max(cache, least_cache_bytes(plan, shape) / GIB)}
    return Phase("sampling", rows, plan.gpu_memory, sampler_shortfall=rows["kv_cache"] - cache)


def vllm_share(plan: Plan) -> float:
    """vLLM's `gpu_memory_utilization`: the part of each of its GPUs that it takes while it is awake."""
    return _share(plan, sum(_beside_vllm(plan, plan.sizes).values()) if plan.sizes else None)


def vllm_sequence_limit(plan: Plan) -> int | None:
    """vLLM's `max_num_seqs`, or None where its default will do."""
    if not (plan.has_recurrent_layers and plan.gpu):
        return None
    if plan.sizes is None or (phase := sampling_phase(plan)) is None:
        return TRANSFORMERS_SEQUENCES  # with no estimate, as few as the other sampler takes
    return most_sequences(plan, plan.sizes, phase.rows["kv_cache"] * GIB)


def offloadable_bytes(plan: Plan, shape: ModelShape) -> float:
    """What `offload_base` moves off the fullest GPU."""
    return weight_bytes(plan)[0] + (teacher.weights if (teacher := _teacher_bytes(plan, shape)) else 0)


def _share(plan: Plan, taken: float | None) -> float:
    """`taken` is the GiB that stay outside vLLM's share, or None if there is no estimate."""
    rollout = plan.settings.rollout
    if isinstance(stated := rollout.vllm_args.get("gpu_memory_utilization"), int | float):
        return stated
    if not rollout.colocate:
        return MOST_SHARE
    if taken is None or plan.gpu_memory is None:
        return 0.75 if plan.offload_base else 0.5
    return min(max(math.floor(100 * (1 - taken / plan.gpu_memory - SHARE_MARGIN)), 1) / 100, MOST_SHARE)


def _beside_vllm(plan: Plan, shape: ModelShape) -> dict[str, float]:
    """What a sampling GPU holds outside vLLM's share."""
    rows = _idle_trainer(plan, shape) if plan.settings.rollout.colocate else {"reserve": 0}
    merging = 2 * shape.vocab * shape.hidden * plan.value_bytes / GIB if plan.table_sites else 0  # a table, and its sum
    return rows | {"reserve": rows["reserve"] + VLLM_CONTEXT + (SYNC_BUCKET + merging) * plan.merge_lora}


def _idle_trainer(plan: Plan, shape: ModelShape) -> dict[str, float]:
    stages = [
        {
            "base_weights": 0 if plan.offload_base else base_bytes(plan, shape, layers, stage)[0] / GIB,
            "adapter_and_optimizer": adapter_bytes(plan, layers, stage) / GIB,
            "reserve": _reserve(plan, 0),
        }
        for stage, layers in enumerate(stage_products(plan, shape))
    ]
    rows = max(stages, key=lambda rows: sum(rows.values()))
    if plan.vision:  # the towers stay on the GPU even while the base does not
        rows["vision_tower"] = sum(tower_bytes(each).weights for each in (plan, plan.teacher) if each) / GIB
    if teacher := _teacher_bytes(plan, shape):
        rows["teacher"] = (teacher.weights * (not plan.offload_base) + teacher.adapter) / GIB
    return rows


class TeacherBytes(NamedTuple):
    weights: float = 0  # a second model's weights, which go to the host with the base
    working: float = 0  # what that model takes while it scores
    adapter: float = 0


def _teacher_bytes(plan: Plan, shape: ModelShape) -> TeacherBytes | None:
    if plan.teacher_spec:
        frozen = replace(plan, spec=plan.teacher_spec)
        stages = enumerate(stage_products(frozen, shape))
        return TeacherBytes(adapter=max(one_adapter_bytes(frozen, layers, stage, False) for stage, layers in stages))
    if (teacher := placed_teacher(plan)) is None or teacher.sizes is None:
        return None
    # Scoring keeps nothing from one layer to the next, so a model of one layer bounds it.
    activations, last = Activations(teacher, teacher.sizes), teacher.layout.pipeline - 1
    kinds = [layer for layers in stage_products(teacher, teacher.sizes) for layer, _ in groupby(layers)]
    held, gathered = weight_bytes(teacher)
    scoring = max(activations.peak([layer], last) for layer in kinds)
    return TeacherBytes(held, gathered + sum(tower_bytes(teacher)) + scoring)


def _reserve(plan: Plan, changing: float) -> float:
    if plan.gpu_memory is None:
        return 0
    fixed = CUDA_CONTEXT + NCCL_BUFFERS * (plan.layout.ranks > 1)
    return fixed + changing * (FRAGMENTATION + UNEVEN_ROUTING * (plan.layout.expert > 1))


def host_memory() -> float:
    """The machine's memory, or the lower limit that a container or Slurm has put on this process."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_cgroup_limits()]) / GIB


def host_phase(plan: Plan) -> Phase | None:
    """This is None on a CPU, where the other phases are the host's, and for a model of unknown sizes.

    Pinned memory is kept for reuse, so what training and sampling take adds up.
    """
    if plan.gpu is None or (shape := plan.sizes) is None:
        return None
    models = [each for each in (plan, placed_teacher(plan)) if each and plan.offload_base]
    vllm_workers = plan.node_ranks if plan.samples_beside else plan.settings.rollout.own_gpus
    stages = _first_node_stages(plan, plan.node_ranks)
    rows = {
        "offloaded_base": sum(_base_copy_bytes(model, plan.node_ranks) for model in models) / GIB,
        "offloaded_activations": sum(ranks * offloaded_bytes(plan, stage) for stage, ranks in stages.items()) / GIB,
        "sleeping_sampler": _sleeping_sampler_bytes(plan, shape) / GIB,
        "sync_tables": _sync_table_bytes(plan, shape) / GIB,
        "processes": PROCESS_GIB * (plan.node_ranks + vllm_workers * (plan.sampler == "vllm")),
    }
    return Phase("host", rows, plan.host_memory)


def _first_node_stages(plan: Plan, node_ranks: int) -> Counter[int]:
    """How many ranks node 0 has of each pipeline stage. The first stages have the most layers and micro-batches."""
    stage_ranks = plan.layout.ranks // plan.layout.pipeline
    return Counter(rank // stage_ranks for rank in range(node_ranks))


def _base_copy_bytes(plan: Plan, node_ranks: int) -> float:
    if (shape := plan.sizes) is None:
        return 0
    stages = _first_node_stages(plan, node_ranks)
    return sum(host_copy_bytes(plan, shape, stage, ranks) for stage, ranks in stages.items())


def _sleeping_sampler_bytes(plan: Plan, shape: ModelShape) -> float:
    """A vLLM that is sent merged weights discards its own as it sleeps. Any other sampler moves them to the host."""
    keeps_weights = plan.sampler == "transformers" or not plan.merge_lora
    return plan.node_ranks * held_bytes(plan, shape) if plan.samples_beside and keeps_weights else 0


def _sync_table_bytes(plan: Plan, shape: ModelShape) -> float:
    """Rank 0 keeps the embedding and the head for the syncs that send vLLM every weight."""
    return shape.parameter_counts.vocabulary * plan.value_bytes if plan.sampler == "vllm" and plan.merge_lora else 0


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's control group and of the groups above it, in version 2 or version 1."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        name, group = "memory.limit_in_bytes" if controllers else "memory.max", Path(path.lstrip("/"))
        for file in (CGROUPS / controllers / folder / name for folder in (group, *group.parents)):
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)
