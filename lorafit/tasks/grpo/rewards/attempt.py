"""What a reward judges."""

from dataclasses import dataclass
from typing import Any

from lorafit.data.messages import Message


@dataclass(frozen=True)
class Attempt:
    columns: dict[str, Any]  # the row's
    asked: list[Message]  # the prompt's messages
    replies: list[Message]  # all that followed: the model's turns, and the tools' and the user's between them
    completion: str  # the last thing that the model wrote
    completion_ids: list[int]  # what it sampled, in all its turns
    response_ids: list[int]  # those, and what it read between its turns
    response: str  # their text without special tokens, as verl decodes it
    group: int = 0  # the same for the attempts at one prompt
    truncated: bool = False  # the last turn was cut off, or called a tool and got no answer
    starts_in_reasoning: bool = False  # the chat template opened the reasoning, so `completion` begins inside it
    environment_reward: float | None = None
    environment: dict[str, Any] | None = None  # its attributes at the end, if a reward asks for them

    @property
    def prompt(self) -> str:
        return next(message["content"] for message in reversed(self.asked) if message["role"] == "user")
