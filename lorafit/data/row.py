"""A row as it was read, and the limits on it."""

import datetime
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 32
TOO_LARGE = f"the row has more than {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"
KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}
WORD = re.compile(r"(?i:h[eo]ld[-_ ]?out)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class Row(NamedTuple):
    where: str  # "train.jsonl, line 7"
    fields: Any
    size: int  # about as many characters as it has
    warnings: Mapping[str, str] | None = None  # by folded column; each is given only if its column is used
    folder: Path = Path()  # where the relative paths of its images start


class BadRow(Exception):
    """A row cannot be used. Whoever catches this adds the file and line."""


class EmptyReply(BadRow):
    """A reply is empty. Most published data sets have a few, so they are left out and counted unless they are many."""


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a faulty value, so that the fault stops a row only if that column is used."""

    reason: str


class WrittenNumber(float):
    """A number that Python would spell another way, such as 1.50 or 1e5."""

    text: str

    @classmethod
    def parse(cls, text: str) -> float:
        if repr(plain := float(text)) == text:
            return plain
        number = cls(text)
        number.text = text
        return number


class Struct(dict[str, Any]):
    """An Arrow struct without its nulls. Arrow gives each object the keys of all the others, so they may be padding."""

    def __init__(self, stored: dict[str, Any]) -> None:
        super().__init__((key, value) for key, value in stored.items() if value is not None)
        self.stored_keys = tuple(stored)


def with_nulls(value: Any) -> Any:
    """Restores a struct's nulls, since code that was written for TRL or verl counts on every key being there."""
    if isinstance(value, dict):
        return {key: with_nulls(value.get(key)) for key in (value.stored_keys if isinstance(value, Struct) else value)}
    return list(map(with_nulls, value)) if isinstance(value, list) else value


def to_object(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a dict, in which a name that is given two values becomes Unreadable."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, value in pairs:
            if fields[name] is not value and fields[name] != value:
                fields[name] = Unreadable(f"the name {name!s:.50} is given twice, with different values; rename one")
    return fields


JSON = json.JSONDecoder(parse_float=WrittenNumber.parse, object_pairs_hook=to_object)


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """Returns a column, key or role, less the differences that people do not mean."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def measure(value: Any, depth: int = 0) -> int:
    """Counts a value's characters, taking a number as one. Refuses what is unreadable or past the limits."""
    if isinstance(value, str):
        size = len(value)
        _check_characters(value)
    elif isinstance(value, dict | list):
        if depth >= MAX_DEPTH:
            raise BadRow(TOO_DEEP)
        items = value if isinstance(value, list) else [*value, *value.values()]
        size = sum(measure(item, depth + 1) for item in items)
    elif isinstance(value, Unreadable):
        raise BadRow(value.reason)
    else:
        size = 1
    if size > MAX_CHARACTERS:
        raise BadRow(TOO_LARGE)
    return size


def leaves(value: Any) -> Iterator[Any]:
    """Yields every value that is nested in lists and objects."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def check_depth(container: dict[str, Any] | list[Any], depth: int = 0) -> None:
    if depth >= MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, (dict, list)):
            check_depth(item, depth + 1)


def _check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"{text[error.start]!a} is half of a character, as when an emoji is cut in two") from None


def is_blank(value: Any) -> bool:
    """Returns whether the value is nothing, as JSON, a table or pandas (NaN) writes it."""
    if isinstance(value, str):
        return not value.strip()
    return not value if isinstance(value, list | dict) else value is None or value != value


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, bool | int | float) and not is_blank(value):
        return json.dumps(value)
    if isinstance(value, Decimal | UUID | datetime.date | datetime.time):  # Parquet's typed columns
        return format(value, "f") if isinstance(value, Decimal) else str(value)
    raise BadRow(f"{name} should be text, not {kind_of(value)}")


def as_structure[T: (list, dict)](value: Any, kind: type[T], name: str) -> T:
    """Returns a list or an object, parsing it if it is JSON text, as in a CSV cell and in many exports."""
    if isinstance(value, str):
        try:
            value = JSON.decode(value)
        except RecursionError:
            raise BadRow(TOO_DEEP) from None
        except ValueError as error:
            raise BadRow(f"{name} should be {kind_of(kind())}, and is text that is not JSON ({error})") from None
        measure(value)
    if not isinstance(value, kind):
        raise BadRow(f"{name} should be {kind_of(kind())}, not {kind_of(value)}")
    return value


def kind_of(value: Any) -> str:
    if value is None or value != value:
        return "missing"
    kind = dict if isinstance(value, Struct) else type(value)
    return KINDS.get(kind, "a number" if isinstance(value, float) else f"a value of type {type(value).__name__}")


def words_in(name: str) -> list[str]:
    return [re.sub(r"[-_ ]", "", word).lower() for word in WORD.findall(name)]
