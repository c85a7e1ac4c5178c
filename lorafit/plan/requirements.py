"""What a run needs of its card, its checkpoint and its environment, and would otherwise find lacking as it loads."""

import re
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lorafit.kernels.choice import ADA, AMPERE, PLAIN, fla_refuses
from lorafit.models.files import weight_files
from lorafit.models.storage import quantization_problem
from lorafit.plan.gpus import Gpu
from lorafit.plan.machine import cuda_problems, missing_build_tools, system_problems
from lorafit.plan.plan import Plan

OTHER_WEIGHTS = ("pytorch_model*.bin", "*.gguf", "consolidated*.pth")
FLA_REFUSES = "fla-core refuses this Triton on Hopper cards: upgrade torch, for Triton 3.7.1 or later."


def has_bf16(gpu: Gpu) -> bool:
    return gpu.capability is None or gpu.capability >= AMPERE


def card_problems(plan: Plan) -> Iterator[str]:
    gpu = plan.gpu
    if gpu and plan.dtype == "bfloat16" and not has_bf16(gpu):
        yield (
            f"model.dtype: bfloat16 needs Ampere (sm_80) or later, and the {gpu.name} is sm_{gpu.capability}. "
            "Set it to auto or float32."
        )
    if plan.config.model.quantize_experts and plan.config.backend == "fsdp2":
        yield "model.quantize_experts: only the Megatron backend has it, and this run is on fsdp2. Remove it."
    if plan.config.backend == "fsdp2" and _fla_refuses(plan):
        yield f"backend: on fsdp2 a delta net has only fla-core's kernel. {FLA_REFUSES} Or set backend=megatron."
    if plan.config.model.quantize != "fp8":
        return
    if gpu is None:
        yield "model.quantize: fp8 needs a GPU, and none was found. Remove it, or plan for one with --gpu."
    elif gpu.capability and gpu.capability < ADA:
        yield (
            f"model.quantize: fp8 needs Ada or Hopper (sm_89) or later, and the {gpu.name} is sm_{gpu.capability}. "
            "Remove it, or set nf4 to save memory."
        )
    elif plan.dtype != "bfloat16":
        yield "model.quantize: fp8 needs model.dtype=bfloat16. Change one of them."


def card_warnings(plan: Plan) -> Iterator[str]:
    gpu = plan.gpu
    if gpu is None:
        return
    if plan.config.model.dtype == "auto" and not has_bf16(gpu):
        yield f"model.dtype: the {gpu.name} (sm_{gpu.capability}) has no bfloat16, so the base is kept in float32."
    if plan.sizes and plan.sizes.experts and plan.kernel("grouped", plan.sizes.experts.width) == PLAIN:
        yield f"The {gpu.name} has no grouped product, so the experts run one at a time, several times more slowly."
    if plan.sizes and plan.sizes.delta_net and not (plan.is_elsewhere or plan.runs_fla):
        reason = FLA_REFUSES if _fla_refuses(plan) else "Its kernel needs fla-core and bfloat16."
        yield f"The delta rule runs in plain torch, several times more slowly. {reason}"


def _fla_refuses(plan: Plan) -> bool:
    """Of this machine, and a model that would use it."""
    return bool(plan.sizes and plan.sizes.delta_net) and not plan.is_elsewhere and fla_refuses(plan.capability or 0)


def checkpoint_problems(plan: Plan, config_json: dict[str, Any]) -> Iterator[str]:
    """Empty where config.json could not be read."""
    if not config_json:
        return
    model, folder = plan.config.model, Path(plan.config.model.path)
    # A folder with config.json alone is how a model is planned for before it is downloaded.
    others = [file.name for pattern in OTHER_WEIGHTS for file in sorted(folder.glob(pattern))]
    if others and not weight_files(folder):
        yield (
            f"model.path: its weights are in {others[0]}, and only safetensors are read. Load the model in "
            "transformers and call save_pretrained."
        )
    if plan.loader == "native":  # whose families refuse these themselves
        return
    if problem := quantization_problem(config_json):
        yield problem
    family = config_json.get("model_type")
    if plan.loader == "transformers" and not plan.shape and str(family) not in causal_model_types():
        if "AutoModelForCausalLM" not in (config_json.get("auto_map") or {}):
            yield f"model.path: the installed transformers has no causal language model of type {family}."
        elif not model.trust_remote_code:
            yield f"model.trust_remote_code: {family} runs on its own code. Read that, then set this to true."


def causal_model_types() -> set[str]:
    """From the source of transformers' table, as importing it would import torch."""
    spec = find_spec("transformers")
    assert spec and spec.origin
    source = (Path(spec.origin).parent / "models/auto/modeling_auto.py").read_text(encoding="utf-8")
    table = re.split(r"^MODEL_FOR_CAUSAL_LM_MAPPING_NAMES\b", source, flags=re.MULTILINE)[1].partition("\n)")[0]
    return set(re.findall(r'\(\s*"([^"]+)",', table))


def machine_problems(plan: Plan, gpus: Sequence[Gpu]) -> Iterator[str]:
    """Of this machine, whose GPUs these are."""
    if plan.is_elsewhere:
        return
    yield from system_problems()
    yield from cuda_problems(gpus)
    starts_vllm = plan.gpu is not None and plan.sampler == "vllm" and not plan.config.rollout.servers
    if (plan.compile or starts_vllm) and (missing := " and ".join(missing_build_tools(plan.gpu is not None))):
        if starts_vllm:
            yield f"rollout.engine: vLLM builds kernels as it starts, which needs {missing}. Install that."
        else:
            yield f"train.compile: needs {missing}. Install that, or set train.compile=false, which is slower."


def needed_packages(plan: Plan) -> Iterator[tuple[str, str, str]]:
    """The key that needs each optional package, its module, and what to install."""
    config = plan.config
    if config.model.quantize == "nf4":
        yield "model.quantize", "bitsandbytes", "lorafit[qlora]"
    elif plan.expert_form == "nf4":
        yield "model.quantize_experts", "bitsandbytes", "lorafit[qlora]"
    if any(reward.name == "math" for reward in config.grpo.reward):
        yield "grpo.reward", "math_verify", "math-verify"


def package_problems(plan: Plan) -> Iterator[str]:
    for key, module, requirement in () if plan.is_elsewhere else needed_packages(plan):
        if find_spec(module) is None:
            yield f"{key}: needs {module}, which is not installed. Install {requirement}."
