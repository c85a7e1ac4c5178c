"""A reply as a message: its reasoning, its words and its tool calls, read by transformers' `parse_response`.

The formats are told apart by what the chat template writes, never by a model's name.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lorafit.data.ends import CALL, CALLING, QUESTION, TOOL
from lorafit.data.messages import Message, with_reasoning
from lorafit.data.row import BadRow
from lorafit.data.template import ChatTemplate, Tools
from lorafit.errors import InputError

type Fields = dict[str, dict[str, Any]]  # those of a response template

PARSER_ERRORS = (ValueError, KeyError, TypeError, RecursionError)
WORDS = {"content": "text", "content_args": {"strip": False}, "repeats": True, "join": ""}
NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}

# By a tag that the template's source has: what opens and closes the reasoning, and what opens the words, if anything.
REASONING = {
    "</think>": ("<think>", "</think>", None),
    "<channel|>": ("<|channel>thought", "<channel|>", None),
    "<|channel|>analysis": ("<|channel|>analysis<|message|>", "<|end|>", "<|channel|>final<|message|>"),
}


def _calls(opening: str, closing: str, transform: Any = NAMED, content: str = "json", **arguments: Any) -> Fields:
    field = {"open_pattern": rf"\s*{opening}", "close_pattern": rf"{closing}\s*", "transform": transform}
    return {"tool_calls": field | {"repeats": True, "content": content, "content_args": arguments}}


CALLS = (
    # Hermes, Qwen2.5 and Qwen3
    _calls("<tool_call>", "</tool_call>", {"function": "{content}"}),
    # Qwen3.5 and Qwen3-Coder
    _calls(
        r"<tool_call>\s*(?:<function=(?P<name>[^>\n]+)>)?",
        "</tool_call>",
        content="xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    # GLM
    _calls(
        r"<tool_call>(?P<name>[^<\s]*)",
        "</tool_call>",
        content="xml-inline",
        tag_pattern=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    # Gemma 4
    _calls(
        r"<\|tool_call>(?:call:(?P<name>[^{\s]+))?", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>'] * 2]
    ),
    # gpt-oss, whose models name the function after the channel, and whose template names it before
    _calls(r"to=functions\.(?P<name>[^<\s]*)(?:.*?<\|message\|>)?", r"\Z"),
    # Mistral
    _calls(r"\[TOOL_CALLS\](?P<name>[^\[\s]*)(?:\[ARGS\])?", r"(?=\[TOOL_CALLS\]|\Z)"),
    # Llama 3: a bare JSON object
    _calls(
        r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*'
        r'"(?:parameters|arguments)":',
        r"\}\s*\Z",
    ),
)


@dataclass(frozen=True)
class Reply:
    message: Message
    malformed: str | None = None  # why its tool call could not be read

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls", [])


class ReplyParser:
    def __init__(self, template: ChatTemplate, tools: Tools) -> None:
        """Refuses a template that cannot offer these tools, or whose calls it cannot read."""
        self._tokenizer, self._tools = template.tokenizer, tools
        source = template.source(tools)
        self._plain = _plain_format(next((tags for tag, tags in REASONING.items() if tag in source), None))
        self._format = self._call_format(template) if tools else self._plain

    def parse(self, served: str, text: str, calls_so_far: int = 0) -> Reply:
        """`text` followed the prompt `served`, and lacks its end-of-turn token."""
        try:
            return Reply(self._message(self._format, served, text, calls_so_far))
        except PARSER_ERRORS as error:
            reason = "it names no function" if isinstance(error, KeyError) else str(error)
            return Reply(self._message(self._plain, served, text), reason)

    def _message(self, form: dict[str, Any], served: str, text: str, calls_so_far: int = 0) -> Message:
        parsed = self._tokenizer.parse_response(text, form, prefix=served, tools=self._tools)
        message = {"role": "assistant", "content": parsed.get("content") or ""}
        if reasoning := parsed.get("reasoning_content") or parsed.get("thinking"):
            message = with_reasoning(message, reasoning)
        calls = [_checked(call["function"], n) for n, call in enumerate(parsed.get("tool_calls", []), calls_so_far + 1)]
        return message | {"tool_calls": calls} if calls else message

    def _call_format(self, template: ChatTemplate) -> dict[str, Any]:
        """The first that reads back a call which the template wrote."""
        ours = [self._plain | {"fields": self._plain["fields"] | calls} for calls in CALLS]
        with suppress(BadRow):
            served = template.render([QUESTION], [TOOL], as_prompt=True)
            whole = template.render([QUESTION, CALLING], [TOOL])
            turn = whole[whole.rindex(QUESTION["content"]) :]
            # The turn's own stop is the last one that words come before.
            ends = template.ends.pattern.split(turn) if template.ends else [turn]
            written = next((part for part in reversed(ends) if TOOL["function"]["name"] in part), "")
            for form in filter(None, [*ours, self._tokenizer.response_template]):
                with suppress(*PARSER_ERRORS):
                    calls = self._message(form, "", written).get("tool_calls", [])
                    if [call["function"] for call in calls] == [CALL["function"]] and "Repeats text" in served:
                        return form
        raise InputError(
            "model.chat_template: it does not list tools and write their calls in a form that lorafit can read back "
            "(those of Qwen, Llama 3, gpt-oss, Gemma 4, GLM and Mistral, or the tokenizer's response_template). "
            "Give a template that does, such as the one that `lorafit recipes grpo-tools` writes."
        )


def _plain_format(tags: tuple[str, str, str | None] | None) -> dict[str, Any]:
    """A response template that knows no calls. Its anchor keeps a prompt's end only where that opens the reasoning."""
    if not tags:
        return {"start_anchor_pattern": r"\Z", "fields": {"content": WORDS}}
    opening, closing, answer = tags
    opened = rf"{re.escape(opening)}\s*"
    reasoning = {"open_pattern": rf"\s*{opened}", "close_pattern": rf"{re.escape(closing)}\s*"}
    return {
        "start_anchor_pattern": rf"(?={opened}\Z)|\Z(?<!{opened})",
        "fields": {
            "reasoning_content": reasoning | {"repeats": True, "join": "\n"},
            "content": WORDS | ({"open": answer} if answer else {}),
        },
    }


def _checked(function: Any, number: int) -> dict[str, Any]:
    name, arguments = (function.get("name"), function.get("arguments", {})) if isinstance(function, dict) else ("", {})
    if not name or not isinstance(name, str):
        raise ValueError("it names no function")
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    # Mistral's templates want an id of nine characters.
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}
