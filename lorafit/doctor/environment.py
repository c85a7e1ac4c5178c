"""What this machine and this Python environment offer, and what they lack."""

import importlib
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

from lorafit.kernels.choice import HOPPER
from lorafit.plan.gpus import GIB, Gpu, find_driver, find_gpus
from lorafit.plan.memory import host_memory
from lorafit.plan.planner import has_bridge
from lorafit.plan.requirements import cuda_problems, missing_build_tools, system_problems

DRIVER_VERSION = Path("/sys/module/nvidia/version")
EXTRAS = {
    "vllm": "fast GRPO rollouts",
    "qlora": "model.quantize=nf4",
    "server": "lorafit server",
    "gguf": "export-adapter --format gguf",
    "tensorboard": "train.loggers",
    "wandb": "train.loggers",
}


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    advice: str = ""
    is_fault: bool = False  # otherwise the advice is for an optional feature


def examine() -> dict[str, list[Finding]]:
    machine = [*_host(), *_devices(find_gpus())]
    try:
        requirements = [Requirement(line) for line in metadata.requires("lorafit") or ()]
    except metadata.PackageNotFoundError:
        advice = f"To have its dependencies checked, in that folder: {_install('--no-deps', '-e', '.')}"
        return {"Machine": machine, "Required": [Finding("lorafit", "runs from its source, not installed", advice)]}
    required = [_package(each) for each in requirements if each.marker is None]
    extras = [
        _package(each, needed_for)
        for extra, needed_for in EXTRAS.items()
        for each in requirements
        if each.marker and each.marker.evaluate({"extra": extra})
    ]
    return {"Machine": machine, "Required": required, "Extras": [*extras, *_vllm_kernels(find_gpus()), _bridge()]}


def _host() -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} at {sys.executable}")
    host = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {host_memory():.0f} GiB"
    problem = " ".join(system_problems())
    yield Finding("host", host, problem, is_fault=bool(problem))
    yield Finding("disk", f"{shutil.disk_usage('.').free / GIB:.0f} GiB free under the working folder")


def _devices(gpus: list[Gpu]) -> Iterator[Finding]:
    for index, gpu in enumerate(gpus):
        capability = f", sm_{gpu.capability}" if gpu.capability else ""
        yield Finding(f"GPU {index}", f"{gpu.name}, {gpu.memory_gib:.1f} GiB{capability}")
    if gpus and DRIVER_VERSION.exists():
        yield Finding("driver", DRIVER_VERSION.read_text().strip())
    if (driver := find_driver()) and driver.error:
        yield Finding("driver", "did not start", " ".join(cuda_problems(gpus)), is_fault=True)
    elif not gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible})"
        yield Finding("GPU", f"none: runs use the CPU{why}")
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:
        yield Finding("torch", f"does not import: {error}", _install("--force-reinstall", "torch"), is_fault=True)
        return
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    if gpus and ((known := " ".join(cuda_problems(gpus))) or not torch.cuda.is_available()):
        advice = known or "Install a torch built for this driver's CUDA (nvidia-smi shows it), or update the driver."
        yield Finding("torch", f"{build}, and cannot use the GPUs", advice, is_fault=True)
    elif gpus:
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        yield Finding("torch", f"{torch.__version__}, {build}, with NCCL {nccl}")
    else:
        yield Finding("torch", build)
    if gpus and (missing := " and ".join(missing_build_tools(on_gpu=True))):
        yield Finding("Triton", "cannot build its kernels", f"Install {missing}.", is_fault=True)


def _vllm_kernels(gpus: list[Gpu]) -> Iterator[Finding]:
    """From Hopper on, vLLM uses FlashInfer's kernels, which it otherwise fetches or compiles as it starts."""
    if any((gpu.capability or 0) >= HOPPER for gpu in gpus) and find_spec("vllm") and not find_spec("flashinfer_cubin"):
        advice = "For a quicker start, and on a machine with no network: vllm download-kernels"
        yield Finding("vLLM's kernels", "not downloaded", advice)


def _package(requirement: Requirement, needed_for: str | None = None) -> Finding:
    command = _install(f"{requirement.name}{requirement.specifier}")
    try:
        version = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        advice = f"For {needed_for}: {command}" if needed_for else command
        return Finding(requirement.name, "not installed", advice, is_fault=needed_for is None)
    if requirement.specifier.contains(version, prereleases=True):
        return Finding(requirement.name, version)
    return Finding(requirement.name, f"{version}, but lorafit needs {requirement.specifier}", command, is_fault=True)


def _bridge() -> Finding:
    if has_bridge():
        return Finding("megatron-bridge", metadata.version("megatron-bridge"))
    return Finding("megatron-bridge", "not installed", "For model.loader=bridge: see docs/models.md")


def _install(*words: str) -> str:
    has_pip = find_spec("pip") is not None  # an environment that uv made has none
    command = [sys.executable, "-m", "pip", "install"] if has_pip else ["uv", "pip", "install", "-p", sys.executable]
    return shlex.join([*command, *words])
