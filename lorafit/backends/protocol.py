"""What passes between a Trainer and its caller."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorafit.data.packing.packs import Pack

ON_DEVICE = ("tokens", "positions", "predictors", "labels", "sources", "sequence", "index")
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


@dataclass(frozen=True)
class DevicePack:
    """A Pack's arrays as tensors."""

    tokens: Tensor
    positions: Tensor
    predictors: Tensor
    labels: Tensor
    sources: Tensor
    sequence: Tensor
    index: Tensor
    runs: Tensor  # on the CPU, where attention reads it
    host: Pack
    tiles: int = 1  # into how many it is cut, in a run with tiles

    @classmethod
    def send(cls, pack: Pack, device: torch.device, tiles: int = 1) -> "DevicePack":
        arrays = [getattr(pack, name) for name in ON_DEVICE]
        joined = torch.from_numpy(np.concatenate(arrays))
        # One copy from pinned memory, which does not wait for the work already queued.
        joined = (joined.pin_memory() if device.type == "cuda" else joined).to(device, non_blocking=True)
        tensors = dict(zip(ON_DEVICE, joined.split([len(array) for array in arrays]), strict=True))
        return cls(**tensors, runs=torch.from_numpy(pack.runs), host=pack, tiles=tiles)

    def predicted_by(self, rows: slice) -> slice:
        """The part of `predictors` and `labels` whose predictors are among these rows."""
        return slice(*np.searchsorted(self.host.predictors, [rows.start, rows.stop]).tolist())

    def for_each_target(self, logprobs: Tensor, entropies: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """From a value for each label to one for each target of each example, as several may share a token."""
        return logprobs.index_select(0, self.sources), None if entropies is None else entropies[self.sources]
