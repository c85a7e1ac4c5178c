"""What a run tells its display, besides what it logs."""

from dataclasses import dataclass
from pathlib import Path

from lorafit.runs.score import Best, Result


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
class Finished:
    adapter: Path
    result: Result
    best: Best | None  # None without a held-out score
    rank: int  # the rank that a server must allow
    only_merged: str | None  # why vLLM cannot load it as it is
    for_vllm: bool  # false if its experts are in a layout that only PEFT reads
    has_tables: bool = False  # whether it changes the embedding or the LM head


type Event = Started | Stepped | Stopped | Finished
