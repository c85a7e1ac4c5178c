"""The user's tools and environment, inside a worker. Each episode has a worker, and so an `Instance`, of its own."""

import asyncio
import inspect
import json
import math
import random
import reprlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lorafit.tasks.grpo.workers.user_code import event_loop, explain, load

NOT_TOOLS = ("reset", "get_reward")
LONGEST_ERROR = 1000  # characters


@dataclass(frozen=True)
class Failed:
    reason: str


@dataclass(frozen=True)
class Interface:
    tools: list[dict[str, Any]]  # their JSON schemas
    columns: frozenset[str]  # that `reset` requires
    has_reward: bool


class Unusable(Exception):
    """The user's code ran, but did not do as an environment or a tool must."""


class Instance:
    def __init__(self, tools: Sequence[str], environment: str | None) -> None:
        self.environment: Any = load(environment)() if environment else None
        named = [(name.rpartition(":")[2], load(name)) for name in tools]
        if environment and not hasattr(self.environment, "step"):
            methods = inspect.getmembers(type(self.environment), inspect.isroutine)
            public = [name for name, _ in methods if not name.startswith("_") and name not in NOT_TOOLS]
            named += [(name, getattr(self.environment, name)) for name in public]
        self.tools: dict[str, Callable[..., Any]] = dict(named)
        if len(self.tools) < len(named):
            raise Unusable(f"gives two tools the same name, among {', '.join(name for name, _ in named)}")

    def describe(self) -> Interface:
        schemas = [_schema(name, function) for name, function in self.tools.items()]
        has_step = hasattr(self.environment, "step")
        required = [p.name for p in self._reset_parameters() if p.default is p.empty and "VAR_" not in p.kind.name]
        return Interface(schemas, frozenset(required), has_step or hasattr(self.environment, "get_reward"))

    def reset(self, row: dict[str, Any]) -> str:
        if not hasattr(self.environment, "reset"):
            return ""
        parameters = self._reset_parameters()
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            row = {parameter.name: row[parameter.name] for parameter in parameters if parameter.name in row}
        return _text(_settled(self.environment.reset(**row)))

    def call(self, calls: list[dict[str, Any]]) -> list[tuple[str, bool]]:
        """Each call's output, and whether it is an error. Async calls run together."""

        async def outcome(result: Any) -> tuple[str, bool]:
            try:
                return _text(await result if inspect.isawaitable(result) else result), False
            except Exception as error:
                return _error_text(error), True

        async def together(results: list[Any]) -> list[tuple[str, bool]]:
            return await asyncio.gather(*map(outcome, results))

        results = [self._begin(call["name"], call["arguments"]) for call in calls]
        outcomes = iter(event_loop().run(together([each for each in results if not isinstance(each, Failed)])))
        return [(each.reason, True) if isinstance(each, Failed) else next(outcomes) for each in results]

    def step(self, reply: str) -> tuple[str, float | None, bool]:
        if not hasattr(self.environment, "step"):
            return "", None, True
        result = _settled(self.environment.step(reply))
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise Unusable(f"returned {reprlib.repr(result)}, not (observation, reward, done)")
        return _text(result[0]), _number(result[1]), bool(result[2])

    def get_reward(self) -> float | None:
        if not hasattr(self.environment, "get_reward"):
            return 0.0 if hasattr(self.environment, "step") else None
        return _number(_settled(self.environment.get_reward()))

    def attributes(self) -> dict[str, Any]:
        """Those that are plain data, which any process can read."""
        plain = {}
        for name in (name for name in dir(self.environment) if not name.startswith("__")):
            with suppress(AttributeError, TypeError, ValueError):  # a method, a client or a file
                text = json.dumps(getattr(self.environment, name), default=lambda array: array.tolist())
                plain[name] = json.loads(text)
        return plain

    def _begin(self, name: str, arguments: dict[str, Any]) -> Any:
        """Outside the event loop, since a plain tool may run one of its own."""
        if name not in self.tools:
            return Failed(f"Error: there is no tool {name[:100]}. The tools are {', '.join(self.tools)}.")
        try:
            return self.tools[name](**arguments)
        except Exception as error:
            return Failed(_error_text(error))

    def _reset_parameters(self) -> list[inspect.Parameter]:
        reset = getattr(self.environment, "reset", None)
        return list(inspect.signature(reset).parameters.values()) if reset else []


_instance: Instance


def preload(names: Sequence[str]) -> Failed | None:
    for name in names:
        try:
            load(name)
        except Exception as error:
            return Failed(f"{name} cannot be loaded: {explain(error)}")
    return None


def create(tools: Sequence[str], environment: str | None, seed: int) -> Failed | None:
    """Forks would otherwise all share numpy's state, and Python's would differ within a group."""

    def make() -> None:
        global _instance
        _instance = Instance(tools, environment)

    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    return _guarded(make)


def invoke(method: str, *args: Any) -> Any:
    return _guarded(lambda: getattr(_instance, method)(*args))


def _guarded[T](work: Callable[[], T]) -> T | Failed:
    try:
        return work()
    except Unusable as error:
        return Failed(str(error))
    except Exception as error:
        return Failed(f"raised {explain(error)}")


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        # transformers wants every argument described. Where none is, their names must do.
        if (doc := inspect.getdoc(function)) and "Args:" not in doc:
            summary, returns, rest = doc.partition("Returns:")
            lines = "".join(f"\n    {each}: {each}" for each in inspect.signature(function).parameters)
            getattr(function, "__func__", function).__doc__ = f"{summary}\n\nArgs:{lines}\n\n{returns}{rest}"
        schema = get_json_schema(function)
    except Exception as error:
        raise Unusable(f"has the tool {name}, which needs type hints and a docstring: {error}") from None
    return schema | {"function": schema["function"] | {"name": name}}


def _settled(result: Any) -> Any:
    async def awaited() -> Any:
        return await result

    return event_loop().run(awaited()) if inspect.isawaitable(result) else result


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return "" if value is None else str(value).encode(errors="replace").decode()  # no tokenizer takes a lone surrogate


def _error_text(error: Exception) -> str:
    return _text(f"Error: {type(error).__name__}: {error}"[:LONGEST_ERROR])


def _number(value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise Unusable(f"gave the reward {reprlib.repr(value)}, not a finite number")
    return float(value)
