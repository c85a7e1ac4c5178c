"""Finds which of a row's columns is the prompt, the reply and so on."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from lorafit.data.images import ImageReader, holds_image, names_image_file
from lorafit.data.row import (
    JSON,
    MAX_CHARACTERS,
    TOO_LARGE,
    BadRow,
    Unreadable,
    as_structure,
    as_text,
    check_depth,
    fold,
    is_blank,
    kind_of,
    leaves,
    measure,
    with_nulls,
    words_in,
)

# Our name for a column, then the names that it goes by.
NAMES = {
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "problem", "query", "input"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer", "solution"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred_output", "chosen_messages"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "response_rejected", "non_preferred_output"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "text": ("text",),
    "images": (
        *("images", "image", "img", "image_path", "image_paths", "image_file", "image_url", "image_urls"),
        *("photo", "photos", "picture", "pictures", "screenshot", "screenshots"),
    ),
}
SIDES = ("chosen", "rejected")
LEADING = ("input_ids", "messages", "prompt", "text", "chosen")  # each gives a row a shape
TEXT_OR_MESSAGES = ("prompt", "completion", *SIDES)
CAPTIONS = ("text", "caption")  # Beside an image and no prompt, these are the reply.
SYNONYMS = {
    "question": "prompt", "instruction": "prompt", "answer": "completion", "output": "completion", "rating": "label",
    "image": "images",
}  # fmt: skip
HOW_TO_MAP = "Name your columns with data.columns, such as data.columns='{prompt: MY_COLUMN, completion: MY_OTHER}'"
MEDIA = {"image", "images", "img", "audio", "audios", "video", "videos"}
MEDIA_FORMS = {"url", "urls", "path", "paths", "file", "files", "filename", "name", "bytes", "base"}  # as in image_url
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
MESSAGE_KEYS = [re.compile(rf"""["'](?:{keys})["']\s*:""", re.IGNORECASE) for keys in ("role|from", "content|value")]


def names_for(parts: Collection[str], mapping: Mapping[str, str]) -> set[str]:
    """Returns the folded names of the columns that may play these parts."""
    mapped = {fold(theirs) for ours, theirs in mapping.items() if SYNONYMS.get(ours, ours) in parts}
    return {name for part in parts for name in NAMES[part]} | mapped


def spells_messages(text: str) -> bool:
    """Returns whether text looks like a list of messages written out."""
    return bool(LIST_OF_OBJECTS.match(text)) and all(keys.search(text) for keys in MESSAGE_KEYS)


def is_empty(value: Any) -> bool:
    return is_blank(value) or value == "[]"


def is_media(name: str, value: Any) -> bool:
    """Returns whether a column or a key holds pictures or sound, or says where they are."""
    return holds_image(value) or (_names_media(name) and not is_empty(value) and not isinstance(value, int | float))


@lru_cache(maxsize=1024)
def _names_media(name: str) -> bool:
    words = [word for word in words_in(name) if word not in MEDIA_FORMS]
    return bool(words) and words[-1] in MEDIA


class Columns:
    """A row seen through `data.columns`. Names match in any letter case, and a null is a missing value.

    A value is checked when it is first fetched, and its column then counts as used.
    """

    def __init__(
        self, fields: Any, mapping: Mapping[str, str], ignored: Collection[str] = (), reader: ImageReader | None = None
    ) -> None:
        if not isinstance(fields, dict):
            raise BadRow(f"a row should be an object with named columns, not {kind_of(fields)}")
        check_depth(fields)
        self.fields = {key: value for key, value in fields.items() if fold(key) not in ignored} if ignored else fields
        self.values = _by_folded_key(self.fields)
        self.mapped = {SYNONYMS.get(ours, ours): theirs for ours, theirs in mapping.items()}
        self.used: set[str] = set()  # folded names
        self.reader = reader or ImageReader(refusal="only text is read here")
        self.goes_to_rewards = False
        self._taken = [fold(name) for name in self.mapped.values()]
        self._size = 0
        for part in ("prompt", *SIDES):
            self._parse_messages(part)
        if isinstance(self.peek("prompt"), list):  # After a prompt in plain words, the reply may be meant as JSON.
            self._parse_messages("completion")

    def name(self, ours: str, candidates: Sequence[str] = ()) -> str | None:
        """Returns the column that plays this part, if the row has one."""
        if ours in self.mapped:
            return self.mapped[ours]
        for name in candidates or NAMES[ours]:
            if name in self.values and name not in self._taken:
                return name
        return None

    def get(self, ours: str) -> Any:
        name = self.name(ours)
        return None if name is None else self.at(name)

    def peek(self, ours: str) -> Any:
        """Returns the value that plays this part, without checking it or counting its column as used."""
        return self.values.get(fold(self.name(ours) or ""))

    def at(self, name: str) -> Any:
        """Returns the value of a column, or of `column.key`."""
        key = fold(name)
        value = self.values.get(key)
        if value is None and "." in key:
            value = self.fields
            for part in key.split("."):
                value = _by_folded_key(value).get(fold(part)) if isinstance(value, dict) else None
        if value is None:
            if key in self._taken and key not in map(fold, self.fields):
                raise BadRow(f"data.columns names {name}, but the row has {self.listed()}")
        elif key not in self.used:
            self._size += measure(value, depth=1)
            if self._size > MAX_CHARACTERS:
                raise BadRow(TOO_LARGE)
            self.used.add(key)
        return value

    def prompt_additions(self) -> list[str]:
        """Returns the texts that follow the prompt in the user's turn: Alpaca's `input`, and a `context`.

        Beside another prompt than `instruction`, an `input` may be meant for a reward, so it has to be mapped.
        """
        names = [self.mapped["input"]] if "input" in self.mapped else []
        if not names and fold(self.name("prompt") or "") == "instruction" and self.name("input", ["input"]):
            names.append("input")
        if self.name("context", ["context"]) and _is_passages(self.values["context"]):
            names.append("context")
        texts = []
        for name in names:
            value = self.at(name)
            passages = value if isinstance(value, list) and _is_passages(value) else [value]
            texts += [as_text(passage, name) for passage in passages if not is_blank(passage)]
        return texts

    def images(self, column: str | None = None) -> list[Any] | None:
        """Returns the row's images, not read yet. It is None without a column for them, or a model that takes them."""
        if self.reader.refusal:
            return None
        if (column := column or self._image_column()) is None:
            is_left_empty = any(fold(key) in NAMES["images"] and is_empty(value) for key, value in self.fields.items())
            return [] if is_left_empty else None
        if is_empty(value := self.at(column)):
            return []
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):  # a list in a table's cell
            value = as_structure(value, list, column)
        return list(value) if isinstance(value, list | tuple) else [value]

    def is_image_alone(self) -> bool:
        """Returns whether the row's whole prompt is an image, as in a set of captions."""
        if self.reader.refusal or "text" in self.mapped or any(map(self.name, ("input_ids", "messages", "prompt"))):
            return False
        return "images" in self.mapped or self._image_column() in ("image", "images")

    def pass_on(self) -> dict[str, Any]:
        """Returns the row's columns as written, for rewards to use. The content of a file stays out."""
        self.goes_to_rewards = True
        readable = {key: value for key, value in self.fields.items() if not isinstance(value, Unreadable)}
        return {key: with_nulls(value) for key, value in readable.items() if not any(map(_is_file, leaves(value)))}

    def shape(self, shapes: Sequence[str]) -> str:
        """Returns the first of these leading columns that the row has. One that the user has mapped comes first."""
        if self.is_image_alone():
            return "prompt"
        found = [shape for shape in shapes if shape in self.mapped] or [shape for shape in shapes if self.name(shape)]
        if not found:
            expected = ", ".join(shapes)
            raise BadRow(f"expected a column such as {expected}, but the row has {self.listed()}. {HOW_TO_MAP}")
        return found[0]

    def listed(self) -> str:
        names = [name[:50] + " (null)" * (value is None) for name, value in list(self.fields.items())[:20]]
        return ", ".join(names) or "no columns"

    def _image_column(self) -> str | None:
        named = {name: self.values[name] for name in NAMES["images"] if name in self.values and name not in self._taken}
        found = (name for name, value in named.items() if is_media(name, value) or names_image_file(value))
        return self.mapped.get("images") or next(found, None)

    def _parse_messages(self, part: str) -> None:
        """Many exports store a list of messages as JSON text. Text that does not parse stays text."""
        if isinstance(text := self.peek(part), str) and spells_messages(text):
            with suppress(ValueError, RecursionError):
                self.values[fold(self.name(part) or "")] = JSON.decode(text)


def folded_keys(fields: dict[str, Any]) -> dict[str, Any]:
    values = _by_folded_key(fields)
    for value in values.values():
        if isinstance(value, Unreadable):
            raise BadRow(value.reason)
    return values


def _by_folded_key(fields: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in fields.items():
        if value is None:
            continue
        if (name := fold(key)) in values:
            value = Unreadable(f"two names for {name:.50} differ only in case or spaces; rename one")
        values[name] = value
    return values


def _is_file(value: Any) -> bool:
    return isinstance(value, bytes) or holds_image(value)


def _is_passages(value: Any) -> bool:
    return all(isinstance(item, str) for item in value) if isinstance(value, list) else not isinstance(value, dict)
