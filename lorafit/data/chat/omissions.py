"""Finds what a template leaves out of a conversation.

Each piece of text gets a numbered mark, and the conversation is rendered again. A missing mark tells that the template
left that piece out, however short or common its words are.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from lorafit.data.chat.conversation import Conversation
from lorafit.data.chat.messages import STANDARD_KEYS, Message, is_reply, map_strings, with_reasoning
from lorafit.data.chat.template import ChatTemplate, UnfitTemplate
from lorafit.data.row import leaves

type Kind = Literal["content", "reasoning", "call"]
type Render = Callable[[Conversation], tuple[str, str]]  # the prompt, and what the template writes as the reply

# A mark goes after this, since templates trim messages and look at their opening tag.
OPENING = re.compile(r"\s*(<\w+>)?")
INLINE_REASONING = re.compile(r"(\s*<think>)?(.*)(</think>)(.*)", re.DOTALL)
WORD = re.compile(r"[a-z0-9]+")
FEW_PIECES = 8  # Up to this many pieces are searched for one by one.
THINKING_OFF = "the reasoning, since it serves the model with thinking off"


class Piece(NamedTuple):
    message: int
    kind: Kind
    text: str


class Omissions(NamedTuple):
    reasoning: str  # the reply's own, if the template has no place for it
    others: list[str]  # each completes "the template leaves out ..."


def find_omissions(
    conversation: Conversation, first: int, reply_at: int | None, render: Render, texts: tuple[str, str]
) -> Omissions:
    """Checks the messages from `first` on. `texts` is what `render` gives for the conversation.

    Raises UnfitTemplate where a reply would answer a message that is not there, or would lack a call.
    """
    messages, marks = conversation.messages, _Marks(reply_at)
    marked = [*messages[:first], *(marks.message(messages[index], index) for index in range(first, len(messages)))]
    others = [] if _has_tools(conversation, texts[0]) else ["the list of tools"]
    if reply_at is not None and not all(_has_call(call, texts[1]) for call in messages[reply_at].get("tool_calls", [])):
        raise UnfitTemplate("drops tool calls")
    if _are_plainly_there(marks.pieces, reply_at, texts):
        return Omissions("", others)
    reasoning, marked_texts = [], [text.lower() for text in render(replace(conversation, messages=marked))]
    for number, piece in enumerate(marks.pieces):
        text, role = marked_texts[piece.message == reply_at], messages[piece.message]["role"]
        if (at := text.find(_mark(number))) >= 0:
            if not _has_words(text, piece.text[_opening(piece.text) :], at + len(_mark(number))):
                others.append(f"part of {_name(piece, messages)}")
        elif role in ("user", "tool"):
            raise UnfitTemplate(f"drops {role} messages")
        elif piece.kind == "call" and piece.message == reply_at:
            raise UnfitTemplate("drops tool calls")
        elif piece.kind == "reasoning":
            reasoning.append(piece.text.strip())
        else:
            others.append(_name(piece, messages))
    return Omissions("\n\n".join(reasoning), others)


def accepted_omissions(omitted: list[str], are_allowed: bool, template: ChatTemplate) -> list[str]:
    """Returns the events to count for a row that loses these things, or raises UnfitTemplate if that is not allowed."""
    if omitted and not are_allowed:
        fix, words = "set model.chat_template to one that does not", _words(template.source([]))
        if omitted[0] == THINKING_OFF and (switches := sorted(words & {"enable_thinking", "thinking"})):
            fix = f"set model.chat_template_kwargs.{switches[0]}=true"
        raise UnfitTemplate(f"leaves out {omitted[0]}", f"{fix}, or data.allow_omissions=true to train without it")
    return [f"the template leaves out {what}" for what in omitted]


def unread_settings(template: ChatTemplate, conversation: Conversation) -> Iterator[str]:
    """Yields a warning for each variable or further key of a message that the template does not read."""
    words = _words(template.source(conversation.tools))
    for name in {**template.variables, **conversation.variables}:
        if name not in words:
            yield f"the template has no variable {name:.50}, so that entry of chat_template_kwargs has no effect"
    messages = conversation.messages
    further = {key for message in messages for key in message.keys() - STANDARD_KEYS}
    if any("name" in message and message["role"] != "tool" for message in messages):
        further.add("name")
    render = partial(template.render, tools=conversation.tools, variables=conversation.variables)
    for key in sorted(further):
        if key not in words or render([_without(message, key) for message in messages]) == render(messages):
            yield f"the template does not read the messages' key {key:.50}"


class _Marks:
    def __init__(self, reply_at: int | None) -> None:
        self.pieces: list[Piece] = []
        self._reply_at = reply_at

    def message(self, message: Message, index: int) -> Message:
        """Earlier reasoning gets no mark, as most templates serve the next turn without it."""
        content = message["content"]
        think = partial(self._add, index, "reasoning") if index == self._reply_at else str
        if message.get("reasoning_content") and is_reply(message):
            message = with_reasoning(message, think(message["reasoning_content"]))
        if is_reply(message) and "</think>" in content and (inline := INLINE_REASONING.fullmatch(content)):
            opened, thought, closed, answer = inline.groups("")
            marked = {"content": opened + think(thought) + closed + self._add(index, "content", answer)}
        else:
            marked = {"content": self._add(index, "content", content)}
        calls = [self._call(call, index) for call in message.get("tool_calls", [])]
        return message | marked | ({"tool_calls": calls} if calls else {})

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        """Marks the call's arguments. Templates may look a name up, so that is marked only if no argument can be."""
        function, count = call["function"], len(self.pieces)
        change = {"arguments": map_strings(function["arguments"], partial(self._add, index, "call"))}
        if len(self.pieces) == count:
            change["name"] = self._add(index, "call", function["name"])
        return call | {"function": function | change}

    def _add(self, index: int, kind: Kind, text: str) -> str:
        if not text.strip():
            return text
        self.pieces.append(Piece(index, kind, text))
        return text[: _opening(text)] + _mark(len(self.pieces) - 1) + text[_opening(text) :]


