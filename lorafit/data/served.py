"""One turn as it is served: the prompt that the model gets, and what it must write after that.

Most templates render a conversation as that prompt and then the reply. Some render the earlier messages differently
once a reply follows. Some end the prompt with the start of a thought, or have no place for the reply's reasoning.
"""

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lorafit.data.conversation import Conversation
from lorafit.data.ends import LAST, REPLY
from lorafit.data.omissions import THINKING_OFF, find_omissions
from lorafit.data.template import ChatTemplate, ThoughtTags, UnfitTemplate

HEADER = re.compile(r"(<[^<>]*>|\[[^\[\]]*\])[^<>\[\]]*\Z|\S*\s*\Z")  # a prompt from its last tag, or its last word


class Turn(NamedTuple):
    prompt: str
    reply: str = ""  # through the token at which the model stops
    tail: str = ""  # what the template writes after that
    omitted: tuple[str, ...] = ()  # each reads on from "leaves out"


def served_prompt(template: ChatTemplate, conversation: Conversation) -> Turn:
    """The prompt after which the assistant writes the conversation's next message."""

    def render(each: Conversation) -> tuple[str, str]:
        return template.render(each.messages, each.tools, True, each.variables), ""

    texts = render(conversation)
    return Turn(texts[0], omitted=tuple(find_omissions(conversation, 0, None, render, texts).others))


def served_turn(template: ChatTemplate, conversation: Conversation, first: int) -> Turn:
    """The conversation's last message. Omissions are looked for in the messages from `first` on."""
    prompt, written, tail, _ = _as_written(template, conversation)
    reply_at, render = len(conversation.messages) - 1, partial(_as_written, template)
    lost, omitted = find_omissions(conversation, first, reply_at, lambda each: render(each)[:2], (prompt, written))
    tags = template.thought_tags
    lead = tags.lead_of(prompt)
    if (parts := tags.split(written)) and not parts[0] and parts[1].lstrip().startswith(tags.opening):
        written = parts[1].lstrip()  # the content has a thought of its own, after the template's empty one
    if written.startswith(lead) and not lost:
        return Turn(prompt, written.removeprefix(lead), tail, tuple(omitted))
    reply, has_lost_thought = _after_lead(tags, lead, written, lost)
    return Turn(prompt, reply, tail, (*omitted, *[THINKING_OFF] * has_lost_thought))


def _as_written(template: ChatTemplate, conversation: Conversation) -> Turn:
    """The reply starts where the prompt ends, or where the prompt starts a thought."""
    *earlier, message = conversation.messages
    prompt = template.render(earlier, conversation.tools, True, conversation.variables)
    whole = template.render(conversation.messages, conversation.tools, False, conversation.variables)
    stem = prompt.removesuffix(template.thought_tags.lead_of(prompt))
    rest = whole[len(stem) if whole.startswith(stem) else _start_of_reply(template, conversation, stem, whole) :]
    ends = template.ends
    if stop := ends.pattern.search(rest):
        return Turn(prompt, rest[: stop.end()], rest[stop.end() :])
    token = ends.call if "tool_calls" in message else ends.reply  # such as the next speaker's
    if token is None or token not in ends.stops:
        raise UnfitTemplate("ends the assistant's turn without a token to stop at, such as {{ eos_token }}")
    return Turn(prompt, rest + token)


def _start_of_reply(template: ChatTemplate, conversation: Conversation, stem: str, whole: str) -> int:
    """The earlier messages differ in `whole`, so a sample reply shows where the prompt's last tag is there."""
    sample = replace(conversation, messages=[*conversation.messages[:-1], REPLY])
    before = template.render(sample.messages, sample.tools, False, sample.variables).lower().rpartition(LAST.lower())[0]
    header = HEADER.search(stem[-100:])
    if header and (at := before.rfind(header[0].lower())) >= 0 and whole.startswith(header[0], at):
        return at + len(header[0])
    raise UnfitTemplate("writes a reply after other text than the prompt that it serves")


def _after_lead(tags: ThoughtTags, lead: str, written: str, lost: str) -> tuple[str, bool]:
    """The reply after a prompt that ends in `lead`, with the reasoning that the template `lost`.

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
