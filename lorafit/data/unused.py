"""Columns that no shape reads. Any of them may change what a row means, so all but bookkeeping are named.

Where the row is sure to teach the wrong thing without one, it is refused.
"""

import datetime
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from uuid import UUID

from lorafit.data.columns import NAMES, TEXT_OR_MESSAGES, Columns, is_media, spells_messages
from lorafit.data.readers.listing import is_held_out
from lorafit.data.row import BadRow, Unreadable, WrittenNumber, as_text, fold, is_blank, words_in

# By the last word of a column's name, as in `question_id` and `created_at`.
BOOKKEEPING = {
    *("id", "uuid", "guid", "uid", "idx", "index", "unnamed", "hash", "url", "version", "license"),
    *("at", "date", "time", "timestamp", "created", "length", "count", "author", "model", "generator"),
    *("source", "dataset", "subset", "split", "category", "tags", "topic", "domain", "difficulty", "ability"),
    *("meta", "metadata", "info"),
}
PROSE_SPACES = 5
WITHOUT_EFFECT = {"parallel_tool_calls", "__index_level_0__"}
CHOICES = {"choices", "options", "answer_choices", "endings"}
PASSAGES = {"context", "contexts", "passage", "passages", "paragraph", "article", "document", "documents"}
# By the first or the last word of a column's name. Beside `text`, these are what a model should answer.
ANSWERS = {"label", "labels", "class", "target", "sentiment", "intent", "summary", "translation"}
# Rewards get every column of a GRPO row, so only these, which a model would need to see, are named there.
FOR_THE_MODEL = {
    *(name for part in ("prompt", "input", "system", "history", "chat_template_kwargs") for name in NAMES[part]),
    *PASSAGES,
    "enable_thinking",
}
HELD_OUT_ROW = "their split column marks them as held out, but they are trained on; give data.eval a file of its own"


def refuse_labelled_text(row: Columns) -> None:
    """A row of `text` with an answer beside it, which training on the text alone would never teach."""
    if "text" in row.mapped:
        return
    answers = (name for name in row.values if not ANSWERS.isdisjoint([*words_in(name)[:1], *words_in(name)[-1:]]))
    if reply := row.name("completion") or max(
        answers, key=lambda name: isinstance(row.values[name], str), default=None
    ):
        raise BadRow(
            f"is text the prompt for {reply:.50}? To teach that answer, set "
            f"data.columns='{{prompt: text, completion: {reply:.50}}}'; "
            "to train on the text alone, data.columns.text=text"
        )


def unused_columns(row: Columns) -> list[str]:
    """Call after the row has been encoded. Raises BadRow where the reply would answer what the model cannot see."""
    if row.used.issuperset(row.values):
        return []
    read = {name.partition(".")[0] for name in row.used} | row.used
    unused = [name for name in row.values if name not in read]
    is_chat = not row.used.isdisjoint(fold(row.name(part) or "") for part in ("prompt", "messages", "chosen"))
    needed = CHOICES | (PASSAGES if row.name("prompt") in row.used and not row.goes_to_rewards else set())
    for name in [*unused] if is_chat else ():
        value, without = row.values[name], f"to train without it, data.ignore_columns=[{name:.50}]"
        if is_media(name, value):
            raise BadRow(f"the row has {name:.50}, and lorafit trains on text; {without}")
        if name in needed and not is_blank(value) and value != "[]":
            if not _is_shown(value, row):
                fix = f"set data.columns.input={name:.50}" if row.name("prompt") in row.used else "write it there"
                raise BadRow(f"the model would not see {name:.50}. To add it to the prompt, {fix}; {without}")
            unused.remove(name)
    return [name for name in unused if _may_matter(name, row.values[name], row)]


def _is_shown(value: Any, row: Columns) -> bool:
    """Whether the columns that are used repeat all of its text."""
    asked = "\n".join(_strings([value for name, value in row.values.items() if name in row.used]))
    return not isinstance(value, Unreadable) and all(text.strip() in asked for text in _strings(value))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif value is not None:
        yield str(value)


def _may_matter(name: str, value: Any, row: Columns) -> bool:
    if is_blank(value) or value == "[]" or isinstance(value, UUID | datetime.date):
        return False
    if name in FOR_THE_MODEL or is_media(name, value):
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


@lru_cache(maxsize=1024)
def _is_bookkeeping(name: str) -> bool:
    return name in WITHOUT_EFFECT or not BOOKKEEPING.isdisjoint(words_in(name)[-1:])


# In these columns, a word such as `false` or `down` can only be about the reply.
RATINGS = (
    *("kto_tag", "rating", "thumb", "thumbs", "thumbs_up", "vote", "feedback", "user_feedback", "user_rating"),
    *("liked", "approved", "accepted", "desirable", "is_good", "is_correct", "correct", "score", "reward"),
)
GOOD = {"true", "up", "thumbs_up", "upvote", "good", "like", "liked", "desirable", "\N{THUMBS UP SIGN}"}
BAD = {"false", "down", "thumbs_down", "downvote", "bad", "dislike", "disliked", "undesirable", "\N{THUMBS DOWN SIGN}"}
# These may as well be a class, or the answer to the question.
MAYBE_GOOD = {"1", "+1", "1.0", "yes", "positive", "correct"}
MAYBE_BAD = {"0", "0.0", "_1", "_1.0", "no", "negative", "incorrect", "wrong"}  # a minus sign is read as `_`


def rated_bad(row: Columns) -> str | None:
    """The column that marks the reply as bad, if any. Call after the row has been encoded.

    Raises BadRow for a value that may or may not be a rating.
    """
    if mapped := row.mapped.get("rating"):
        word = _word(row.at(mapped))
        if word not in {"", *GOOD, *MAYBE_GOOD, *BAD, *MAYBE_BAD}:
            raise BadRow(f"{mapped} is {word:.50}, and a rating should be 1 or 0, true or false, or up or down")
        return mapped if word in BAD | MAYBE_BAD else None
    # Only in KTO's own format is a `label` surely about the reply.
    is_kto = row.name("completion", ["completion"]) or row.name("messages")
    for name in (name for name in (*RATINGS, "label") if row.name(name, [name]) and name not in row.used):
        word, is_plain = _word(row.values[name]), name != "label" or is_kto
        if word in GOOD or (word in BAD and is_plain):
            row.used.add(name)
            if word in BAD:
                return name
        elif word in BAD | MAYBE_BAD or (word == "1" and name in ("label", "rating")):
            if word == _word(row.values.get(fold(row.name("completion") or ""))):
                row.used.add(name)  # it repeats the reply
                continue
            raise BadRow(
                f"{name} is {as_text(row.values[name], name):.50}, which may rate the reply or may be a class. "
                f"To leave out the replies that are rated 0, set data.columns.rating={name}; "
                f"to train on every row, data.ignore_columns=[{name}]"
            )
    return None


def _word(value: object) -> str:
    if is_blank(value) or not isinstance(value, str | int | float) or len(str(value)) > 20:
        return ""
    return fold(str(value)).replace(" ", "_").replace("-", "_")
