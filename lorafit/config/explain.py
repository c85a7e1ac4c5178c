"""pydantic's errors, reworded to name the key and the fix."""

import difflib
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from lorafit.config.foreign_keys import replacement
from lorafit.config.schema import Config
from lorafit.config.section import Section

type Place = tuple[Any, ...]  # keys and list positions, from the top of the recipe

FLAGS = {"model.path": "--model", "data.train": "--data"}
EXPECTED = {
    "model_type": "a section of `key: value` lines",
    "dict_type": "a section of `key: value` lines",
    "list_type": "a list, such as [a, b]",
    "tuple_type": "a list, such as [a, b]",
    "string_type": "text (put it in quotes)",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
}


def dotted(place: Place) -> str:
    return "".join(f"[{part}]" if type(part) is int else f".{part}" for part in place).removeprefix(".")


def explain(error: ValidationError, tree: dict[str, Any], root: type[Section] = Config) -> dict[Place, list[str]]:
    """Word the problems, by their place in the recipe."""
    by_place: dict[Place, list[ErrorDetails]] = {}
    for details in error.errors():
        by_place.setdefault(_place(details, tree), []).append(details)
    # A union fails once for each of its forms; the form that got furthest is the one that the user meant.
    outer = {place[:length] for place in by_place for length in range(len(place))}
    return {place: list(_reword(place, errors, root)) for place, errors in by_place.items() if place not in outer}


def _place(details: ErrorDetails, tree: Any) -> Place:
    """pydantic's location, less the names of union members."""
    place = []
    for part in details["loc"]:
        in_list = isinstance(tree, list) and isinstance(part, int) and part < len(tree)
        if in_list or (isinstance(tree, dict) and part in tree):
            place.append(part)
            tree = tree[part]
    return (*place, details["loc"][-1]) if details["type"] == "missing" else tuple(place)


def _reword(place: Place, errors: list[ErrorDetails], root: type[Section]) -> Iterator[str]:
    key, value = dotted(place), errors[0]["input"]
    by_type = {details["type"]: details for details in errors}
    if by_type.keys() & {"extra_forbidden", "invalid_key"}:
        yield from _unknown(key, value, list(known_keys(root)))
    elif "missing" in by_type:
        yield f"{key}: is required; set it in the recipe" + (f" or with {FLAGS[key]}" if key in FLAGS else "")
    elif "value_error" in by_type:
        message = by_type["value_error"]["msg"].removeprefix("Value error, ")
        yield message if message.startswith(key) else f"{key}: {message}"
    elif "dict_type" in by_type and len(by_type) == 1:  # such a value may hold a secret, so it is not shown
        yield f"{key}: should be {EXPECTED['dict_type']}"
    else:
        expected = " or ".join(dict.fromkeys(map(_expected, errors)))
        words = re.findall(r"'([^']+)'", expected)
        got = "empty" if value is None else reprlib.repr(str(value) if isinstance(value, str) else value)
        yield f"{key}: should be {expected}, not {got}{_suggest(value, words) if isinstance(value, str) else ''}"


def _expected(details: ErrorDetails) -> str:
    if details["type"] in ("too_short", "too_long"):
        return "a list of " + details["msg"].partition("should have ")[2].partition(" after")[0]
    return EXPECTED.get(details["type"]) or details["msg"].removeprefix("Input should be ")


def _suggest(word: str, choices: Sequence[str]) -> str:
    if word.lower() == "none" and "none" not in choices:
        return "; for no value, write null"
    nearest = difflib.get_close_matches(word.lower()[:100], choices, n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def _unknown(key: str, value: Any, keys: list[str]) -> Iterator[str]:
    if key in keys:
        section, _, name = key.partition(".")
        yield f"{key}: a recipe nests its keys; write `{name}:`, indented, under `{section}:`"
        return
    if foreign := [f"{leaf}: {advice}" for leaf in _leaves(key, value) if (advice := replacement(leaf))]:
        yield from foreign
        return
    section, _, name = key.rpartition(".")
    elsewhere = [known for known in keys if known.rpartition(".")[2] == name.lower() and key.lower() not in keys]
    siblings = {known.rpartition(".")[2]: known for known in keys if known.rpartition(".")[0] == section}
    nearest = elsewhere or [siblings[near] for near in difflib.get_close_matches(name.lower()[:100], siblings, n=1)]
    if nearest:
        yield f"{key}: unknown key; did you mean {' or '.join(nearest)}?"
    else:
        yield f"{key}: unknown key" + (f"; the keys here are {', '.join(siblings)}" if siblings else "")


def _leaves(key: str, value: Any) -> list[str]:
    if not (isinstance(value, dict) and value):
        return [key]
    return [leaf for name, item in value.items() for leaf in _leaves(f"{key}.{name}", item)]


def known_keys(section: type[Section] = Config, prefix: str = "") -> Iterable[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from known_keys(field.annotation, f"{prefix}{name}.")
