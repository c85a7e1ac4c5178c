"""The GPUs that a job started here would see, and the cards that can be planned for by name."""

import ctypes
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from lorafit.errors import InputError

GIB = 2**30
NODE_GPUS = 8  # a node is taken to have this many, unless the job says otherwise
PCIE_LINK = 32  # GB/s
NO_DEVICE = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE, which a machine without GPUs gives
COMPUTE_CAPABILITY = (75, 76)  # the driver's CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
# What a driver or a cloud writes around a card's own name, as in "NVIDIA A100-SXM4-80GB".
FILLER = re.compile(r"NVIDIA|TESLA|GEFORCE|RTX|SXM\d?\b|HBM\dE?|\b80 ?GB?\b|[\W_]")


@dataclass(frozen=True)
class Rates:
    """The maker's peak figures, without sparsity."""

    bf16: float  # TFLOP/s; FP8 is twice this
    fp32: float
    memory: float  # GB/s
    link: float  # GB/s in one direction, to another GPU of the node


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    capability: int | None = None  # 90 for sm_90; None where only a size was stated
    rates: Rates | None = None  # None for a card outside CARDS


@dataclass(frozen=True)
class Driver:
    library: ctypes.CDLL
    cuda: tuple[int, int]  # the latest CUDA version that it supports
    error: str | None  # why it did not start


# Memory is what CUDA reports, which is less than the size that a card is sold as.
CARDS = (
    Gpu("T4", 14.5, 75, Rates(bf16=0, fp32=8.1, memory=320, link=16)),
    Gpu("L4", 21.9, 89, Rates(bf16=121, fp32=30, memory=300, link=32)),
    Gpu("A10G", 21.9, 86, Rates(bf16=70, fp32=31, memory=600, link=32)),
    Gpu("RTX4090", 23.5, 89, Rates(bf16=165, fp32=83, memory=1008, link=32)),
    Gpu("L40S", 44.3, 89, Rates(bf16=362, fp32=92, memory=864, link=32)),
    Gpu("A100-40GB", 39.3, 80, Rates(bf16=312, fp32=19.5, memory=1555, link=300)),
    Gpu("A100", 79.1, 80, Rates(bf16=312, fp32=19.5, memory=2039, link=300)),
    Gpu("H100", 79.1, 90, Rates(bf16=989, fp32=67, memory=3350, link=450)),
    Gpu("H200", 139.7, 90, Rates(bf16=989, fp32=67, memory=4800, link=450)),
    Gpu("B200", 178.3, 100, Rates(bf16=2250, fp32=75, memory=7700, link=900)),
)
CARD_NAMES = ", ".join(card.name for card in CARDS)
TYPICAL_CARD = next(card for card in CARDS if card.name == "H100")  # supplies what is not known of another


def find_card(name: str) -> Gpu | None:
    """Look a card up by our name or the driver's. A variant with other rates, such as a MIG slice, is not found."""
    return next((card for card in CARDS if FILLER.sub("", card.name) == FILLER.sub("", name.upper())), None)


def stated_gpu(name: str | None, memory_gib: float | None) -> Gpu | None:
    """The GPU of `--gpu` and `--gpu-memory`, or None without either. A stated size replaces the card's own."""
    if memory_gib is not None and not 0 < memory_gib < float("inf"):
        raise InputError("--gpu-memory: give each GPU's memory in GiB, such as 80")
    if name is None:
        return None if memory_gib is None else Gpu("GPU", memory_gib)
    if (card := find_card(name)) is None:
        raise InputError(
            f"--gpu: {name!r} is not one of {CARD_NAMES}. For another card, name the nearest and give its size with "
            "--gpu-memory. The number of GPUs goes in --nproc."
        )
    return replace(card, memory_gib=memory_gib or card.memory_gib)


@cache
def find_driver() -> Driver | None:
    """The CUDA driver, or None on a machine that has no GPU or shows none to this process."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if (status := library.cuInit(0)) in NO_DEVICE:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return Driver(library, divmod(version.value // 10, 100), f"CUDA error {status}" if status else None)


@cache
def find_gpus() -> list[Gpu]:
    """Ask the CUDA driver, as torch does, so CUDA_VISIBLE_DEVICES and MIG hold. It takes no memory on a GPU."""
    driver, count = find_driver(), ctypes.c_int()
    if driver is None or driver.error or driver.library.cuDeviceGetCount(ctypes.byref(count)):
        return []
    return [_describe(driver.library, index) for index in range(count.value)]


def _describe(driver: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    memory, name = ctypes.c_size_t(), ctypes.create_string_buffer(256)
    status = (
        driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_CAPABILITY[0], device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), COMPUTE_CAPABILITY[1], device)
    )
    if status:
        raise OSError(f"The CUDA driver could not describe GPU {index}: error {status}.")
    card = find_card(name.value.decode())
    return Gpu(name.value.decode(), memory.value / GIB, 10 * major.value + minor.value, card.rates if card else None)


def nproc_problems(nproc: int | None) -> Iterator[str]:
    if nproc and 0 < (gpus := len(find_gpus())) < nproc:
        yield f"--nproc: each rank needs a GPU, and this node shows {gpus}; use at most that"


def ranks_on_a_node(ranks: int, node_gpus: int = NODE_GPUS) -> int:
    """How many ranks each node gets, on as few equal nodes as will hold them."""
    return max(count for count in range(1, node_gpus + 1) if ranks % count == 0)


def launch_flags(ranks: int, node_gpus: int = NODE_GPUS) -> str:
    nproc = ranks_on_a_node(ranks, node_gpus)
    return f"--nproc {nproc}" + f" --nnodes {ranks // nproc}" * (nproc < ranks)
