"""The check of a run's kernels before step 1. A pass is remembered for the card, the versions and the model's sizes."""

import hashlib
import json
import logging
import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path

from lorafit import __version__
from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.frozen import whole_blocks
from lorafit.backends.sharding import length
from lorafit.errors import RunError
from lorafit.kernels import choice
from lorafit.kernels.check import ADAPTER_OPERATIONS, Check, Heads, KernelFinding, LinearSize, Sizes
from lorafit.kernels.compile import compiled, compiler_settings
from lorafit.kernels.experts import BLOCKS
from lorafit.kernels.logprobs import softmax_parts
from lorafit.models.families.spec import Attention, DeltaNet, Latent
from lorafit.plan.plan import Plan
from lorafit.plan.recompute import head_groups
from lorafit.plan.weights import Product, spare_rank, stage_products
from lorafit.world import World

log = logging.getLogger(__name__)


def choose_kernels(plan: Plan, world: World, spec: AdapterSpec | None = None) -> dict[str, str]:
    """Reject the kernels that fail on any rank's card, and say for each operation what will run.

    With a `spec`, only what differs for an adapter that has other ranks than the plan's.
    """
    if spec and _sizes(plan, spec) == _sizes(plan):
        return {}
    by_rank = world.share(_remembered_findings(plan, world.device, spec))
    failed = {(each.operation, each.kernel): each for findings in by_rank for each in findings if each.problem}
    for operation, kernel, _, problem in failed.values():
        if kernel == choice.PLAIN:
            raise RunError(f"Even the plain {operation} kernel fails here: {problem}. Run `lorafit doctor --check`.")
        log.warning("The %s kernel for %s gives way to a slower one, as %s.", kernel, operation, problem)
    choice.rejected.update(failed)
    lines = defaultdict(list)
    for operation, kernel in dict.fromkeys((each.operation, each.kernel) for own in by_rank for each in own):
        failure = failed.get((operation, kernel))
        lines[operation].append(f"not {kernel} ({failure.problem})" if failure else kernel)
    return {operation: ", ".join(words) for operation, words in lines.items()}


def check_kernels(plan: Plan, device: torch.device, spec: AdapterSpec | None = None) -> list[KernelFinding]:
    softmax = compiled(softmax_parts) if plan.compile else None
    check = Check(_sizes(plan, spec), device, getattr(torch, plan.dtype), softmax)
    with compiler_settings(), torch.enable_grad():
        findings = list(check.findings(ADAPTER_OPERATIONS if spec else None))
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return findings


def _remembered_findings(plan: Plan, device: torch.device, spec: AdapterSpec | None) -> list[KernelFinding]:
    """A failure is not remembered, since its cause may be mended."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    versions = __version__, torch.__version__, torch.version.cuda, torch.backends.cudnn.version()
    packages = [choice.installed_version(name) for name in ("triton", "fla-core", "tilelang")]
    run = plan.dtype, plan.compile, _sizes(plan, spec), spec is None, sorted(choice.rejected)
    key = hashlib.sha256(repr((card, versions, packages, run)).encode()).hexdigest()
    file = Path(cached_assets_path("lorafit", "kernels"), f"{key[:32]}.json")
    with FileLock(file.with_suffix(".lock")):  # a node's first rank checks, and its others read the result
        if file.exists():
            return [KernelFinding(*each) for each in json.loads(file.read_text())]
        findings = check_kernels(plan, device, spec)
        if not any(each.problem for each in findings):
            file.with_suffix(".part").write_text(json.dumps(findings))
            file.with_suffix(".part").replace(file)
        return findings


def _sizes(plan: Plan, spec: AdapterSpec | None = None) -> Sizes:
    """Find the sizes that a rank's kernels get, on any stage. Spare columns follow the plan, whatever the `spec`."""
    settings, shape = plan.settings, plan.sizes
    temperature, is_fp8 = settings.rollout.temperature if settings.samples else 1.0, settings.model.quantize == "fp8"
    if shape is None:  # the sizes are unknown, so check those of a common model
        rank = (spec or settings.lora).rank
        wide, expert = LinearSize(3072, 1024, rank), LinearSize(1536, 1024, rank)
        return Sizes(1024, 32000, (Heads(16, 8, 128, True),), (wide,), experts=(expert,), fp8=is_fp8)

    def products(plan: Plan) -> list[dict[str, Product]]:
        return [layer.products for stage in stage_products(plan, shape) for layer in stage]

    dense: list[LinearSize] = []
    experts: list[LinearSize] = []
    mlps = []
    with_spec = replace(plan, spec=spec) if plan.shape and spec else plan
    for stored, adapted in zip(products(plan), products(with_spec), strict=True):
        layer = {
            name: LinearSize(each.rows, each.columns, each.stacked_rank, spare_rank(plan, stored[name]))
            for name, each in adapted.items()
        }
        for name, linear in layer.items():
            (experts if adapted[name].experts else dense).append(linear)
        if plan.expert_form and (down := layer.get("expert_down")):
            experts += _in_whole_blocks(down, plan.layout.expert_tensor, BLOCKS[plan.expert_form])
        may_fuse = settings.backend == "megatron" and not settings.model.quantize and "down" in layer
        if may_fuse and layer["gate_up"].rank and layer["down"].rank:
            mlps.append((layer["gate_up"], layer["down"]))
    return Sizes(
        hidden=shape.hidden,
        vocab=math.ceil(shape.vocab / plan.layout.tensor),
        attention=tuple(_heads(plan, each) for each in shape.kinds if isinstance(each, Attention | Latent)),
        dense=tuple(dict.fromkeys(dense)),
        mlps=tuple(dict.fromkeys(mlps)),
        experts=tuple(dict.fromkeys(experts)),
        expert_count=shape.experts.count // plan.layout.expert if shape.experts else 0,
        fp8=is_fp8,
        delta_net=_delta_heads(plan, shape.delta_net) if shape.delta_net else None,
        mxfp4=plan.expert_form == "mxfp4",
        temperature=temperature,
        entropy=settings.samples,
    )


def _in_whole_blocks(linear: LinearSize, ranks: int, block: int) -> list[LinearSize]:
    """Quantised experts that are split by columns keep whole blocks, so a rank's part may be wider."""
    parts = (slice(rank * linear.columns, (rank + 1) * linear.columns) for rank in range(ranks))
    widths = (length(whole_blocks(part, ranks * linear.columns, block)) for part in parts)
    return [LinearSize(linear.rows, width, 0) for width in widths if width != linear.columns]


def _head_parts(plan: Plan, mixer: Attention | Latent | DeltaNet) -> int:
    """Count the parts into which the heads are split. A kernel call gets one part."""
    groups = head_groups(mixer, plan.layout) if plan.recompute.tile_tokens else 1
    return plan.layout.tensor * plan.layout.context * groups


def _heads(plan: Plan, mixer: Attention | Latent) -> Heads:
    parts = _head_parts(plan, mixer)
    size = max(mixer.head_dim, mixer.value_dim if isinstance(mixer, Latent) else 0)
    return Heads(mixer.heads // parts, math.lcm(mixer.kv_heads, parts) // parts, size, mixer.window is not None)


def _delta_heads(plan: Plan, mixer: DeltaNet) -> tuple[int, int, int, int]:
    parts = _head_parts(plan, mixer)
    return mixer.key_heads // parts, mixer.value_heads // parts, mixer.key_dim, mixer.value_dim
