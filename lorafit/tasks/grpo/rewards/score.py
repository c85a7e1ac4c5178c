"""What the rewards made of one attempt, as plain data: it goes into checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorafit.tasks.grpo.workers.failure import Failure


@dataclass(frozen=True)
class Score:
    reward: float | None  # the weighted sum, or None if the attempt is left out
    parts: dict[str, float]  # what is logged beside it; the names may differ from one attempt to the next
    failure: str | None = None

    @classmethod
    def of_failure(cls, failure: Failure, parts: dict[str, float], leave_out: bool) -> "Score":
        """A failure that the completion may have caused scores 0, or a model could learn to fail instead of err."""
        return cls(0.0 if failure.cause == "completion" and not leave_out else None, parts, failure.reason)


def with_failures_at_worst(scores: Sequence[Score]) -> list[Score]:
    """A round's scores, where each failure that scored 0 has the round's worst if that is lower. So has each part."""
    sound = [score for score in scores if not score.failure]
    worst = min([0.0, *(score.reward or 0.0 for score in sound)])
    worst_parts: dict[str, float] = {}
    for score in sound:
        worst_parts |= {name: min(value, worst_parts.get(name, 0.0)) for name, value in score.parts.items()}
    return [
        Score(worst, worst_parts | score.parts, score.failure) if score.failure and score.reward is not None else score
        for score in scores
    ]
