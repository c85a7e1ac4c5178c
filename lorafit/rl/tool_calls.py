"""Reads the body of a tool call, in each model's form. What cannot be read whole raises ValueError.

No reader skips a part that it does not understand, since the tool would then run on other arguments than were meant.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lorafit.data.row import BadRow, measure, to_object

QWEN_FUNCTION = re.compile(r"\s*<function=(?P<name>[^>\n]+)>")
QWEN_FUNCTION_END = re.compile(r"\s*</function>")
# A value cannot hold the next parameter's tag: the model has then left out a closing tag.
QWEN_PARAMETER = re.compile(r"\s*<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>", re.S)
GLM_FUNCTION = re.compile(r"\s*(?P<name>[^<\s]*)")
GLM_PARAMETER = re.compile(
    r"\s*<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>", re.S
)
MISTRAL_CALL = re.compile(r"\s*(?P<name>[^\[\s]*)\s*(?:\[CALL_ID\](?P<id>[^\[]*))?\[ARGS\](?P<arguments>.*)", re.S)
HARMONY_CALL = re.compile(r"(?P<name>[^<\s]*).*?<\|message\|>(?P<arguments>.*)", re.S)

JSON_TYPES: dict[str, Any] = {
    "integer": int, "number": int | float, "boolean": bool, "null": type(None), "array": list, "object": dict
}  # fmt: skip


@dataclass(frozen=True)
class Call:
    name: Any
    arguments: Any
    id: Any = None  # the model's own, where its form has one
    is_text: bool = False  # Its form writes every value as bare text, whatever its type.


def read_json(body: str, is_closed: bool) -> Iterator[Call]:
    """Read `{"name": ..., "arguments": ...}`, or a list of them."""
    value = _loads(body)
    for each in value if isinstance(value, list) and value else [value]:
        fields = each if isinstance(each, dict) else {}
        others = fields.keys() - {"name", "id", "type"}
        if "name" in fields and others not in (set(), {"arguments"}, {"parameters"}):
            raise ValueError('its arguments should all be under "arguments"')
        yield Call(fields.get("name"), fields.get("arguments", fields.get("parameters", {})), fields.get("id"))


def read_qwen_xml(body: str, is_closed: bool) -> Iterator[Call]:
    """Read `<function=NAME><parameter=KEY>VALUE</parameter></function>`, once or more."""
    if not QWEN_FUNCTION.match(body):
        raise ValueError("it names no function")
    at, end = 0, None
    while function := QWEN_FUNCTION.match(body, at):
        arguments, at = _tagged_values(QWEN_PARAMETER, body, function.end())
        end = QWEN_FUNCTION_END.match(body, at)
        at = end.end() if end else at
        yield Call(function["name"].strip(), arguments, is_text=True)
    _require_end(body[at:], is_closed or end is not None)


def read_glm(body: str, is_closed: bool) -> Iterator[Call]:
    """Read `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`."""
    function = GLM_FUNCTION.match(body)
    assert function
    arguments, at = _tagged_values(GLM_PARAMETER, body, function.end())
    _require_end(body[at:], is_closed)
    yield Call(function["name"], arguments, is_text=True)


def read_mistral(body: str, is_closed: bool) -> Iterator[Call]:
    """Read Nemo's JSON list, Small 3.2's `NAME[CALL_ID]ID[ARGS]{...}`, or the later `NAME[ARGS]{...}`."""
    if call := MISTRAL_CALL.fullmatch(body):
        yield Call(call["name"], _loads(call["arguments"]), call["id"])
    else:
        yield from read_json(body, is_closed)


def read_harmony(body: str, is_closed: bool) -> Iterator[Call]:
    """gpt-oss's models name the function after the channel, and its template names it before."""
    if not (call := HARMONY_CALL.fullmatch(body)):
        raise ValueError("it has no arguments")
    yield Call(call["name"], _loads(call["arguments"]))


def checked(call: Call, schemas: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the call's `function`, with the types that the tool declares. `schemas` has each tool's parameters."""
    if not call.name or not isinstance(call.name, str):
        raise ValueError("it names no function")
    arguments = _loads(call.arguments) if isinstance(call.arguments, str) else call.arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    declared = schemas.get(call.name, {})
    typed = {key: _typed(key, value, _types(declared.get(key)), call.is_text) for key, value in arguments.items()}
    function = {"name": call.name, "arguments": typed}
    try:
        measure(function)  # It refuses half of a character, deep nesting, and a name that is given twice.
    except BadRow as error:
        raise ValueError(str(error).replace("the row", "it")) from None
    json.dumps(function, allow_nan=False)
    return function


def _loads(text: str) -> Any:
    return json.loads(text, object_pairs_hook=to_object)


def _tagged_values(pattern: re.Pattern[str], body: str, at: int) -> tuple[dict[str, Any], int]:
    """Return the values that follow one another from `at`, and where they end."""
    pairs = []
    while parameter := pattern.match(body, at):
        pairs.append((parameter["key"].strip(), parameter["value"]))
        at = parameter.end()
    return to_object(pairs), at


def _require_end(rest: str, is_closed: bool) -> None:
    if rest.strip():
        raise ValueError(f"it cannot be read from {rest.strip()[:60]!r} on")
    if not is_closed:
        raise ValueError("it is never closed")


def _types(schema: Any) -> list[str]:
    """Return the JSON types that a parameter takes."""
    if not isinstance(schema, dict):
        return []
    kind = schema.get("type", [])
    types = [kind] if isinstance(kind, str) else list(kind)
    types += [each for choice in schema.get("anyOf", []) for each in _types(choice)]
    return [*types, "null"] if schema.get("nullable") else types


def _typed(key: str, value: Any, types: list[str], is_text: bool) -> Any:
    """Text becomes the value that it spells, in JSON or in Python, where the parameter takes such a value."""
    wanted = [kind for kind in types if kind in JSON_TYPES]
    takes_text = len(wanted) < len(types) or not types
    if not isinstance(value, str) or not wanted or (takes_text and not is_text):
        return value
    for reading in _readings(value.strip()):
        for kind in wanted:
            if kind == "boolean" and reading in (0, 1):
                return bool(reading)
            if kind == "integer" and isinstance(reading, float) and reading.is_integer():
                return int(reading)
            if isinstance(reading, JSON_TYPES[kind]) and not isinstance(reading, bool):
                return reading
    # transformers declares any class that it does not know, such as a Path, as an object.
    is_other_class = "object" in wanted and not value.lstrip().startswith("{")
    if takes_text or is_other_class or not is_text:
        return value
    raise ValueError(f"{key} should be of type {' or '.join(wanted)}, not {value[:60]!r}")


def _readings(text: str) -> Iterator[Any]:
    for read in (_loads, _python_literal, int, lambda word: {"true": True, "false": False}[word.lower()]):
        with suppress(ValueError, TypeError, KeyError, SyntaxError, MemoryError, RecursionError):
            yield read(text)


def _python_literal(text: str) -> Any:
    """Read a Python literal as JSON data. A tuple needs its brackets, because `1, 2` and `1,000` are unclear."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        value = ast.literal_eval(text)
    if isinstance(value, tuple) and not text.startswith("("):
        raise ValueError(text)
    return json.loads(json.dumps(value))
