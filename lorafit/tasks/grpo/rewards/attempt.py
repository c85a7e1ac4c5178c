"""What a reward judges."""

from dataclasses import dataclass
from typing import Any

from lorafit.data.messages import Message


@dataclass(frozen=True)
class Attempt:
    columns: dict[str, Any]  # the row's
    prompt: str  # the last thing that the user said in `asked`
    completion: str  # the last thing that the model wrote
    asked: list[Message]  # the prompt's messages
    replies: list[Message]  # all that followed: the model's turns, and the tools' and the user's between them
    completion_ids: list[int]
    starts_in_reasoning: bool  # the chat template opened the reasoning, so `completion` begins inside it

    @property
    def response(self) -> str:
        """All that followed the prompt, as one text."""
        return "\n".join(message["content"] for message in self.replies) if self.replies[1:] else self.completion
