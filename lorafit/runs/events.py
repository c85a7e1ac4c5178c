"""What a run tells its display, besides what it logs."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Started:
    step: int  # steps already taken
    steps: int


@dataclass(frozen=True)
class Stepped:
    metrics: dict[str, float]


@dataclass(frozen=True)
class Stopped:
    checkpoint: Path


@dataclass(frozen=True)
class Best:
    checkpoint: Path
    step: int
    metric: str
    value: float


@dataclass(frozen=True)
class Finished:
    adapter: Path
    rank: int  # that a server must allow
    dora: bool
    for_vllm: bool = True  # or its experts are in a layout that only PEFT reads
    step: int = 0  # that the adapter is of
    best: Best | None = None  # None without a held-out score


type Event = Started | Stepped | Stopped | Finished
