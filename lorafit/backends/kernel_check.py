"""The check of a run's kernels before step 1. A pass is remembered for the card, the versions and the model's sizes."""

import hashlib
import json
import logging
import math
from collections import defaultdict
from pathlib import Path

import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path

from lorafit import __version__
from lorafit.backends.compile import compiled, compiler_settings
from lorafit.errors import RunError
from lorafit.kernels import choice
from lorafit.kernels.check import Check, Finding, Sizes
from lorafit.kernels.logprobs import softmax_parts
from lorafit.models.families.spec import Attention, Latent
from lorafit.plan.plan import Plan
from lorafit.world import World

log = logging.getLogger(__name__)


def choose_kernels(plan: Plan, world: World) -> dict[str, str]:
    """Reject the kernels that fail on any rank's card, and say for each operation what will run."""
    by_rank = world.share(_remembered_findings(plan, world.device))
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


def check_kernels(plan: Plan, device: torch.device) -> list[Finding]:
    softmax = compiled(softmax_parts) if plan.compile else None
    with compiler_settings(), torch.enable_grad():
        findings = list(Check(_sizes(plan), device, getattr(torch, plan.dtype), softmax).findings())
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return findings


def _remembered_findings(plan: Plan, device: torch.device) -> list[Finding]:
    """A failure is not remembered, since its cause may be mended."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    versions = __version__, torch.__version__, torch.version.cuda, torch.backends.cudnn.version()
    packages = [choice.installed_version(name) for name in ("triton", "fla-core", "tilelang")]
    key = hashlib.sha256(repr((card, versions, packages, plan.dtype, plan.compile, _sizes(plan))).encode()).hexdigest()
    file = Path(cached_assets_path("lorafit", "kernels"), f"{key[:32]}.json")
    with FileLock(file.with_suffix(".lock")):  # a node's first rank checks, and its others read the result
        if file.exists():
            return [Finding(*each) for each in json.loads(file.read_text())]
        findings = check_kernels(plan, device)
        if not any(each.problem for each in findings):
            file.with_suffix(".part").write_text(json.dumps(findings))
            file.with_suffix(".part").replace(file)
        return findings


def _sizes(plan: Plan) -> Sizes:
    """Of one rank's part of the model."""
    shape, tensor, is_fp8 = plan.sizes, plan.layout.tensor, plan.config.model.quantize == "fp8"
    rank = plan.spec.rank if plan.spec else plan.config.lora.rank
    rank += -rank % choice.RANK_MULTIPLE
    if shape is None:  # config.json does not say, so those of a common model
        return Sizes(16, 8, 128, 4096, 1024, 32000, 3072, 768, rank, is_fp8)
    attention, delta, experts = shape.attention, shape.delta_net, shape.experts
    kv_heads = math.ceil(attention.kv_heads / tensor)
    return Sizes(
        heads=kv_heads * (attention.heads // attention.kv_heads),
        kv_heads=kv_heads,
        head_size=max(attention.head_dim, attention.value_dim if isinstance(attention, Latent) else 0),
        window=next((each.window for each in shape.kinds if isinstance(each, Attention) and each.window), None),
        hidden=shape.hidden,
        vocab=math.ceil(shape.vocab / tensor),
        width=shape.mlp_width // tensor,
        expert_width=experts.width // plan.layout.expert_tensor if experts else None,
        rank=rank,
        fp8=is_fp8,
        delta_net=None
        if delta is None
        else (delta.key_heads // tensor, delta.value_heads // tensor, delta.key_dim, delta.value_dim),
        mxfp4=plan.expert_form == "mxfp4",
    )
