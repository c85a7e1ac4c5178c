"""What this machine must have for a run to start. It is checked before anything is downloaded, and imports no torch."""

import os
import platform
import runpy
import shutil
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from lorafit.plan.gpus import GIB, Gpu, find_driver

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
LEAST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version; any minor version runs on such a driver
CUDA_13_CAPABILITY = 75  # it dropped older cards
ON_THE_CPU = "CUDA_VISIBLE_DEVICES= before the command trains on the CPU instead."
CUDA_12_TORCH = "install the torch that is built for CUDA 12.6 (its cu126 build; see docs/install.md)"


def host_memory() -> float:
    """In GiB: the machine's, or the lower limit that a container or Slurm has put on this process."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_cgroup_limits()]) / GIB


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


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's control group and of the groups above it, in version 2 or version 1."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        name, group = "memory.limit_in_bytes" if controllers else "memory.max", Path(path.lstrip("/"))
        for file in (CGROUPS / controllers / folder / name for folder in (group, *group.parents)):
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)
