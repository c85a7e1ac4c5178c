"""Calls a reward function inside a worker, and turns whatever it returns into plain data.

The function may be plain or async, and may score one episode or a whole batch.
"""

import asyncio
import inspect
import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from lorafit.rl import built_in
from lorafit.rl.failures import CallFailure, encodable, explain, failure_from
from lorafit.rl.sandbox import event_loop, load

type Keywords = dict[str, Any]
type Outcome = Verdict | CallFailure

LONGEST_NOTE = 4000  # characters


@dataclass(frozen=True)
class TrainerState:
    """The part of TRL's `trainer_state` by which a reward can follow a schedule."""

    global_step: int
    max_steps: int


@dataclass(frozen=True)
class Verdict:
    """What one reward made of one episode."""

    value: float | None  # None says that the reward does not apply.
    logged: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Signature:
    named: frozenset[str]
    required: frozenset[str]
    takes_any: bool  # It has `**kwargs`.
    is_async: bool

    def select(self, keywords: Keywords) -> Keywords:
        return {name: value for name, value in keywords.items() if self.takes_any or name in self.named}


def describe(name: str) -> Signature | str:
    """Import the function, and say how to call it or why that failed."""
    try:
        function = _load(name)
        parameters = inspect.signature(function).parameters.values()
    except Exception as error:
        return f"cannot be loaded: {explain(error)}"
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return Signature(
        named=frozenset(p.name for p in named),
        required=frozenset(p.name for p in named if p.default is p.empty),
        takes_any=any(p.kind == p.VAR_KEYWORD for p in parameters),
        is_async=inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__),
    )


def call(name: str, calls: list[Keywords], timeout: float, may_abstain: bool) -> list[Outcome | list[Outcome]]:
    """Return each call's outcome, or a list of them for a batch function. Async calls run together."""
    results = [_attempt(_load(name), keywords) for keywords in calls]
    if any(map(inspect.isawaitable, results)):
        results = event_loop().run(_await_all(results, timeout))
    return [_outcomes(result, keywords, may_abstain) for result, keywords in zip(results, calls, strict=True)]


def timed_out(timeout: float) -> CallFailure:
    return CallFailure(f"took over grpo.reward_timeout, {timeout:g} s")


def read_outcome(result: Any, may_abstain: bool) -> Outcome:
    """Read a number, or a dict with the number under `score`. None or NaN says that there is no score.

    In TRL's style the other rewards are then summed without it. Otherwise the episode is left out.
    """
    logged, notes = {}, {}
    if isinstance(result, Mapping):
        if "score" not in result:
            return CallFailure(f"returned {reprlib.repr(result)}, which has no `score`")
        logged = {str(name): n for name, item in result.items() if name != "score" and (n := _finite(item)) is not None}
        notes = {str(name): encodable(item[:LONGEST_NOTE]) for name, item in result.items() if isinstance(item, str)}
        result = result["score"]
    if result is None or math.isnan(_number(result) or 0):
        no_score = CallFailure(f"returned {result}, which is no score", "elsewhere")
        return Verdict(None, logged, notes) if may_abstain else no_score
    if (value := _finite(result)) is None:
        return CallFailure(f"returned {reprlib.repr(result)}, not a finite number")
    return Verdict(value, logged, notes)


class MetricLog:
    """TRL's `log_metric`. What one call logs is logged for each of its samples."""

    def __init__(self) -> None:
        self.values: defaultdict[str, list[float]] = defaultdict(list)

    def __call__(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self.values[str(name)].append(float(value))

    def added_to(self, outcome: Outcome) -> Outcome:
        means = {name: fmean(values) for name, values in self.values.items()}
        return outcome if isinstance(outcome, CallFailure) else replace(outcome, logged=means | outcome.logged)


def log_extra(column: str, values: list[Any]) -> None:
    """TRL's `log_extra`. What a reward prints goes to the run's logs."""
    print(f"{column}: {values!r}")


def _number(value: Any) -> float | None:
    try:
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    except (TypeError, ValueError, RuntimeError, OverflowError):  # It is an array or a symbol, or is too large.
        return None


def _finite(value: Any) -> float | None:
    number = _number(value)
    return number if number is not None and math.isfinite(number) else None


def _load(name: str) -> Callable[..., Any]:
    if name == "judge":
        from lorafit.rl.judge import judge  # imports httpx

        return judge
    return load(name) if ":" in name else getattr(built_in, name)


def _attempt(function: Callable[..., Any], keywords: Keywords) -> Any:
    try:
        return function(**keywords)
    except Exception as error:
        return error


async def _await_all(results: list[Any], timeout: float) -> list[Any]:
    async def settle(result: Any) -> Any:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await result if inspect.isawaitable(result) else result
        except Exception as error:
            return timed_out(timeout) if limit.expired() else error

    return await asyncio.gather(*map(settle, results))


def _outcomes(result: Any, keywords: Keywords, may_abstain: bool) -> Outcome | list[Outcome]:
    def read(item: Any) -> Outcome:
        if isinstance(item, built_in.UnusableReference):
            return CallFailure(f"cannot score the row: {item}", "elsewhere")
        if isinstance(item, Exception | CallFailure):
            return item if isinstance(item, CallFailure) else failure_from(item)
        outcome = read_outcome(item, may_abstain)
        return log.added_to(outcome) if isinstance(log := keywords.get("log_metric"), MetricLog) else outcome

    if hasattr(result, "tolist"):  # It is a numpy array or a torch tensor.
        result = result.tolist()
    return list(map(read, result)) if isinstance(result, list | tuple) else read(result)
