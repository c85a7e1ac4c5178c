"""A row as tokens with a loss mask."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorafit.config.data import DataConfig
from lorafit.config.schema import Config
from lorafit.data.chat.conversation import Conversation, add_reasoning, filled_text, read_conversation, with_reply
from lorafit.data.chat.messages import Message, is_reply
from lorafit.data.chat.omissions import accepted_omissions, unread_settings
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import UnfitTemplate
from lorafit.data.columns import SIDES, Columns
from lorafit.data.dataset import Splits, load_splits
from lorafit.data.datum import Datum
from lorafit.data.readers.documents import Passage, split_tokens
from lorafit.data.row import BadRow, EmptyReply, as_structure
from lorafit.data.store import Encoded, Record
from lorafit.data.unused import refuse_labelled_text
from lorafit.models.tokenizer import Tokenizer

ENCODING_KEYS = {"max_length", "split_turns", "split_text", "special_tokens_as_text", "allow_omissions"}
NO_LOSS = -100
NO_TARGET = "dropped, with no token to train on"
USE_DPO = "chosen and rejected are a pair of preferences, which `lorafit dpo` (task=dpo) trains on"
TARGET_MASKS = ("completion_mask", "assistant_masks")  # TRL's
SHAPES = ("input_ids", "messages", "prompt", "text")
TEXT_PIECE = 2048  # tokens in each piece of a text, unless the user chose a length


@dataclass(frozen=True)
class SftEncoder:
    renderer: Renderer
    data: DataConfig

    def identity(self) -> list[Any]:
        """Everything that decides a row's tokens, apart from the row."""
        return [self.data.model_dump(include=ENCODING_KEYS), self.data.cuts_rows, self.renderer.identity()]

    def __call__(self, row: Columns) -> Encoded:
        if not all(map(row.name, SIDES)):
            return self._encode(row)
        try:
            result = self._encode(row)
        except UnfitTemplate:
            raise
        except BadRow as error:
            raise BadRow(f"{USE_DPO}. For SFT, {error}") from None
        if "completion" not in row.mapped:
            result.events.append(USE_DPO)
        return result

    def unsplit(self, row: Columns) -> Encoded:
        """A text stays one example, as a side of a pair must."""
        return self._encode(row, may_split=False)

    def _encode(self, row: Columns, may_split: bool = True) -> Encoded:
        result = Encoded()
        shape = row.shape(SHAPES)
        if shape == "input_ids":
            whole = [self._from_ids(row)]
        elif shape == "text":
            whole = self._from_text(row, result, may_split)
        else:
            whole = list(self._from_chat(row, shape, result))
        for tokens, is_target, *_ in whole:
            result.lengths.append(len(tokens))
            is_target[:1] = False
            end, limit = self._kept(is_target), f"data.max_length={self.data.max_length}"
            result.lost_targets += int(np.count_nonzero(is_target[end:]))
            if not is_target.any():
                result.events.append(NO_TARGET)
            elif not is_target[:end].any():
                why = NO_TARGET if self.data.cuts_rows else "dropped, with no whole reply"
                result.events.append(f"{why} within {limit}")
            else:
                result.records.append(Record(tokens[:end], is_target[:end]))
                if self.data.cuts_rows and end < len(tokens):
                    hint = "; data.split_text=true keeps all of a text" if shape == "text" else ""
                    result.events.append(f"cut at {limit}{hint}")
                elif is_target[end:].any():
                    result.events.append(f"ended at the last whole turn within {limit}")
        return result

    def _kept(self, is_target: NDArray[np.bool_]) -> int:
        """How many of an example's tokens stay."""
        if self.data.cuts_rows or len(is_target) <= self.data.max_length:
            return min(len(is_target), self.data.max_length)
        ends_a_turn = is_target[: self.data.max_length] & ~is_target[1 : self.data.max_length + 1]
        return int(np.flatnonzero(ends_a_turn).max(initial=-1)) + 1

    def _from_ids(self, row: Columns) -> Record:
        ids = _whole_numbers(row.get("input_ids"), "input_ids")
        labels = ids if row.get("labels") is None else _whole_numbers(row.get("labels"), "labels", len(ids))
        mask = row.at("attention_mask")
        real = np.array([1] * len(ids) if mask is None else _whole_numbers(mask, "attention_mask", len(ids))) != 0
        tokens = self.renderer.checked(ids, "input_ids has")
        for index, (token, label) in enumerate(zip(ids, labels, strict=True)):
            if label not in (token, NO_LOSS):
                raise BadRow(
                    f"labels[{index}] is {label}, and should be input_ids' {token} or -100: do not shift labels"
                )
        is_target = np.array(labels) != NO_LOSS
        for name in TARGET_MASKS:
            if (mask := row.at(name)) is not None:
                is_target &= np.array(_whole_numbers(mask, name, len(ids))) != 0
        return Record(tokens[real], is_target[real])

    def _from_text(self, row: Columns, result: Encoded, may_split: bool) -> list[Record]:
        refuse_labelled_text(row)
        text, data, eos = row.get("text"), self.data, self.renderer.eos_id
        is_document = isinstance(text, Passage)
        if is_document and not text.strip():
            result.events.append("dropped, with no text")
            return []
        goes_on, text = is_document and not text.is_last, filled_text(text, "text")
        tokens, offsets = self.renderer.text(text, is_document and data.special_tokens_as_text)
        starts = np.maximum.accumulate(offsets[:, 0])  # a token that the tokenizer adds has no place of its own
        if goes_on:
            tokens = tokens[:-1] if tokens[-1] == eos and not offsets[-1].any() else tokens
        elif eos is not None and eos not in (*tokens[offsets[:, 1] >= len(text.rstrip())], *tokens[-1:]):
            tokens, starts = np.append(tokens, eos), np.append(starts, len(text))  # neither text nor tokenizer gave one
        most = data.max_length if data.cuts_rows else min(data.max_length, TEXT_PIECE)
        result.is_split = may_split and (is_document or data.split_text or not data.cuts_rows) and len(tokens) > most
        pieces = split_tokens(text, tokens, starts, most, self.renderer.prompting.bos_id)
        return [Record(each, np.ones(len(each), dtype=bool)) for each in (pieces if result.is_split else [tokens])]

    def _from_chat(self, row: Columns, shape: str, result: Encoded) -> Iterator[Record]:
        conversation, trained = _read_chat(row, shape, result.events)
        if not trained:
            return
        data, template, messages, done = self.data, self.renderer.template, conversation.messages, 0
        result.events += unread_settings(template, conversation)
        for example in self.renderer.examples(conversation, trained, data.special_tokens_as_text, data.split_turns):
            result.events += accepted_omissions(example.omitted, data.allow_omissions, template)
            yield Record(example.tokens, example.is_target)
            done += example.turns
            # No later turn has room either. Counting their own words, and not rendering them, keeps the cost linear.
            if not example.is_target[: data.max_length].any() and _only_grows(messages, trained[done - 1]):
                result.lost_targets += sum(self._count_tokens(messages[turn]) for turn in trained[done:])
                return

    def _count_tokens(self, reply: Message) -> int:
        calls = (json.dumps(call["function"], default=str) for call in reply.get("tool_calls", []))
        return len(self.renderer.text("".join([reply.get("reasoning_content", ""), reply["content"], *calls]))[0])


