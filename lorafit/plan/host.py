"""Host memory, in GiB: how much this machine has, and how much the fullest node needs."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from lorafit.models.families.spec import ModelShape
from lorafit.plan.activations import offloaded_bytes
from lorafit.plan.gpus import GIB
from lorafit.plan.memory import Phase
from lorafit.plan.plan import Plan
from lorafit.plan.sampler import held_bytes
from lorafit.plan.teacher import placed_teacher
from lorafit.plan.weights import host_copy_bytes

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
PROCESS_GIB = 2.0  # an allowance for each rank and each of vLLM's workers, with torch and CUDA's libraries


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
    rows = {
        "offloaded_base": sum(_base_copy_bytes(model, plan.node_ranks) for model in models) / GIB,
        "offloaded_activations": _activation_bytes(plan) / GIB,
        "sleeping_sampler": _sleeping_sampler_bytes(plan, shape) / GIB,
        "sync_tables": _sync_table_bytes(plan, shape) / GIB,
        "processes": PROCESS_GIB * (plan.node_ranks + vllm_workers * (plan.sampler == "vllm")),
    }
    return Phase("host", rows, plan.host_memory)


def _first_node_stages(plan: Plan, node_ranks: int) -> Counter[int]:
    """How many ranks node 0 has of each pipeline stage. The first stages have the most layers and micro-batches."""
    stage_ranks = plan.layout.ranks // plan.layout.pipeline
    return Counter(rank // stage_ranks for rank in range(node_ranks))


def _activation_bytes(plan: Plan) -> float:
    stages = _first_node_stages(plan, plan.node_ranks)
    return sum(ranks * offloaded_bytes(plan, stage) for stage, ranks in stages.items())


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
