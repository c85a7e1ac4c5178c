"""Checks the columns that no shape reads, since any of them may change what a row means.

Where the row is sure to teach the wrong thing without one, it is refused.
"""

import datetime
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from uuid import UUID

from lorafit.data.chat.images import with_images
from lorafit.data.chat.messages import read_messages
from lorafit.data.columns import NAMES, TEXT_OR_MESSAGES, Columns, is_empty, is_media, spells_messages
from lorafit.data.images import UnfitModel, names_image_file
from lorafit.data.labels import USE_KTO, rating_column
from lorafit.data.readers.listing import SPLIT_OF
from lorafit.data.row import BadRow, Unreadable, WrittenNumber, fold, leaves, words_in

# By the last word of a column's name, as in `question_id` and `created_at`.
BOOKKEEPING = {
    *("id", "uuid", "guid", "uid", "idx", "index", "unnamed", "hash", "url", "version", "license"),
    *("at", "date", "time", "timestamp", "created", "length", "count", "author", "model", "generator"),
    *("source", "dataset", "subset", "split", "category", "tags", "topic", "domain", "difficulty", "ability"),
    *("meta", "metadata", "info"),
}
PROSE_SPACES = 5
WITHOUT = "to train without it, data.ignore_columns=[{:.50}]"
SOUNDS = {"audio", "audios", "video", "videos"}
ORIGINS = {"image_path", "image_file", "image_url", "image_name", "image_filename"}
WITHOUT_EFFECT = {"parallel_tool_calls", "__index_level_0__"}
CHOICES = {"choices", "options", "answer_choices", "endings"}
ONE_OPTION = re.compile(r"(choice|option|ending)[ _]?[a-e\d]|(op|answer[ _]?)[a-e]|[a-d]")
SPLIT_COLUMNS = {"set", "subset", "partition", "data_split", "dataset_split"}
TURN_COLUMN = re.compile(r"turn([ _]?(id|no|number|index|idx))?")
CONVERSATION_COLUMN = re.compile(r"(conversation|conv|dialog|dialogue|chat|session|thread)[ _]?id")
STARS, LOW_STARS = {"rating", "user_rating", "stars", "star_rating"}, {"1", "2", "1.0", "2.0", "1.5", "2.5"}
PASSAGES = {"context", "contexts", "passage", "passages", "paragraph", "article", "document", "documents"}
# By the first or the last word of a column's name. Beside `text`, these are what a model should answer.
ANSWERS = {"label", "labels", "class", "target", "sentiment", "intent", "summary", "translation"}
# Rewards get every column of a GRPO row, so only these, which a model would need to see, are named there.
FOR_THE_MODEL = {
    *(name for part in ("prompt", "input", "system", "history", "chat_template_kwargs") for name in NAMES[part]),
    *PASSAGES,
    "enable_thinking",
}


def refuse_labelled_text(row: Columns, strict: bool) -> None:
    """Refuses a row of `text` with an answer beside it, which training on the text alone would never teach."""
    if "text" in row.mapped:
        return
    answers = [name for name in row.values if strict and name not in row.used and _names_answer(name)]
    answers.sort(key=lambda name: not isinstance(row.values[name], str))  # `label_text` teaches more than `label`.
    if reply := row.name("completion") or next(iter(answers), None):
        raise BadRow(
            f"is text the prompt for {reply:.50}? To teach that answer, set "
            f"data.columns='{{prompt: text, completion: {reply:.50}}}'; "
            "to train on the text alone, data.columns.text=text" + (f". {USE_KTO}" if rating_column(row) else "")
        )


def unused_columns(row: Columns, strict: bool = True) -> list[str]:
    """Returns the columns that a warning should name. Call it after the row has been encoded.

    With `strict`, raises BadRow where the reply would answer something that the model cannot see.
    """
    if row.used.issuperset(row.values):
        return []
    read = {name.partition(".")[0] for name in row.used} | row.used
    unused = {name: value for name, value in row.values.items() if name not in read and not is_empty(value)}
    is_chat = not row.used.isdisjoint(fold(row.name(part) or "") for part in ("prompt", "messages", "chosen"))
    if read.intersection(NAMES["images"]):  # Where the image came from is only a note beside it.
        unused = {name: value for name, value in unused.items() if not (name in ORIGINS and isinstance(value, str))}
    for name, value in unused.items() if strict else ():
        is_mapped = name == fold(row.mapped.get("images", ""))
        is_captioned = name in ("image", "images") and not row.goes_to_rewards
        is_subject = _names_unseen_image(value, row) and not row.goes_to_rewards
        if is_mapped or is_subject or ((is_chat or is_captioned) and is_media(name, value)):
            raise _unseen_media(name, row)
    for name, value in list(unused.items()) if is_chat and strict else ():
        without = WITHOUT.format(name)
        if problem := _changed_meaning(name, value, row):
            raise BadRow(f"{name:.50} is {value!s:.20}, {problem}; {without}")
        if _belongs_in_prompt(name, row):
            if not _is_shown(value, row):
                fix = f"set data.columns.input={name:.50}" if _has_text_prompt(row) else "write it there"
                fix = "write the options there" if ONE_OPTION.fullmatch(name) else fix
                raise BadRow(f"the model would not see {name:.50}. To add it to the prompt, {fix}; {without}")
            del unused[name]
    return [name for name, value in unused.items() if _may_matter(name, value, row)]


