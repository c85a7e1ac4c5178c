"""Sampled episodes and their rewards, as plain data: they go into checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lorafit.data.chat.messages import Message
from lorafit.rl.failures import Failure
from lorafit.sampling.protocol import Completion


@dataclass(frozen=True)
class Score:
    reward: float | None  # the weighted sum, or None if the attempt is left out
    parts: dict[str, float]  # what is logged beside it; the names may differ from one attempt to the next
    failure: str | None = None

    @classmethod
    def of_failure(cls, failure: Failure, parts: dict[str, float], leave_out: bool) -> "Score":
        """A failure that the completion may have caused scores 0, or a model could learn to fail instead of err."""
        return cls(0.0 if failure.cause == "completion" and not leave_out else None, parts, failure.reason)


def with_failures_at_worst(scores: Sequence[Score]) -> list[Score]:
    """A round's scores, where each failure that scored 0 has the round's worst if that is lower. So has each part."""
    sound = [score for score in scores if not score.failure]
    worst = min([0.0, *(score.reward or 0.0 for score in sound)])
    worst_parts: dict[str, float] = {}
    for score in sound:
        worst_parts |= {name: min(value, worst_parts.get(name, 0.0)) for name, value in score.parts.items()}
    return [
        Score(worst, worst_parts | score.parts, score.failure) if score.failure and score.reward is not None else score
        for score in scores
    ]


@dataclass(frozen=True)
class Turn:
    read: list[int]  # what the model was served, beyond the tokens of the turns that this one continues
    completion: Completion
    continues: bool = False  # the turn before; otherwise it starts a sequence


class Trace(NamedTuple):
    """A sequence to train on: a run of turns, each of which continues the last."""

    tokens: list[int]
    is_sampled: list[bool]
    logprobs: list[float]  # the sampler's, for the sampled tokens

    @classmethod
    def of(cls, turns: list[Turn]) -> list["Trace"]:
        traces: list[Trace] = []
        for turn in turns:
            if not turn.continues:
                traces.append(cls([], [], []))
            traces[-1].tokens.extend(turn.read + turn.completion.tokens)
            traces[-1].is_sampled.extend([False] * len(turn.read) + [True] * len(turn.completion.tokens))
            traces[-1].logprobs.extend(turn.completion.logprobs)
        return traces


@dataclass(frozen=True)
class Sample:
    """An episode. One that failed before the model's first reply has no turn."""

    turns: list[Turn]
    text: str  # of the last turn
    score: Score
    is_out_of_room: bool = False  # data.max_length ended it
    # These two only with tools or an environment.
    messages: list[Message] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    teacher: list[float] | None = None  # in distillation, its log-prob of each token that the model wrote

    @property
    def lengths(self) -> list[int]:
        """The tokens that the model wrote in each turn."""
        return [len(turn.completion.tokens) for turn in self.turns]

    @property
    def log_ratios(self) -> list[float]:
        """For each of those tokens, the sampler's log-prob less the teacher's. Empty without a teacher."""
        sampled = (value for turn in self.turns for value in turn.completion.logprobs)
        return [ours - theirs for ours, theirs in zip(sampled, self.teacher, strict=True)] if self.teacher else []

    @property
    def truncated(self) -> bool:
        return self.is_out_of_room or any(turn.completion.truncated for turn in self.turns)


@dataclass(frozen=True)
class Group:
    """One prompt's samples."""

    prompt: str
    samples: list[Sample]

    @property
    def has_signal(self) -> bool:
        return len({sample.score.reward for sample in self.samples} - {None}) > 1
