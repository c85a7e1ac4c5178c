"""A reward function, whatever its form: plain or async, of one sample or of the whole batch."""

import asyncio
import inspect
import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lorafit.tasks.grpo.rewards import built_in
from lorafit.tasks.grpo.workers.user_code import event_loop, explain, load

type Keywords = dict[str, Any]
type Outcome = float | str  # the reward, or why there is none


@dataclass(frozen=True)
class Signature:
    required: frozenset[str]
    accepted: frozenset[str] | None  # None takes any keyword
    is_async: bool
    is_batch: bool  # it has a parameter `completions`

    def select(self, keywords: Keywords) -> Keywords:
        return {name: value for name, value in keywords.items() if self.accepted is None or name in self.accepted}


def describe(name: str) -> Signature | str:
    """Import the function, and say how to call it or why that failed."""
    try:
        function = _load(name)
        parameters = inspect.signature(function).parameters.values()
    except Exception as error:
        return f"cannot be loaded: {explain(error)}"
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = frozenset(p.name for p in named)
    return Signature(
        required=frozenset(p.name for p in named if p.default is p.empty),
        accepted=None if any(p.kind == p.VAR_KEYWORD for p in parameters) else names,
        is_async=inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__),
        is_batch="completions" in names,
    )


def call(name: str, calls: list[Keywords], timeout: float) -> list[Outcome | list[Outcome]]:
    """Each call's outcome; a batch function has a list of them. Async calls run together."""
    results = [_attempt(_load(name), keywords) for keywords in calls]
    if any(map(inspect.isawaitable, results)):
        results = event_loop().run(_await_all(results, timeout))
    return [_outcomes(result) for result in results]


def timed_out(timeout: float) -> str:
    return f"took over grpo.reward_timeout, {timeout:g} s"


def _load(name: str) -> Callable[..., Any]:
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
            return TimeoutError(timed_out(timeout)) if limit.expired() else error

    return await asyncio.gather(*map(settle, results))


def _outcomes(result: Any) -> Outcome | list[Outcome]:
    if hasattr(result, "tolist"):  # numpy and torch
        result = result.tolist()
    return [_outcome(item) for item in result] if isinstance(result, list | tuple) else _outcome(result)


def _outcome(result: Any) -> Outcome:
    if isinstance(result, Exception):
        return f"raised {explain(result)}"
    if hasattr(result, "__float__") and math.isfinite(result):
        return float(result)
    return f"returned {reprlib.repr(result)}, not a finite number"
