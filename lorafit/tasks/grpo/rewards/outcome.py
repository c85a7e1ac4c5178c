"""What a reward returned, as plain data. This is read in the reward's process, which knows the reward's types."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from lorafit.tasks.grpo.workers.failure import Failure


@dataclass(frozen=True)
class Verdict:
    value: float | None  # None: the reward does not apply
    logged: dict[str, float] = field(default_factory=dict)


type Outcome = Verdict | Failure


def read_outcome(result: Any, may_abstain: bool) -> Outcome:
    """A number, or a dict with the number under `score`. None or NaN says that there is no score.

    In TRL's style the other rewards are then summed without it. Otherwise the attempt is left out.
    """
    logged = {}
    if isinstance(result, Mapping):
        if "score" not in result:
            return Failure(f"returned {reprlib.repr(result)}, which has no `score`")
        logged = {str(name): n for name, item in result.items() if name != "score" and (n := _finite(item)) is not None}
        result = result["score"]
    if result is None or math.isnan(_number(result) or 0):
        return Verdict(None, logged) if may_abstain else Failure(f"returned {result}, which is no score", "elsewhere")
    if (value := _finite(result)) is None:
        return Failure(f"returned {reprlib.repr(result)}, not a finite number")
    return Verdict(value, logged)


class MetricLog:
    """TRL's `log_metric`. What one call logs is logged for each of its samples."""

    def __init__(self) -> None:
        self.values: defaultdict[str, list[float]] = defaultdict(list)

    def __call__(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self.values[str(name)].append(float(value))

    def added_to(self, outcome: Outcome) -> Outcome:
        means = {name: fmean(values) for name, values in self.values.items()}
        return outcome if isinstance(outcome, Failure) else replace(outcome, logged=means | outcome.logged)


def log_extra(column: str, values: list[Any]) -> None:
    """TRL's `log_extra`. What a reward prints goes to the run's logs."""
    print(f"{column}: {values!r}")


def _number(value: Any) -> float | None:
    try:
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    except (TypeError, ValueError, RuntimeError, OverflowError):  # an array, a symbol, or too large
        return None


def _finite(value: Any) -> float | None:
    number = _number(value)
    return number if number is not None and math.isfinite(number) else None
