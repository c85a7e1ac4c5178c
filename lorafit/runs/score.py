"""Held-out scores, which decide the best checkpoint, early stopping and a sweep's best point. Imports no torch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from lorafit.config.schema import Config
from lorafit.errors import InputError
from lorafit.runs.folder import RunFolder


@dataclass(frozen=True)
class Metric:
    name: str
    sign: int = 1  # -1 where higher is better

    @property
    def in_training(self) -> str:
        """The name of the same metric on the training rows."""
        return self.name.removeprefix("eval_")

    def cost(self, metrics: Mapping[str, Any]) -> float | None:
        """A lower cost is better. It is None if the step has no finite score."""
        value = metrics.get(self.name)
        return self.sign * value if isinstance(value, int | float) and math.isfinite(value) else None


LOSS, ACCURACY, REWARD = Metric("eval_loss"), Metric("eval_accuracy", -1), Metric("eval_reward", -1)
METRIC_OF_TASK = {"grpo": REWARD, "distill": Metric("eval_teacher_kl"), "sft": LOSS, "dpo": LOSS, "kto": LOSS}
METRICS = list(dict.fromkeys([*METRIC_OF_TASK.values(), ACCURACY]))
NOISE = 0.05  # the chance with which luck alone may pass for a difference


def ranking_metric(config: Config) -> Metric:
    """The held-out score that chooses a run's best checkpoint and ends it early."""
    return REWARD if config.grades_answers else METRIC_OF_TASK[config.task]


@dataclass(frozen=True)
class Scores:
    """A policy's figures on the held-out rows.

    Under each name, `values` has a number for each row, or None for a row that could not be scored. The figure is
    their mean. If the name also has `weights`, such as each row's tokens, the figure is the values' sum over the
    weights' sum. `metrics` are single numbers that are only logged.
    """

    values: Mapping[str, Sequence[float | None]]
    weights: Mapping[str, Sequence[int]] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)

    def mean(self, name: str) -> float:
        scored = [(value, weight) for value, weight in self._weighted(name) if value is not None]
        weights = sum(weight for _, weight in scored)
        return float(sum(value for value, _ in scored)) / weights if weights else math.nan

    def by_row(self, name: str) -> list[float | None]:
        """Unweighted values with the figure's mean and standard error, by the delta method.

        In this form two policies can be paired row by row, even if their replies differ in length.
        """
        if name not in self.weights:
            return [None if value is None else float(value) for value in self.values[name]]
        rows, mean = self._weighted(name), self.mean(name)
        scale = fmean([weight for value, weight in rows if value is not None] or [1])
        return [None if value is None else mean + (float(value) - mean * weight) / scale for value, weight in rows]

    def __or__(self, other: "Scores") -> "Scores":
        return Scores(
            {**self.values, **other.values}, {**self.weights, **other.weights}, {**self.metrics, **other.metrics}
        )

    def logged(self) -> dict[str, float]:
        means = {name: self.mean(name) for name in self.values}
        return {f"eval_{name}": value for name, value in {**means, **self.metrics, **means}.items()}

    def _weighted(self, name: str) -> list[tuple[float | None, int]]:
        values = self.values[name]
        return list(zip(values, self.weights.get(name, [1] * len(values)), strict=True))


class Figure(BaseModel):
    mean: float
    standard_error: float | None  # None with a single row
    p_value: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        """The error is taken over rows and not over tokens, because the tokens of one row are not independent."""
        count, mean = len(values), math.fsum(values) / len(values)
        squares = math.fsum((value - mean) ** 2 for value in values)
        return cls(mean=mean, standard_error=math.sqrt(squares / (count - 1) / count) if count > 1 else None)

    @classmethod
    def of_changes(cls, changes: Sequence[float]) -> Self:
        """If rows only flip between right and wrong, add McNemar's exact test: few flips give too small an error."""
        figure, moved = cls.of(changes), [change for change in changes if change]
        if len({round(abs(change), 9) for change in moved}) == 1:
            count, fewer = len(moved), min(sum(each > 0 for each in moved), sum(each < 0 for each in moved))
            logs = (math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1) for k in range(fewer + 1))
            figure.p_value = min(2 * math.fsum(math.exp(each - count * math.log(2)) for each in logs), 1.0)
        return figure

    @property
    def is_far(self) -> bool:
        """Whether the mean is more than two standard errors from zero."""
        return self.standard_error is not None and abs(self.mean) > 2 * self.standard_error

    @property
    def is_beyond_noise(self) -> bool:
        return self.is_far and (self.p_value is None or self.p_value < NOISE)


