"""Renders a conversation as texts to train on, in which every turn follows the prompt that it is served.

Most templates render a conversation as the served prompt and then the reply. Some render the earlier messages
differently once a reply follows, end the prompt with the start of a thought, or have no place for reasoning.

A turn joins the text of the turn before it if its own prompt goes on from there. Where the template has rewritten the
past, as by dropping earlier reasoning, it starts another text.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from lorafit.data.chat.conversation import Conversation
from lorafit.data.chat.omissions import THINKING_OFF, find_omissions
from lorafit.data.chat.template import LAST, REPLY, ChatTemplate, ThoughtTags, UnfitTemplate
from lorafit.data.row import BadRow

type Span = tuple[int, int]

HEADER = re.compile(r"(<[^<>]*>|\[[^\[\]]*\])[^<>\[\]]*\Z|\S*\s*\Z")  # a prompt from its last tag, or its last word
WINDOW = 8  # turns
MAX_CHARACTERS = 50_000_000  # in all the prompts of one row
TOO_MANY_TURNS = (
    f"each turn is served after its own copy of the conversation, and these hold over {MAX_CHARACTERS:,} characters; "
    "divide the conversation, or set a lower data.max_length"
)


class ServedTurn(NamedTuple):
    prompt: str
    reply: str = ""  # through the token at which the model stops
    tail: str = ""  # what the template writes after that
    omitted: tuple[str, ...] = ()  # each completes "the template leaves out ..."


def served_prompt(template: ChatTemplate, conversation: Conversation) -> ServedTurn:
    """Returns the prompt after which the assistant writes the conversation's next message."""

    def render(each: Conversation) -> tuple[str, str]:
        return template.render(each.messages, each.tools, True, each.variables), ""

    texts = render(conversation)
    return ServedTurn(texts[0], omitted=tuple(find_omissions(conversation, 0, None, render, texts).others))


def served_turn(template: ChatTemplate, conversation: Conversation, first: int) -> ServedTurn:
    """Renders the conversation's last message. It looks for omissions in the messages from `first` on."""
    prompt, written, tail, _ = _as_written(template, conversation)
    reply_at, render = len(conversation.messages) - 1, partial(_as_written, template)
    lost, omitted = find_omissions(conversation, first, reply_at, lambda each: render(each)[:2], (prompt, written))
    tags = template.thought_tags
    lead = tags.lead_of(prompt)
    if (parts := tags.split(written)) and not parts[0] and parts[1].lstrip().startswith(tags.opening):
        written = parts[1].lstrip()  # the content has a thought of its own, after the template's empty one
    if written.startswith(lead) and not lost:
        return ServedTurn(prompt, written.removeprefix(lead), tail, tuple(omitted))
    reply, has_lost_thought = _after_lead(tags, lead, written, lost)
    return ServedTurn(prompt, reply, tail, (*omitted, *[THINKING_OFF] * has_lost_thought))


def _as_written(template: ChatTemplate, conversation: Conversation) -> ServedTurn:
    """The reply starts where the prompt ends, or where the prompt starts a thought."""
    *earlier, message = conversation.messages
    prompt = template.render(earlier, conversation.tools, True, conversation.variables)
    whole = template.render(conversation.messages, conversation.tools, False, conversation.variables)
    stem = prompt.removesuffix(template.thought_tags.lead_of(prompt))
    rest = whole[len(stem) if whole.startswith(stem) else _start_of_reply(template, conversation, stem, whole) :]
    ends = template.ends
    if stop := ends.pattern.search(rest):
        return ServedTurn(prompt, rest[: stop.end()], rest[stop.end() :])
    token = ends.call if "tool_calls" in message else ends.reply  # such as the next speaker's
    if token is None or token not in ends.stops:
        raise UnfitTemplate("ends the assistant's turn without a token to stop at, such as {{ eos_token }}")
    return ServedTurn(prompt, rest + token)


def _start_of_reply(template: ChatTemplate, conversation: Conversation, stem: str, whole: str) -> int:
    """The earlier messages differ in `whole`, so a sample reply shows where the prompt's last tag is there."""
    sample = template.render([*conversation.messages[:-1], REPLY], conversation.tools, False, conversation.variables)
    before = sample.lower().rpartition(LAST.lower())[0]
    header = HEADER.search(stem[-100:])
    if header and (at := before.rfind(header[0].lower())) >= 0 and whole.startswith(header[0], at):
        return at + len(header[0])
    raise UnfitTemplate("writes a reply after other text than the prompt that it serves")


