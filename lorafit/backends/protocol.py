"""What passes into and out of a Trainer: packs on the device, the loss function's inputs, and a step's result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorafit.data.packing import Pack
from lorafit.kernels.attention_schedule import send
from lorafit.kernels.logprobs import TokenScores

ON_DEVICE = ("tokens", "positions", "predictors", "labels", "sources", "sequence", "index")
type NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Targets:
    """The target tokens of some whole examples of the batch, on the trainer's device. There may be none."""

    logprobs: Tensor  # fp32, differentiable; [targets], or [targets, K] where the Datums have K at each position
    entropy: Tensor | None  # not differentiable
    sequence: Tensor  # each token's example, as an index into the batch
    index: Tensor  # each token's place among all the batch's targets, in the order that `logprobs()` returns them
    batch_tokens: int
    batch_sequences: int


# A LossFn returns its tokens' share of the loss and metrics. Shares are summed over micro-batches and ranks.
type LossFn = Callable[[Targets], tuple[Tensor, dict[str, Tensor]]]


@dataclass(frozen=True)
class StepResult:
    """What an optimizer step gives. The loss and the metrics are summed over its calls of `forward_backward`."""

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
    tiles: int = 1  # how many tiles the pack is cut into

    @classmethod
    def send(cls, pack: Pack, device: torch.device, tiles: int = 1) -> "DevicePack":
        arrays = [getattr(pack, name) for name in ON_DEVICE]
        joined = send(np.concatenate(arrays, axis=None), device)  # one copy for them all
        parts = zip(ON_DEVICE, joined.split([array.size for array in arrays]), arrays, strict=True)
        tensors = {name: part.view(array.shape) for name, part, array in parts}
        return cls(**tensors, runs=torch.from_numpy(pack.runs), host=pack, tiles=tiles)

    def predicted_by(self, rows: slice) -> slice:
        """Find the part of `predictors` and `labels` whose predictors are among these rows."""
        return slice(*np.searchsorted(self.host.predictors, [rows.start, rows.stop]).tolist())

    def for_each_target(self, scores: TokenScores) -> TokenScores:
        """Expand the scores of each label to those of each target. Examples with a shared prefix share labels."""
        return scores.each(lambda values: values.index_select(0, self.sources))
