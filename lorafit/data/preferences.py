"""The rows of preference training: KTO's rated replies and DPO's pairs. Each is rendered and masked as for SFT."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from lorafit.config.schema import Config
from lorafit.data.chat.conversation import Conversation, filled_text, read_conversation, read_transcript, with_settings
from lorafit.data.chat.messages import Message, is_reply, read_messages
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import UnfitTemplate
from lorafit.data.columns import SIDES, Columns, spells_messages
from lorafit.data.dataset import Dataset, Splits, load_splits
from lorafit.data.datum import Datum
from lorafit.data.images import UnfitModel
from lorafit.data.labels import USE_KTO, rating_column, read_label
from lorafit.data.row import BadRow, EmptyReply, as_structure, fold, is_blank
from lorafit.data.sft import SftEncoder, as_datum
from lorafit.data.store import Encoded, TokenRecord
from lorafit.data.tokens import Tokens, clear_of_images
from lorafit.data.unused import unused_columns

SAME = "dropped, as chosen and rejected are the same"
REJECTED_IMAGES = "rejected_images"  # ms-swift's
HOW_TO_MAP = "Name your columns with data.columns, such as data.columns='{prompt: ASKED, chosen: GOOD, rejected: BAD}'"


@dataclass(frozen=True)
class Rated:
    """A prompt and its reply, with weight 1 on the reply's tokens, and whether that reply is a good one."""

    datum: Datum
    desirable: bool

    @property
    def prompt_length(self) -> int:
        """How many tokens come before the reply."""
        return int(self.datum.is_target.argmax())

    def with_reply_of(self, other: "Rated", max_length: int) -> Datum:
        """Returns this row's prompt followed by the other row's reply, cut at `max_length`, for KTO's KL term."""
        prompt, reply = slice(self.prompt_length), slice(other.prompt_length, None)
        own, others = (Tokens(each.tokens, each.images) for each in (self.datum, other.datum))
        tokens = own[prompt] + others[reply]
        weights = np.concatenate([self.datum.weights[prompt], other.datum.weights[reply]])
        end = clear_of_images(max_length, tokens.images)
        return Datum(tokens[:end], weights[:end])


def load_rated(config: Config, renderer: Renderer) -> Splits[Rated]:
    """Raises InputError for bad rows, by file and line."""
    sft = SftEncoder(renderer, config.data)

    # Each record's `extra` is one byte, which is 1 for a desirable reply.
    def encode(row: Columns) -> Encoded:
        label, encoded = bytes([read_label(row)]), sft.judged(row)
        return replace(encoded, records=[record._replace(extra=label) for record in encoded.records])

    def decode(record: TokenRecord) -> Rated:
        return Rated(as_datum(record), bool(record.extra[0]))

    return load_splits(config.data, encode, renderer, ["kto", *sft.identity()], decode)


def count_labels(rows: Dataset[Rated]) -> tuple[int, int]:
    """Returns how many rows are desirable and how many are not, without reading their tokens."""
    desirable = int(np.concatenate([store.extras for store in rows.stores])[rows.records].sum())
    return desirable, len(rows) - desirable


@dataclass(frozen=True)
class Pair:
    """Two replies to one prompt, of which the first is preferred."""

    chosen: Datum
    rejected: Datum

    @property
    def sides(self) -> tuple[Datum, Datum]:
        return self.chosen, self.rejected


def load_pairs(config: Config, renderer: Renderer) -> Splits[Pair]:
    """Raises InputError for bad rows, by file and line. A set's `lengths` count both sides of each pair."""
    sft = SftEncoder(renderer, config.data)
    return load_splits(config.data, _PairEncoder(sft), renderer, ["dpo", *sft.identity()], _decode_pair)


def as_examples(rows: Iterable[Datum | Pair | Rated], packing: bool) -> list[Datum]:
    """Returns a batch as the trainer gets it. With `packing`, the sides of a pair stay together."""
    examples: list[Datum] = []
    for number, row in enumerate(rows):
        if isinstance(row, Pair):
            group = number if packing else None
            examples += [Datum(side.tokens, side.weights, group=group, images=side.images) for side in row.sides]
        else:
            examples.append(row.datum if isinstance(row, Rated) else row)
    return examples


