"""What a reward judges."""

from dataclasses import dataclass
from typing import Any

from lorafit.data.messages import Message
from lorafit.tasks.grpo.samples import Turn


@dataclass(frozen=True)
class Attempt:
    columns: dict[str, Any]  # the row's
    asked: list[Message]  # the prompt's messages
    replies: list[Message]  # all that followed: the model's turns, and the tools' and the user's between them
    turns: list[Turn]
    completion: str  # the last thing that the model wrote
    response: str  # all that followed the prompt as one text, with the reasoning and calls as they were written
    starts_in_reasoning: bool = False  # the chat template opened the reasoning, so `completion` begins inside it
    environment_reward: float | None = None
    environment: dict[str, Any] | None = None  # its attributes at the end, if a reward asks for them

    @property
    def prompt(self) -> str:
        return next(message["content"] for message in reversed(self.asked) if message["role"] == "user")

    @property
    def completion_ids(self) -> list[int]:
        """What the model sampled."""
        return [token for turn in self.turns for token in turn.completion.tokens]

    @property
    def response_ids(self) -> list[int]:
        """Also what it read between turns, where that extended the sequence."""
        return [
            token for turn in self.turns for token in (turn.read if turn.continues else []) + turn.completion.tokens
        ]
