"""Sampled completions and their rewards, as plain data: they go into checkpoints."""

from dataclasses import dataclass

from lorafit.sampling.protocol import Completion
from lorafit.tasks.grpo.rewards.score import Score


@dataclass(frozen=True)
class Sample:
    completion: Completion
    text: str
    score: Score


@dataclass(frozen=True)
class Group:
    """One prompt's samples."""

    prompt: str
    prompt_tokens: list[int]
    samples: list[Sample]

    @property
    def has_signal(self) -> bool:
        return len({sample.score.reward for sample in self.samples} - {None}) > 1
