"""A pack on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorafit.data.packing.packs import Pack

ON_DEVICE = ("tokens", "positions", "predictors", "labels", "sources", "sequence", "index")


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
