"""The prompt that a model is served, joined to the reply that its template writes.

Most templates render a conversation as that prompt and then the reply. Some render the earlier messages differently
once a reply follows, or end the prompt with something that they leave out of a finished turn.
"""

import re
from contextlib import suppress

from lorafit.data.conversation import Conversation
from lorafit.data.messages import Message
from lorafit.data.pieces import MARK, MarkedConversation, Untraceable, without_marks
from lorafit.data.row import BadRow
from lorafit.data.template import ChatTemplate, UnfitTemplate

TAG = r"<[^<>]*>|\[[^\[\]]*\]"
LAST_TAG = re.compile(r"<[^<>]*>\w*\s*$")
UNIT = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
EMPTY_BLOCK = re.compile(r"\s*[<\[]\W*(\w+)\W*[>\]][\w\s]*[<\[]\W*\1\W*[>\]]\s*")  # <think></think> and the like
OPEN_BLOCK = re.compile(r"<(\w+)>(\s*)")


class Renderer:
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
        with suppress(BadRow):  # the template took the real messages, so a refusal is the marks' doing
            if without_marks(marked := self.render(self.marked.messages[:count], as_prompt)) == real:
                return marked
        raise Untraceable(
            "the chat template (model.chat_template) rewrites a message, so the assistant's turns are unclear; "
            "data.split_turns=true takes them one at a time"
        )

    def served_and_reply(self, real_served: str, real_whole: str) -> tuple[str, int]:
        """The text with marks, and where the last turn starts in the text without them."""
        turn = len(self.marked.messages) - 1
        whole = self.traced(turn + 1, False, real_whole)
        if real_whole.startswith(real_served):
            return whole, len(real_served)
        served = self.traced(turn, True, real_served)
        in_served, in_whole = self._anchor(turn, served, whole)
        limit = next(
            (mark.start() for mark in MARK.finditer(whole, in_whole) if self.marked.piece(mark).message == turn),
            len(whole),
        )
        start, lacking = follow_prompt(served[in_served:], whole, in_whole, limit)
        reply = whole[start:]
        if lacking and (bridge := self._bridge(lacking, reply)) is not None:
            reply = bridge + reply
        elif lacking:
            ending = prompt_ending(served, lacking)
            self.notes.append(
                f"the model is served a prompt that ends in {ending}, and the template writes the "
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

    def _anchor(self, turn: int, served: str, whole: str) -> tuple[int, int]:
        """Where the message before the turn is, in each of two texts with marks."""
        for mark in reversed(list(MARK.finditer(served))):
            if self.marked.piece(mark).message == turn - 1 and mark[0] in whole:
                return mark.start(), whole.rindex(mark[0])
        raise UnfitTemplate(f"drops {self.conversation.messages[turn - 1]['role']} messages")


def follow_prompt(lead: str, text: str, start: int, limit: int) -> tuple[int, str]:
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


def prompt_ending(served: str, lacking: str) -> str:
    """The end of a prompt for a warning, from the tag before the part that is lacking."""
    cut = len(served) - len(lacking)
    tag = LAST_TAG.search(served, max(cut - 20, 0), cut)
    return repr(without_marks(served[tag.start() if tag else cut :])[-60:])
