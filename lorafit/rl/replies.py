"""Splits a reply into its reasoning, its words and its tool calls, by transformers' `parse_response`.

The formats are known by what the chat template writes, never by a model's name.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lorafit.data.chat.messages import Message, with_reasoning
from lorafit.data.chat.template import CALL, CALLING, QUESTION, REPLY, TOOL, ChatTemplate, Tools
from lorafit.data.row import BadRow
from lorafit.errors import InputError
from lorafit.rl.failures import encodable
from lorafit.rl.tool_calls import (
    Call,
    checked,
    read_glm,
    read_harmony,
    read_json,
    read_mistral,
    read_qwen_xml,
)

type ResponseTemplate = dict[str, Any]
type Reader = Callable[[str, bool], Iterator[Call]]  # It takes a call's body, and whether its closing tag followed.

PARSER_ERRORS = (ValueError, KeyError, TypeError, RecursionError)
VERBATIM = {"content": "text", "content_args": {"strip": False}, "repeats": True}
WORDS = VERBATIM | {"join": ""}
CALL_ID = re.compile("[A-Za-z0-9]{9}")  # Mistral's templates take no other form of id.
THOUGHT = "Zq7thought"


class ReasoningTags(NamedTuple):
    opening: str
    closing: str
    answer: str | None = None  # This tag opens the words that follow the reasoning.


# Each is known by a tag in the template's source, or among the tokenizer's tokens.
REASONING = {
    "</think>": ReasoningTags("<think>", "</think>"),
    "[/THINK]": ReasoningTags("[THINK]", "[/THINK]"),
    "<channel|>": ReasoningTags("<|channel>thought", "<channel|>"),
    "<|channel|>analysis": ReasoningTags("<|channel|>analysis<|message|>", "<|end|>", "<|channel|>final<|message|>"),
}


class CallForm(NamedTuple):
    """How one family of models writes a tool call. `opening` and `closing` are regular expressions."""

    opening: str
    closing: str
    read: Reader | None  # With no reader, `parse_response` reads the call as `content` says.
    content: dict[str, Any] = VERBATIM

    @property
    def field(self) -> dict[str, Any]:
        return self.content | {"open_pattern": rf"\s*{self.opening}", "close_pattern": rf"{self.closing}\s*"}


GEMMA_JSON = {
    "content": "json",
    "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>'] * 2]},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    "repeats": True,
}
CALL_FORMS = (
    CallForm("<tool_call>", "</tool_call>", read_json),  # Hermes, Qwen2.5 and Qwen3
    # Qwen3.5, and Qwen3-Coder, which often leaves out the opening tag
    CallForm("(?:<tool_call>|(?=<function=))", "</tool_call>", read_qwen_xml),
    CallForm("<tool_call>", "</tool_call>", read_glm),
    CallForm(r"<\|tool_call>(?:call:(?P<name>[^{\s]+))?", r"<tool_call\|>", None, GEMMA_JSON),
    CallForm(r"to=functions\.", r"\Z", read_harmony),
    CallForm(r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\]|\Z)", read_mistral),
    # Llama 3 writes a bare JSON object.
    CallForm(
        r'(?:<\|python_tag\|>)?(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]+",\s*"(?:parameters|arguments)":)',
        r"\Z",
        read_json,
    ),
)


@dataclass(frozen=True)
class ParsedReply:
    message: Message
    malformed: str | None = None  # why its tool call could not be read

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls", [])


class ReplyParser:
    def __init__(self, template: ChatTemplate, tools: Tools) -> None:
        """Refuse a template that cannot offer these tools, or whose calls it cannot read."""
        self._tokenizer, self._tools = template.tokenizer, tools
        functions = [tool.get("function", tool) for tool in tools]
        self._schemas = {each.get("name"): (each.get("parameters") or {}).get("properties", {}) for each in functions}
        known = (template.source(tools), template.is_special)
        self._tags = next((tags for place in known for tag, tags in REASONING.items() if tag in place), None)
        self._plain = _plain_format(self._tags)
        self._format, self._read = self._call_format(template) if tools else (self._plain, None)
        self._has_reasoning_slot = _shows_reasoning(template, tools)

    def parse(self, served: str, text: str, calls_so_far: int = 0, is_cut: bool = False) -> ParsedReply:
        """`text` followed the prompt `served`, and lacks its end-of-turn token."""
        try:
            message = self._message(self._format, self._read, served, text, calls_so_far)
            if is_cut and "tool_calls" in message and self._format is self._tokenizer.response_template:
                raise ValueError("it was cut off")  # A response template may take part of a call for all of it.
            return ParsedReply(message)
        except PARSER_ERRORS as error:
            reason = "it names no function" if isinstance(error, KeyError) else encodable(str(error))
            return ParsedReply(self._message(self._plain, None, served, text), reason)

    def for_template(self, message: Message, text: str) -> Message:
        """A template with no place for reasoning gets it in the content, as the model wrote it in `text`."""
        if self._has_reasoning_slot or not self._tags or "reasoning_content" not in message:
            return message
        opening, closing, _ = self._tags
        written = re.match(rf"\s*{re.escape(opening)}.*?(?:{re.escape(closing)}\s*|\Z)", text, re.S)
        thought = written[0] if written else opening + message["reasoning_content"] + closing
        rest = {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}
        return rest | {"content": thought + message["content"]}

    def _message(
        self, form: ResponseTemplate, read: Reader | None, served: str, text: str, calls_so_far: int = 0
    ) -> Message:
        parsed = self._tokenizer.parse_response(text, form, prefix=served, tools=self._tools)
        message = {"role": "assistant", "content": parsed.get("content") or ""}
        if reasoning := parsed.get("reasoning_content") or parsed.get("thinking"):
            message = with_reasoning(message, reasoning)
        regions = parsed.get("tool_calls", [])
        if read:
            found = [call for body in regions for call in read(body, not text.endswith(body))]
        else:
            found = [Call(each["function"]["name"], each["function"].get("arguments", {})) for each in regions]
        calls = [
            {"id": _id(call, number), "type": "function", "function": checked(call, self._schemas)}
            for number, call in enumerate(found, calls_so_far + 1)
        ]
        return message | {"tool_calls": calls} if calls else message

    def _call_format(self, template: ChatTemplate) -> tuple[ResponseTemplate, Reader | None]:
        """Find the first form that reads back a call which the chat template wrote."""
        forms = [
            (self._plain | {"fields": self._plain["fields"] | {"tool_calls": form.field}}, form.read)
            for form in CALL_FORMS
        ]
        if self._tokenizer.response_template:
            forms.append((self._tokenizer.response_template, None))
        with suppress(BadRow):
            served = template.render([QUESTION], [TOOL], as_prompt=True)
            whole = template.render([QUESTION, CALLING], [TOOL])
            turn = whole[whole.rindex(QUESTION["content"]) :]
            # The turn's own stop is the last one that words come before.
            ends = template.ends.pattern.split(turn) if template.ends else [turn]
            written = next((part for part in reversed(ends) if TOOL["function"]["name"] in part), "")
            for form, read in forms:
                with suppress(*PARSER_ERRORS):
                    calls = self._message(form, read, "", written).get("tool_calls", [])
                    if [call["function"] for call in calls] == [CALL["function"]] and "Repeats text" in served:
                        return form, read
        raise InputError(
            "model.chat_template: it does not list tools and write their calls in a form that lorafit can read back "
            "(those of Qwen, Llama 3, gpt-oss, Gemma 4, GLM and Mistral, or the tokenizer's response_template). "
            "Give a template that does, such as the one that `lorafit recipes grpo-tools` writes."
        )


def _plain_format(tags: ReasoningTags | None) -> ResponseTemplate:
    """Make a response template with no calls. It reads the prompt's end only where that opens the reasoning."""
    if not tags:
        return {"start_anchor_pattern": r"\Z", "fields": {"content": WORDS}}
    opened = rf"{re.escape(tags.opening)}\s*"
    reasoning = {"open_pattern": rf"\s*{opened}", "close_pattern": rf"{re.escape(tags.closing)}\s*"}
    return {
        "start_anchor_pattern": rf"(?={opened}\Z)|\Z(?<!{opened})",
        "fields": {
            "reasoning_content": reasoning | {"repeats": True, "join": "\n"},
            "content": WORDS | ({"open": tags.answer} if tags.answer else {}),
        },
    }


def _shows_reasoning(template: ChatTemplate, tools: Tools) -> bool:
    """Whether the template ever writes a message's `reasoning_content`. Some do only beside a call."""
    for reply in (REPLY, CALLING):
        with suppress(BadRow):
            if THOUGHT in template.render([QUESTION, with_reasoning(reply, THOUGHT)], tools):
                return True
    return False


def _id(call: Call, number: int) -> str:
    """Keep the model's own id if possible, so that the next prompt continues the tokens that it sampled."""
    return call.id if isinstance(call.id, str) and CALL_ID.fullmatch(call.id) else f"call{number:05d}"