def _decode_pair(record: TokenRecord) -> Pair:
    halves = slice(int(record.extra)), slice(int(record.extra), None)
    tokens = Tokens(record.tokens, record.images) if record.images else record.tokens
    return Pair(*(Datum(tokens[half], record.is_target[half]) for half in halves))


@dataclass(frozen=True)
class _PairEncoder:
    """A pair is one record: the chosen tokens, then the rejected ones. Its `extra` is the number of the first."""

    sft: SftEncoder

    def __call__(self, row: Columns) -> Encoded:
        try:
            return self._encode(row, read_sides(row))
        except (UnfitTemplate, UnfitModel):
            raise
        except BadRow:
            # Published transcripts have a few with an empty reply, or with a speaker's name inside a turn.
            if not are_transcripts(row):
                raise
            return Encoded(events=["dropped, as the two transcripts do not give two replies to one prompt"])

    def _encode(self, row: Columns, sides: list[dict[str, Any]]) -> Encoded:
        result = Encoded()
        for name, side in zip(SIDES, sides, strict=True):
            try:
                encoded = self.sft.judged(Columns(side, {}, reader=row.reader))
            except (UnfitTemplate, UnfitModel):
                raise
            except BadRow as error:
                raise type(error)(f"with the {name} reply, {error}") from None
            result.records += encoded.records
            result.lengths += encoded.lengths
            result.events += encoded.events
            result.lost_targets += encoded.lost_targets
        if len(result.records) < 2:
            return replace(result, records=[], events=[event for event in result.events if "dropped" in event])
        chosen, rejected = result.records
        if np.array_equal(chosen.tokens, rejected.tokens) and chosen.images == rejected.images:
            within = f" within data.max_length={self.sft.data.max_length}" if result.lost_targets else ""
            return replace(result, records=[], events=[SAME + within])
        tokens = np.concatenate([chosen.tokens, rejected.tokens])
        is_target = np.concatenate([chosen.is_target, rejected.is_target])
        if "text" in sides[0]:
            is_target &= _past_common_start(chosen, rejected)
        images = (*chosen.images, *(span.moved(len(chosen.tokens)) for span in rejected.images))
        return replace(result, records=[TokenRecord(tokens, is_target, b"%d" % len(chosen.tokens), images=images)])


def _past_common_start(chosen: TokenRecord, rejected: TokenRecord) -> np.ndarray:
    """Masks the common start of two texts, which is their prompt. Each keeps at least its last token."""
    length = min(len(chosen.tokens), len(rejected.tokens)) - 1
    common = np.append(chosen.tokens[:length] != rejected.tokens[:length], True).argmax()
    return np.concatenate([np.arange(len(side.tokens)) >= common for side in (chosen, rejected)])


def read_sides(row: Columns) -> list[dict[str, Any]]:
    """Returns the chosen and the rejected side. Each has a `prompt` and a `completion`, or else a `text`."""
    columns = [_chosen_column(row) or "", row.name("rejected") or ""]
    has_other_images = bool(row.values.get(REJECTED_IMAGES))
    if has_other_images and not columns[1]:  # The same reply is worse for the other images.
        columns[1] = columns[0]
    if not all(columns):
        advice = USE_KTO if rating_column(row) else HOW_TO_MAP
        raise BadRow(f"a pair needs the columns chosen and rejected, but the row has {row.listed()}. {advice}")
    shape = _prompt_shape(row) if columns[0] != row.name("messages") else None
    values = [_side_value(row, column, shape) for column in columns]
    if shape is None and all(isinstance(value, str) for value in values):
        return _texts(row, values)
    sides = [
        [{"role": "assistant", "content": value}] if isinstance(value, str) else read_messages(value, column)
        for value, column in zip(values, columns, strict=True)
    ]
    conversation, replies = _prompt_and_replies(row, shape, sides)
    shared = {"tools": conversation.tools, "chat_template_kwargs": conversation.variables}
    prompt = conversation.written or conversation.messages
    images = [row.images(), row.images(REJECTED_IMAGES if has_other_images else None)]
    return [
        {"prompt": prompt, "completion": reply, **shared} | ({} if own is None else {"images": own})
        for reply, own in zip(replies, images, strict=True)
    ]


def are_transcripts(row: Columns) -> bool:
    """Returns whether each side is a whole conversation in one text, as in HH-RLHF."""
    sides = [row.peek(side) for side in SIDES]
    return not _prompt_shape(row) and all(isinstance(side, str) and read_transcript(side) for side in sides)


