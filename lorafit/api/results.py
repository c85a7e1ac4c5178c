"""What the training functions return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorafit.api.sweep import Ranking
from lorafit.config.schema import Config
from lorafit.runs.folder import RunFolder
from lorafit.runs.metrics import read_metrics
from lorafit.runs.score import METRIC_OF_TASK, best_of


@dataclass(frozen=True)
class RunResult:
    """A finished run."""

    output: Path  # the run folder
    adapter: Path  # the folder that PEFT and vLLM load
    metrics: list[dict[str, float]] = field(repr=False)  # a dict for each step, including those before a resume
    best_checkpoint: Path | None = field(default=None, kw_only=True)  # by held-out score, if there is one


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
    lines = read_metrics(folder.metrics) if has_run else []
    best = best_of(lines, METRIC_OF_TASK[config.task], folder)
    return RunResult(folder.path, folder.adapter, lines, best_checkpoint=best.checkpoint if best else None)


def sweep_result(ranking: Ranking) -> SweepResult:
    points = {}
    for outcome in ranking.outcomes:
        config = ranking.config.model_copy(update={"output_dir": str(ranking.folder.path / outcome.name)})
        run = run_result(config, has_run=bool(outcome.metrics))
        points[outcome.name] = PointResult(
            **vars(run), name=outcome.name, settings=outcome.settings, error=outcome.error
        )
    best = points[ranking.best.name] if ranking.best else None
    return SweepResult(ranking.folder.path, list(points.values()), best, ranking.report)
