"""The held-out score that checkpoints, patience and a sweep's points go by. Imports no torch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lorafit.runs.events import Best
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
