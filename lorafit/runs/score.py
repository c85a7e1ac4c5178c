"""The held-out score that checkpoints, patience and a sweep's points go by. Imports no torch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from lorafit.errors import InputError
from lorafit.runs.comparison import Figure, weighted_mean
from lorafit.runs.folder import RunFolder


@dataclass(frozen=True)
class Score:
    name: str  # of the metric
    sign: int = 1  # -1 where higher is better

    @property
    def in_training(self) -> str:
        """The same metric on the training rows."""
        return self.name.removeprefix("eval_")

    def cost(self, metrics: Mapping[str, Any]) -> float | None:
        """Lower is better. None if the step has no finite score."""
        value = metrics.get(self.name)
        return self.sign * value if isinstance(value, int | float) and math.isfinite(value) else None

    def value(self, cost: float) -> float:
        return self.sign * cost


LOSS, ACCURACY, REWARD = Score("eval_loss"), Score("eval_accuracy", -1), Score("eval_reward", -1)
SCORE_OF_TASK = {"grpo": REWARD, "distill": Score("eval_teacher_kl"), "sft": LOSS, "dpo": LOSS}
SCORES = list(dict.fromkeys([*SCORE_OF_TASK.values(), ACCURACY]))


class Evaluation(BaseModel):
    """One scoring of the held-out rows."""

    metric: str  # that runs are ranked by
    metrics: dict[str, float]  # all that are finite
    rows: list[float | None] = []  # their mean is the metric; None for a row that could not be scored

    @classmethod
    def of(
        cls, metric: str, totals: Sequence[float | None], weights: Sequence[int] | None, more: Mapping[str, float]
    ) -> Self:
        """The metric is the sum of the rows' totals over the sum of their weights, as for a mean over tokens."""
        rows = list(zip(totals, weights or [1] * len(totals), strict=True))
        scored = [(total, weight) for total, weight in rows if total is not None]
        weight_sum = sum(weight for _, weight in scored)
        mean = sum(total for total, _ in scored) / weight_sum if weight_sum else math.nan
        metrics = {name: value for name, value in ({metric: mean} | dict(more)).items() if math.isfinite(value)}
        if metric not in metrics:
            return cls(metric=metric, metrics=metrics)
        # The delta method gives each row a value, so two evaluations can be paired even if their weights differ.
        scale = fmean(weight for _, weight in scored)
        values = [None if total is None else mean + (total - mean * weight) / scale for total, weight in rows]
        return cls(metric=metric, metrics=metrics, rows=values)

    @property
    def score(self) -> Score:
        return next(score for score in SCORES if score.name == self.metric)

    @property
    def value(self) -> float | None:
        return self.metrics.get(self.metric)

    @property
    def cost(self) -> float | None:
        return self.score.cost(self.metrics)

    def gain_over(self, other: "Evaluation") -> Figure | None:
        """By how much this one is better, row by row. None if they have no rows in common."""
        is_paired = self.metric == other.metric and len(self.rows) == len(other.rows)
        pairs = zip(self.rows, other.rows, strict=True) if is_paired else ()
        gains = [self.score.sign * (old - new) for new, old in pairs if new is not None and old is not None]
        return weighted_mean(gains, [1] * len(gains)) if gains else None


class Result(BaseModel):
    """result.json: which step a finished run delivered, and how that compares with its start."""

    step: int
    last_step: int
    metric: str | None = None
    start: float | None = None
    score: float | None = None
    gain: Figure | None = None

    @classmethod
    def of(cls, step: int, last_step: int, start: Evaluation | None, evaluation: Evaluation | None) -> Self:
        if evaluation is None:
            return cls(step=step, last_step=last_step)
        before, gain = (start.value, evaluation.gain_over(start)) if start else (None, None)
        return cls(
            step=step, last_step=last_step, metric=evaluation.metric, start=before, score=evaluation.value, gain=gain
        )

    @classmethod
    def read(cls, folder: RunFolder, last_step: int) -> Self | None:
        """None unless the run finished at `last_step`: one that was extended since has left its result behind."""
        if not folder.result.is_file():
            return None
        try:
            result = cls.model_validate_json(folder.result.read_bytes())
        except (OSError, ValidationError):
            raise InputError(f"{folder.result} cannot be read. Remove it, and --resume writes it again.") from None
        return result if result.last_step == last_step else None

    @property
    def verdict(self) -> str | None:
        """Whether training helped, in a sentence."""
        if self.gain is None or self.start is None or self.score is None:
            return None
        change = f"{self.metric} went from {self.start:.4f} at the start to {self.score:.4f} at step {self.step}"
        if self.gain.mean <= 0:
            return f"{change}: the run ended no better than it began."
        if self.gain.is_beyond_noise:
            return f"{change}: better, beyond noise."
        return f"{change}: that is within noise, so the run may have ended no better than it began."


@dataclass(frozen=True)
class Best:
    checkpoint: Path
    step: int
    metric: str
    value: float


def best_of(lines: Iterable[Mapping[str, Any]], score: Score, folder: RunFolder) -> Best | None:
    """By a run's metrics, so the user may since have removed the checkpoint."""
    costs = [(cost, int(line["step"])) for line in lines if (cost := score.cost(line)) is not None]
    if not costs:
        return None
    cost, step = min(costs)
    return Best(folder.checkpoint(step), step, score.name, score.value(cost))


def evaluations_without_gain(costs: Sequence[float | None]) -> int:
    """How many have followed the best. A tie is no gain."""
    finite = [cost for cost in costs if cost is not None]
    return len(costs) - (costs.index(min(finite)) + 1 if finite else 0)
