"""A prompt or a whole conversation that was saved as text in some chat format, read back as messages."""

import re

from lorafit.data.messages import ROLE_OF, Message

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


def read_transcript(text: str) -> list[Message] | None:
    """None unless the text starts as a known format does. A turn that is opened at the end is an empty message."""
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
    """A turn's words, without the format's tokens and line breaks after them."""
    tail = text[-200:]
    return (text[: len(text) - len(tail)] + CLOSING.sub("", tail)).rstrip()
