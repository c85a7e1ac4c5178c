"""Which of the user's functions and methods are tools, and how each is described to the model."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAliasType, get_args, get_origin, get_type_hints

from lorafit.tasks.grpo.workers.user_code import load

NOT_TOOLS = ("reset", "get_reward")


class Unusable(Exception):
    """The user's code ran, but did not do as an environment or a tool must."""


def find_tools(names: Sequence[str], environment: Any) -> dict[str, Callable[..., Any]]:
    """The named functions, and the public methods of an environment that does not answer replies itself."""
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
    except (NameError, TypeError, ValueError):  # transformers could not describe it either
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
