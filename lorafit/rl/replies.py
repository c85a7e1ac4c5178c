"""Splits a reply into its reasoning, its words and its tool calls, by transformers' `parse_response`.

The formats are known by what the chat template writes, never by a model's name. A call that cannot be read whole
raises ValueError: if a reader skipped a part, the tool would run on other arguments than were meant.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lorafit.data.chat.messages import Message, with_reasoning
from lorafit.data.chat.template import CALL, CALLING, QUESTION, REPLY, TOOL, ChatTemplate, Tools
from lorafit.data.row import BadRow, measure, to_object
from lorafit.errors import InputError
from lorafit.rl.failures import encodable

type ResponseTemplate = dict[str, Any]
type Reader = Callable[[str, bool], Iterator[Call]]  # It takes a call's body, and whether its closing tag followed.

QWEN_FUNCTION = re.compile(r"\s*<function=(?P<name>[^>\n]+)>")
QWEN_FUNCTION_END = re.compile(r"\s*</function>")
# A value cannot hold the next parameter's tag: the model has then left out a closing tag.
QWEN_PARAMETER = re.compile(r"\s*<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>", re.S)
GLM_FUNCTION = re.compile(r"\s*(?P<name>[^<\s]*)")
GLM_PARAMETER = re.compile(
    r"\s*<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>", re.S
)
MISTRAL_CALL = re.compile(r"\s*(?P<name>[^\[\s]*)\s*(?:\[CALL_ID\](?P<id>[^\[]*))?\[ARGS\](?P<arguments>.*)", re.S)
HARMONY_CALL = re.compile(r"(?P<name>[^<\s]*).*?<\|message\|>(?P<arguments>.*)", re.S)

JSON_TYPES: dict[str, Any] = {
    "integer": int, "number": int | float, "boolean": bool, "null": type(None), "array": list, "object": dict
}  # fmt: skip

PARSER_ERRORS = (ValueError, KeyError, TypeError, RecursionError)
VERBATIM = {"content": "text", "content_args": {"strip": False}, "repeats": True}
WORDS = VERBATIM | {"join": ""}
CALL_ID = re.compile("[A-Za-z0-9]{9}")  # Mistral's templates take no other form of id.
THOUGHT = "Zq7thought"


@dataclass(frozen=True)
class Call:
    name: Any
    arguments: Any
    id: Any = None  # the model's own, where its form has one
    is_text: bool = False  # Its form writes every value as bare text, whatever its type.


def read_json(body: str, is_closed: bool) -> Iterator[Call]:
    """Read `{"name": ..., "arguments": ...}`, or a list of them."""
    value = _loads(body)
    for each in value if isinstance(value, list) and value else [value]:
        fields = each if isinstance(each, dict) else {}
        others = fields.keys() - {"name", "id", "type"}
        if "name" in fields and others not in (set(), {"arguments"}, {"parameters"}):
            raise ValueError('its arguments should all be under "arguments"')
        yield Call(fields.get("name"), fields.get("arguments", fields.get("parameters", {})), fields.get("id"))


def read_qwen_xml(body: str, is_closed: bool) -> Iterator[Call]:
    """Read `<function=NAME><parameter=KEY>VALUE</parameter></function>`, once or more."""
    if not QWEN_FUNCTION.match(body):
        raise ValueError("it names no function")
    at, end = 0, None
    while function := QWEN_FUNCTION.match(body, at):
        arguments, at = _tagged_values(QWEN_PARAMETER, body, function.end())
        end = QWEN_FUNCTION_END.match(body, at)
        at = end.end() if end else at
        yield Call(function["name"].strip(), arguments, is_text=True)
    _require_end(body[at:], is_closed or end is not None)


def read_glm(body: str, is_closed: bool) -> Iterator[Call]:
    """Read `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`."""
    function = GLM_FUNCTION.match(body)
    assert function
    arguments, at = _tagged_values(GLM_PARAMETER, body, function.end())
    _require_end(body[at:], is_closed)
    yield Call(function["name"], arguments, is_text=True)


def read_mistral(body: str, is_closed: bool) -> Iterator[Call]:
    """Read Nemo's JSON list, Small 3.2's `NAME[CALL_ID]ID[ARGS]{...}`, or the later `NAME[ARGS]{...}`."""
    if call := MISTRAL_CALL.fullmatch(body):
        yield Call(call["name"], _loads(call["arguments"]), call["id"])
    else:
        yield from read_json(body, is_closed)


def read_harmony(body: str, is_closed: bool) -> Iterator[Call]:
    """gpt-oss's models name the function after the channel, and its template names it before."""
    if not (call := HARMONY_CALL.fullmatch(body)):
        raise ValueError("it has no arguments")
    yield Call(call["name"], _loads(call["arguments"]))


