"""A conversation as the text to train on, and where in it the assistant writes.

The text is the prompt that the model is served before the last turn, and then that turn as the template renders it.
A turn starts where its served prompt ends, and ends with the first stop token. Templates rewrite earlier turns (they
drop reasoning, or move the system message), so a prompt is matched from the mark in the message before the turn.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from lorafit.data.conversation import Conversation
from lorafit.data.ends import TurnEnds
from lorafit.data.messages import Message, is_reply
from lorafit.data.omissions import misplaced, omissions, unread_settings
from lorafit.data.pieces import MARK, Placed, Span, Untraceable, without_marks
from lorafit.data.row import BadRow
from lorafit.data.served import Renderer, follow_prompt, prompt_ending
from lorafit.data.template import ChatTemplate, UnfitTemplate

# After this many turns, a turn's prompt is rendered from its latest messages only, to keep the cost linear.
WHOLE_PROMPTS = 4
UNTRACED = "the template rewrites a message, so what it leaves out is unknown, and special tokens are not looked for"
SPLIT_TURNS = "data.split_turns=true trains each turn as it is served"


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span]  # what the assistant writes in each of the turns that were asked for
    mentions: list[Span]  # special tokens that the row's own text holds
    notes: list[str]  # how the text falls short of the row, or of what is served


def render_prompt(template: ChatTemplate, conversation: Conversation) -> Rendered:
    """The text after which the assistant writes the conversation's next turn."""
    renderer, count = Renderer(template, conversation), len(conversation.messages)
    text = renderer.real(count, as_prompt=True)
    try:
        placed = Placed.of(renderer.traced(count, True, text), renderer.marked.pieces)
    except Untraceable:
        return Rendered(text, [], [], [UNTRACED])
    notes = [*omissions(placed, conversation, (), ()), *unread_settings(template, conversation)]
    return Rendered(placed.text, [], list(placed.occurrences(template.control_tokens)), notes)


def render_turns(
    template: ChatTemplate, conversation: Conversation, turns: Sequence[int], trained_apart: Collection[int] = ()
) -> Rendered:
    """`turns` are the indices of the replies to train on, in order; the last is the conversation's last message.

    Other examples train on the turns in `trained_apart`, so it is no loss if this one lacks their reasoning.
    """
    renderer = Renderer(template, conversation)
    whole, served = renderer.real(turns[-1] + 1, as_prompt=False), renderer.real(turns[-1], as_prompt=True)
    try:
        marked_text, last_start = renderer.served_and_reply(served, whole)
    except Untraceable:
        if len(turns) > 1 or not whole.startswith(served):
            raise
        text, span = _SpanFinder(renderer, Placed(whole, [], {}), []).last_turn(len(served))
        return Rendered(text, [span], [], [UNTRACED])
    placed = Placed.of(marked_text, renderer.marked.pieces)
    notes = [*omissions(placed, conversation, set(turns), trained_apart), *unread_settings(template, conversation)]
    mentions = list(placed.occurrences(template.control_tokens))
    finder = _SpanFinder(renderer, placed, mentions)
    spans = {turn: finder.earlier_turn(turn) for turn in turns[:-1]}
    text, spans[turns[-1]] = finder.last_turn(last_start)
    notes += [*renderer.notes, *misplaced(placed, conversation, spans)]
    return Rendered(text, list(spans.values()), mentions, list(dict.fromkeys(notes)))


