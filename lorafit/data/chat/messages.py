"""Brings OpenAI's and ShareGPT's messages into the one form that chat templates expect."""

import json
import reprlib
from collections.abc import Callable
from typing import Any

from lorafit.data.chat.images import MARK
from lorafit.data.columns import folded_keys, is_media
from lorafit.data.images import SOURCE_KEYS
from lorafit.data.row import BadRow, WrittenNumber, as_structure, as_text, fold, is_blank

type Message = dict[str, Any]  # role, content, maybe others of STANDARD_KEYS, and any that we do not know

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
REASONING = ("reasoning_content", "reasoning", "thinking")
# Other trainers' keys for whether a turn is trained on, and the value of each that says it is.
TRAIN_FLAGS = dict.fromkeys(
    ("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training", "trainable", "learn"), True
) | {"masked": False}
FLAG_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
STANDARD_KEYS = {
    "role", "content", "images", "name", "tool_call_id", "tool_calls", "reasoning_content", "thinking", "weight",
}  # fmt: skip
IMAGE_PARTS = ("image", "image_url", "input_image")
READ_KEYS = {*STANDARD_KEYS, *REASONING, *TRAIN_FLAGS, "from", "value", "function_call"}


def is_reply(message: Message) -> bool:
    return message["role"] == "assistant"


def with_reasoning(message: Message, reasoning: str) -> Message:
    return message | {"reasoning_content": reasoning, "thinking": reasoning}  # templates read one or the other


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Applies `change` to every string in a JSON value, apart from its keys."""
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value


def read_messages(value: Any, column: str) -> list[Message]:
    messages = []
    for number, entry in enumerate(as_structure(value, list, column), 1):
        try:
            messages.append(_read_message(folded_keys(as_structure(entry, dict, "it"))))
        except BadRow as error:
            raise BadRow(f"{column}, message {number}: {error}") from None
    return messages


def read_tools(value: Any) -> list[dict[str, Any]]:
    if value is None or value == "":
        return []
    tools = [as_structure(tool, dict, "each of tools") for tool in as_structure(value, list, "tools")]
    return [{"type": "function", "function": t} if "name" in t and "function" not in t else t for t in tools]


def _read_message(fields: dict[str, Any]) -> Message:
    written_role = as_text(fields.get("role", fields.get("from")), "its role")
    if fold(written_role) not in ROLE_OF:
        raise BadRow(f"the role {reprlib.repr(written_role)} is not one of {', '.join(ROLES)}")
    role = ROLE_OF[fold(written_role)]
    content = fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if fold(written_role) == "function_call":
        content, calls = None, content
    if calls and role != "assistant":
        raise BadRow(f"only the assistant makes tool calls, not the {role}")
    if role == "tool" and isinstance(content, dict):
        content = _as_json(content)
    text, reasoning, images = _read_content("" if content is None and calls else content)
    message: Message = {"role": role, "content": text}
    if not is_blank(beside := fields.get("images")):  # as Ollama has them
        images += beside if isinstance(beside, list) else [beside]
    if images and role == "assistant":
        raise BadRow("it has an image, and the assistant writes only text")
    message |= {"images": images} if images else {}
    message |= {key: as_text(fields[key], key) for key in ("name", "tool_call_id") if key in fields}
    if calls:
        message["tool_calls"] = _read_calls(calls)
    if reasoning := next((as_text(fields[key], key) for key in REASONING if fields.get(key)), reasoning):
        message = with_reasoning(message, reasoning)
    flags = {key: value for key, value in fields.items() if key in TRAIN_FLAGS and not is_blank(value)}
    if flags and role == "assistant":
        message["weight"] = int(_is_trained(flags))
    elif any(_flag(value) == TRAIN_FLAGS[key] for key, value in flags.items()):
        message["weight"] = 1  # Only replies are trained on, so this gives a warning.
    if media := next((key for key, value in fields.items() if key not in READ_KEYS and is_media(key, value)), None):
        raise BadRow(f"it has {media:.50}; lorafit trains on text, and on images in parts or in `images`")
    # A template may read keys of its own, as transformers would pass them.
    return message | {key: value for key, value in fields.items() if key not in READ_KEYS and not is_blank(value)}


def _read_content(content: Any) -> tuple[str, str, list[Any]]:
    """Returns the text, the reasoning and the images of a string or a list of parts. An image is not read yet.

    An image is None where its part only keeps a place for one of the row's column.
    """
    texts, reasoning, images = [""], "", []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts[-1] += as_text(part, "its content")
        elif (kind := part.get("type") or ("image" if part.get("image") else "text")) in IMAGE_PARTS:
            images.append(next((part[key] for key in SOURCE_KEYS if not is_blank(part.get(key))), None))
            texts.append("")
        elif kind in ("text", "input_text", "output_text"):
            texts[-1] += as_text(part.get("text"), "the text of each part")
        elif kind in REASONING:
            reasoning += as_text(part.get(kind, part.get("text")), "the text of each part")
        else:
            raise BadRow(f"it has a part of type {reprlib.repr(kind)}; lorafit trains on text and images")
    return MARK.join(text.replace(MARK, "") for text in texts) if images else texts[0], reasoning, images


def _as_json(value: Any) -> str:
    """Writes JSON as `json.dumps` does, except that 1.50 stays 1.50."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return value.text if isinstance(value, WrittenNumber) else json.dumps(value, ensure_ascii=False, default=str)


def _read_calls(calls: Any) -> list[dict[str, Any]]:
    single = isinstance(calls, dict) or (isinstance(calls, str) and calls.lstrip().startswith("{"))
    entries = [calls] if single else as_structure(calls, list, "tool_calls")
    return [_read_call(as_structure(entry, dict, "a tool call")) for entry in entries]


def _read_call(call: dict[str, Any]) -> dict[str, Any]:
    function = as_structure(call.get("function", call), dict, "a tool call's function")
    name = as_text(function.get("name"), "a tool call's name")
    # As vLLM does: templates write the arguments with `tojson`, which would put a string of JSON in quotes.
    arguments = as_structure(function.get("arguments") or {}, dict, f"the arguments of {name}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _is_trained(flags: dict[str, Any]) -> bool:
    for key, value in flags.items():
        if _flag(value) is None:
            off, on = "01" if TRAIN_FLAGS[key] else "10"
            raise BadRow(f"its {key} should be {off} (do not train on it) or {on}, not {reprlib.repr(value)}")
    answers = {_flag(value) == TRAIN_FLAGS[key] for key, value in flags.items()}
    if len(answers) > 1:
        raise BadRow(f"its {' and '.join(flags)} disagree on whether to train on it")
    return answers.pop()


def _flag(value: Any) -> bool | None:
    return FLAG_VALUES.get(fold(str(value)))
