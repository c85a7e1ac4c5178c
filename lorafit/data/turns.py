"""A conversation as the text to train on, and where in it the assistant writes.

The text is the prompt that the model is served before the last turn, and then that turn as the template renders it.
A turn starts where its served prompt ends, and ends with the first stop token. Templates rewrite earlier turns (they
drop reasoning, or move the system message), so a prompt is matched from the mark in the message before the turn.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from lorafit.data.conversation import Conversation
from lorafit.data.ends import TurnEnds
from lorafit.data.messages import Message, is_reply
from lorafit.data.omissions import misplaced, omissions, unread_settings
from lorafit.data.pieces import MARK, MarkedConversation, Placed, Span, Untraceable, check_marks, without_marks
from lorafit.data.row import BadRow
from lorafit.data.template import ChatTemplate, UnfitTemplate

TAG = r"<[^<>]*>|\[[^\[\]]*\]"
LAST_TAG = re.compile(r"<[^<>]*>\w*\s*$")
UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
EMPTY_BLOCK = re.compile(r"\s*[<\[]\W*(\w+)\W*[>\]][\w\s]*[<\[]\W*\1\W*[>\]]\s*")  # <think></think> and the like
OPEN_BLOCK = re.compile(r"<(\w+)>(\s*)")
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
    renderer, count = _Renderer(template, conversation), len(conversation.messages)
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
    renderer = _Renderer(template, conversation)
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


class _Renderer:
    """Renders parts of one conversation, with marks."""

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self.template, self.conversation = template, conversation
        self.marked = MarkedConversation(conversation.messages, conversation.tools)
        self.notes: list[str] = []

    def render(self, messages: list[Message], as_prompt: bool) -> str:
        return self.template.render(messages, self.marked.tools, as_prompt, self.conversation.variables)

    def real(self, count: int, as_prompt: bool) -> str:
        """The first `count` messages, without marks."""
        row = self.conversation
        return self.template.render(row.messages[:count], row.tools, as_prompt, row.variables)

    def traced(self, count: int, as_prompt: bool, real: str) -> str:
        """That same text with marks."""
        if count == len(self.marked.messages) and (found := self.marked.find_in(real)):
            return found
        marked = self.render(self.marked.messages[:count], as_prompt)
        check_marks(marked, real)
        return marked

    def served_and_reply(self, real_served: str, real_whole: str) -> tuple[str, int]:
        """The text with marks, and where the last turn starts in the text without them."""
        turn = len(self.marked.messages) - 1
        whole = self.traced(turn + 1, False, real_whole)
        if real_whole.startswith(real_served):
            return whole, len(real_served)
        served = self.traced(turn, True, real_served)
        in_served, in_whole = self.anchor(turn, served, whole)
        limit = next(
            (mark.start() for mark in MARK.finditer(whole, in_whole) if self.marked.piece(mark).message == turn),
            len(whole),
        )
        start, lacking = _follow(served[in_served:], whole, in_whole, limit)
        reply = whole[start:]
        if lacking and (bridge := self._bridge(lacking, reply)) is not None:
            reply = bridge + reply
        elif lacking:
            self.notes.append(
                f"the model is served a prompt that ends in {_ending(served, lacking)}, and the template writes the "
                "reply after another; set model.chat_template_kwargs, such as enable_thinking, to suit the rows"
            )
            served = served.removesuffix(lacking)
        return served + reply, len(without_marks(served))

    def _bridge(self, lacking: str, reply: str) -> str | None:
        """What leads from a served prompt that ends in `lacking` to the reply, where that is plain."""
        turn = len(self.marked.messages) - 1
        if EMPTY_BLOCK.fullmatch(lacking):
            return ""
        message, opened = self.marked.messages[turn], OPEN_BLOCK.fullmatch(lacking)
        if not opened or any(self.marked.piece(mark).kind == "reasoning" for mark in MARK.finditer(reply)):
            return None
        # The prompt opens the reasoning, which the template then leaves out as it would from an earlier turn.
        closing, space = f"</{opened[1]}>", opened[2]
        inline = message["content"].rpartition(closing)[0].lstrip().removeprefix(f"<{opened[1]}>")
        if not (reasoning := message.get("reasoning_content", inline).strip()):
            return None
        if reply.lstrip().startswith(closing):
            return reasoning
        return reasoning + space + closing + ("" if reply[:1].isspace() else space * 2)

    def anchor(self, turn: int, served: str, whole: str) -> tuple[int, int]:
        """Where the message before the turn is, in each of two texts with marks."""
        for mark in reversed(list(MARK.finditer(served))):
            if self.marked.piece(mark).message == turn - 1 and mark[0] in whole:
                return mark.start(), whole.rindex(mark[0])
        raise UnfitTemplate(f"drops {self.conversation.messages[turn - 1]['role']} messages")


class _SpanFinder:
    def __init__(self, renderer: _Renderer, placed: Placed, mentions: list[Span]) -> None:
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
            ending = _ending(without_marks(served), lacking)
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
                return _follow(lead, self.text, places[-1], self.first_place.get(turn, 0))
        raise UnfitTemplate(f"drops {self.messages[turn - 1]['role']} messages")


def _follow(lead: str, text: str, start: int, limit: int) -> tuple[int, str]:
    """Follows the end of a served prompt through the text: where the reply starts, and what the text lacks of `lead`.

    The reply's own words start at `limit`. Tags match whole, so `<think>` shares nothing with `<table>`.
    """
    if text.startswith(lead, start):
        return start + len(lead), ""
    shared = next(unit.start() for unit in UNIT.finditer(lead) if not text.startswith(unit[0], start + unit.start()))
    for tag in re.compile(TAG).finditer(lead, shared):  # the two may part and meet again
        if (at := text.rfind(lead[tag.start() :], start + shared, limit)) >= 0:
            return at + len(lead) - tag.start(), ""
    return start + shared, lead[shared:]


def _ending(served: str, lacking: str) -> str:
    """The end of a prompt for a warning, from the tag before the part that is lacking."""
    cut = len(served) - len(lacking)
    tag = LAST_TAG.search(served, max(cut - 20, 0), cut)
    return repr(without_marks(served[tag.start() if tag else cut :])[-60:])
