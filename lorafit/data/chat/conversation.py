"""Reads a row of any chat-like shape as messages, even where it holds them as text in some chat format."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from lorafit.data.chat.messages import ROLE_OF, Message, is_reply, read_messages, read_tools, with_reasoning
from lorafit.data.columns import CAPTIONS, HOW_TO_MAP, NAMES, Columns
from lorafit.data.row import BadRow, EmptyReply, as_structure, as_text, fold, is_blank

USUAL_REPLY = {"prompt": "completion", "instruction": "output", "input": "output", "question": "answer"}
# In some data sets a column `reasoning` says whether, or how hard, the model thought.
REASONING_MODES = {"on", "off", "true", "false", "yes", "no", "none", "minimal", "low", "medium", "high"}
BAR = "[|\N{FULLWIDTH VERTICAL LINE}]"
ROLES = "(?i:system|user|assistant|model)"
# What opens a turn, with its role: ChatML, Llama 3, Gemma, Zephyr and DeepSeek, Llama 2 and Mistral.
OPENINGS = [
    re.compile(pattern)
    for pattern in (
        r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>|\Z)",
        r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n*",
        r"(?:<start_of_turn>|<\|turn>)(\w+)(?:\n|\Z)",
        rf"<{BAR}({ROLES}){BAR}>\n?",
        r"\[(/?INST)\] ?",
    )
]
SPEAKER = re.compile(r"(?:\A\s*|\n\n|\s?### )(Human|Assistant): ?")  # as in Anthropic's HH-RLHF, and Guanaco
BOS = re.compile(rf"\s*(?:<s>|<bos>|<{BAR}begin.of.(?:text|sentence){BAR}>)?\s*")
ENDS = r"</?s>|<eos>|<end_of_turn>|<turn\|>|<\|(?:im_end|eot_id|end|endoftext|end_of_text)\|>"
CLOSING = re.compile(rf"(?:(?:{ENDS}|<{BAR}end.of.sentence{BAR}>)\s*)+\Z")
LLAMA_2_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>\s*", re.DOTALL)
ROLE_NAMES = ROLE_OF | {"inst": "user", "/inst": "assistant"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, over model.chat_template_kwargs
    written: str = ""  # the whole prompt, if the row gives it as one text, which may be in a chat format already


def read_conversation(row: Columns, shape: str) -> Conversation:
    """Returns the row's `messages`, or its `prompt` without the reply."""
    column = row.name(shape) or shape
    value = row.at(column)
    if shape == "messages" or isinstance(value, list):
        if not (messages := read_messages(value, column)):
            raise BadRow(f"{column} is empty")
        return with_settings(row, messages)
    text = "" if is_blank(value) and row.images() else _user_text(row, column)
    messages = read_formatted_prompt(text) or [{"role": "user", "content": text}]
    conversation = with_settings(row, [*_history(row), *messages])
    is_whole_prompt = conversation.messages == messages and not conversation.tools and not row.images()
    return replace(conversation, written=text) if is_whole_prompt else conversation


def with_settings(row: Columns, messages: list[Message]) -> Conversation:
    """Returns these messages, with the row's system prompt, tools and template variables."""
    if messages[0]["role"] != "system":
        if system := row.get("system"):
            messages = [{"role": "system", "content": as_text(system, "system")}, *messages]
    elif row.peek("system") == messages[0]["content"]:
        row.get("system")  # This counts it as used. A warning names one that differs.
    return Conversation(messages, read_tools(row.get("tools")), _variables(row))


def with_reply(row: Columns, prompt: Conversation) -> tuple[list[Message], int]:
    """Returns the prompt's messages and what follows them, and how many of those are only context."""
    column, messages, stated = _reply_column(row), prompt.messages, row.get("prompt")
    if isinstance(value := row.at(column), list):
        reply = read_messages(value, column)
    elif (text := as_text(value, column)).strip():
        reply = [{"role": "assistant", "content": text}]
    else:
        raise EmptyReply(f"{column} is empty")
    if isinstance(stated, list):
        return [*messages, *reply], len(messages)
    if not (reply and isinstance(stated, str) and read_formatted_prompt(stated)):
        return [*messages, *reply], 0  # Alpaca's history is trained on
    text = without_closing(reply[0]["content"])
    if is_reply(messages[-1]):  # the prompt has begun the reply
        text, messages = messages[-1]["content"] + stated[len(stated.rstrip()) :] + text, messages[:-1]
    elif stated.endswith("Assistant:"):
        text = text.removeprefix(" ")
    return [*messages, reply[0] | {"content": text}, *reply[1:]], len(messages)


