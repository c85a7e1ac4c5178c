"""The layers' forward and backward passes as CUDA graphs, for packs so small that the host would set the pace."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lorafit.backends.adapter import AdapterState
from lorafit.backends.flat import FlatBuffer
from lorafit.backends.pack import DevicePack
from lorafit.kernels.replay import Recording, unowned

type Layers = Callable[[DevicePack], Tensor]


class Graphs:
    """A pack's backward pass must end before the next pack starts, as all the recordings share one pool."""

    def __init__(self, pool_bytes: int, device: torch.device) -> None:
        self.pool_bytes, self._pool, self._stream = pool_bytes, torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._passes: WeakKeyDictionary[AdapterState, dict[int, _Passes | None]] = WeakKeyDictionary()
        self._anchor = torch.empty(0, device=device, requires_grad=True)  # so that autograd calls a replay's backward
        # One block for all sizes to divide. Otherwise each larger pack would add blocks of its own.
        with torch.cuda.stream(self._stream), Recording(self._pool) as self._keeps_pool_alive:
            torch.empty(pool_bytes, dtype=torch.uint8, device=device)[0].zero_()

    def run(self, layers: Layers, pack: DevicePack, adapter: AdapterState) -> Tensor:
        """A size's first pack runs as usual, since nothing can be compiled while recording. Its second is recorded."""
        by_size, size = self._passes.setdefault(adapter, {}), len(pack.tokens)
        if size not in by_size:
            by_size[size] = None
            return layers(pack)
        if by_size[size] is None:
            torch.cuda.synchronize()
            inputs = replace(pack, tokens=pack.tokens.clone(), positions=pack.positions.clone())
            with torch.cuda.stream(self._stream):
                by_size[size] = _Passes(layers, inputs, adapter.flat, self._pool)
        return _Replay.apply(self._anchor, by_size[size], pack, adapter.flat)


class _Passes:
    def __init__(self, layers: Layers, inputs: DevicePack, flat: FlatBuffer, pool: Any) -> None:
        self.tokens, self.positions = inputs.tokens, inputs.positions
        with Recording(pool) as self.forward:
            hidden = layers(inputs)
            grad = torch.empty_like(hidden)
        earlier, flat.reached = flat.reached, set()
        with Recording(pool) as self.backward:
            hidden.backward(grad)
            flat.add_gradients()
        self.reached, flat.reached = flat.reached, earlier  # for the guard, as a replay runs no hook
        self.hidden, self.grad = unowned(hidden), unowned(grad)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, passes: _Passes, pack: DevicePack, flat: FlatBuffer) -> Tensor:
        ctx.passes, ctx.runs, ctx.flat = passes, pack.runs, flat
        passes.tokens.copy_(pack.tokens)
        passes.positions.copy_(pack.positions)
        passes.forward.replay(pack.runs)
        return passes.hidden.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, None]:
        ctx.passes.grad.copy_(grad)
        ctx.passes.backward.replay(ctx.runs)
        ctx.flat.reached |= ctx.passes.reached
        return None, None, None, None
