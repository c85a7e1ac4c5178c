"""A row of any chat-like shape as a list of messages."""

from dataclasses import dataclass, field
from typing import Any

from lorafit.data.columns import HOW_TO_MAP, NAMES, Columns
from lorafit.data.messages import Message, read_messages, read_tools, with_reasoning
from lorafit.data.row import BadRow, as_structure, as_text, fold, is_blank

USUAL_REPLY = {"prompt": "completion", "instruction": "output", "input": "output", "question": "answer"}
# In some data sets a column `reasoning` says whether, or how hard, the model thought.
REASONING_MODES = {"on", "off", "true", "false", "yes", "no", "none", "minimal", "low", "medium", "high"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, over model.chat_template_kwargs


def read_conversation(row: Columns, shape: str) -> Conversation:
    """The row's `messages`, or its `prompt` without the reply."""
    column = row.name(shape) or shape
    value = row.at(column)
    if shape == "messages" or isinstance(value, list):
        messages = read_messages(value, column)
    else:
        messages = [*_history(row), {"role": "user", "content": _user_text(row, column)}]
    if not messages:
        raise BadRow(f"{column} is empty")
    return with_settings(row, messages)


def with_settings(row: Columns, messages: list[Message]) -> Conversation:
    """These messages, with the row's system prompt, tools and template variables."""
    if messages[0]["role"] != "system":
        if system := row.get("system"):
            messages = [{"role": "system", "content": as_text(system, "system")}, *messages]
    elif _peek(row, "system") == messages[0]["content"]:
        row.get("system")  # counts it as used; one that differs is named in a warning
    return Conversation(messages, read_tools(row.get("tools")), _variables(row))


def read_reply(row: Columns) -> list[Message]:
    """What follows the row's `prompt`."""
    column = _reply_column(row)
    value = row.at(column)
    if isinstance(value, list):
        return read_messages(value, column)
    return [{"role": "assistant", "content": filled_text(value, column)}]


def add_reasoning(row: Columns, reply: Message) -> Message:
    """The reply with the row's `reasoning` column, unless it has reasoning of its own."""
    if not row.name("reasoning") or "reasoning_content" in reply or "</think>" in reply["content"]:
        return reply
    value = _peek(row, "reasoning")
    if "reasoning" not in row.mapped and (not isinstance(value, str) or value.strip().lower() in REASONING_MODES):
        return reply
    value = row.get("reasoning")
    return reply if is_blank(value) else with_reasoning(reply, as_text(value, "reasoning"))


def filled_text(value: Any, column: str) -> str:
    text = as_text(value, column)
    if not text.strip():
        raise BadRow(f"{column} is empty")
    return text


def _peek(row: Columns, ours: str) -> Any:
    """A column's value, without counting the column as used."""
    return row.values.get(fold(row.name(ours) or ours))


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
    found = [name for name in NAMES["completion"] if row.name("completion", [name])]
    if USUAL_REPLY.get(fold(prompt)) in found:
        return USUAL_REPLY[fold(prompt)]
    if len(found) > 1:
        raise BadRow(f"{' or '.join(found)} could be the reply; say which with data.columns.completion={found[0]}")
    if not found and row.at("extra_info.answer") is None:  # where verl's rows keep it
        raise BadRow(f"{prompt} has no reply, such as completion or answer; the row has {row.listed()}. {HOW_TO_MAP}")
    return found[0] if found else "extra_info.answer"
