"""A reward function, whatever its form: plain or async, of one sample or of the whole batch."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lorafit.tasks.grpo.rewards import built_in
from lorafit.tasks.grpo.rewards.outcome import MetricLog, Outcome, read_outcome
from lorafit.tasks.grpo.workers.failure import Failure, failure_from
from lorafit.tasks.grpo.workers.user_code import event_loop, explain, load

type Keywords = dict[str, Any]


@dataclass(frozen=True)
class Signature:
    named: frozenset[str]
    required: frozenset[str]
    takes_any: bool  # it has `**kwargs`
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
    """Each call's outcome; a batch function has a list of them. Async calls run together."""
    results = [_attempt(_load(name), keywords) for keywords in calls]
    if any(map(inspect.isawaitable, results)):
        results = event_loop().run(_await_all(results, timeout))
    return [_outcomes(result, keywords, may_abstain) for result, keywords in zip(results, calls, strict=True)]


def timed_out(timeout: float) -> Failure:
    return Failure(f"took over grpo.reward_timeout, {timeout:g} s")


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
            return timed_out(timeout) if limit.expired() else error

    return await asyncio.gather(*map(settle, results))


def _outcomes(result: Any, keywords: Keywords, may_abstain: bool) -> Outcome | list[Outcome]:
    def read(item: Any) -> Outcome:
        if isinstance(item, built_in.UnusableReference):
            return Failure(f"cannot score the row: {item}", "elsewhere")
        if isinstance(item, Exception | Failure):
            return item if isinstance(item, Failure) else failure_from(item)
        outcome = read_outcome(item, may_abstain)
        return log.added_to(outcome) if isinstance(log := keywords.get("log_metric"), MetricLog) else outcome

    if hasattr(result, "tolist"):  # numpy and torch
        result = result.tolist()
    return list(map(read, result)) if isinstance(result, list | tuple) else read(result)
