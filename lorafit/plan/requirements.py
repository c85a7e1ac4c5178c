"""What a run needs of its card, its checkpoint and its machine. This is checked before anything is downloaded."""

import os
import platform
import re
import runpy
import shutil
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lorafit.kernels.choice import ADA, AMPERE, PLAIN, fla_refuses
from lorafit.models.families import VISION
from lorafit.models.files import weight_files
from lorafit.models.storage import quantization_problem
from lorafit.plan.gpus import Gpu, find_driver
from lorafit.plan.plan import Plan

OTHER_WEIGHTS = ("pytorch_model*.bin", "*.gguf", "consolidated*.pth")
FLA_REFUSES = "fla-core refuses this Triton on Hopper cards: upgrade torch, for Triton 3.7.1 or later."
LEAST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version; any minor version runs on such a driver
CUDA_13_CAPABILITY = 75  # CUDA 13 dropped older cards
ON_THE_CPU = "CUDA_VISIBLE_DEVICES= before the command trains on the CPU instead."
CUDA_12_TORCH = "install the torch that is built for CUDA 12.6 (its cu126 build; see docs/install.md)"


def has_bf16(gpu: Gpu) -> bool:
    return gpu.capability is None or gpu.capability >= AMPERE


def model_problems(plan: Plan, config_json: dict[str, Any]) -> Iterator[str]:
    """Why the model could not be loaded as the plan says: for its card, its checkpoint or a missing package."""
    yield from _card_problems(plan)
    yield from checkpoint_problems(plan, config_json)
    for key, module, requirement in () if plan.is_elsewhere else needed_packages(plan):
        if find_spec(module) is None:
            yield f"{key}: needs {module}, which is not installed. Install {requirement}."


def _card_problems(plan: Plan) -> Iterator[str]:
    gpu = plan.gpu
    if gpu and plan.dtype == "bfloat16" and not has_bf16(gpu):
        yield (
            f"model.dtype: bfloat16 needs Ampere (sm_80) or later, and the {gpu.name} is sm_{gpu.capability}. "
            "Set it to auto or float32."
        )
    if plan.settings.model.quantize_experts and plan.settings.backend == "fsdp2":
        yield "model.quantize_experts: only the Megatron backend has it, and this run is on fsdp2. Remove it."
    if plan.settings.backend == "fsdp2" and _fla_refuses(plan):
        yield f"backend: on fsdp2 a delta net has only fla-core's kernel. {FLA_REFUSES} Or set backend=megatron."
    if plan.settings.model.quantize != "fp8":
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
    if plan.settings.model.dtype == "auto" and not has_bf16(gpu):
        yield f"model.dtype: the {gpu.name} (sm_{gpu.capability}) has no bfloat16, so the base is kept in float32."
    if plan.sizes and plan.sizes.experts and plan.kernel("grouped", plan.sizes.experts.width) == PLAIN:
        yield f"The {gpu.name} has no grouped product, so the experts run one at a time, several times more slowly."
    if plan.sizes and plan.sizes.delta_net and not (plan.is_elsewhere or plan.runs_fla):
        reason = FLA_REFUSES if _fla_refuses(plan) else "Its kernel needs fla-core and bfloat16."
        yield f"The delta rule runs in plain torch, several times more slowly. {reason}"


def _fla_refuses(plan: Plan) -> bool:
    """Whether the model would use fla-core, and that refuses this machine."""
    return bool(plan.sizes and plan.sizes.delta_net) and not plan.is_elsewhere and fla_refuses(plan.capability or 0)


def checkpoint_problems(plan: Plan, config_json: dict[str, Any]) -> Iterator[str]:
    """Why the checkpoint could not be loaded. There are none if config.json could not be read."""
    if not config_json:
        return
    model, folder = plan.settings.model, Path(plan.settings.model.path)
    # A folder with config.json alone is how a model is planned for before it is downloaded.
    others = [file.name for pattern in OTHER_WEIGHTS for file in sorted(folder.glob(pattern))]
    if others and not weight_files(folder):
        yield (
            f"model.path: its weights are in {others[0]}, and only safetensors are read. Load the model in "
            "transformers and call save_pretrained."
        )
    if plan.loader == "native":  # our families make these checks themselves
        return
    if problem := quantization_problem(config_json):
        yield problem
    family = config_json.get("model_type")
    if plan.loader == "transformers" and not plan.shape and str(family) not in {*VISION, *causal_model_types()}:
        if "AutoModelForCausalLM" not in (config_json.get("auto_map") or {}):
            yield f"model.path: the installed transformers has no causal language model of type {family}."
        elif not model.trust_remote_code:
            yield f"model.trust_remote_code: {family} runs on its own code. Read that, then set this to true."


