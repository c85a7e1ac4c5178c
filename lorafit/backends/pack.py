"""A pack on the device."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from lorafit.data.packing import Pack


@dataclass(frozen=True)
class DevicePack:
    """A Pack's arrays on the device."""

    tokens: Tensor
    positions: Tensor
    bounds: Tensor
    predictors: Tensor
    labels: Tensor
    sequence: Tensor
    index: Tensor
    host_bounds: Tensor

    @classmethod
    def send(cls, pack: Pack, device: torch.device) -> "DevicePack":
        arrays = [getattr(pack, field.name) for field in fields(pack)]
        joined = torch.from_numpy(np.concatenate(arrays))
        # One copy from pinned memory, which does not wait for the work already queued.
        joined = (joined.pin_memory() if device.type == "cuda" else joined).to(device, non_blocking=True)
        tokens, positions, bounds, *targets = joined.split([len(array) for array in arrays])
        return cls(tokens, positions, bounds.int(), *targets, host_bounds=torch.from_numpy(pack.bounds))  # type: ignore[misc]