class Evaluation(BaseModel):
    """One scoring of the held-out rows, as a checkpoint stores it."""

    metric: str  # the one that runs are ranked by
    metrics: dict[str, float]  # only those that are finite
    rows: list[float | None] = []  # their mean is the metric; None for a row that could not be scored

    @classmethod
    def of(cls, metric: str, scores: Scores) -> Self:
        metrics = {name: value for name, value in scores.logged().items() if math.isfinite(value)}
        rows = scores.by_row(metric.removeprefix("eval_")) if metric in metrics else []
        return cls(metric=metric, metrics=metrics, rows=rows)

    @property
    def value(self) -> float | None:
        return self.metrics.get(self.metric)

    @property
    def cost(self) -> float | None:
        return self._ranking.cost(self.metrics)

    @property
    def _ranking(self) -> Metric:
        return next(metric for metric in METRICS if metric.name == self.metric)

    def gain_over(self, other: "Evaluation") -> Figure | None:
        """By how much this one is better, row by row. It is None if the two have no rows in common."""
        is_paired = self.metric == other.metric and len(self.rows) == len(other.rows)
        pairs = zip(self.rows, other.rows, strict=True) if is_paired else ()
        gains = [self._ranking.sign * (old - new) for new, old in pairs if new is not None and old is not None]
        return Figure.of_changes(gains) if gains else None


class Result(BaseModel):
    """result.json: which step a finished run delivered, and how that compares with its start."""

    step: int
    last_step: int
    metric: str | None = None
    start: float | None = None
    score: float | None = None
    gain: Figure | None = None
    start_metrics: dict[str, float] = {}  # every held-out score before step 1
    right: tuple[int, int, int] | None = None  # where a reward is 0 or 1: the rows right at the start, now, and in all

    @classmethod
    def of(cls, step: int, last_step: int, start: Evaluation | None, evaluation: Evaluation | None) -> Self:
        if evaluation is None:
            return cls(step=step, last_step=last_step)
        result = cls(step=step, last_step=last_step, metric=evaluation.metric, score=evaluation.value)
        if start and start.metric == evaluation.metric:  # a resume may have added or removed eval.reward
            result.start, result.gain, result.start_metrics = start.value, evaluation.gain_over(start), start.metrics
            if result.gain and result.metric == REWARD.name and {*start.rows, *evaluation.rows} <= {0, 1}:
                result.right = start.rows.count(1), evaluation.rows.count(1), len(evaluation.rows)
        return result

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
        if self.gain.is_beyond_noise and self.gain.mean < 0:
            words = "worse, beyond noise. The run ended no better than it began"
        elif self.gain.mean <= 0:
            words = "the run ended no better than it began"
        elif self.gain.is_beyond_noise:
            words = "better, beyond noise"
        else:
            words = "that is within noise, so the run may have ended no better than it began"
        if self.right is None:
            return f"{change}: {words}."
        before, after, rows = self.right
        accuracy = f"{before} of {rows} ({before / rows:.0%}) before, {after} of {rows} ({after / rows:.0%}) after"
        return f"{change}: {words}. Held-out accuracy: {accuracy}."


@dataclass(frozen=True)
class Best:
    checkpoint: Path
    step: int
    metric: str
    value: float


def best_of(lines: Iterable[Mapping[str, Any]], score: Metric, folder: RunFolder) -> Best | None:
    """It goes by a run's metrics, so the user may since have removed the checkpoint."""
    costs = [(cost, int(line["step"])) for line in lines if (cost := score.cost(line)) is not None]
    if not costs:
        return None
    cost, step = min(costs)
    return Best(folder.checkpoint(step), step, score.name, score.sign * cost)


def evaluations_without_gain(costs: Sequence[float | None]) -> int:
    """How many evaluations have followed the best one. A tie is no gain."""
    finite = [cost for cost in costs if cost is not None]
    return len(costs) - (costs.index(min(finite)) + 1 if finite else 0)