def causal_model_types() -> set[str]:
    """Read transformers' table from its source, as importing it would import torch."""
    spec = find_spec("transformers")
    assert spec and spec.origin
    source = (Path(spec.origin).parent / "models/auto/modeling_auto.py").read_text(encoding="utf-8")
    table = re.split(r"^MODEL_FOR_CAUSAL_LM_MAPPING_NAMES\b", source, flags=re.MULTILINE)[1].partition("\n)")[0]
    return set(re.findall(r'\(\s*"([^"]+)",', table))


def machine_problems(plan: Plan, gpus: Sequence[Gpu]) -> Iterator[str]:
    """What this machine lacks, unless the plan is for another."""
    if plan.is_elsewhere:
        return
    yield from system_problems()
    yield from cuda_problems(gpus)
    starts_vllm = plan.gpu is not None and plan.sampler == "vllm" and not plan.settings.rollout.servers
    if (plan.compile or starts_vllm) and (missing := " and ".join(missing_build_tools(plan.gpu is not None))):
        if starts_vllm:
            yield f"rollout.engine: vLLM builds kernels as it starts, which needs {missing}. Install that."
        else:
            yield f"train.compile: needs {missing}. Install that, or set train.compile=false, which is slower."


def needed_packages(plan: Plan) -> Iterator[tuple[str, str, str]]:
    """The key that needs each optional package, its module, and what to install."""
    settings = plan.settings
    if settings.model.quantize == "nf4":
        yield "model.quantize", "bitsandbytes", "lorafit[qlora]"
    elif plan.expert_form == "nf4":
        yield "model.quantize_experts", "bitsandbytes", "lorafit[qlora]"


def system_problems() -> Iterator[str]:
    if (system := platform.system()) != "Linux":
        yield f"lorafit trains only on Linux, and this is {system}. Use WSL 2 or the Docker image."


def cuda_problems(gpus: Sequence[Gpu]) -> Iterator[str]:
    """Why torch would not see the GPUs that the driver has. It would then train on the CPU."""
    if (driver := find_driver()) is None:
        return
    if driver.error:
        yield f"The NVIDIA driver did not start ({driver.error}). Mend it until nvidia-smi works. {ON_THE_CPU}"
    if not gpus:
        return
    if (built_for := torch_cuda()) is None:
        yield f"This machine has GPUs, but its torch is built without CUDA. Install a CUDA build. {ON_THE_CPU}"
        return
    major, oldest = int(built_for.partition(".")[0]), min(gpus, key=lambda gpu: gpu.capability or CUDA_13_CAPABILITY)
    if driver.cuda[0] < major:
        needed = f"version {LEAST_DRIVERS[major]} or later" if major in LEAST_DRIVERS else f"one for CUDA {major}"
        other_build = f", or {CUDA_12_TORCH}" if driver.cuda[0] == 12 else ""
        yield (
            f"torch is built for CUDA {built_for}, and the NVIDIA driver supports only up to CUDA {driver.cuda[0]}."
            f"{driver.cuda[1]}, so torch cannot use the GPUs. Update the driver to {needed}{other_build}. {ON_THE_CPU}"
        )
    elif major >= 13 and oldest.capability and oldest.capability < CUDA_13_CAPABILITY:
        yield (
            f"torch is built for CUDA {built_for}, which has no kernels for the {oldest.name} "
            f"(sm_{oldest.capability}). To use it, {CUDA_12_TORCH}. {ON_THE_CPU}"
        )


def missing_build_tools(on_gpu: bool) -> Iterator[str]:
    """Triton builds a C launcher for its kernels when they first run, and torch.compile on a CPU builds C++."""
    variable, compilers = ("CC", ["gcc", "clang"]) if on_gpu else ("CXX", ["g++"])
    if named := os.environ.get(variable):
        if not shutil.which(named):
            yield f"the compiler {named}, which {variable} names"
    elif not any(map(shutil.which, compilers)):
        yield f"a compiler (apt install {compilers[0]})"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does, for Debian
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        yield f"Python.h (apt install python{sysconfig.get_python_version()}-dev)"


def torch_cuda() -> str | None:
    """The CUDA version that torch was built for. Its version file is run alone, as importing torch takes seconds."""
    spec = find_spec("torch")
    assert spec and spec.origin
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
