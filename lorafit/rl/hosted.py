"""The user's tools and environment, inside a worker. Each episode has a worker, and so an `Instance`, of its own."""

import asyncio
import inspect
import json
import math
import random
import reprlib
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAliasType, get_args, get_origin, get_type_hints

from lorafit.rl.failures import CallFailure, encodable, explain, failure_from, is_unavailable
from lorafit.rl.sandbox import event_loop, load

LONGEST_ERROR = 1000  # characters
NOT_TOOLS = ("reset", "get_reward")


class Unusable(Exception):
    """The user's code ran, but did not do as an environment or a tool must."""


@dataclass(frozen=True)
class Interface:
    """What the tools and the environment offer, and what they need."""

    tools: list[dict[str, Any]]  # their JSON schemas
    columns: frozenset[str]  # `reset` requires these.
    has_reward: bool


class Illustrated(str):
    """A result that has images. Its text has a mark in the place of each."""

    images: list[Any]


class Output(NamedTuple):
    """A tool's result, as the model reads it."""

    text: str
    is_error: bool = False


class Instance:
    """One episode's tools and environment, inside its worker."""

    def __init__(self, tools: Sequence[str], environment: str | None, longest_text: int | None) -> None:
        self.environment: Any = load(environment)() if environment else None
        self.tools = find_tools(tools, self.environment)
        self._has_step = answers_replies(self.environment)
        self._longest_text = longest_text
        self._restore_generators = _snapshot_of_generators()

    def describe(self) -> Interface:
        schemas = [tool_schema(name, function) for name, function in self.tools.items()]
        required = [p.name for p in self._reset_parameters() if p.default is p.empty and "VAR_" not in p.kind.name]
        return Interface(schemas, frozenset(required), self._has_step or hasattr(self.environment, "get_reward"))

    def reset(self, row: dict[str, Any]) -> str:
        if not hasattr(self.environment, "reset"):
            return ""
        parameters = self._reset_parameters()
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            row = {parameter.name: row[parameter.name] for parameter in parameters if parameter.name in row}
        self._restore_generators()  # A second try must still draw the same task as the rest of its group.
        return self._text(self._undone_if_unavailable(partial(self.environment.reset, **row)))

    def call(self, calls: list[dict[str, Any]]) -> list[Output | CallFailure | None]:
        """Return each call's output, or its service's failure. Async calls run together.

        The calls after a plain one whose service failed may depend on it, so they are not begun, and give None.
        """

        async def outcome(result: Any) -> Output | CallFailure:
            try:
                return Output(self._text(await result))
            except Exception as error:
                return _from_error(error)

        async def together(results: list[Any]) -> list[Output | CallFailure]:
            return await asyncio.gather(*map(outcome, results))

        results: list[Any] = [None] * len(calls)
        for place, call in enumerate(calls):
            results[place] = self._begin(call["name"], call["arguments"])
            if is_unavailable(results[place]):
                break
        if running := [place for place, result in enumerate(results) if inspect.isawaitable(result)]:
            undo = _snapshot(self.environment)
            outcomes = event_loop().run(together([results[place] for place in running]))
            if all(map(is_unavailable, outcomes)):
                undo()
            for place, each in zip(running, outcomes, strict=True):
                results[place] = each
        return results

    def step(self, reply: str) -> tuple[str, float | None, bool]:
        if not self._has_step:
            return "", None, True
        result = self._undone_if_unavailable(partial(self.environment.step, reply))
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise Unusable(f"returned {reprlib.repr(result)}, not (observation, reward, done)")
        return self._text(result[0]), _number(result[1]), bool(result[2])

    def get_reward(self) -> float | None:
        if not hasattr(self.environment, "get_reward"):
            return 0.0 if self._has_step else None
        return _number(self._undone_if_unavailable(self.environment.get_reward))

    def attributes(self) -> dict[str, Any]:
        """Return the environment's attributes that are plain data, which any process can read."""
        plain = {}
        for name in (name for name in dir(self.environment) if not name.startswith("__")):
            with suppress(Exception):  # It is a method, a client, a file, or a property with no value yet.
                plain[name] = _plain(getattr(self.environment, name))
        return plain

    def _begin(self, name: str, arguments: dict[str, Any]) -> Any:
        """Call a tool. This happens outside the event loop, since a plain tool may run a loop of its own."""
        if name not in self.tools:
            return Output(f"Error: there is no tool {name[:100]}. The tools are {', '.join(self.tools)}.", True)
        undo = _snapshot(self.environment)
        try:
            result = self.tools[name](**arguments)
            return result if inspect.isawaitable(result) else Output(self._text(result))
        except Exception as error:
            if is_unavailable(outcome := _from_error(error)):
                undo()
            return outcome

    def _undone_if_unavailable(self, method: Callable[[], Any]) -> Any:
        """Call the method. If its service fails, restore the environment, because the method will be called again."""
        undo = _snapshot(self.environment)
        try:
            return _settled(method())
        except Exception as error:
            if is_unavailable(failure_from(error)):
                undo()
            raise

    def _text(self, value: Any) -> str:
        parts = [_unwrapped(part) for part in (value if isinstance(value, list | tuple) else [value])]
        if any(map(_is_image, parts)):
            return self._illustrated(parts)
        if isinstance(value, dict | list):
            value = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
        return "" if value is None else encodable(str(value)[: self._longest_text])

    def _illustrated(self, parts: list[Any]) -> Illustrated:
        from lorafit.data.chat.images import MARK  # These import numpy.
        from lorafit.models.image import Image

        texts = (MARK if _is_image(part) else self._text(part).replace(MARK, "") for part in parts)
        result = Illustrated("".join(texts)[: self._longest_text])
        result.images = [Image.of(part) for part in parts if _is_image(part)]
        return result

    def _reset_parameters(self) -> list[inspect.Parameter]:
        reset = getattr(self.environment, "reset", None)
        return list(inspect.signature(reset).parameters.values()) if reset else []


