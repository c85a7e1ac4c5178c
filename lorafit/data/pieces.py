"""The pieces of text in a row, and where a template puts each.

A conversation is rendered a second time with a numbered mark in every piece. Without its marks that text is the real
one, so each mark tells where its piece went, and a missing mark tells that the template left it out.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lorafit.data.messages import Message
from lorafit.data.row import BadRow
from lorafit.data.template import Tools

type Kind = Literal["content", "reasoning", "call", "tool"]
type Span = tuple[int, int]

MARK = re.compile(r"zq7mark(\d+)x", re.IGNORECASE)
# A mark goes after this, since templates trim messages and look at their opening tag.
OPENING = re.compile(r"\s*(<\w+>)?")
INLINE_REASONING = re.compile(r"(\s*<think>)?(.*)(</think>)(.*)", re.DOTALL)
WORD = re.compile(r"[A-Za-z0-9]+")
NO_MESSAGE = -1
FEW_PIECES = 8  # each is searched for in the whole text


class Untraceable(BadRow):
    """The marks change what the template does, so they tell nothing."""


class Piece(NamedTuple):
    message: int  # its index; a tool's description has NO_MESSAGE
    kind: Kind
    text: str
    opening: int  # how many of its characters come before the mark


class MarkedConversation:
    def __init__(self, messages: list[Message], tools: Tools) -> None:
        self.pieces: list[Piece] = []
        self.tools: Tools = self._strings(tools, NO_MESSAGE, "tool")
        self.messages = [self._message(message, index) for index, message in enumerate(messages)]

    def piece(self, mark: re.Match[str]) -> Piece:
        return self.pieces[int(mark[1])]

    def find_in(self, text: str) -> str | None:
        """A real rendering with the marks put in, if a search leaves no doubt where. That spares rendering it again."""
        if len(self.pieces) > FEW_PIECES:
            return None
        parts, done, end = [], 0, 0
        for number, piece in enumerate(self.pieces):
            own = piece.text.strip()
            if piece.kind != "content" or text.count(own) != 1 or (start := text.find(own, end)) < 0:
                return None
            at, end = start + len(piece.text[: piece.opening].lstrip()), start + len(own)
            parts += [text[done:at], _mark(number)]
            done = at
        return None if MARK.search(text) else "".join(parts) + text[done:]

    def _message(self, message: Message, index: int) -> Message:
        marked, content = dict(message), message["content"]
        if message["role"] != "assistant":
            if content.strip() or message["role"] != "system":  # a reply is found from the message before it
                marked["content"] = self._add_piece(content, index, "content")
            return marked
        if message.get("reasoning_content"):
            reasoning = self._strings(message["reasoning_content"], index, "reasoning")
            marked |= {"reasoning_content": reasoning, "thinking": reasoning}
        if "</think>" in content and (inline := INLINE_REASONING.fullmatch(content)):
            opened, thought, closed, answer = inline.groups("")
            thought, answer = self._strings(thought, index, "reasoning"), self._strings(answer, index, "content")
            marked["content"] = opened + thought + closed + answer
        else:
            marked["content"] = self._strings(content, index, "content")
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        """Templates may look a name up, so it is marked only if no argument can be."""
        function, count = call["function"], len(self.pieces)
        change = {"arguments": self._strings(function["arguments"], index, "call")}
        if len(self.pieces) == count:
            change["name"] = self._add_piece(function["name"], index, "call")
        return call | {"function": function | change}

    def _strings(self, value: Any, index: int, kind: Kind, key: str = "") -> Any:
        if isinstance(value, list):
            return [self._strings(item, index, kind) for item in value]
        if isinstance(value, dict):
            return {name: self._strings(item, index, kind, name) for name, item in value.items()}
        is_schema = kind == "tool" and key != "description"  # which templates interpret
        return (
            self._add_piece(value, index, kind) if isinstance(value, str) and value.strip() and not is_schema else value
        )

    def _add_piece(self, text: str, index: int, kind: Kind) -> str:
        at = opening.end() if (opening := OPENING.match(text)) else 0
        self.pieces.append(Piece(index, kind, text, at))
        return text[:at] + _mark(len(self.pieces) - 1) + text[at:]


def _mark(number: int) -> str:
    return f"zq7mark{number}x"


def without_marks(marked_text: str) -> str:
    return MARK.sub("", marked_text)


@dataclass(frozen=True)
class Placed:
    """A rendering without its marks."""

    text: str
    pieces: list[Piece]
    places: dict[int, list[int]]  # by a piece's number, where its mark stood: a template may repeat a piece

    @classmethod
    def of(cls, marked_text: str, pieces: list[Piece]) -> "Placed":
        places: dict[int, list[int]] = {}
        removed = 0
        for mark in MARK.finditer(marked_text):
            places.setdefault(int(mark[1]), []).append(mark.start() - removed)
            removed += len(mark[0])
        return cls(without_marks(marked_text), pieces, places)

    def is_whole(self, number: int) -> bool:
        """Whether all of a placed piece is there, though maybe trimmed, indented or escaped."""
        piece, at = self.pieces[number], self.places[number][0]
        rest = piece.text[piece.opening :].rstrip()
        return self.text.startswith(rest, at) or all(
            (at := self.text.find(word, at)) >= 0 for word in WORD.findall(rest)
        )

    def occurrences(self, tokens: re.Pattern[str]) -> Iterator[Span]:
        """Where the row's own text, and not the template, holds one of these tokens."""
        for number, places in self.places.items():
            piece = self.pieces[number]
            if not (found := tokens.findall(piece.text)):
                continue
            for place in places:
                at = place - len(piece.text[: piece.opening].lstrip())
                own = piece.text.strip()
                forms = [own, *(json.dumps(own, ensure_ascii=escaped)[1:-1] for escaped in (False, True))]
                limit = at + len(next((form for form in forms if self.text.startswith(form, at)), own))
                for token in found:
                    if (start := self.text.find(token, at, limit)) >= 0:
                        at = start + len(token)
                        yield start, at
