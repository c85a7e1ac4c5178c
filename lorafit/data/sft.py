"""The rows of an SFT run, as Datums whose targets are the assistant's tokens."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from lorafit.config.data import NO_DATA, DataConfig
from lorafit.config.schema import Config
from lorafit.data.chat.conversation import Conversation, add_reasoning, filled_text, read_conversation, with_reply
from lorafit.data.chat.images import with_images
from lorafit.data.chat.messages import Message, is_reply
from lorafit.data.chat.omissions import accepted_omissions, unread_settings
from lorafit.data.chat.renderer import Renderer
from lorafit.data.chat.template import UnfitTemplate
from lorafit.data.columns import SIDES, Columns
from lorafit.data.dataset import Splits, load_splits
from lorafit.data.datum import Datum
from lorafit.data.images import ImageReader, UnfitModel
from lorafit.data.labels import USE_DPO, USE_KTO, rated_bad
from lorafit.data.readers.documents import Passage, split_tokens
from lorafit.data.row import BadRow, EmptyReply, as_structure, fold
from lorafit.data.store import Encoded, TokenRecord
from lorafit.data.tokens import clear_of_images
from lorafit.data.unused import refuse_labelled_text, unused_columns
from lorafit.errors import InputError

ENCODING_KEYS = {"max_length", "split_turns", "split_text", "special_tokens_as_text", "allow_omissions"}
RENDER_KEYS = ENCODING_KEYS - {"max_length", "split_text"} | {"columns", "ignore_columns", "allow_unused_columns"}
RENDER_KEYS |= {"image_folder", "image_urls"}
NO_LOSS = -100
NO_TARGET = "dropped, with no token to train on"
TARGET_MASKS = ("completion_mask", "assistant_masks")  # TRL's
SHAPES = ("input_ids", "messages", "prompt", "text")
TEXT_PIECE = 2048  # tokens in each piece of a text, unless the user chose a length


def load_sft(config: Config, renderer: Renderer) -> Splits[Datum]:
    """Raises InputError for bad rows, by file and line."""
    encoder = SftEncoder(renderer, config.data)
    return load_splits(config.data, encoder, renderer, ["sft", *encoder.identity()], as_datum, takes_documents=True)


def render_row(renderer: Renderer, row: Mapping[str, Any], max_length: int, **settings: Any) -> list[Datum]:
    """Implements `Engine.render`. A row that a run would cut or drop for its length is refused."""
    if unknown := settings.keys() - RENDER_KEYS:
        raise InputError(f"{min(unknown)}: render takes only {', '.join(sorted(RENDER_KEYS))}")
    try:
        data = DataConfig(train=NO_DATA, max_length=max_length, truncate=False, **settings)
    except ValidationError as error:
        raise InputError(*(f"{each['loc'][0]}: {each['msg']}" for each in error.errors())) from None
    try:
        fields = dict(row) if isinstance(row, Mapping) else row
        reader = ImageReader(Path(data.image_folder or ""), data.image_urls, refusal=renderer.image_refusal)
        columns = Columns(
            fields, data.columns_of(data.sources("train")[0]), set(map(fold, data.ignore_columns)), reader
        )
        encoded = SftEncoder(renderer, data).encode(columns)
        unused_columns(columns, strict=not data.allow_unused_columns)
    except BadRow as error:
        raise InputError("row: " + re.sub(rf"\bdata\.(?={'|'.join(RENDER_KEYS)})", "", str(error))) from None
    if encoded.lost_targets:
        raise InputError(f"row: has {max(encoded.lengths):,} tokens, and the engine's max_length is {max_length:,}")
    return list(map(as_datum, encoded.records))


def as_datum(record: TokenRecord) -> Datum:
    return Datum(record.tokens, record.is_target, images=record.images)


@dataclass(frozen=True)
class SftEncoder:
    renderer: Renderer
    data: DataConfig

    def identity(self) -> list[Any]:
        """Returns everything that decides a row's tokens, apart from the row. The token cache's key holds it."""
        return [self.data.model_dump(include=ENCODING_KEYS), self.data.cuts_rows, self.renderer.identity()]

    def __call__(self, row: Columns) -> Encoded:
        """Encodes a row of an SFT run. If the row is meant for DPO or KTO, the result or the error says so."""
        is_pair = all(map(row.name, SIDES))
        try:
            result = self.encode(row)
        except BadRow as error:
            if is_pair and not isinstance(error, UnfitTemplate | UnfitModel):
                raise BadRow(f"{USE_DPO}. For SFT, {error}") from None
            raise
        if is_pair and "completion" not in row.mapped:
            result.events.append(USE_DPO)
        if not any(map(row.name, SIDES)) and (name := rated_bad(row, strict=not self.data.allow_unused_columns)):
            keep = f"data.ignore_columns=[{name}] keeps them"
            return Encoded(events=[f"left out, as {name} marks the reply as bad; {keep}, and {USE_KTO}"])
        return result

    def judged(self, row: Columns) -> Encoded:
        """Encodes the one reply that DPO or KTO judges. Their losses take it as one sequence, so it is never split."""
        result = self.encode(row, is_judged=True)
        if len(result.records) > 1:
            later = ["a reply's later turns, which it serves after a rewritten conversation"]
            result.events += accepted_omissions(later, self.data.allow_omissions, self.renderer.template)
        return replace(result, records=result.records[:1])

    def encode(self, row: Columns, is_judged: bool = False) -> Encoded:
        result = Encoded()
        shape = row.shape(SHAPES)
        if shape == "input_ids":
            whole = [self._from_ids(row)]
        elif shape == "text":
            whole = self._from_text(row, result, may_split=not is_judged)
        else:
            whole = list(self._from_chat(row, shape, result, is_judged))
        for tokens, is_target, *_, images in whole:
            result.lengths.append(len(tokens))
            is_target[:1] = False
            end, limit = clear_of_images(self._kept(is_target), images), f"data.max_length={self.data.max_length}"
            result.lost_targets += int(np.count_nonzero(is_target[end:]))
            if not is_target.any():
                result.events.append(NO_TARGET)
            elif not is_target[:end].any():
                why = NO_TARGET if self.data.cuts_rows else "dropped, with no whole reply"
                result.events.append(f"{why} within {limit}")
            else:
                kept = tuple(span for span in images if span.stop <= end)
                result.records.append(TokenRecord(tokens[:end], is_target[:end], images=kept))
                result.events += self.renderer.image_notes(kept)
                if self.data.cuts_rows and end < len(tokens):
                    hint = "; data.split_text=true keeps all of a text" if shape == "text" else ""
                    result.events.append(f"cut at {limit}{hint}")
                elif is_target[end:].any():
                    result.events.append(f"ended at the last whole turn within {limit}")
        return result

    def _kept(self, is_target: NDArray[np.bool_]) -> int:
        """Returns how many of an example's tokens stay."""
        if self.data.cuts_rows or len(is_target) <= self.data.max_length:
            return min(len(is_target), self.data.max_length)
        ends_a_turn = is_target[: self.data.max_length] & ~is_target[1 : self.data.max_length + 1]
        return int(np.flatnonzero(ends_a_turn).max(initial=-1)) + 1

    def _from_ids(self, row: Columns) -> TokenRecord:
        ids = _whole_numbers(row.get("input_ids"), "input_ids")
        labels = ids if row.get("labels") is None else _whole_numbers(row.get("labels"), "labels", len(ids))
        mask = row.at("attention_mask")
        real = np.array([1] * len(ids) if mask is None else _whole_numbers(mask, "attention_mask", len(ids))) != 0
        tokens = self.renderer.checked(ids, "input_ids has")
        for at, (token, label) in enumerate(zip(ids, labels, strict=True)):
            if label not in (token, NO_LOSS):
                raise BadRow(f"labels[{at}] is {label}, and should be input_ids' {token} or -100: do not shift labels")
        is_target = np.array(labels) != NO_LOSS
        for name in TARGET_MASKS:
            if (mask := row.at(name)) is not None:
                is_target &= np.array(_whole_numbers(mask, name, len(ids))) != 0
        return TokenRecord(tokens[real], is_target[real])

    def _from_text(self, row: Columns, result: Encoded, may_split: bool) -> list[TokenRecord]:
        refuse_labelled_text(row, strict=not self.data.allow_unused_columns)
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
        return [TokenRecord(each, np.ones(len(each), dtype=bool)) for each in (pieces if result.is_split else [tokens])]

    def _from_chat(self, row: Columns, shape: str, result: Encoded, is_judged: bool) -> Iterator[TokenRecord]:
        conversation, trained = _read_chat(row, shape, result.events, is_judged)
        if not trained:
            return
        data, template, messages, done = self.data, self.renderer.template, conversation.messages, 0
        result.events += unread_settings(template, conversation)
        for example in self.renderer.examples(conversation, trained, data.special_tokens_as_text, data.split_turns):
            result.events += accepted_omissions(example.omitted, data.allow_omissions, template)
            yield TokenRecord(example.tokens, example.is_target, images=example.images)
            done += example.turns
            # No later turn has room either. Counting their own words, and not rendering them, keeps the cost linear.
            if not example.is_target[: data.max_length].any() and _only_grows(messages, trained[done - 1]):
                result.lost_targets += sum(self._count_tokens(messages[turn]) for turn in trained[done:])
                return

    def _count_tokens(self, reply: Message) -> int:
        calls = (json.dumps(call["function"], default=str) for call in reply.get("tool_calls", []))
        return len(self.renderer.text("".join([reply.get("reasoning_content", ""), reply["content"], *calls]))[0])


