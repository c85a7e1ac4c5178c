"""The environment variables that the ranks start with."""

import logging
import os
import re
from pathlib import Path

import lorafit
from lorafit.engine.launch.nodes import Nodes
from lorafit.plan.plan import Plan

log = logging.getLogger(__name__)

ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
EXPANDABLE = re.compile(r"(expandable_segments\s*:\s*)True")


def rank_variables(plan: Plan, nodes: Nodes) -> dict[str, str]:
    """The user's own variables win over our defaults, but for a setting that would break the run."""
    variables = _defaults(plan, nodes) | os.environ
    if (source := Path(lorafit.__file__).parents[1]) == Path.cwd():  # `python -m lorafit` in a checkout
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source), variables.get("PYTHONPATH")]))
    if plan.samples_beside and not plan.settings.rollout.servers and plan.sampler == "vllm":
        for name in ALLOCATOR:
            if EXPANDABLE.search(variables.get(name, "")):
                variables[name] = EXPANDABLE.sub(r"\1False", variables[name])
                log.warning("%s: expandable_segments is turned off, as vLLM's sleep and CUDA IPC fail with it", name)
    return variables


def _defaults(plan: Plan, nodes: Nodes) -> dict[str, str]:
    variables = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if (nproc := plan.layout.ranks // nodes.count) > 1:
        variables["OMP_NUM_THREADS"] = str(max(len(os.sched_getaffinity(0)) // nproc, 1))
    if not plan.settings.samples and os.environ.keys().isdisjoint(ALLOCATOR):
        variables[ALLOCATOR[0]] = "expandable_segments:True"  # packs of varying size fragment memory
    if nodes.on_loopback:
        variables["GLOO_SOCKET_IFNAME"] = "lo"
        if not plan.settings.rollout.servers:
            variables["NCCL_SOCKET_IFNAME"] = "lo"
    return variables
