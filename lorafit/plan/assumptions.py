"""What a plan takes on trust, so that `valid` claims no more than was checked."""

import math
from collections.abc import Iterator

from lorafit.plan.gpus import NODE_GPUS, find_gpus, launch_flags
from lorafit.plan.host import host_phase
from lorafit.plan.plan import Plan
from lorafit.plan.requirements import needed_packages


def assumptions(plan: Plan) -> Iterator[str]:
    config, ranks = plan.config, plan.layout.ranks
    if not config.data.states("max_length"):
        yield f"The rows fit in {config.data.max_length:,} tokens. A run grows data.max_length to hold them."
    if not (config.samples or config.train.steps or config.train.states("batch_size")):
        yield f"There are rows enough for batches of {config.train.batch_size}. A small file gets smaller ones."
    if plan.gpu is None:
        yield "The run is on a CPU, as no GPU was found, and has memory enough. --gpu NAME plans for a GPU."
    elif plan.capability is None:
        yield "The GPU runs bfloat16 and FP8, as an H100 does. --gpu NAME checks that, and estimates the speed."
    node_gpus = NODE_GPUS if plan.is_elsewhere else len(find_gpus())
    if plan.gpu and not plan.host_memory and plan.nodes == 1 and ranks > node_gpus:
        yield f"The {ranks} ranks are on nodes of {node_gpus} GPUs. Start them with {launch_flags(ranks, node_gpus)}."
    if plan.gpu and (own := config.rollout.own_gpus) and not plan.host_memory:
        yield _own_gpus(plan.node_ranks, own)
    packages = [*(requirement for _, _, requirement in needed_packages(plan)), *config.train.loggers]
    packages += ["lorafit[vllm]"] if plan.sampler == "vllm" and not config.rollout.servers else []
    if plan.is_elsewhere and packages:
        yield f"That machine has {' and '.join(packages)} installed."
    if plan.shape is None:
        yield "The model's own layers take lora.target_modules and the layout. That shows when it is built."
    if plan.teacher or config.distill.kind == "server":
        yield "The teacher has the student's vocabulary. A run checks that before it loads weights."
    if config.megatron.overrides:
        yield "Megatron takes megatron.overrides. It checks them when the job starts."
    if (host := host_phase(plan)) and host.capacity is None:
        yield f"A node has {math.ceil(host.total):,} GiB of host memory for the run. A run checks that as it starts."


def _own_gpus(ranks: int, own: int) -> str:
    line = f"Node 0 has {ranks + own} GPUs: {ranks} for the trainer, and {own} more for vLLM."
    if own < NODE_GPUS < ranks + own:
        return f"{line} On a node of {NODE_GPUS}, give --nproc {NODE_GPUS - own}."
    return line