def _unwrapped(part: Any) -> Any:
    """TRL's tools return parts such as {"type": "image", "image": image}."""
    return part.get(part["type"], part) if isinstance(part, dict) and part.get("type") in ("text", "image") else part


def _is_image(part: Any) -> bool:
    """Only code that has imported one of these modules can have made an image."""
    modules = filter(None, map(sys.modules.get, ("PIL.Image", "lorafit.models.image")))
    return any(isinstance(part, module.Image) for module in modules)


_instance: Instance


def preload(names: Sequence[str]) -> str | None:
    """Import the tools and the environment, and say what went wrong, if anything."""
    for name in names:
        try:
            load(name)
        except Exception as error:
            return f"{name} cannot be loaded: {explain(error)}"
    return None


def create(tools: Sequence[str], environment: str | None, seed: int, longest_text: int | None) -> CallFailure | None:
    """Make the worker's `Instance`. The generators are seeded first, so that a group's episodes draw the same task."""

    def make() -> None:
        global _instance
        _instance = Instance(tools, environment, longest_text)

    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    return _guarded(make)


def invoke(method: str, *args: Any) -> Any:
    return _guarded(lambda: getattr(_instance, method)(*args))


def _guarded[T](work: Callable[[], T]) -> T | CallFailure:
    try:
        return work()
    except Unusable as error:
        return CallFailure(encodable(str(error)))
    except Exception as error:
        return failure_from(error)


def _snapshot(environment: Any) -> Callable[[], None]:
    """Return a function that puts back the environment's attributes, and the contents of those that are containers."""
    attributes = getattr(environment, "__dict__", {})
    containers = [attributes, *(each for each in attributes.values() if isinstance(each, list | dict | set | deque))]
    saved = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in containers]

    def undo() -> None:
        for container, contents in saved:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)

    return undo


def _snapshot_of_generators() -> Callable[[], None]:
    """Return a function that puts back the state of Python's and numpy's global random generators."""
    numpy = sys.modules.get("numpy")
    state, numpy_state = random.getstate(), numpy and numpy.random.get_state()

    def restore() -> None:
        random.setstate(state)
        if numpy:
            numpy.random.set_state(numpy_state)

    return restore


def _settled(result: Any) -> Any:
    async def awaited() -> Any:
        return await result

    return event_loop().run(awaited()) if inspect.isawaitable(result) else result


def _from_error(error: Exception) -> Output | CallFailure:
    """The model reads a tool's error and may mend its call, but a service's failure says nothing about the call."""
    if is_unavailable(failure := failure_from(error)):
        return failure
    return Output(encodable(f"Error: {type(error).__name__}: {error}"[:LONGEST_ERROR]), True)


def _plain(value: Any) -> Any:
    """Return a copy that has only Python's own types. Raise for a value that has no such copy."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    for kind in (list, tuple, set, frozenset, deque):
        if isinstance(value, kind):
            return kind(map(_plain, value))
    if isinstance(value, str):
        return str.__str__(value)  # `str` would give an enum's name, not its value.
    for scalar in (bool, int, float):
        if isinstance(value, scalar):
            return scalar(value)
    return value if value is None or type(value) is bytes else _plain(value.tolist())  # numpy and torch


def _number(value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise Unusable(f"gave the reward {reprlib.repr(value)}, not a finite number")
    return float(value)


def find_tools(names: Sequence[str], environment: Any) -> dict[str, Callable[..., Any]]:
    """Return the named functions, and the public methods of an environment that does not answer replies itself."""
    named = [(name.rpartition(":")[2], load(name)) for name in names]
    if environment is not None and not answers_replies(environment):
        for name, method in inspect.getmembers(type(environment), inspect.isroutine):
            # As in TRL, a class method or a cached property is no tool.
            if callable(method) and not inspect.ismethod(method) and name[0] != "_" and name not in NOT_TOOLS:
                named.append((name, getattr(environment, name)))
    if len(dict(named)) < len(named):
        raise Unusable(f"gives two tools the same name, among {', '.join(name for name, _ in named)}")
    return dict(named)


def answers_replies(environment: Any) -> bool:
    """Whether it has lorafit's `step(reply)`. In TRL, `step` is a tool like any other method."""
    step = getattr(environment, "step", None)
    return callable(step) and not _is_written_as_tool(step)


def tool_schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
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


def _is_written_as_tool(step: Callable[..., Any]) -> bool:
    try:
        hints, parameters = get_type_hints(step), inspect.signature(step).parameters
    except (NameError, TypeError, ValueError):  # transformers could not describe it either.
        return False
    doc = inspect.getdoc(step)
    if not doc or parameters.keys() - hints.keys() or _is_triple(hints.get("return")):
        return False
    # One text and a bare summary is how anyone would write `step(reply)`, and is less than TRL asks of a tool.
    required = [hints[name] for name, each in parameters.items() if each.default is each.empty]
    return "Args:" in doc or hints.get("return", Any) is not Any or required != [str]


def _is_triple(hint: Any) -> bool:
    if isinstance(hint, TypeAliasType):
        return _is_triple(hint.__value__)
    kind, members = get_origin(hint) or hint, getattr(hint, "_fields", get_args(hint))
    return isinstance(kind, type) and issubclass(kind, tuple) and (len(members) in (0, 3) or ... in members)