def refuse_images(row: Columns, strict: bool) -> None:
    """Raises UnfitModel if a row, which has not been encoded, has an image for a model that takes none."""
    for name in ("image", "images", fold(row.mapped.get("images", ""))) if strict else ():
        if not is_empty(row.values.get(name)) and not isinstance(row.values[name], int | float):
            raise _unseen_media(name, row)
    for part in ("messages", *TEXT_OR_MESSAGES):
        if isinstance(messages := row.peek(part), list):
            with_images(row, read_messages(messages, part))


def _names_unseen_image(value: Any, row: Columns) -> bool:
    """An image's file name beside a plain question is likely its subject, unless the row has an image."""
    return not row.reader.refusal and names_image_file(value) and _has_text_prompt(row) and not row.images()


def _unseen_media(name: str, row: Columns) -> BadRow:
    without = WITHOUT.format(name)
    if SOUNDS.intersection(words_in(name)):
        return BadRow(f"the row has {name:.50}, and lorafit trains on text and images; {without}")
    if row.reader.refusal:
        return UnfitModel(f"the row has {name:.50}, and {row.reader.refusal}; or {without}")
    if row.name("input_ids") or "text" in row.mapped:
        return BadRow(f"the row has {name:.50}, and an image needs a prompt or messages to stand in; {without}")
    return BadRow(f"the model would not see {name:.50}. To show it, set data.columns.images={name:.50}; {without}")


def _changed_meaning(name: str, value: Any, row: Columns) -> str | None:
    """Says why a row with this unused column may not be one to train on as it is."""
    if not isinstance(value, str | int | float):
        return None
    word = str(value).strip().lower()
    if name in SPLIT_COLUMNS and "split" not in row.values and SPLIT_OF.get(word, "train") != "train":
        return "so the row may be a held-out one. Rename the column to split, and such rows are kept out of training"
    if row.goes_to_rewards:
        return None
    is_later_turn = TURN_COLUMN.fullmatch(name) and word.isdecimal() and int(word) > 1
    if (
        is_later_turn
        and _has_text_prompt(row)
        and not row.name("history")
        and any(map(CONVERSATION_COLUMN.fullmatch, row.values))
    ):
        return "and the model would not see the turns before it. Give each conversation one row, with messages"
    if name in STARS and word in LOW_STARS and not row.name("rejected") and word != str(row.peek("completion")):
        return "which may mark a bad reply. Remove such rows, or turn the stars into up and down for `lorafit kto`"
    return None


def _names_answer(name: str) -> bool:
    return not ANSWERS.isdisjoint([*words_in(name)[:1], *words_in(name)[-1:]])


def _has_text_prompt(row: Columns) -> bool:
    return fold(row.name("prompt") or "") in row.used and not isinstance(row.peek("prompt"), list)


def _belongs_in_prompt(name: str, row: Columns) -> bool:
    if name in CHOICES:
        return True
    if ONE_OPTION.fullmatch(name):  # A lone `a` and `b` are more likely the numbers of a sum.
        return len(name) > 1 or row.values.keys() >= set("abcd")
    # In GRPO a passage or an input may be meant for the reward alone.
    return name in (*PASSAGES, "input") and fold(row.name("prompt") or "") in row.used and not row.goes_to_rewards


def _is_shown(value: Any, row: Columns) -> bool:
    """Returns whether the columns that are used repeat all of its text."""
    asked = "\n".join(_strings([value for name, value in row.values.items() if name in row.used]))
    return not isinstance(value, Unreadable) and all(text.strip() in asked for text in _strings(value))


def _strings(value: Any) -> list[str]:
    return [str(leaf) for leaf in leaves(value) if leaf is not None]


def _may_matter(name: str, value: Any, row: Columns) -> bool:
    if isinstance(value, UUID | datetime.date):
        return False
    if name in FOR_THE_MODEL or name in CHOICES or is_media(name, value) or _names_unseen_image(value, row):
        return True
    if row.goes_to_rewards:
        return isinstance(value, Unreadable)
    is_prose = isinstance(value, str) and value.count(" ") >= PROSE_SPACES  # a `source` may be the text to translate
    return is_prose or not _is_bookkeeping(name)


def doubts(row: Columns) -> Iterator[str]:
    """Yields warnings about values that are taken as they are, but may be meant otherwise."""
    for part in TEXT_OR_MESSAGES:
        if isinstance(text := row.peek(part), str) and spells_messages(text) and not row.goes_to_rewards:
            yield f"{row.name(part)} is text that spells a list of messages, and is used as text; store it as a list"
    if _has_text_prompt(row) and row.images() == [] and [] not in map(row.values.get, NAMES["images"]):
        yield "a row's image is empty, so the model gets its text alone"
    for name, value in row.values.items() if row.goes_to_rewards else ():
        if name in row.used and isinstance(value, WrittenNumber):
            yield f"{name} is a number, so rewards get 1.50 as 1.5; put it in quotes where its spelling matters"


@lru_cache(maxsize=1024)
def _is_bookkeeping(name: str) -> bool:
    return name in WITHOUT_EFFECT or not BOOKKEEPING.isdisjoint(words_in(name)[-1:])
