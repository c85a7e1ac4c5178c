"""A gated delta net over a pack. Tensor and context ranks share out its heads, as they do attention's."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lorafit.backends.megatron.collectives import by_heads, by_tokens, name_of
from lorafit.backends.megatron.config import BuildContext, WeightSlot
from lorafit.backends.megatron.layers import Norm
from lorafit.backends.megatron.linear import ParallelLinear
from lorafit.backends.sharding import length
from lorafit.kernels.compile import compiled
from lorafit.kernels.delta_rule import convolve, delta_rule, earlier_rows
from lorafit.kernels.pointwise import rms_norm
from lorafit.models.families.spec import DeltaNet

UNIT_EPS = 1e-6  # added to the squared length of a query or a key


class GatedDeltaNet(nn.Module):
    """The rule's calls depend on what a pack holds, so it runs between two compiled graphs.

    For tiles it also comes as `project`, `across` and `finish`, as attention does.
    """

    compiles_itself = True

    def __init__(self, build: BuildContext, layer: int, spec: DeltaNet) -> None:
        super().__init__()
        self.build, self.spec, self.module = build, spec, f"{build.shape.layer_name(layer)}.{spec.module}"
        self.group, self.ranks = name_of(build.groups.cp), build.plan.layout.context
        self.linear_in = ParallelLinear(build, layer, "qkv")
        self.norm = Norm(build, f"{self.module}.norm", spec.value_dim, offset=0)
        self.linear_out = ParallelLinear(build, layer, "out")
        self.key_heads = spec.key_heads // build.plan.layout.tensor
        fp32 = partial(torch.empty, device=build.device, dtype=torch.float32)
        self.widths = [length(self._mine(size)) for size in spec.channels]
        self.taps = nn.Buffer(fp32(spec.taps, sum(self.widths)))
        self.log_rate, self.dt_bias = (nn.Buffer(fp32(length(self._mine(spec.value_heads)))) for _ in range(2))
        # A root mean square of one is a length of sqrt(size). The queries also take attention's scale.
        self.scales = nn.Buffer(torch.tensor([[spec.key_dim**-1], [spec.key_dim**-0.5]]).to(build.device))
        self._before = compiled(self._inputs, build.plan.compile)
        self._after = compiled(self._output, build.plan.compile)
        self._before_in_group = compiled(self._convolved, build.plan.compile and bool(build.plan.recompute.tile_tokens))

    def forward(self, x: Tensor, _cos: Tensor, _sin: Tensor, runs: Tensor) -> Tensor:
        q, k, v, g, beta, gate = self._before(x, self._earlier(runs, x.device))
        return self._after(delta_rule(q, k, v, g, beta, runs), gate)

    def project(self, x: Tensor, *_rope: Tensor) -> list[Tensor]:
        """Return queries, keys, values, the gate, the write's strength and the decay, as [tokens, key heads, size]."""
        spec, heads, y = self.spec, self.key_heads, self.linear_in(x)
        each = spec.value_heads // spec.key_heads
        sizes = [spec.key_dim] * 2 + [each * spec.value_dim] * 2 + [each] * 2
        if not spec.by_key_head:
            return [part.unflatten(1, (heads, -1)) for part in y.split([heads * size for size in sizes], dim=1)]
        parts = y.split([heads * sum(sizes[:4]), heads * 2 * each], 1)
        wide, narrow = (part.unflatten(1, (heads, -1)) for part in parts)
        return [*wide.split(sizes[:4], dim=2), *narrow.split(sizes[4:], dim=2)]

    def across(self, *projected: Tensor, runs: Tensor, group: int, groups: int) -> tuple[Tensor, Tensor]:
        """Run the convolution and the rule for one `group` of this rank's heads, out of `groups`."""
        q, k, v, gate, b, a = projected
        weights = [weight.chunk(groups, dim=-1)[group].contiguous() for weight in self._weights()]
        inputs = self._before_in_group(q, k, v, b, a, self._earlier(runs, q.device), weights)
        return self._by_tokens(delta_rule(*inputs, runs)), gate

    def finish(self, out: Tensor, gate: Tensor) -> Tensor:
        return self.linear_out(self.norm(out).flatten(1) * F.silu(gate.flatten(1)))

    def _inputs(self, x: Tensor, earlier: Tensor) -> tuple[Tensor, ...]:
        q, k, v, gate, b, a = self.project(x)
        return *self._convolved(q, k, v, b, a, earlier, self._weights()), gate.flatten(1).contiguous()

    def _output(self, out: Tensor, gate: Tensor) -> Tensor:
        return self.finish(self._by_tokens(out), gate)

    def _convolved(
        self, q: Tensor, k: Tensor, v: Tensor, b: Tensor, a: Tensor, earlier: Tensor, weights: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Make the delta rule's inputs, for all the pack's tokens."""
        if self.ranks > 1:
            q, k, v, b, a = (by_heads(each, self.group, self.ranks) for each in (q, k, v, b, a))
        *taps, log_rate, dt_bias = weights
        q, k, v = (F.silu(convolve(y.flatten(1), w, earlier)) for y, w in zip((q, k, v), taps, strict=True))
        size = self.spec.key_dim
        q, k = (
            rms_norm(y.unflatten(1, (-1, size)), scale, UNIT_EPS / size).to(v.dtype)
            for y, scale in zip((q, k), self.scales, strict=True)
        )
        g = -log_rate.exp() * F.softplus(a.flatten(1).float() + dt_bias)
        return q, k, v.unflatten(1, (-1, self.spec.value_dim)), g, b.flatten(1).sigmoid()

    def _weights(self) -> list[Tensor]:
        """List the weights of the convolution and the decay. The last dimension of each goes head by head."""
        return [*self.taps.split(self.widths, dim=1), self.log_rate, self.dt_bias]

    def _earlier(self, runs: Tensor, device: torch.device) -> Tensor:
        return earlier_rows(runs.numpy().tobytes(), self.spec.taps - 1, device)

    def _by_tokens(self, out: Tensor) -> Tensor:
        return by_tokens(out, self.group, self.ranks) if self.ranks > 1 else out

    def _mine(self, size: int, start: int = 0) -> slice:
        """Find the part of a dimension of heads that this rank has after the context ranks' exchange."""
        tensor, context = self.build.groups.tp, self.build.groups.cp
        each = size // (tensor.size() * context.size())
        start += each * (tensor.rank() * context.size() + context.rank())
        return slice(start, start + each)

    def slots(self) -> Iterator[WeightSlot]:
        spec, channels = self.spec, self.spec.channels
        sections = zip(channels, accumulate(channels, initial=0), self.taps.split(self.widths, dim=1), strict=False)
        conv, shape = f"{self.module}.conv1d.weight", (sum(channels), 1, spec.taps)
        for size, start, taps in sections:
            yield WeightSlot(conv, shape, (self._mine(size, start),), taps.T[:, None].copy_)
        heads = spec.value_heads
        for name, target in (("A_log", self.log_rate), ("dt_bias", self.dt_bias)):
            yield WeightSlot(f"{self.module}.{name}", (heads,), (self._mine(heads),), target.copy_)
