"""What can be asked of a Sampler. Every rank makes the same calls and gets the same answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from lorafit.adapters.spec import AdapterSpec
from lorafit.rl.samples import Completion
from lorafit.rollout.buckets import Part
from lorafit.rollout.weights import Extent


@dataclass(frozen=True)
class Request:
    """Sample `count` completions of one prompt, by temperature alone."""

    tokens: list[int]
    count: int
    max_tokens: int
    seed: int
    temperature: float = 1.0
    stop: tuple[str, ...] = ()  # strings that end a completion, besides the model's stop tokens


class Sampler(Protocol):
    @property
    def engines(self) -> int:
        """How many copies of the model sample. Request n goes to engine n % engines."""

    @property
    def needs(self) -> Extent:
        """What the next sync must bring."""

    def sync(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        """Wake up and serve these weights, from `WeightSource.parts`. Its completions will carry `version`."""

    def sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Each request's completions."""

    def rest(self) -> None:
        """Leave the trainer's GPUs to it, until the next sync."""
