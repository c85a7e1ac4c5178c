"""What a run folder says about its run, which may still be going."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorafit.config.changes import shareable
from lorafit.errors import InputError
from lorafit.runs.folder import RunFolder
from lorafit.runs.score import LOSS, METRIC_OF_TASK, REWARD, Best, Metric, Result, best_of

type Curve = list[tuple[float, float]]  # step and value

SHOWN_ROLLOUTS = 5


@dataclass(frozen=True)
class RunRecord:
    name: str
    curves: dict[str, Curve]
    config: dict[str, str]  # dotted keys, and values as JSON
    best: list[dict[str, Any]]
    worst: list[dict[str, Any]]
    best_step: Best | None
    result: Result | None  # None until it has finished

    @property
    def steps(self) -> float:
        return max((curve[-1][0] for curve in self.curves.values()), default=0)

    @property
    def seconds_by_phase(self) -> dict[str, float]:
        totals = {
            name.removesuffix("_s"): sum(value for _, value in curve)
            for name, curve in self.curves.items()
            if name.endswith("_s") and not name.endswith("_per_s")
        }
        step = totals.pop("step", 0.0)  # it includes every phase but evaluation
        named = sum(seconds for phase, seconds in totals.items() if phase != "eval")
        rest = {"other" if "train" in totals else "train": step - named}
        return {phase: seconds for phase, seconds in (rest | totals).items() if seconds > 0}


def read_run(path: Path, name: str) -> RunRecord:
    folder = RunFolder(path)
    if not folder.metrics.is_file():
        raise InputError(f"{path} has no {folder.metrics.name}; name the output folder of a run that has taken a step")
    curves: dict[str, Curve] = defaultdict(list)
    for line in (lines := list(_lines(folder.metrics))):
        for metric, value in line.items():
            if metric != "step" and _is_number(value):
                curves[metric].append((line["step"], value))
    settings = shareable(folder.settings())
    config = {key: json.dumps(value, ensure_ascii=False) for key, value in settings.items()}
    score = METRIC_OF_TASK.get(str(settings.get("task")), REWARD if "reward" in curves else LOSS)
    result = Result.read(folder, lines[-1]["step"]) if lines else None
    if result and result.metric and result.start is not None:
        curves[result.metric].insert(0, (0, result.start))
    extremes = _extremes(folder.rollouts, score)
    return RunRecord(name, dict(curves), config, *extremes, best_of(lines, score, folder), result)


def _extremes(folder: Path, score: Metric) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Find the best and the worst rollouts. Among equal scores, later steps say more about the adapter."""
    best: list[dict[str, Any]] = []
    worst: list[dict[str, Any]] = []
    name, sign = score.in_training, score.sign
    for file in sorted(folder.glob("*.jsonl")):
        scored = [row for row in _lines(file) if _is_number(row.get(name))]
        best = sorted(best + scored, key=lambda row: (sign * row[name], -row["step"]))[:SHOWN_ROLLOUTS]
        worst = sorted(worst + scored, key=lambda row: (-sign * row[name], -row["step"]))[:SHOWN_ROLLOUTS]
    return best, worst


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line) if line.strip() else None
            except ValueError as error:
                if not line.endswith(b"\n"):  # the run is writing it now
                    return
                raise InputError(f"{path}, line {number}: is not JSON: {error}") from None
            if isinstance(row, dict) and _is_number(row.get("step")):
                yield row
            elif line.strip():
                raise InputError(f"{path}, line {number}: has no step")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