class _SpanFinder:
    def __init__(self, renderer: Renderer, placed: Placed, mentions: list[Span]) -> None:
        self.renderer, self.placed, self.text = renderer, placed, placed.text
        self.messages, self.notes = renderer.conversation.messages, renderer.notes
        self.mentioned = {start for start, _ in mentions}
        self.ends = self._turn_ends()
        self.confirmed: set[str] = set()  # what whole prompts were seen to end in, and the text to lack
        self.first_place: dict[int, int] = {}  # by message
        for number, places in placed.places.items():
            self.first_place.setdefault(placed.pieces[number].message, places[-1])
        self.whole_prompts = 0

    def _turn_ends(self) -> TurnEnds:
        template, row = self.renderer.template, self.renderer.conversation
        if ends := template.ends:
            return ends
        opening = next(index for index, message in enumerate(row.messages) if index and is_reply(message))
        return template.ends_after(row.messages[:opening], row.tools, row.variables) or TurnEnds(template.known_stops)

    def last_turn(self, start: int) -> tuple[str, Span]:
        """Also the text, which gains an end where the template leaves that to the next speaker's token."""
        if end := self._first_stop(start, len(self.text)):
            return self.text, (start, end)
        token = self.ends.call if "tool_calls" in self.messages[-1] else self.ends.reply
        if token is None or token not in self.ends.stops:
            raise UnfitTemplate("ends the assistant's turn without a token to stop at, such as {{ eos_token }}")
        return self.text + token, (start, len(self.text) + len(token))

    def earlier_turn(self, turn: int) -> Span:
        start = self._start(turn)
        following = (self.first_place.get(index, -1) for index in range(turn + 1, len(self.messages)))
        limit = next((place for place in following if place >= start), len(self.text))
        if end := self._first_stop(start, limit):
            return start, end
        if self.ends.reply and (at := self.text.rfind(self.ends.reply, start, limit)) >= 0:
            self.notes.append(f"earlier turns end in {self.ends.reply}, which does not stop the model; {SPLIT_TURNS}")
            return start, at + len(self.ends.reply)
        if is_reply(self.messages[turn + 1]):
            self.notes.append("the template joins the assistant's consecutive messages into one turn")
            return start, self._start(turn + 1)
        closing = self.renderer.template.control_tokens.finditer(
            self.text, max(start, self.first_place.get(turn, 0)), limit
        )
        if "tool_calls" not in self.messages[turn] and (
            token := next((token for token in closing if token.start() not in self.mentioned), None)
        ):
            self.notes.append(f"earlier turns run into {token[0]}, and are trained without an end; {SPLIT_TURNS}")
            return start, token.start()
        raise UnfitTemplate(f"leaves message {turn + 1} without an end-of-turn token")

    def _first_stop(self, start: int, limit: int) -> int | None:
        stops = self.ends.pattern.finditer(self.text, start, limit)
        return next((stop.end() for stop in stops if stop.start() not in self.mentioned), None)

    def _start(self, turn: int) -> int:
        if self.whole_prompts >= WHOLE_PROMPTS:
            with suppress(BadRow):  # a template may refuse the part, and take the whole
                start, lacking = self._after(turn, self.renderer.render(self._recent(turn), as_prompt=True))
                if not lacking or lacking in self.confirmed:
                    return start
        self.whole_prompts += 1
        served = self.renderer.render(self.renderer.marked.messages[:turn], as_prompt=True)
        start, lacking = self._after(turn, served)
        if lacking:
            self.confirmed.add(lacking)
            ending = prompt_ending(without_marks(served), lacking)
            self.notes.append(f"earlier turns are served after {ending}, and trained after other text; {SPLIT_TURNS}")
        elif self.text[:start] != without_marks(served):
            self.notes.append(f"the template rewrites the prompts of earlier turns; {SPLIT_TURNS}")
        return start

    def _recent(self, turn: int) -> list[Message]:
        """A short conversation that ends as the turn's prompt does: the user's last words, and the last exchange."""
        marked, asked = self.renderer.marked.messages, self._last_asked[turn - 1]
        replied = next((index for index in range(turn - 1, asked, -1) if is_reply(marked[index])), asked + 1)
        system = marked[:1] if marked[0]["role"] == "system" and asked else []
        return [*system, marked[asked], *marked[replied:turn]]

    @cached_property
    def _last_asked(self) -> list[int]:
        """For each message, the index of the user's latest."""
        return list(accumulate((index * (turn["role"] == "user") for index, turn in enumerate(self.messages)), max))

    def _after(self, turn: int, served: str) -> tuple[int, str]:
        for mark in reversed(list(MARK.finditer(served))):
            places = self.placed.places.get(int(mark[1]))
            if places and self.renderer.marked.piece(mark).message == turn - 1:
                lead = without_marks(served[mark.start() :])
                return follow_prompt(lead, self.text, places[-1], self.first_place.get(turn, 0))
        raise UnfitTemplate(f"drops {self.messages[turn - 1]['role']} messages")