def _chosen_column(row: Columns) -> str | None:
    """ms-swift writes a row of SFT, with its reply as the chosen one, and adds the rejected side."""
    return row.name("chosen") or row.name("completion") or row.name("messages")


def _prompt_shape(row: Columns) -> str | None:
    shapes = ("prompt", "messages") if "prompt" in row.values else ("messages", "prompt")
    is_text = isinstance(row.peek("chosen"), str)  # otherwise each side may hold the prompt
    return row.shape(shapes) if any(map(row.name, shapes)) or (row.is_image_alone() and is_text) else None


def _side_value(row: Columns, column: str, shape: str | None) -> str | list[Any]:
    value = row.at(column)
    if is_blank(value):
        raise EmptyReply(f"{column} is empty")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):  # ms-swift's list of replies
        value = value[0]
    if isinstance(value, list | dict):
        return value if isinstance(value, list) else [value]
    text = filled_text(value, column)
    if shape == "messages" and spells_messages(f"[{text}]"):  # ShareGPT's one message, in a table's cell
        return [as_structure(text, dict, column)]
    return (shape is None and read_transcript(text)) or text


def _texts(row: Columns, texts: list[Any]) -> list[dict[str, Any]]:
    """Reads two texts with a common start. It refuses a further column, which may be the prompt under another name."""
    if unused_columns(row, strict=False) or len({text.split(maxsplit=1)[0] for text in texts}) > 1:
        raise BadRow(f"the pair has no prompt; the row has {row.listed()}. {HOW_TO_MAP}")
    return [{"text": text} for text in texts]


def _prompt_and_replies(
    row: Columns, shape: str | None, sides: list[list[Message]]
) -> tuple[Conversation, list[list[Message]]]:
    stated = row.peek(shape) if shape else None
    start = read_messages(stated, "prompt") if isinstance(stated, list) and stated else None
    are_whole = [not is_reply(side[0]) or (shape is None and len(side) > 1) or _starts(side, start) for side in sides]
    if not any(are_whole):
        if shape is None:
            raise BadRow(f"the pair has no prompt; the row has {row.listed()}. {HOW_TO_MAP}")
        conversation = read_conversation(row, shape)
        if shape == "messages" and conversation.messages[-1:] in sides:  # the column is one side's whole conversation
            conversation = replace(conversation, messages=conversation.messages[:-1])
        return conversation, sides
    if not all(are_whole):
        whole = sides[are_whole.index(True)]
        sides = [side if is_whole else whole[:-1] + side for side, is_whole in zip(sides, are_whole, strict=True)]
    count = _prompt_length(*sides)
    _use_repeats(row, sides[0][:count], sides)
    return with_settings(row, sides[0][:count]), [side[count:] for side in sides]


def _starts(side: list[Message], start: list[Message] | None) -> bool:
    return start is not None and side[: len(start)] == start


def _prompt_length(chosen: list[Message], rejected: list[Message]) -> int:
    """Counts the messages that two conversations share. If one starts the other, its last reply is not counted."""
    count = len(list(takewhile(lambda both: both[0] == both[1], zip(chosen, rejected, strict=False))))
    if count == min(len(chosen), len(rejected)):
        count = max((index for index in range(count) if is_reply(chosen[index])), default=count)
    for name, side in zip(SIDES, (chosen, rejected), strict=True):
        if count == len(side):
            raise BadRow(f"{name} has no reply of the assistant's")
        if not count or not is_reply(side[count]):
            raise BadRow(
                f"chosen and rejected differ at message {count + 1}, the {side[count]['role']}'s; "
                "they must share a prompt, and first differ in a reply to it"
            )
    return count


def _use_repeats(row: Columns, prompt: list[Message], sides: list[list[Message]]) -> None:
    """Counts as used the columns that only repeat part of whole conversations. A warning names any that differ."""
    asked = {message["content"].strip() for message in prompt}
    for name in filter(None, map(row.name, ("prompt", "messages"))):
        value = row.values.get(fold(name))
        if isinstance(value, list):
            messages = read_messages(value, name)
            is_repeat = any(_starts(side, messages) for side in sides)
        else:
            is_repeat = isinstance(value, str) and value.strip() in asked
        if is_repeat:
            row.at(name)
