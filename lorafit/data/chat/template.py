"""Renders conversations with a model's chat template, and learns its markup from sample conversations."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from lorafit.data.chat.images import MARK, as_parts, images_of
from lorafit.data.chat.messages import Message, map_strings
from lorafit.data.row import BadRow
from lorafit.errors import InputError
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import Tokenizer

type Tools = list[dict[str, Any]]
type Variables = Mapping[str, Any]

LAST, NEXT = "Zq7last", "Zq7next"  # the last words of a sample turn, and the first of the message after it
QUESTION = {"role": "user", "content": NEXT}
REPLY = {"role": "assistant", "content": LAST}
REASONED = {"role": "assistant", "content": NEXT, "reasoning_content": LAST, "thinking": LAST}
CALL = {"id": "call00001", "type": "function", "function": {"name": "echo", "arguments": {"text": LAST}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "echo", "tool_call_id": CALL["id"], "content": NEXT}
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any"}}, "required": ["text"]}
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {"name": "echo", "description": "Repeats text", "parameters": PARAMETERS},
}
OUR_ARGUMENTS = {
    "conversation", "conversations", "messages", "tools", "chat_template", "tokenize", "add_generation_prompt",
    "continue_final_message", "return_assistant_tokens_mask",
}  # fmt: skip
HELLO, SYSTEM = {"role": "user", "content": "Hello"}, {"role": "system", "content": "Be brief."}
TYPED = "\U0010fffc"  # stands in for a placeholder that a message spells, while the template's own are found
IN_ASCII_JSON = re.compile(r"\\udbc0\\udc[0-9a-f]{2}")


@dataclass
class TurnEnds:
    stops: set[str]  # generation ends at the first of these
    reply: str | None = None  # ends a reply that the user answers. It is no stop if it also ends the reasoning
    call: str | None = None  # ends a turn that calls a tool

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return any_of(self.stops)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class EndFinder:
    """Reads a template's ends of turn from sample turns. The model's own stop tokens come before any other."""

    def __init__(self, template: "ChatTemplate", prompt: list[Message], tools: Tools) -> None:
        self.template, self.prompt, self.tools = template, prompt, tools
        self.is_special, self.known = template.is_special, template.known_stops
        self.pattern = any_of(self.is_special)

    def find(self) -> TurnEnds | None:
        """Returns None if the template refuses the samples. It may still take real rows."""
        ends = TurnEnds(set(self.known))
        if (at_end := self._closing([REPLY])) is None:
            return None
        between = self._closing([REPLY, QUESTION]) or []
        inner = self._closing([REASONED]) or []  # the tokens between a turn's reasoning and its answer
        # A token that also ends the reasoning is no stop, or the model would never answer.
        last = self._best([token for token in at_end if token not in inner])
        ends.reply = last if last in between else self._best(between)
        if ends.reply in at_end or last is None:
            last = ends.reply
        ends.stops.update(token for token in (last, ends.reply) if token and token not in inner)
        if (call := self._closing([CALLING])) is not None:
            answered = self._closing([CALLING, RESULT]) or []
            # Where a reply has no closing token, the next speaker's ends the turn.
            unnamed = call[-1:] if at_end else answered[len(call) :]
            named = [token for token in (*call, *answered) if token in ends.stops]
            ends.call = next(iter(named or [token for token in unnamed if self.is_special[token]]), None)
            ends.stops.update(filter(None, [ends.call]))
        return ends

    def _closing(self, turns: list[Message]) -> list[str] | None:
        """Returns the added tokens from the sample turn's last words to the next message."""
        try:
            _, found, rest = self.template.render([*self.prompt, *turns], self.tools).partition(LAST)
        except BadRow:
            return None
        return self.pattern.findall(rest.partition(NEXT)[0]) if found else None

    def _best(self, tokens: list[str]) -> str | None:
        """Picks the first token that the model stops at, or else the first special one, or else the first."""
        return min(tokens, key=lambda token: (token not in self.known, not self.is_special[token]), default=None)


class ThoughtTags(NamedTuple):
    opening: str
    closing: str
    gap: str = ""  # between the thought and the answer

    def lead_of(self, prompt: str) -> str:
        """Returns the end of a prompt that opens a thought, or closes an empty one to turn thinking off."""
        opening, closing = re.escape(self.opening), re.escape(self.closing)
        lead = re.search(rf"({opening}\s*)?({closing}\s*)?\Z", prompt[-100:])
        return lead[0] if lead else ""

    def split(self, reply: str) -> tuple[str, str] | None:
        """Returns the thought and the answer, if the reply has a thought."""
        thought, closing, answer = reply.partition(self.closing)
        return (thought.strip().removeprefix(self.opening).strip(), answer) if closing else None


# A template has the first of these that its source holds. The first also serves where it holds none.
THOUGHT_TAGS = (
    ThoughtTags("<think>", "</think>", "\n\n"),
    ThoughtTags("<|channel>thought", "<channel|>"),
    ThoughtTags("[THINK]", "[/THINK]"),
    ThoughtTags("<seed:think>", "</seed:think>"),
    ThoughtTags("<|START_THINKING|>", "<|END_THINKING|>"),
)


