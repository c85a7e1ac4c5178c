"""A model's chat template: the text of a conversation, and the tokens that end a turn."""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

import jinja2

from lorafit.config.model import ModelConfig
from lorafit.data.ends import NEXT, QUESTION, TOOL, EndFinder, TurnEnds, any_of
from lorafit.data.messages import Message
from lorafit.data.row import BadRow
from lorafit.errors import InputError
from lorafit.models.tokenizer import Tokenizer, generation_stop_ids

log = logging.getLogger(__name__)

type Tools = list[dict[str, Any]]

# A template that writes today's date would give a resumed run other tokens.
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
FIXED_DATE = date(2025, 1, 1)
OUR_ARGUMENTS = {
    "conversation", "conversations", "messages", "tools", "chat_template", "tokenize", "add_generation_prompt",
    "continue_final_message", "return_assistant_tokens_mask",
}  # fmt: skip


class UnfitTemplate(BadRow):
    """The template cannot express a sound row. Skipping bad rows does not skip these."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"the chat template {fault}; set model.chat_template to one that does not")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any], stop_ids: Iterable[int] = ()) -> None:
        """`stop_ids` are the generation config's."""
        if taken := OUR_ARGUMENTS & variables.keys():
            raise InputError(f"model.chat_template_kwargs: lorafit sets {', '.join(sorted(taken))} itself; remove it")
        self.tokenizer = tokenizer
        self.variables = variables
        self.stop_ids = {*stop_ids, tokenizer.eos_token_id} - {None}
        added = {number: token for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.is_special = {token.content: token.special for token in added.values()}
        self.known_stops = {added[number].content for number in self.stop_ids & added.keys()}
        self._finder = EndFinder(self.is_special, self.known_stops)

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools,
        as_prompt: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """With `as_prompt`, the text ends where the assistant begins to write. `variables` override the model's."""
        if variables and (taken := OUR_ARGUMENTS & variables.keys()):
            raise BadRow(f"chat_template_kwargs: lorafit sets {', '.join(sorted(taken))} itself; remove it")
        settings = {**self.variables, **(variables or {}), "add_generation_prompt": as_prompt}
        if self._wants_parts:
            messages = [_with_parts(message) for message in messages]
        try:
            return self._apply(messages, tools, settings)
        except BadRow as refusal:
            # Most templates take a call's arguments as an object. Some join them to a string.
            if not isinstance(refusal.__cause__, TypeError) or not any("tool_calls" in turn for turn in messages):
                raise
        return self._apply([_with_arguments_as_text(message) for message in messages], tools, settings)

    def source(self, tools: Tools) -> str:
        return _with_fixed_date(self.tokenizer.get_chat_template(tools=tools or None))

    def _apply(self, messages: Sequence[Message], tools: Tools, settings: Mapping[str, Any]) -> str:
        source = self.source(tools)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools or None, chat_template=source, tokenize=False, **settings
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"model.chat_template: line {error.lineno} is not valid Jinja: {error.message}") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRow(f"the chat template (model.chat_template) refuses the row: {error}") from error

    @cached_property
    def _wants_parts(self) -> bool:
        """Some vision models' templates read content only as a list of parts."""

        def shows(message: Message) -> bool:
            try:
                return NEXT in self._apply([message], [], self.variables)
            except BadRow:
                return False

        return not shows(QUESTION) and shows(_with_parts(QUESTION))

    @cached_property
    def ends(self) -> TurnEnds | None:
        """None for a template that needs more than a question and tools. `ends_after` can give it a row's."""
        question = {"role": "user", "content": "Hello"}
        plain, with_tools = (self.ends_after([question], tools) for tools in ([], [TOOL]))
        if plain and with_tools:
            plain.stops |= with_tools.stops
            plain.call = with_tools.call or plain.call
        return plain or with_tools

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """The special tokens, and the added ones that end or begin a turn."""
        ends = self.ends or TurnEnds(self.known_stops)
        tokens = {token for token, special in self.is_special.items() if special} | ends.stops | ends.separators
        return any_of(token for token in tokens if len(token) > 1)  # one character has no other spelling

    def ends_after(
        self, prompt: list[Message], tools: Tools, variables: Mapping[str, Any] | None = None
    ) -> TurnEnds | None:
        return self._finder.find(lambda turns: self.render([*prompt, *turns], tools, variables=variables))


@lru_cache(maxsize=8)
def _with_fixed_date(source: str) -> str:
    return TODAY.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), source)


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message


def stop_token_ids(tokenizer: Tokenizer, model: ModelConfig | None = None) -> list[int]:
    """Where sampling stops: the tokenizer's EOS, the generation config's, and what ends a reply or a tool call."""
    if model is None:
        template = ChatTemplate(tokenizer, {})
    else:
        template = ChatTemplate(tokenizer, model.chat_template_kwargs, generation_stop_ids(model))
    if template.ends is None:
        log.warning("The chat template refuses a plain conversation, so only the model's own EOS tokens stop a reply.")
        return sorted(template.stop_ids)
    return sorted({*template.stop_ids, *tokenizer.convert_tokens_to_ids(list(template.ends.stops))})