def _read_chat(row: Columns, shape: str, events: list[str]) -> tuple[Conversation, list[int]]:
    """The conversation through its last trained turn, and the indices of the trained turns."""
    conversation = read_conversation(row, shape)
    messages, first = with_reply(row, conversation) if shape == "prompt" else (conversation.messages, 0)
    trained = _turns_to_train(messages, first)
    if not trained:
        events.append(NO_TARGET)
        return conversation, []
    if trained[-1] + 1 < len(messages):
        events.append("the messages after the last trained turn are left off")
    if any(message.get("weight") and not is_reply(message) for message in messages):
        events.append("a message that is not the assistant's is marked to be trained on, and is not")
    messages = [*messages[: trained[-1]], add_reasoning(row, messages[trained[-1]])]
    return replace(conversation, messages=messages), trained


def _only_grows(messages: list[Message], turn: int) -> bool:
    """Whether later prompts are longer than this turn's. A tool loop loses its reasoning when the user speaks."""
    earlier = takewhile(lambda message: message["role"] != "user", reversed(messages[:turn]))
    has_reasoning = any("reasoning_content" in message or "</think>" in message["content"] for message in earlier)
    return not has_reasoning or all(message["role"] != "user" for message in messages[turn:])


def _whole_numbers(value: Any, column: str, length: int | None = None) -> list[int]:
    numbers = as_structure(value, list, column)
    if not all(type(number) is int for number in numbers):
        raise BadRow(f"{column} should be a list of whole numbers")
    if length not in (None, len(numbers)):
        raise BadRow(f"{column} has {len(numbers)} entries and input_ids has {length}")
    return numbers


def _turns_to_train(messages: list[Message], first: int) -> list[int]:
    opening = next((index for index, message in enumerate(messages) if not is_reply(message)), len(messages))
    replies = [index for index in range(max(first, opening), len(messages)) if is_reply(messages[index])]
    if not replies:
        raise BadRow("no assistant message follows a prompt, so there is nothing to train on")
    trained = [index for index in replies if messages[index].get("weight", 1)]
    for index in trained:
        if not (messages[index]["content"].strip() or messages[index].keys() & {"tool_calls", "reasoning_content"}):
            raise EmptyReply(f"message {index + 1}, the assistant's, is empty")
    return trained


def load_sft(config: Config, renderer: Renderer | Tokenizer) -> Splits[Datum]:
    """Raises InputError for bad rows, by file and line. Safe to call from every rank."""
    renderer = renderer if isinstance(renderer, Renderer) else Renderer.new(config)  # the benchmark gives a tokenizer
    encoder = SftEncoder(renderer, config.data)
    settings = ["sft", *encoder.identity()]
    return load_splits(
        config.data,
        encoder,
        renderer,
        settings,
        lambda record: Datum(record.tokens, record.is_target),
        is_sft=True,
    )
