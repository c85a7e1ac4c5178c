"""Whatever a row holds is in its example, or is named here. Each note reads on from "3 rows: "."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

from lorafit.data.conversation import Conversation
from lorafit.data.messages import STANDARD_KEYS, Message, is_reply
from lorafit.data.pieces import Piece, Placed, Span
from lorafit.data.row import as_text
from lorafit.data.template import ChatTemplate, UnfitTemplate

SEE = "see model.chat_template"


def omissions(
    placed: Placed, conversation: Conversation, trained: Collection[int], trained_apart: Collection[int]
) -> Iterator[str]:
    """Raises UnfitTemplate where a reply would answer a message that is not there, or a trained call is lost."""
    messages, has_tools = conversation.messages, _has_tools(placed, conversation)
    for number, piece in enumerate(placed.pieces):
        if number in placed.places:
            if not placed.is_whole(number):
                yield f"the template leaves out part of {_name(piece, messages)}; {SEE}"
        elif piece.kind == "content" and messages[piece.message]["role"] in ("user", "tool"):
            raise UnfitTemplate(f"drops {messages[piece.message]['role']} messages")
        elif piece.kind == "call" and piece.message in trained:
            raise UnfitTemplate("drops tool calls")
        elif piece.kind == "reasoning" and piece.message < len(messages) - 1:
            if piece.message not in trained_apart:
                hint = "; data.split_turns=true trains on it too" if piece.message in trained else ""
                yield f"the template leaves out earlier turns' reasoning{hint}"
        elif piece.kind != "tool" or has_tools:
            yield f"the template leaves out {_name(piece, messages)}; {SEE}"
    if not has_tools:
        yield f"the template leaves out the list of tools; {SEE}"


def misplaced(placed: Placed, conversation: Conversation, spans: dict[int, Span]) -> Iterator[str]:
    """What a trained turn holds, and the model would not write before it stops."""
    messages = conversation.messages
    for number, places in placed.places.items():
        piece = placed.pieces[number]
        if (span := spans.get(piece.message)) and not any(span[0] <= place < span[1] for place in places):
            yield f"the template puts {_name(piece, messages)} outside the turn, where it is not trained on; {SEE}"
    for turn, (start, end) in spans.items():
        for call in messages[turn].get("tool_calls", []):
            own_text, function = placed.text[start:end], call["function"]
            if function["name"] not in own_text:
                raise UnfitTemplate("drops tool calls")
            if not all(number in own_text for number in _numbers(function["arguments"])):
                yield "the template leaves out or respells a number in a tool call's arguments, such as 1.5 for 1.50"


def unread_settings(template: ChatTemplate, conversation: Conversation) -> Iterator[str]:
    """The variables and the messages' further keys that make no difference to the text."""
    messages, tools, variables = conversation.messages, conversation.tools, conversation.variables
    for name in {**template.variables, **variables}:
        if name not in _words(template.source(tools)):
            yield f"the template has no variable {name:.50}, so that entry of chat_template_kwargs has no effect"
    further = {key for message in messages for key in message.keys() - STANDARD_KEYS}
    if any("name" in message and message["role"] != "tool" for message in messages):
        further.add("name")
    for key in sorted(further):
        if key in _words(template.source(tools)):
            without = [_without(message, key) for message in messages]
            if template.render(without, tools, variables=variables) != template.render(
                messages, tools, variables=variables
            ):
                continue
        yield f"the template leaves out the messages' key {key:.50}"


def _has_tools(placed: Placed, conversation: Conversation) -> bool:
    if placed.pieces and placed.pieces[0].kind == "tool" and 0 not in placed.places:  # the first one's description
        return False
    functions = [tool.get("function") for tool in conversation.tools]
    return all(str(function.get("name")) in placed.text for function in functions if isinstance(function, dict))


def _name(piece: Piece, messages: list[Message]) -> str:
    if piece.kind != "content":
        return {"reasoning": "the reasoning", "call": "a tool call", "tool": "a description in the tools"}[piece.kind]
    message = messages[piece.message]
    if is_reply(message):
        return "the text beside a tool call" if "tool_calls" in message else "the text of a reply"
    return f"a {message['role']} message"


def _numbers(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)
    elif isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        yield as_text(value, "a number")


def _without(message: Message, key: str) -> Message:
    if key == "name" and message["role"] == "tool":  # which says whose result it is
        return message
    return {name: value for name, value in message.items() if name != key}


@lru_cache(maxsize=8)
def _words(source: str) -> set[str]:
    return set(re.findall(r"\w+", source))
