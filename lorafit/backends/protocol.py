"""What passes between a Trainer and its caller."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

type NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Targets:
    """The target tokens of some whole examples of the batch, on the trainer's device. There may be none."""

    logprobs: Tensor  # fp32, differentiable
    entropy: Tensor | None  # not differentiable
    sequence: Tensor  # each token's example, as an index into the batch
    index: Tensor  # each token's place among all the batch's targets, in the order that `logprobs()` returns them
    batch_tokens: int
    batch_sequences: int


# Returns these tokens' share of the loss and of each metric. The shares are summed over micro-batches and ranks.
type LossFn = Callable[[Targets], tuple[Tensor, dict[str, Tensor]]]


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    metrics: dict[str, float]
    peak_memory_gib: float  # of the fullest rank
    computed_tokens: int  # over all the ranks, with a shared prefix counted once in each pack that holds it
