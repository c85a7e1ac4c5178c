"""Columns that no shape reads. Any of them may change what a row means, so all but bookkeeping are named."""

import datetime
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from uuid import UUID

from lorafit.data.columns import NAMES, TEXT_OR_MESSAGES, Columns, spells_messages
from lorafit.data.row import Unreadable, WrittenNumber, fold, is_blank
from lorafit.data.split_names import is_held_out, words_in

# By the last word of a column's name, as in `question_id` and `created_at`.
BOOKKEEPING = {
    *("id", "uuid", "guid", "uid", "idx", "index", "unnamed", "hash", "url", "version", "license"),
    *("at", "date", "time", "timestamp", "created", "length", "count", "author", "model", "generator"),
    *("source", "dataset", "subset", "split", "category", "tags", "topic", "domain", "difficulty", "ability"),
    *("meta", "metadata", "info"),
}
PROSE_SPACES = 5
WITHOUT_EFFECT = {"parallel_tool_calls", "__index_level_0__"}
MEDIA = {"image", "images", "img", "audio", "audios", "video", "videos"}
# Rewards get every column of a GRPO row, so only these, which a model would need to see, are named there.
FOR_THE_MODEL = {
    *(name for part in ("prompt", "input", "system", "history", "chat_template_kwargs") for name in NAMES[part]),
    *("contexts", "passage", "paragraph", "article", "document", "documents", "choices", "options", "enable_thinking"),
}
HELD_OUT_ROW = "their split column marks them as held out, but they are trained on; give data.eval a file of its own"


def marked_bad(row: Columns) -> str | None:
    """The column in which KTO's format says that the reply is an example of what not to write."""
    if "label" not in row.values and "kto_tag" not in row.values:
        return None
    is_kto = row.name("completion", ["completion"]) or row.name("messages")
    for name in ("kto_tag", "label") if is_kto else ("kto_tag",):
        if row.name(name, [name]) and (verdict := _boolean(row.values[name])) is not None:
            row.used.add(name)
            if not verdict:
                return name
    return None


def unused_columns(row: Columns) -> list[str]:
    """Call after the row has been encoded."""
    if row.used.issuperset(row.values):
        return []
    read = {name.partition(".")[0] for name in row.used} | row.used
    return [name for name, value in row.values.items() if name not in read and _may_matter(name, value, row)]


def _may_matter(name: str, value: Any, row: Columns) -> bool:
    if is_blank(value) or value == "[]" or isinstance(value, UUID | datetime.date):
        return False
    if name in FOR_THE_MODEL or is_media(name):
        return True
    if row.goes_to_rewards:
        return isinstance(value, Unreadable)
    is_prose = isinstance(value, str) and value.count(" ") >= PROSE_SPACES  # a `source` may be the text to translate
    return is_prose or not _is_bookkeeping(name)


def doubts(row: Columns) -> Iterator[str]:
    """Warnings about values that are taken as they are, but may be meant otherwise."""
    for part in TEXT_OR_MESSAGES:
        name = fold(row.name(part) or "")
        if name in row.used and isinstance(text := row.values.get(name), str) and spells_messages(text):
            yield f"{name} is text that spells a list of messages, and is used as text; store it as a list"
    for name, value in row.values.items() if row.goes_to_rewards else ():
        if name in row.used and isinstance(value, WrittenNumber):
            yield f"{name} is a number, so rewards get 1.50 as 1.5; put it in quotes where its spelling matters"
    if isinstance(split := row.values.get("split"), str) and is_held_out(split):
        yield HELD_OUT_ROW


def _boolean(value: Any) -> bool | None:
    if isinstance(value, str):  # a table's cell
        return {"true": True, "false": False}.get(value.lower())
    return value if isinstance(value, bool) else None


@lru_cache(maxsize=1024)
def _is_bookkeeping(name: str) -> bool:
    return name in WITHOUT_EFFECT or not BOOKKEEPING.isdisjoint(words_in(name)[-1:])


@lru_cache(maxsize=1024)
def is_media(name: str) -> bool:
    words = words_in(name)
    return not MEDIA.isdisjoint(words) and words[-1] != "id"
