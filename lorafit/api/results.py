"""What the training functions return."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorafit.config.schema import Config
from lorafit.runs.folder import RunFolder
from lorafit.tasks.sweep import Sweep


@dataclass(frozen=True)
class RunResult:
    """A finished run."""

    output: Path  # the run folder
    adapter: Path  # the folder that PEFT and vLLM load
    metrics: list[dict[str, float]] = field(repr=False)  # for each step, those before a resume too


@dataclass(frozen=True)
class PointResult(RunResult):
    """One run of a sweep. If it has an `error`, it wrote no adapter."""

    name: str
    settings: dict[str, Any]  # its value of each swept key
    error: str | None


@dataclass(frozen=True)
class SweepResult:
    """A sweep of which at least one point finished."""

    output: Path
    points: list[PointResult]  # in the order that they ran
    best: PointResult | None  # by held-out score; None without held-out rows
    report: Path | None  # None after a dry run


def run_result(config: Config, has_run: bool) -> RunResult:
    folder = RunFolder(config.output_dir)
    lines = folder.metrics.read_bytes().splitlines() if has_run else []
    return RunResult(folder.path, folder.adapter, list(map(json.loads, lines)))


def sweep_result(sweep: Sweep) -> SweepResult:
    points = {}
    for trial in sweep.trials:
        outcome, run = trial.outcome, run_result(trial.config, has_run=bool(trial.outcome.metrics))
        points[outcome.name] = PointResult(
            **vars(run), name=outcome.name, settings=outcome.settings, error=outcome.error
        )
    best = points[sweep.best.outcome.name] if sweep.best else None
    return SweepResult(sweep.folder.path, list(points.values()), best, sweep.report)