def checked(call: Call, schemas: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the call's `function`, with the types that the tool declares. `schemas` has each tool's parameters."""
    if not call.name or not isinstance(call.name, str):
        raise ValueError("it names no function")
    arguments = _loads(call.arguments) if isinstance(call.arguments, str) else call.arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    declared = schemas.get(call.name, {})
    typed = {key: _typed(key, value, _types(declared.get(key)), call.is_text) for key, value in arguments.items()}
    function = {"name": call.name, "arguments": typed}
    try:
        measure(function)  # It refuses half of a character, deep nesting, and a name that is given twice.
    except BadRow as error:
        raise ValueError(str(error).replace("the row", "it")) from None
    json.dumps(function, allow_nan=False)
    return function


def _loads(text: str) -> Any:
    return json.loads(text, object_pairs_hook=to_object)


def _tagged_values(pattern: re.Pattern[str], body: str, at: int) -> tuple[dict[str, Any], int]:
    """Return the values that follow one another from `at`, and where they end."""
    pairs = []
    while parameter := pattern.match(body, at):
        pairs.append((parameter["key"].strip(), parameter["value"]))
        at = parameter.end()
    return to_object(pairs), at


def _require_end(rest: str, is_closed: bool) -> None:
    if rest.strip():
        raise ValueError(f"it cannot be read from {rest.strip()[:60]!r} on")
    if not is_closed:
        raise ValueError("it is never closed")


def _types(schema: Any) -> list[str]:
    """Return the JSON types that a parameter takes."""
    if not isinstance(schema, dict):
        return []
    kind = schema.get("type", [])
    types = [kind] if isinstance(kind, str) else list(kind)
    types += [each for choice in schema.get("anyOf", []) for each in _types(choice)]
    return [*types, "null"] if schema.get("nullable") else types


def _typed(key: str, value: Any, types: list[str], is_text: bool) -> Any:
    """Text becomes the value that it spells, in JSON or in Python, where the parameter takes such a value."""
    wanted = [kind for kind in types if kind in JSON_TYPES]
    takes_text = len(wanted) < len(types) or not types
    if not isinstance(value, str) or not wanted or (takes_text and not is_text):
        return value
    for reading in _readings(value.strip()):
        for kind in wanted:
            if kind == "boolean" and reading in (0, 1):
                return bool(reading)
            if kind == "integer" and isinstance(reading, float) and reading.is_integer():
                return int(reading)
            if isinstance(reading, JSON_TYPES[kind]) and not isinstance(reading, bool):
                return reading
    # transformers declares any class that it does not know, such as a Path, as an object.
    is_other_class = "object" in wanted and not value.lstrip().startswith("{")
    if takes_text or is_other_class or not is_text:
        return value
    raise ValueError(f"{key} should be of type {' or '.join(wanted)}, not {value[:60]!r}")


def _readings(text: str) -> Iterator[Any]:
    for read in (_loads, _python_literal, int, lambda word: {"true": True, "false": False}[word.lower()]):
        with suppress(ValueError, TypeError, KeyError, SyntaxError, MemoryError, RecursionError):
            yield read(text)


def _python_literal(text: str) -> Any:
    """Read a Python literal as JSON data. A tuple needs its brackets, because `1, 2` and `1,000` are unclear."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        value = ast.literal_eval(text)
    if isinstance(value, tuple) and not text.startswith("("):
        raise ValueError(text)
    return json.loads(json.dumps(value))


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
            ends = template.ends.pattern.split(turn)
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