class UnfitTemplate(BadRow):
    """The template cannot express a sound row. Skipping bad rows does not skip these."""

    def __init__(self, fault: str, fix: str = "set model.chat_template to one that does not") -> None:
        super().__init__(f"the chat template {fault}; {fix}")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, prompting: Prompting, placeholder: str | None = None) -> None:
        """`placeholder` is the token that the template writes for an image."""
        self.tokenizer, self.variables, self.placeholder = tokenizer, prompting.chat_template_kwargs, placeholder
        if taken := OUR_ARGUMENTS & self.variables.keys():
            raise InputError(f"model.chat_template_kwargs: lorafit sets {', '.join(sorted(taken))} itself; remove it")
        self._sources = prompting.chat_template or ""
        added = {number: token for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.is_special = {token.content: token.special for token in added.values()}  # of every added token
        self.known_stops = {added[number].content for number in added.keys() & prompting.stop_ids}

    def source(self, tools: Tools) -> str:
        if isinstance(sources := self._sources, str):
            return sources
        if (name := "tool_use" if tools and "tool_use" in sources else "default") not in sources:
            raise InputError(f"model.chat_template: the model has {', '.join(sources)}, but no default; give one")
        return sources[name]

    def render(
        self, messages: Sequence[Message], tools: Tools, as_prompt: bool = False, variables: Variables | None = None
    ) -> str:
        """With `as_prompt`, the text ends where the assistant begins to write. `variables` override the model's.

        The text has a MARK for each image, which `Renderer.encode` expands.
        """
        if count := len(images_of(messages)):
            return self._render_with_images(messages, tools, as_prompt, variables, count)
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

    def sample(self, *messages: Message, as_prompt: bool = False) -> str:
        """Returns the text of made-up messages, to learn the markup from. Empty if the template refuses them."""
        with suppress(BadRow):
            return self.render(messages, [], as_prompt)
        return ""

    @cached_property
    def ends(self) -> TurnEnds:
        """Finds the tokens that end a turn. If the template refuses every sample, the model's own stop tokens stand."""
        for prompt in ([HELLO], [SYSTEM, HELLO]):
            plain, with_tools = (EndFinder(self, prompt, tools).find() for tools in ([], [TOOL]))
            if plain and with_tools:
                plain.stops |= with_tools.stops
                plain.call = with_tools.call or plain.call
            if ends := plain or with_tools:
                return ends
        return TurnEnds(self.known_stops)

    @cached_property
    def thought_tags(self) -> ThoughtTags:
        return next((tags for tags in THOUGHT_TAGS if tags.closing in str(self._sources)), THOUGHT_TAGS[0])

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The tokens that open and close turns and documents. Those around reasoning belong to a turn's content."""
        chats = self.sample(HELLO, REPLY, QUESTION, as_prompt=True) + self.sample(SYSTEM, HELLO)
        written = {token for token in self.is_special if token in chats and token not in "".join(self.thought_tags)}
        named = self.is_special.keys() & map(str, self.tokenizer.special_tokens_map.values())
        return {token for token in written | named | self.ends.stops if len(token) > 1 and not token.isalnum()}

    @cached_property
    def special_tokens(self) -> set[str]:
        return {token for token, special in self.is_special.items() if special and len(token) > 1} | self.turn_tokens

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        return any_of(self.special_tokens)

    @cached_property
    def reply_header(self) -> str:
        """What stands between the user's words and the assistant's in a prompt."""
        after = self.sample(QUESTION, as_prompt=True).partition(NEXT)[2]
        return after.removesuffix(self.thought_tags.lead_of(after)).strip()

    def _render_with_images(
        self, messages: Sequence[Message], tools: Tools, as_prompt: bool, variables: Variables | None, count: int
    ) -> str:
        if (placeholder := self.placeholder) is None:
            raise BadRow("the conversation has an image, and the model takes none")
        parts = [as_parts(message) for message in messages]
        parts, tools = map_strings([parts, tools], lambda text: text.replace(placeholder, TYPED))
        text = self.render(parts, tools, as_prompt, variables).replace(MARK, "")
        if (written := text.count(placeholder)) != count:
            raise UnfitTemplate(f"writes {placeholder} {written} times for {count} images")
        return text.replace(placeholder, MARK).replace(TYPED, placeholder)

    def _apply(self, messages: Sequence[Message], tools: Tools, settings: Variables) -> str:
        source = self.source(tools)
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools or None, chat_template=source, tokenize=False, **settings
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"model.chat_template: line {error.lineno} is not valid Jinja: {error.message}") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRow(f"the chat template (model.chat_template) refuses the row: {error}") from error
        # A template may write a value as ASCII-only JSON, which spells out SpecialTokenEscaper's stand-ins in it.
        return IN_ASCII_JSON.sub(lambda spelt: json.loads(f'"{spelt[0]}"'), text)

    @cached_property
    def _wants_parts(self) -> bool:
        """Some vision models' templates read content only as a list of parts."""

        def shows(message: Message) -> bool:
            try:
                return NEXT in self._apply([message], [], self.variables)
            except BadRow:
                return False

        return not shows(QUESTION) and shows(_with_parts(QUESTION))


def _with_parts(message: Message) -> Message:
    if isinstance(message["content"], list):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", [])]
    return message | {"tool_calls": calls} if calls else message
