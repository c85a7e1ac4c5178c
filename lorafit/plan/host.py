"""The host memory of the fullest node, in GiB."""

import math
from dataclasses import replace

from lorafit.models.families.spec import ModelShape
from lorafit.plan.activations import offloaded_bytes
from lorafit.plan.gpus import GIB
from lorafit.plan.layout import Layout
from lorafit.plan.memory import Phase
from lorafit.plan.plan import Plan
from lorafit.plan.sampler import held_bytes
from lorafit.plan.teacher import placed_teacher
from lorafit.plan.weights import base_bytes, stage_products

PROCESS_GIB = 2.0  # an allowance for each rank and each of vLLM's workers, with torch and CUDA's libraries


def host_phase(plan: Plan) -> Phase | None:
    """None on a CPU, where the other phases are the host's, and for a model of unknown sizes.

    Pinned memory is kept for reuse, so what training and sampling take adds up.
    """
    if plan.gpu is None or (shape := plan.sizes) is None:
        return None
    models = [each for each in (plan, placed_teacher(plan)) if each and plan.offload_base]
    vllm_workers = plan.node_ranks if plan.samples_beside else plan.config.rollout.own_gpus
    rows = {
        "offloaded_base": sum(_base_copy_bytes(model, plan.node_ranks) for model in models) / GIB,
        "offloaded_activations": _activation_bytes(plan) / GIB,
        "sleeping_sampler": _sleeping_sampler_bytes(plan, shape) / GIB,
        "sync_tables": _sync_table_bytes(plan, shape) / GIB,
        "processes": PROCESS_GIB * (plan.node_ranks + vllm_workers * (plan.sampler == "vllm")),
    }
    return Phase("host", rows, plan.host_memory)


def _activation_bytes(plan: Plan) -> float:
    """Node 0 has the first pipeline stages, which have the most micro-batches under way."""
    stage_ranks = plan.layout.ranks // plan.layout.pipeline
    return sum(offloaded_bytes(plan, rank // stage_ranks) for rank in range(plan.node_ranks))


def _base_copy_bytes(plan: Plan, node_ranks: int) -> float:
    """On Megatron, the ranks of a node that hold the same part of the base share one copy of it."""
    if (shape := plan.sizes) is None:
        return 0
    stages = enumerate(stage_products(plan, shape))
    unshared = node_ranks * max(base_bytes(plan, shape, layers, stage)[0] for stage, layers in stages)
    if plan.config.backend != "megatron":
        return unshared
    whole = replace(plan, layout=Layout())
    [layers] = stage_products(whole, shape)
    node_stages = math.ceil(plan.layout.pipeline * node_ranks / plan.layout.ranks)
    return min(base_bytes(whole, shape, layers, 0)[0] * node_stages / plan.layout.pipeline, unshared)


def _sleeping_sampler_bytes(plan: Plan, shape: ModelShape) -> float:
    """A vLLM that is sent merged weights discards its own as it sleeps. Any other sampler moves them to the host."""
    keeps_weights = plan.sampler == "transformers" or not plan.merge_lora
    return plan.node_ranks * held_bytes(plan, shape) if plan.samples_beside and keeps_weights else 0


def _sync_table_bytes(plan: Plan, shape: ModelShape) -> float:
    """Rank 0 keeps the embedding and the head for the syncs that send vLLM every weight."""
    return shape.parameter_counts.vocabulary * plan.value_bytes if plan.sampler == "vllm" and plan.merge_lora else 0
