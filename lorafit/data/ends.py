"""The tokens that end the assistant's turn: those that the model names, and those that its template writes."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lorafit.data.messages import Message
from lorafit.data.row import BadRow

type Render = Callable[[list[Message]], str]  # of what follows some prompt

LAST, NEXT = "Zq7last", "Zq7next"  # the last words of a sample turn, and the first of the message after it
QUESTION = {"role": "user", "content": NEXT}
REPLY = {"role": "assistant", "content": LAST}
CALL = {"id": "call00001", "type": "function", "function": {"name": "echo", "arguments": {"text": LAST}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "echo", "tool_call_id": CALL["id"], "content": NEXT}
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any"}}, "required": ["text"]}
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {"name": "echo", "description": "Repeats text", "parameters": PARAMETERS},
}


@dataclass
class TurnEnds:
    stops: set[str]  # generation ends at the first of these
    reply: str | None = None  # ends a reply that the user answers. It is no stop if it also ends the reasoning
    call: str | None = None  # ends a turn that calls a tool
    separators: set[str] = field(default_factory=set)  # all the tokens between a reply and the user's next words

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return any_of(self.stops)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class EndFinder:
    """Reads a template's ends of turn from sample turns. The model's own stop tokens come before any other."""

    def __init__(self, added: dict[str, bool], known: set[str]) -> None:
        self.is_special = added
        self.pattern = any_of(added)
        self.known = known

    def find(self, render: Render) -> TurnEnds | None:
        """None if the template refuses the samples, which says nothing about any row."""
        ends = TurnEnds(set(self.known))
        if (at_end := self._closing(render, [REPLY])) is None:
            return None
        between = self._closing(render, [REPLY, QUESTION]) or []
        ends.separators = set(between)
        inner = self._within_a_turn(render)
        # A token that also ends the reasoning is no stop, or the model would never answer.
        last = self._best([token for token in at_end if token not in inner])
        ends.reply = last if last in between else self._best(between)
        if ends.reply in at_end or last is None:
            last = ends.reply
        ends.stops.update(token for token in (last, ends.reply) if token and token not in inner)
        if (call := self._closing(render, [CALLING])) is not None:
            answered = self._closing(render, [CALLING, RESULT]) or []
            # Where a reply has no closing token, the next speaker's ends the turn.
            unnamed = call[-1:] if at_end else answered[len(call) :]
            named = [token for token in (*call, *answered) if token in ends.stops]
            ends.call = next(iter(named or [token for token in unnamed if self.is_special[token]]), None)
            ends.stops.update(filter(None, [ends.call]))
        return ends

    def _closing(self, render: Render, turns: list[Message]) -> list[str] | None:
        """The added tokens from the sample turn's last words to the next message."""
        try:
            _, found, rest = render(turns).partition(LAST)
        except BadRow:
            return None
        return self.pattern.findall(rest.partition(NEXT)[0]) if found else None

    def _within_a_turn(self, render: Render) -> set[str]:
        """The tokens between a turn's reasoning and its answer."""
        reasoned = {"role": "assistant", "content": NEXT, "reasoning_content": LAST, "thinking": LAST}
        return set(self._closing(render, [reasoned]) or [])

    def _best(self, tokens: list[str]) -> str | None:
        """The first that the model stops at, or else the first special one, or else the first."""
        return min(tokens, key=lambda token: (token not in self.known, not self.is_special[token]), default=None)