def _after_lead(tags: ThoughtTags, lead: str, written: str, lost: str) -> tuple[str, bool]:
    """Returns the reply after a prompt that ends in `lead`, with the reasoning that the template `lost`.

    The flag says that the prompt has closed the thought, so that the reply's reasoning cannot follow it.
    """
    parts = tags.split(written)
    kept, answer = parts or ("", written)
    thought = "\n\n".join(filter(None, [lost, kept]))
    if tags.closing in lead:
        return answer.lstrip() if parts and lead[-1].isspace() else answer, bool(thought)
    space = lead.removeprefix(tags.opening) if lead else "\n"
    opening = "" if lead else tags.opening + space
    gap = tags.gap if space and not parts and not answer.startswith("\n") else ""
    return opening + thought + space + tags.closing + gap + answer, False


@dataclass
class Rendered:
    text: str = ""
    spans: list[Span] = field(default_factory=list)  # what the assistant writes in each trained turn
    omitted: list[str] = field(default_factory=list)  # each completes "the template leaves out ..."

    @classmethod
    def of(cls, turn: ServedTurn) -> "Rendered":
        end = len(turn.prompt) + len(turn.reply)
        return cls(turn.prompt + turn.reply + turn.tail, [(len(turn.prompt), end)] * bool(turn.reply), [*turn.omitted])


def render_turns(
    template: ChatTemplate, conversation: Conversation, turns: Sequence[int], apart: bool = False
) -> Iterator[Rendered]:
    """`turns` are the indices of the replies to train on, in order. With `apart`, each has a text of its own."""
    if not apart and len(turns) > 2 * WINDOW and (whole := _by_windows(template, conversation, turns)):
        return iter([whole])
    served = _served_turns(template, conversation, turns)
    return map(Rendered.of, served) if apart else _joined(served, template.thought_tags)


def _served_turns(template: ChatTemplate, conversation: Conversation, turns: Sequence[int]) -> Iterator[ServedTurn]:
    characters = 0
    for previous, index in pairwise([-1, *turns]):
        turn = served_turn(template, replace(conversation, messages=conversation.messages[: index + 1]), previous + 1)
        if (characters := characters + len(turn.prompt)) > MAX_CHARACTERS:
            raise BadRow(TOO_MANY_TURNS)
        yield turn


def _joined(turns: Iterable[ServedTurn], tags: ThoughtTags) -> Iterator[Rendered]:
    current: Rendered | None = None
    for turn in turns:
        following = Rendered.of(turn)
        if current and (end := _end_within(current, turn.prompt, tags)):
            following.spans[:0] = [*current.spans[:-1], (current.spans[-1][0], end)]
            following.omitted[:0] = current.omitted
        elif current:
            yield current
        current = following
    if current:
        yield current


def _end_within(rendered: Rendered, prompt: str, tags: ThoughtTags) -> int | None:
    """Returns where the text's last turn ends in a later prompt, if that holds the turn and all before it.

    Qwen3 writes an empty thought only in the last turn. An earlier turn loses nothing with it, so it may lack that.
    """
    start, end = rendered.spans[-1]
    replies = [rendered.text[start:end]]
    if replies[0].lstrip().startswith(tags.opening) and (parts := tags.split(replies[0])) and not parts[0]:
        replies.append(parts[1].lstrip())
    found = (reply for reply in replies if prompt.startswith(reply, start))
    return next((start + len(reply) for reply in found), None) if prompt.startswith(rendered.text[:start]) else None


def _by_windows(template: ChatTemplate, conversation: Conversation, turns: Sequence[int]) -> Rendered | None:
    """Renders a long conversation as one text in linear time. Returns None if the template rewrites the past.

    Each window of turns is rendered after only the system message and the user's last words, and overlaps the next by
    one turn. The result stands if the windows, laid end to end, give the real text of the last turn.
    """
    messages = conversation.messages
    last_asked = list(accumulate((index * (each["role"] == "user") for index, each in enumerate(messages)), max))
    system = messages[:1] if messages[0]["role"] == "system" else []
    whole, pieces, length = Rendered(), [], 0
    for first in range(0, len(turns), WINDOW):
        window = turns[first : first + WINDOW + 1]
        start = window[0] if first else 0
        opening = [*system, messages[last_asked[start]]] if first else []
        short = replace(conversation, messages=[*opening, *messages[start : window[-1] + 1]])
        try:
            rendered, *more = render_turns(template, short, [turn - start + len(opening) for turn in window])
        except BadRow:  # the template may refuse the shortened conversation, and take the real one
            return None
        if more:
            return None
        # The overlapping turn is left to the next window, where a later turn follows it as in the real text.
        begin = rendered.spans[0][0] if first else 0
        is_last = first + WINDOW >= len(turns)
        pieces.append(rendered.text[begin : None if is_last else rendered.spans[-1][0]])
        whole.spans += [(a - begin + length, b - begin + length) for a, b in rendered.spans[:WINDOW]]
        whole.omitted += rendered.omitted
        length += len(pieces[-1])
    whole.text = "".join(pieces)
    last = served_turn(template, replace(conversation, messages=messages[: turns[-1] + 1]), turns[-1])
    return whole if Rendered.of(last).text == whole.text else None