def _mark(number: int) -> str:
    return f"zq7mark{number}x"


def _opening(text: str) -> int:
    return opening.end() if (opening := OPENING.match(text)) else 0


def _are_plainly_there(pieces: list[Piece], reply_at: int | None, texts: tuple[str, str]) -> bool:
    """Whether a search finds each piece once, and not within a longer one. That spares a second rendering."""
    if len(pieces) > FEW_PIECES:
        return False
    rest = list(texts)
    for piece in sorted(pieces, key=lambda piece: -len(piece.text)):
        side, own = piece.message == reply_at, piece.text.strip()
        if rest[side].count(own) != 1:
            return False
        rest[side] = rest[side].replace(own, "\0")
    return True


def _has_words(lower_text: str, piece: str, at: int = 0) -> bool:
    """Returns whether all of a piece is there, though maybe trimmed, indented or escaped."""
    piece = piece.lower().strip()
    if lower_text.startswith(piece, at):
        return True
    return all((at := lower_text.find(word, at)) >= 0 for word in WORD.findall(piece))


def _has_tools(conversation: Conversation, prompt: str) -> bool:
    functions = [function for tool in conversation.tools if isinstance(function := tool.get("function"), dict)]
    prompt = prompt.lower() if functions else ""
    return all(_has_words(prompt, str(each.get(key) or "")) for each in functions for key in ("name", "description"))


def _has_call(call: dict[str, Any], reply: str) -> bool:
    """Checks the call's name and its numbers, which cannot carry a mark."""
    function = call["function"]
    numbers = [leaf for leaf in leaves(function["arguments"]) if isinstance(leaf, int | float)]
    written = (json.dumps(each) for each in numbers if not isinstance(each, bool) and math.isfinite(each))
    return function["name"] in reply and all(text in reply for text in written)


def _name(piece: Piece, messages: list[Message]) -> str:
    if piece.kind != "content":
        return "a tool call" if piece.kind == "call" else "the reasoning"
    message = messages[piece.message]
    if is_reply(message):
        return "the text beside a tool call" if "tool_calls" in message else "the text of a reply"
    return f"a {message['role']} message"


def _without(message: Message, key: str) -> Message:
    if key == "name" and message["role"] == "tool":  # A tool's name says whose result it is.
        return message
    return {name: value for name, value in message.items() if name != key}


@lru_cache(maxsize=8)
def _words(source: str) -> set[str]:
    return set(re.findall(r"\w+", source))