def add_reasoning(row: Columns, reply: Message) -> Message:
    """Returns the reply with the row's `reasoning` column, unless it has reasoning of its own."""
    if not row.name("reasoning") or "reasoning_content" in reply or "</think>" in reply["content"]:
        return reply
    value = row.peek("reasoning")
    if "reasoning" not in row.mapped and (not isinstance(value, str) or value.strip().lower() in REASONING_MODES):
        return reply
    value = row.get("reasoning")
    return reply if is_blank(value) else with_reasoning(reply, as_text(value, "reasoning"))


def filled_text(value: Any, column: str) -> str:
    text = as_text(value, column)
    if not text.strip():
        raise BadRow(f"{column} is empty")
    return text


def _variables(row: Columns) -> dict[str, Any]:
    if is_blank(value := row.get("chat_template_kwargs")):
        return {}
    return {name: item for name, item in as_structure(value, dict, "chat_template_kwargs").items() if item is not None}


def _user_text(row: Columns, column: str) -> str:
    parts = [as_text(row.at(column), column), *row.prompt_additions()]
    name = "the row has no instruction, and input" if column == "input" else column
    return filled_text("\n\n".join(part for part in parts if part.strip()), name)


def _history(row: Columns) -> list[Message]:
    """Alpaca rows may carry earlier exchanges as pairs."""
    messages = []
    for pair in as_structure(row.get("history") or [], list, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow("history should be a list of [prompt, reply] pairs")
        messages.append({"role": "user", "content": as_text(pair[0], "history")})
        messages.append({"role": "assistant", "content": as_text(pair[1], "history")})
    return messages


def _reply_column(row: Columns) -> str:
    if "completion" in row.mapped:
        return row.mapped["completion"]
    prompt = row.name("prompt") or ""
    names = [*NAMES["completion"], *CAPTIONS * row.is_image_alone()]
    found = [name for name in names if row.name("completion", [name])]
    if USUAL_REPLY.get(fold(prompt)) in found:
        return USUAL_REPLY[fold(prompt)]
    if len(found) > 1:
        raise BadRow(f"{' or '.join(found)} could be the reply; say which with data.columns.completion={found[0]}")
    if not found and row.at("extra_info.answer") is None:  # where verl's rows keep it
        asked = prompt or "the image"
        raise BadRow(f"{asked} has no reply, such as completion or answer; the row has {row.listed()}. {HOW_TO_MAP}")
    return found[0] if found else "extra_info.answer"


def read_transcript(text: str) -> list[Message] | None:
    """Returns None unless the text starts as a known format does. A turn opened at the end is an empty message."""
    body = BOS.sub("", text, count=1)
    opening = next((pattern for pattern in (*OPENINGS, SPEAKER) if pattern.match(body)), None)
    if opening is None:
        return None
    _, *parts = opening.split(body)
    roles = [ROLE_NAMES.get(name.lower()) for name in parts[::2]]
    if None in roles or "user" not in roles or (len(roles) == 1 and not CLOSING.search(body)):
        return None
    messages = [{"role": role, "content": without_closing(said)} for role, said in zip(roles, parts[1::2], strict=True)]
    if system := LLAMA_2_SYSTEM.match(messages[0]["content"] or ""):
        messages[0]["content"] = str(messages[0]["content"])[system.end() :]
        messages.insert(0, {"role": "system", "content": system[1].strip()})
    return messages


def read_formatted_prompt(text: str) -> list[Message] | None:
    """The last message is the assistant's only if the prompt has begun the reply."""
    if (messages := read_transcript(text)) is None:
        return None
    last = messages[-1]
    if last["role"] == "assistant" and not last["content"]:
        return messages[:-1]
    # A user may paste a dialogue and then ask about it.
    return None if SPEAKER.match(text) and not text.startswith("\n\n") else messages


def without_closing(text: str) -> str:
    """Returns a turn's words, without the format's tokens and line breaks after them."""
    tail = text[-200:]
    return (text[: len(text) - len(tail)] + CLOSING.sub("", tail)).rstrip()
