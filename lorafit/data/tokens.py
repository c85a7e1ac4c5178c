"""Text to token ids that the model has."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lorafit.config.model import ModelConfig
from lorafit.data.disguise import Disguise
from lorafit.data.record import Record
from lorafit.data.row import BadRow
from lorafit.data.template import ChatTemplate, Tools
from lorafit.data.turns import Rendered
from lorafit.errors import InputError
from lorafit.models.files import read_config
from lorafit.models.tokenizer import Tokenizer, generation_stop_ids

MENTION = "{} holds {}, which becomes that special token; data.special_tokens_as_text=true keeps it as text"


class Vocabulary:
    """The model's tokenizer, template and number of embeddings."""

    def __init__(self, model: ModelConfig, tokenizer: Tokenizer | None, special_tokens_as_text: bool = False) -> None:
        config = read_config(model.path, model.revision)
        self.size: int | None = config.get("vocab_size") or config.get("text_config", {}).get("vocab_size")
        self.model = model
        self.special_tokens_as_text = special_tokens_as_text
        self._tokenizer = tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None or not self._tokenizer.is_fast:
            raise InputError(
                f"model.path: {self.model.path} has no tokenizer (tokenizer.json), so only rows of input_ids and "
                "labels can be used, not text or messages. Copy the tokenizer's files into the model's folder."
            )
        return self._tokenizer

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        """Called directly, since transformers' wrapper takes as long as a short row's tokenising."""
        self.tokenizer("")  # transformers clears a saved truncation or padding on first use
        return self.tokenizer.backend_tokenizer

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.model.chat_template_kwargs, self._stop_ids)

    @cached_property
    def _stop_ids(self) -> list[int]:
        return generation_stop_ids(self.model)

    def identity(self) -> list[Any]:
        """Everything here that decides a text's tokens."""
        if self._tokenizer is None or not self._tokenizer.is_fast:
            return [self.size]
        settings = [self.tokenizer.special_tokens_map, self.tokenizer.chat_template, self.model.chat_template_kwargs]
        settings += [self._stop_ids, self.special_tokens_as_text]
        return [self.size, self._backend.to_str(), *settings]

    def encode(self, text: str, add_special_tokens: bool = False) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        """The ids, and where each token starts and ends in the text."""
        return self._arrays(self._backend.encode(text, add_special_tokens=add_special_tokens))

    def encode_text(self, text: str) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        """With what the tokenizer adds, unless the text has its own BOS."""
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return self.encode(text, add_special_tokens=not has_bos)

    def encode_document(self, text: str, events: list[str]) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        """As `encode_text`, but a control token's string is treated as it is in a message."""
        mentions = set(self.template.control_tokens.findall(text))
        if mentions and self.special_tokens_as_text:
            return self._arrays(self._disguise.tokenizer.encode(self._disguise.hide(text)))
        events += [MENTION.format("the text", token) for token in sorted(mentions)]
        return self.encode_text(text)

    def encode_chat(self, rendered: Rendered) -> tuple[Record, list[str]]:
        """The tokens, with those in the spans as targets, and what to warn of."""
        notes = list(rendered.notes)
        if rendered.mentions and self.special_tokens_as_text:
            tokens, offsets = self._encode_mentions_as_text(rendered)
        else:
            tokens, offsets = self.encode(rendered.text)
            mentions = {rendered.text[start:end] for start, end in rendered.mentions}
            notes += [MENTION.format("a message", token) for token in sorted(mentions)]
        is_target = np.zeros(len(tokens), dtype=bool)
        starts, ends = np.ascontiguousarray(offsets.T)
        for start, end in rendered.spans:
            first = ends.searchsorted(start, side="right")
            is_target[first : starts.searchsorted(end)] = True
            if starts[first] < start:
                notes.append(
                    "one token holds the end of the prompt and the start of the reply, as none does in serving"
                )
        return Record(tokens, is_target), notes

    def disguise_of_markup(self, tools: Tools) -> Disguise:
        """Of the control tokens, and of other added tokens that the template writes, such as `</tool_response>`."""
        source = self.template.source(tools)
        written = {token for token in self.template.is_special if len(token) > 1 and token in source}
        return Disguise(self._backend, written | self._control_tokens)

    def _encode_mentions_as_text(self, rendered: Rendered) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        characters = list(rendered.text)
        for start, _ in rendered.mentions:
            characters[start] = self._disguise.stand_ins[characters[start]]
        return self._arrays(self._disguise.tokenizer.encode("".join(characters), add_special_tokens=False))

    @cached_property
    def _disguise(self) -> Disguise:
        return Disguise(self._backend, self._control_tokens)

    @property
    def _control_tokens(self) -> set[str]:
        return set(filter(self.template.control_tokens.fullmatch, self.template.is_special))

    def _arrays(self, encoding: tokenizers.Encoding) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), dtype=np.int64).reshape(-1, 2)
        return self.checked(encoding.ids, "the tokenizer gives"), offsets

    def checked(self, ids: Sequence[int], source: str) -> NDArray[np.integer]:
        size = self.size or 2**31
        if ids and not 0 <= min(ids) <= max(ids) < size:
            outside = next(token for token in ids if not 0 <= token < size)
            raise BadRow(f"{source} the id {outside}, outside the model's vocabulary of {size} tokens")
        return np.array(ids, dtype=np.int32)
