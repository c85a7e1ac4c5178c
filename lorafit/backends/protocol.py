"""What a loop can ask of a Trainer.

Every rank makes the same calls with the same whole batch, and gets the same answers; the Trainer shares out the work.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from lorafit.adapters.spec import AdapterSpec
from lorafit.data.example import Example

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


class Trainer(Protocol):
    spec: AdapterSpec

    def forward_backward(
        self, batch: Sequence[Example], loss_fn: LossFn, *, temperature: float = 1.0, entropy: bool = False
    ) -> None:
        """Add this batch's gradient to the step's. On a GPU it returns before the work is done."""

    def step(self, lr: float) -> StepResult:
        """Check the gradient, clip it and update the adapter. A failed check raises RunError and updates nothing."""

    def logprobs(self, batch: Sequence[Example], *, adapter: bool | Tensor = True, temperature: float = 1.0) -> Tensor:
        """Log-probs of all the batch's targets, on the CPU: with the adapter, without it, or with a snapshot."""

    def rehearse(self, longest: int) -> None:
        """Run the largest micro-batches that examples of this length can make, and change nothing."""

    def snapshot(self) -> Tensor:
        """A copy of this rank's part of the adapter, for `logprobs` and `restore`."""

    def restore(self, snapshot: Tensor) -> None:
        """Set this rank's part of the adapter. The optimizer is untouched."""

    def adapter_state(self) -> Iterator[tuple[str, Tensor]]:
        """The adapter's whole tensors on the CPU, layer by layer. All ranks must exhaust it; only rank 0 gets any."""

    def load_adapter(self, tensors: NamedTensors) -> None:
        """Set the adapter from whole tensors, which every rank supplies. They may be safetensors slices."""

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """As `adapter_state`, each tensor followed by Adam's `<name>.exp_avg` and `<name>.exp_avg_sq`."""

    def load_state(self, tensors: NamedTensors, steps: int) -> None:
        """Continue from `state()` after `steps` optimizer steps. Dropout is seeded by `train.seed` and that count."""

    def base_offloaded(self) -> AbstractContextManager[None]:
        """Keep the frozen base on the host meanwhile."""