def _read_chat(row: Columns, shape: str, events: list[str], is_judged: bool) -> tuple[Conversation, list[int]]:
    """Returns the conversation through its last trained turn, and the indices of the trained turns."""
    conversation = read_conversation(row, shape)
    messages, first = with_reply(row, conversation) if shape == "prompt" else (conversation.messages, 0)
    messages = with_images(row, messages)
    if is_judged and not first:  # A label is about what follows the prompt, or else about the last reply alone.
        last = max((index for index, message in enumerate(messages) if is_reply(message)), default=0)
        first = len(conversation.messages) if shape == "prompt" else last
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
    roles = [message["role"] for message in messages]
    opening = next((index for index, role in enumerate(roles) if role != "assistant"), len(roles))
    if "user" in roles and "assistant" in roles[roles.index("user") :]:  # A greeting may follow the system message.
        opening = roles.index("user")
    replies = [index for index in range(max(first, opening), len(messages)) if is_reply(messages[index])]
    if not replies:
        raise BadRow("no assistant message follows a prompt, so there is nothing to train on")
    trained = [index for index in replies if messages[index].get("weight", 1)]
    for index in trained:
        if not (messages[index]["content"].strip() or messages[index].keys() & {"tool_calls", "reasoning_content"}):
            raise EmptyReply(f"message {index + 1}, the assistant's, is empty")
    return trained
