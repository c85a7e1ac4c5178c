"""A conversation as texts to train on, in which every turn follows the prompt that it is served.

A turn joins the text of the turn before it if its own prompt goes on from there. Where the template has rewritten the
past, as by dropping earlier reasoning, it starts another text.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from lorafit.data.conversation import Conversation
from lorafit.data.row import BadRow
from lorafit.data.served import Turn, served_turn
from lorafit.data.template import ChatTemplate, ThoughtTags

type Span = tuple[int, int]

WINDOW = 8  # turns
MAX_CHARACTERS = 50_000_000  # in all the prompts of one row
TOO_MANY_TURNS = (
    f"each turn is served after its own copy of the conversation, and these hold over {MAX_CHARACTERS:,} characters; "
    "divide the conversation, or set a lower data.max_length"
)


@dataclass
class Rendered:
    text: str = ""
    spans: list[Span] = field(default_factory=list)  # what the assistant writes in each trained turn
    omitted: list[str] = field(default_factory=list)  # each reads on from "leaves out"

    @classmethod
    def of(cls, turn: Turn) -> "Rendered":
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


def _served_turns(template: ChatTemplate, conversation: Conversation, turns: Sequence[int]) -> Iterator[Turn]:
    characters = 0
    for previous, index in pairwise([-1, *turns]):
        turn = served_turn(template, replace(conversation, messages=conversation.messages[: index + 1]), previous + 1)
        if (characters := characters + len(turn.prompt)) > MAX_CHARACTERS:
            raise BadRow(TOO_MANY_TURNS)
        yield turn


def _joined(turns: Iterable[Turn], tags: ThoughtTags) -> Iterator[Rendered]:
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
    """Where the text's last turn ends in a later prompt, if that holds the turn and all before it.

    Qwen3 writes an empty thought only in the last turn. An earlier turn loses nothing with it, so it may lack that.
    """
    start, end = rendered.spans[-1]
    replies = [rendered.text[start:end]]
    if replies[0].lstrip().startswith(tags.opening) and (parts := tags.split(replies[0])) and not parts[0]:
        replies.append(parts[1].lstrip())
    found = (reply for reply in replies if prompt.startswith(reply, start))
    return next((start + len(reply) for reply in found), None) if prompt.startswith(rendered.text[:start]) else None


def _by_windows(template: ChatTemplate, conversation: Conversation, turns: Sequence[int]) -> Rendered | None:
    """One text for a long conversation, at a cost that is linear in its turns. None if the template rewrites the past.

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
