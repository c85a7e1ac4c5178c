"""The layers' forward and backward passes as CUDA graphs, for packs so small that the host would set the pace.

A replay that reads stale memory raises nothing, so each recording is held to the plain pass before it is used.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lorafit.backends.adapter import AdapterState
from lorafit.backends.flat import FlatBuffer
from lorafit.backends.protocol import DevicePack
from lorafit.kernels.replay import Recording, unowned

type Layers = Callable[[DevicePack], Tensor]

# These bound the difference's norm over the plain result's, for the output and the gradients. Both ways run the
# same kernels, but attention's backward pass sums in no fixed order, and each layer below it rounds the result again.
TOLERANCES = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (1e-2, 5e-2)}


class GraphError(Exception):
    """The graphs cannot be used. The adapter's gradient is as it was, so the pack can still be run as usual."""


@dataclass
class _Recordings:
    """The recordings of one adapter, by the size of the pack."""

    first_packs: dict[int, DevicePack] = field(default_factory=dict)
    passes: dict[int, "_Passes"] = field(default_factory=dict)
    follow_updates: bool = False  # whether a replay has been right with other weights than it was recorded with


class Graphs:
    """A pack's backward pass must end before the next pack starts, as all the recordings share one pool."""

    def __init__(self, pool_bytes: int, device: torch.device) -> None:
        self.pool_bytes, self._device = pool_bytes, device
        self._pool: Any = None
        self._recordings: WeakKeyDictionary[AdapterState, _Recordings] = WeakKeyDictionary()
        self._anchor = torch.empty(0, device=device, requires_grad=True)  # so that autograd calls a replay's backward

    def run(self, layers: Layers, pack: DevicePack, adapter: AdapterState) -> Tensor:
        """A size's first pack runs as usual, since nothing can be compiled while recording.

        When a second comes, the first is recorded and the second is run both ways, which shows a stale input. One more
        pack is run both ways after the adapter's next update, which shows stale weights.
        """
        own, size = self._recordings.setdefault(adapter, _Recordings()), len(pack.tokens)
        if size not in own.first_packs:
            own.first_packs[size] = pack
            return layers(pack)
        if size not in own.passes:
            own.passes[size] = self._checked(None, layers, own.first_packs[size], pack, adapter)
        elif not own.follow_updates and own.passes[size].step != adapter.steps:
            self._checked(own.passes[size], layers, own.first_packs[size], pack, adapter)
            own.follow_updates = True
        return _Replay.apply(self._anchor, own.passes[size], pack, adapter.flat)

    def _checked(
        self, passes: "_Passes | None", layers: Layers, first: DevicePack, pack: DevicePack, adapter: AdapterState
    ) -> "_Passes":
        with adapter.flat.gradients_set_aside():
            try:
                passes = passes or self._record(layers, first, adapter)
                difference = self._difference(passes, layers, pack, adapter.flat)
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0].rstrip(".")
                raise GraphError(f"recording or replaying raised {type(error).__name__}: {first_line}") from error
        if difference:
            raise GraphError(difference)
        return passes

    def _record(self, layers: Layers, pack: DevicePack, adapter: AdapterState) -> "_Passes":
        inputs = replace(pack, tokens=pack.tokens.clone(), positions=pack.positions.clone())
        torch.cuda.synchronize()
        if self._pool is None:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            # All sizes divide one block. Otherwise each larger pack would add blocks of its own.
            with torch.cuda.stream(self._stream), Recording(self._pool) as self._keeps_pool_alive:
                torch.empty(self.pool_bytes, dtype=torch.uint8, device=self._device)[0].zero_()
        with torch.cuda.stream(self._stream):
            return _Passes(layers, inputs, adapter, self._pool)

    def _difference(self, passes: "_Passes", layers: Layers, pack: DevicePack, flat: FlatBuffer) -> str | None:
        """The replay runs backward from the opposite gradient, so the flat buffer is left with their difference."""
        plain = layers(pack)
        grad = torch.empty_like(plain).normal_(generator=torch.Generator(self._device).manual_seed(0))
        plain.backward(grad)
        flat.add_gradients()
        plain, wanted = plain.detach(), flat.gradient_norms()
        replayed = _Replay.apply(self._anchor, passes, pack, flat)
        replayed.backward(-grad)
        norms = {
            "output": ((replayed.detach() - plain).float().norm(), plain.float().norm()),
            "gradient": (flat.gradient_norms(), wanted),
        }
        for (name, (error, norm)), tolerance in zip(norms.items(), TOLERANCES[plain.dtype], strict=True):
            is_wrong = ~(error <= tolerance * norm) & norm.isfinite()  # the guard reports an overflow
            if is_wrong.any():
                share = float((error / norm)[is_wrong].max())
                return f"a replay's {name} differs from the plain pass's by {share:.2g}, and {tolerance:g} is allowed"
        return None


class _Passes:
    def __init__(self, layers: Layers, inputs: DevicePack, adapter: AdapterState, pool: Any) -> None:
        self.tokens, self.positions, self.step = inputs.tokens, inputs.positions, adapter.steps
        with Recording(pool) as self.forward:
            hidden = layers(inputs)
            grad = torch.empty_like(hidden)
        with Recording(pool) as self.backward:
            hidden.backward(grad)
            adapter.flat.add_gradients()
        self.reached = set(adapter.flat.reached)  # the guard needs this, as a replay runs no hook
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
