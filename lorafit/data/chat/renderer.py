"""Turns conversations and text into token ids, in the way that a model is prompted."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from lorafit.config.engine import EngineSettings, ModelConfig
from lorafit.config.schema import Config
from lorafit.data.chat.conversation import Conversation
from lorafit.data.chat.images import MARK, images_of
from lorafit.data.chat.messages import Message, map_strings
from lorafit.data.chat.prompting import completed, new_prompting
from lorafit.data.chat.template import HELLO, ChatTemplate, any_of
from lorafit.data.chat.turns import Rendered, ServedTurn, render_turns, served_prompt
from lorafit.data.row import BadRow
from lorafit.data.tokens import ImageSpan, Tokens
from lorafit.errors import InputError
from lorafit.models.families import read_vision, takes_no_images
from lorafit.models.files import read_config
from lorafit.models.image import Image
from lorafit.models.image_processor import Expansion, ImageProcessor, published_settings
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import Tokenizer, load_tokenizer

type Ids = NDArray[np.integer]
type AsText = bool | Literal["auto"]  # as `data.special_tokens_as_text`

PRIVATE_USE = 0x100000  # the last plane of Unicode, which no text has a use for


class SpecialTokenEscaper:
    """Keeps text that spells a special token from becoming that token, by putting a stand-in for its first character.

    Added tokens are matched before the normalizer runs, so one that starts with a stand-in is read as text. The
    normalizer then undoes the stand-in. A stand-in is one character, so escaping moves nothing.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, tokens: Collection[str]) -> None:
        self._plain = tokenizer
        self._tokens = {token for token in tokens if len(token) > 1}  # one character has no other spelling
        firsts = sorted({token[0] for token in self._tokens})
        self._stand_ins = {first: chr(PRIVATE_USE + number) for number, first in enumerate(firsts)}
        self._all, self._any_stand_in = any_of(self._tokens), any_of(self._stand_ins.values())

    def hide(self, text: str, tokens: re.Pattern[str] | None = None) -> str:
        """Escapes the tokens that the pattern matches, or else all of them."""
        return (tokens or self._all).sub(lambda token: self._stand_ins[token[0][0]] + token[0][1:], text)

    def reveal(self, text: str) -> str:
        for first, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, first)
        return text

    def encode(self, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
        tokenizer = self.tokenizer if self._any_stand_in.search(text) else self._plain
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        spec = json.loads(self._plain.to_str())
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in self._tokens
        steps = [{"type": "Replace", "pattern": {"String": new}, "content": c} for c, new in self._stand_ins.items()]
        spec["normalizer"] = {"type": "Sequence", "normalizers": [*steps, *filter(None, [spec["normalizer"]])]}
        return tokenizers.Tokenizer.from_str(json.dumps(spec))


class ChatTokens(NamedTuple):
    tokens: Ids
    is_target: NDArray[np.bool_]
    turns: int  # how many replies it trains on
    omitted: list[str]  # what the template leaves out of the conversation
    images: tuple[ImageSpan, ...] = ()

    def as_tokens(self) -> Tokens:
        return Tokens(self.tokens, self.images)


class _Place(NamedTuple):
    """An image in a text."""

    image: Image
    expansion: Expansion
    mark: int  # where its mark stood
    start: int  # where its expansion starts, once all the marks are expanded


def _moved(at: int, places: Sequence[_Place]) -> int:
    """Returns where a character lies once the marks before it are expanded."""
    return at + sum(len(place.expansion.text) - 1 for place in places if place.mark < at)


class Renderer:
    """Applies a Prompting with the model's tokenizer. Without a tokenizer it can only check ids."""

    def __init__(self, model: ModelConfig, tokenizer: Tokenizer | None, prompting: Prompting) -> None:
        config = read_config(model.path, model.revision)
        self.stored_rows: int | None = config.get("vocab_size") or config.get("text_config", {}).get("vocab_size")
        # A token beyond the checkpoint's rows gets one when a run finds it in the data.
        self.vocab_size = self.stored_rows and max(self.stored_rows, model.vocab_size or 0, len(tokenizer or ()))
        self.model, self.tokenizer, self.prompting = model, tokenizer, prompting
        self.vision = read_vision(config)

    @classmethod
    def new(cls, config: Config | EngineSettings) -> "Renderer":
        """Makes the renderer of a run that begins now."""
        tokenizer = load_tokenizer(config.model)
        return cls(config.model, tokenizer, new_prompting(config, tokenizer))._with_template()

    @classmethod
    def of(cls, stored: Prompting, model: ModelConfig, tokenizer: Tokenizer | None) -> "Renderer":
        """Makes the renderer of a trained adapter. A template or variables that `model` states come first."""
        return cls(model, tokenizer, completed(stored, model, tokenizer))._with_template()

    def prompt(self, conversation: Conversation, as_text: AsText = "auto") -> ChatTokens:
        """Returns what the model is served before it writes the conversation's next message."""
        prompt = self._as_formatted(conversation)
        turn = ServedTurn(prompt) if prompt else served_prompt(self.template, self._escaped(conversation, as_text))
        return self._encode_chat(Rendered.of(turn), as_text, images_of(conversation.messages))

    def examples(
        self, conversation: Conversation, turns: Sequence[int], as_text: AsText = "auto", apart: bool = False
    ) -> Iterator[ChatTokens]:
        """Makes the replies at these indices targets, each after the prompt that it is served. See `render_turns`."""
        messages = [*conversation.messages]
        for turn in turns:
            messages[turn] = self._ended_once(messages[turn])
        escaped = self._escaped(replace(conversation, messages=messages), as_text)
        reply, end = escaped.messages[-1], self.template.ends.reply
        if end and reply.keys() == {"role", "content"} and (prompt := self._as_formatted(conversation)):
            begun = prompt.rpartition(self.template.reply_header)[2].lstrip()
            texts = iter([Rendered.of(ServedTurn(prompt, reply["content"].removeprefix(begun) + end))])
        else:
            texts = render_turns(self.template, escaped, turns, apart)
        images = images_of(messages)
        return (self._encode_chat(rendered, as_text, images) for rendered in texts)

    def encode(self, text: str, images: Sequence[Image] = (), after: str = "") -> Tokens:
        """Tokenises the end of what `template.render` gave for escaped messages that hold these images.

        `after` is the token before it, since a tokenizer may add or strip a space at the start of a text.
        """
        images = images[len(images) - text.count(MARK) :] if images else ()
        text, places = self._expanded(after + text, images)
        tokens, offsets = self._arrays(self.escaper.encode(text))
        return Tokens(tokens, self._spans(places, offsets))[int(np.count_nonzero(offsets[:, 0] < len(after))) :]

    def image_tokens(self, image: Image) -> Tokens:
        """Returns the tokens of one image's span. Any that the chat template writes around an image are not in it."""
        if self.image_refusal:
            raise InputError(f"model.path: {self.image_refusal}")
        try:
            tokens = self.encode(MARK, [image])
        except BadRow as error:
            raise InputError(str(error)) from None
        return tokens[tokens.images[0].start : tokens.images[0].stop]

    @cached_property
    def image_refusal(self) -> str | None:
        """Why this model cannot be shown an image, if it cannot."""
        if self.vision is None:
            return takes_no_images(read_config(self.model.path, self.model.revision))
        if self.tokenizer is None or published_settings(self.model) is None:
            return f"{self.model.path} lacks its tokenizer or its preprocessor_config.json; copy them there"
        return None

    def image_notes(self, spans: Sequence[ImageSpan]) -> list[str]:
        """Says so if the default bound on the pixels, which the user did not choose, has shrunk one of these images."""
        if not (spans and self.vision and self.vision.pixels_per_token) or self.model.image_kwargs:
            return []
        most = self.prompting.image_kwargs["size"]["longest_edge"]
        note = f"an image is scaled down to {most:,} pixels; model.image_kwargs.max_pixels sets another bound"
        return [note] * any(span.image.width * span.image.height > most for span in spans)

    def text(self, text: str, as_text: AsText = False) -> tuple[Ids, Ids]:
        """Returns the ids from BOS on, and each token's start and end in the text. An added token has no length."""
        text = self.escaper.hide(self.escape(text, as_text) if as_text else text, self._spelt_out)
        tokens, offsets = self._arrays(self.escaper.encode(text, add_special_tokens=not text.startswith(self._bos)))
        if (bos := self.prompting.bos_id) is not None and tokens[:1].tolist() != [bos]:
            tokens, offsets = np.insert(tokens, 0, bos), np.insert(offsets, 0, 0, axis=0)
        for untrained, trained in self._replaced_ids.items():
            tokens[tokens == untrained] = trained
        return tokens, offsets

    @cached_property
    def eos_id(self) -> int | None:
        """The token that ends a document."""
        eos = self.template.tokenizer.eos_token_id
        return self._replaced_ids.get(eos, eos)

    def escape(self, text: str, as_text: AsText = "auto") -> str:
        """Escapes a row's or a user's text, so that the tokens of turns, or all special tokens, stay text in it."""
        return self.escaper.hide(text, self._special_tokens if as_text is True else self._turn_tokens)

    def checked(self, ids: Sequence[int], source: str) -> Ids:
        size = self.vocab_size or 2**31
        if ids and not 0 <= min(ids) <= max(ids) < size:
            outside = next(token for token in ids if not 0 <= token < size)
            raise BadRow(f"{source} the id {outside}, outside the model's vocabulary of {size} tokens")
        return np.array(ids, dtype=np.int32)

    def identity(self) -> list[Any]:
        """Returns everything here that decides a text's tokens."""
        if self.tokenizer is None or not self.tokenizer.is_fast:
            return [self.vocab_size]
        unrelated = {"date", "stop", "plain_text", "quantize", "quantize_experts", "revision"}
        prompting = self.prompting.model_dump(exclude=unrelated)
        images = [published_settings(self.model), self.model.image_kwargs]
        return [self.vocab_size, self._backend.to_str(), self.tokenizer.special_tokens_map, prompting, images]

    @cached_property
    def template(self) -> ChatTemplate:
        if self.tokenizer is None or not self.tokenizer.is_fast:
            raise InputError(
                f"model.path: {self.model.path} has no tokenizer (tokenizer.json), so only rows of input_ids and "
                "labels can be used, not text or messages. Copy the tokenizer's files into the model's folder."
            )
        placeholder = self.tokenizer.convert_ids_to_tokens(self.vision.placeholder_id) if self.vision else None
        return ChatTemplate(self.tokenizer, self.prompting, placeholder)

    @cached_property
    def escaper(self) -> SpecialTokenEscaper:
        """It can escape special and untrained tokens, and others that the template writes, like </tool_response>."""
        template, source = self.template, str(self.prompting.chat_template)
        written = {token for token in template.is_special if token in source}
        tokens = {*written, *template.special_tokens, *self.prompting.untrained, *self.prompting.replaced}
        return SpecialTokenEscaper(self._backend, tokens)

    def _with_template(self) -> "Renderer":
        """Gives the tokenizer the template too, since users call its own `apply_chat_template`."""
        if self.tokenizer is not None:
            self.tokenizer.chat_template = self.prompting.chat_template
        return self

    def _escaped(self, conversation: Conversation, as_text: AsText) -> Conversation:
        """Escapes every message, so that no mention of a token can pass for the end of a turn."""
        escape = partial(self.escape, as_text=as_text)
        messages, tools = map_strings([conversation.messages, conversation.tools], escape)
        if self.template.placeholder in self.template.special_tokens and images_of(messages):
            # vLLM finds an image's place by its placeholder, so one that is typed stays text.
            hide = partial(self.escaper.hide, tokens=any_of([self.template.placeholder]))
            messages, tools = map_strings([messages, tools], hide)
        return replace(conversation, messages=messages, tools=tools)

    def _ended_once(self, reply: Message) -> Message:
        """Many data sets append the end-of-turn token to each reply. After a space, it is a word of the sentence."""
        content = reply["content"].rstrip()
        ends = self.template.ends.stops | self.prompting.replaced.keys()
        while end := next((token for token in ends if content.endswith(token)), None):
            if (rest := content.removesuffix(end)).endswith(" ") or not rest.strip():
                break
            reply, content = reply | {"content": rest}, rest.rstrip()
        return reply

    def _as_formatted(self, conversation: Conversation) -> str | None:
        """Returns the prompt as the row wrote it, if that is in this template's own format already."""
        text, header, bos = conversation.written, self.template.reply_header, self._bos
        for untrained, trained in self.prompting.replaced.items():
            text = text.replace(untrained, trained)
        if not (text and header and self._turn_tokens.match(text)):
            return None
        _, found, begun = text.rpartition(header)
        if not found or self._turn_tokens.search(begun):
            return None
        return bos + text if self.template.sample(HELLO).startswith(bos) and not text.startswith(bos) else text

    def _encode_chat(self, rendered: Rendered, as_text: AsText, images: Sequence[Image]) -> ChatTokens:
        """The text may end before the conversation does, and then holds only the first of the images."""
        text = rendered.text if as_text else self.escaper.reveal(rendered.text)
        if self.prompting.untrained:
            text = self._with_targets_spelt_out(text, rendered)
        text, places = self._expanded(text, images)
        replies = [(_moved(start, places), _moved(end, places)) for start, end in rendered.spans]
        tokens, offsets = self._encode_as_served(text, [start for start, _ in replies])
        is_target = np.zeros(len(tokens), dtype=bool)
        starts, ends = np.ascontiguousarray(offsets.T)
        for start, end in replies:
            is_target[ends.searchsorted(start, side="right") : starts.searchsorted(end)] = True
        omitted = list(dict.fromkeys(rendered.omitted))
        return ChatTokens(tokens, is_target, len(replies), omitted, self._spans(places, offsets))

    def _expanded(self, text: str, images: Sequence[Image]) -> tuple[str, list[_Place]]:
        """Puts what the processor writes for each image in the place of its mark."""
        if not images:
            return text, []
        first, *rest = text.split(MARK, len(images))
        pieces, places, mark, start = [first], [], len(first), len(first)
        for image, following in zip(images, rest, strict=False):
            try:
                expansion = self._processor.expansion(image.width, image.height)
            except ValueError as error:
                raise BadRow(f"the processor refuses an image of {image.width}x{image.height}: {error}") from None
            places.append(_Place(image, expansion, mark, start))
            pieces += [expansion.text, following]
            mark, start = mark + 1 + len(following), start + len(expansion.text) + len(following)
        return "".join(pieces), places

    def _spans(self, places: Sequence[_Place], offsets: Ids) -> tuple[ImageSpan, ...]:
        """An image's margin stays outside its span, since the line breaks in it may join a neighbour's in one token."""
        if not (places and self.vision):
            return ()
        settings, margin = json.dumps(self.prompting.image_kwargs, sort_keys=True), len(self.vision.margin)
        starts, spans = np.ascontiguousarray(offsets[:, 0]), []
        for image, (text, grid), _, start in places:
            first, stop = starts.searchsorted([start + margin, start + len(text) - margin]).tolist()
            spans.append(ImageSpan(image, first, stop - first, settings, grid))
        return tuple(spans)

    @cached_property
    def _processor(self) -> ImageProcessor:
        assert self.vision is not None
        return ImageProcessor(self.model, self.vision, self.prompting.image_kwargs)

    def _with_targets_spelt_out(self, text: str, rendered: Rendered) -> str:
        places = [0, *chain.from_iterable(rendered.spans), len(text)]
        parts = [text[start:end] for start, end in pairwise(places)]
        parts[1::2] = [self.escaper.hide(reply, self._spelt_out_in_replies) for reply in parts[1::2]]
        return "".join(parts)

    def _encode_as_served(self, text: str, reply_starts: list[int]) -> tuple[Ids, Ids]:
        """A served prompt is tokenised by itself, so no token may hold both its end and the start of the reply."""
        tokens, offsets = self._arrays(self.escaper.encode(text))
        starts, ends = np.ascontiguousarray(offsets.T)
        cuts = [start for start in reply_starts if starts[ends.searchsorted(start, side="right")] < start]
        if not cuts:
            return tokens, offsets
        parts = [self._encode_part(text, start, end) for start, end in pairwise([0, *cuts, len(text)])]
        return np.concatenate([tokens for tokens, _ in parts]), np.concatenate([offsets for _, offsets in parts])

    def _encode_part(self, text: str, start: int, end: int) -> tuple[Ids, Ids]:
        """A later part follows a token, since some tokenizers put a space before the first word of a text."""
        lead = min(self.template.ends.stops, default="") if start else ""
        tokens, offsets = self._arrays(self.escaper.encode(lead + text[start:end]))
        return tokens[bool(lead) :], offsets[bool(lead) :] + start - len(lead)

    def _arrays(self, encoding: tokenizers.Encoding) -> tuple[Ids, Ids]:
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), dtype=np.int64).reshape(-1, 2)
        return self.checked(encoding.ids, "the tokenizer gives"), offsets

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        """We call this directly, since transformers' wrapper takes as long as tokenising a short row."""
        self.template.tokenizer("")  # transformers clears a saved truncation or padding on first use
        return self.template.tokenizer.backend_tokenizer

    @cached_property
    def _bos(self) -> str:
        return self.template.tokenizer.bos_token or "\0"

    @cached_property
    def _turn_tokens(self) -> re.Pattern[str]:
        return any_of({*self.template.turn_tokens, *self.prompting.replaced})

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        """A reply's reasoning may stand between special tokens, which it needs as such."""
        tags = "".join(self.template.thought_tags)
        return any_of(token for token in self.template.special_tokens if token not in tags)

    @cached_property
    def _spelt_out(self) -> re.Pattern[str]:
        return any_of({*self.prompting.untrained} - self.template.turn_tokens - self.prompting.replaced.keys())

    @cached_property
    def _spelt_out_in_replies(self) -> re.Pattern[str]:
        return any_of({*self.prompting.untrained} - self.template.ends.stops)

    @cached_property
    def _replaced_ids(self) -> dict[int, int]:
        number = self.template.tokenizer.convert_tokens_to_ids
        return {number(untrained): number(trained) for untrained, trained in self.prompting.replaced.items()}
