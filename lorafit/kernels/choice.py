"""Which kernel does each operation, by compute capability, dtype and shape. Imports no torch, so the plan reads it too.

Before step 1, `check.py` holds the chosen kernels to plain references, and rejects one that fails or disagrees.
"""

import math
from collections.abc import Callable, Container
from functools import cache
from importlib.metadata import distributions
from typing import TYPE_CHECKING, NamedTuple

from packaging.version import Version

if TYPE_CHECKING:
    import torch

CPU = 0  # in place of a compute capability, which is 80 for sm_80
AMPERE, ADA, HOPPER = 80, 89, 90  # Ampere is the first with bf16, and Ada with FP8
PLAIN = "plain"  # ordinary torch operations, which run anywhere
BF16, ANY_DTYPE = ("bfloat16",), ("bfloat16", "float32")

RANK_MULTIPLE = 8  # the tensor cores need rows of a multiple of 16 bytes
SPARE_MULTIPLE = 64  # of a weight's spare rows or columns: they are fastest on rows of a multiple of 128 bytes
DELTA_CHUNK = 64  # tokens that the delta rule takes at once
CHUNK_TOKENS = {"cuda": 1024, "cpu": 256}  # whose logits exist at once


def padded_rank(rank: int, in_spare: bool) -> int:
    """Pad the rank of stacked A's as the kernels want it. `in_spare` says that it lies in a GPU weight's spare part."""
    return rank + -rank % (SPARE_MULTIPLE if in_spare else RANK_MULTIPLE)


def spare_rank(rows: int, columns: int, rank: int) -> int:
    """Count the spare rows or columns of a plain weight whose stacked A's have this rank. A square one has none."""
    return 0 if rows == columns else padded_rank(rank, in_spare=True)


def fuses_mlp(kernel: str, *, quantized: bool, biased: bool, dora: bool, dropout: float) -> bool:
    """Say whether `gated_mlp` can take an adapted linear layer. `kernel` is the table's choice for its rank."""
    return kernel != PLAIN and not (quantized or biased or dora or dropout)


def key_copies(key_heads: int, ranks: int) -> int:
    """Count the copies of each key head that give every context rank whole ones."""
    return ranks // math.gcd(ranks, key_heads)


def most_call_keys(tokens: int) -> int:
    """Bound the keys in one flash call, with the copies of shared prefixes. A long pack has room only for its own."""
    return max(tokens, min(max(2 * tokens, 8192), 65536))


def _since(capability: int) -> range:
    return range(capability, 1000)


@cache
def installed_version(package: str) -> Version | None:
    return next((Version(each.version) for each in distributions(name=package)), None)


def fla_refuses(capability: int) -> bool:
    """Some Tritons get fla's backward pass wrong on Hopper, so fla raises there unless it can use TileLang."""
    triton = installed_version("triton")
    is_faulty = triton is not None and Version("3.4") <= triton < Version("3.7.1")
    return capability == HOPPER and is_faulty and not installed_version("tilelang")


def _has_fla(capability: int) -> bool:
    return installed_version("fla-core") is not None and not fla_refuses(capability)


class Kernel(NamedTuple):
    name: str
    capabilities: Container[int]
    dtypes: tuple[str, ...] = ANY_DTYPE
    multiple: int = 1  # of the size: attention's heads, or a product's sides
    largest: int | None = None
    is_installed: Callable[[int], bool] | None = None  # whether its packages serve this capability


# The best comes first, and PLAIN follows each list.
KERNELS = {
    "attention": (
        Kernel("cudnn", _since(HOPPER), BF16, multiple=8, largest=128),
        Kernel("flash", _since(AMPERE), BF16, multiple=8, largest=256),
        Kernel("efficient", _since(50), multiple=8),
        Kernel("cpu_flash", (CPU,)),
    ),
    "delta_rule": (Kernel("fla", _since(AMPERE), BF16, largest=256, is_installed=_has_fla),),
    "mxfp4": (Kernel("triton", _since(AMPERE)),),
    "lora": (Kernel("widened", _since(CPU)),),
    "mlp": (Kernel("triton", _since(AMPERE), BF16, largest=64),),  # by the rank of the stacked A's
    "grouped": (Kernel("cutlass", (90, 100, 103), BF16, multiple=8), Kernel("triton", _since(AMPERE))),
    # CUTLASS's tiles are too wide for an adapter, and on sm_100 it leaves an idle expert's gradient unwritten.
    "grouped_lora": (Kernel("triton", _since(AMPERE)),),
    "fp8": (Kernel("scaled_mm", _since(ADA), BF16, multiple=16),),
    "logprobs": (Kernel("compiled", _since(CPU)),),
}

rejected: set[tuple[str, str]] = set()  # (operation, kernel), in this process


def candidates(operation: str, capability: int, dtype: str, size: int = 0) -> list[str]:
    """List the kernels that may do this operation, best first."""
    return [
        kernel.name
        for kernel in KERNELS[operation]
        if capability in kernel.capabilities
        and dtype in kernel.dtypes
        and size % kernel.multiple == 0
        and size <= (kernel.largest or size)
        and (kernel.is_installed is None or kernel.is_installed(capability))
        and (operation, kernel.name) not in rejected
    ] + [PLAIN]


def usable(operation: str, device: "torch.device", dtype: "torch.dtype", size: int = 0) -> list[str]:
    """List the `candidates` for a torch device and dtype."""
    return candidates(operation, capability_of(device), str(dtype).removeprefix("torch."), size)


@cache
def capability_of(device: "torch.device") -> int:
    import torch

    if device.type != "cuda":
        return CPU
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
