"""What the rewards made of one attempt, as plain data: it goes into checkpoints."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    reward: float | None  # the weighted sum, or None if any reward failed
    parts: dict[str, float]  # what is logged beside it; the names may differ from one attempt to the next
    failure: str | None = None
