"""Grouped-query and latent attention over a pack.

Under context parallelism a rank holds a run of the pack's tokens. Around the attention kernel an all-to-all trades that
for all the tokens of a few heads, so every rank has the same causal work, whatever the pack holds.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lorafit.backends.megatron.collectives import all_to_all, by_heads, by_tokens, name_of
from lorafit.backends.megatron.config import BuildContext, WeightSlot
from lorafit.backends.megatron.delta_net import GatedDeltaNet
from lorafit.backends.megatron.layers import LATENT_NORM_EPS, Norm, StreamBranch
from lorafit.backends.megatron.linear import ParallelLinear
from lorafit.backends.sharding import length
from lorafit.kernels.attention import attention, sink_attention
from lorafit.kernels.choice import key_copies
from lorafit.kernels.pointwise import rotate
from lorafit.models.families import spec as specs
from lorafit.models.families.spec import Latent

MROPE_SECTION = (11, 11, 10)  # Qwen3.5's, if its config.json has none


@dataclass(frozen=True)
class Rope:
    """RoPE's frequencies and the attention scale come from transformers, which knows each family's scaling."""

    frequencies: Tensor
    amplitude: float
    softmax_scale: float
    dtype: torch.dtype
    axes: Tensor  # under M-RoPE, which of a token's three positions each frequency takes

    @classmethod
    def of(cls, build: BuildContext) -> "Rope":
        model, attention = build.plan.settings.model, build.shape.attention
        latent = attention if isinstance(attention, Latent) else None
        config = AutoConfig.from_pretrained(
            model.path, revision=model.revision, trust_remote_code=model.trust_remote_code
        ).get_text_config()
        settings, scale = config.rope_parameters, attention.head_dim**-0.5
        if settings["rope_type"] == "default":
            share = settings.get("partial_rotary_factor") or 1.0
            size = latent.rope_dim if latent else int(share * attention.head_dim)
            frequencies, amplitude = 1 / settings["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
        else:
            frequencies, amplitude = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config)
            if latent and settings["factor"] > 1:  # DeepSeek's YaRN also sharpens the softmax
                scale *= (1 + 0.1 * (settings.get("mscale_all_dim") or 0) * math.log(settings["factor"])) ** 2
        axes = torch.zeros(len(frequencies), dtype=torch.int64)
        for axis, count in enumerate(settings.get("mrope_section", MROPE_SECTION)[1:], 1):
            axes[axis : 3 * count : 3] = axis
        return cls(frequencies.to(build.device), amplitude, scale, build.dtype, axes.to(build.device))

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`positions` is [tokens], or M-RoPE's [3, tokens]."""
        by_frequency = positions[:, None] if positions.ndim == 1 else positions.T.index_select(1, self.axes)
        angles = by_frequency.float() * self.frequencies
        return (angles.cos() * self.amplitude).to(self.dtype), (angles.sin() * self.amplitude).to(self.dtype)


@dataclass
class PackParams(PackedSeqParams):
    """Megatron hands this to each attention layer."""

    inputs: tuple[Tensor, ...] = ()  # cos, sin, runs


class Core(nn.Module):
    def __init__(self, build: BuildContext, module: str, spec: specs.Attention | specs.Latent, scale: float) -> None:
        super().__init__()
        self.scale, self.window, self.module, self.heads = scale, spec.window, module, spec.heads
        tensor, context = build.groups.tp, build.groups.cp
        count = spec.heads // (tensor.size() * context.size())
        self.first_head = count * (tensor.rank() * context.size() + context.rank())
        has_sinks = isinstance(spec, specs.Attention) and spec.sinks
        self.sinks = nn.Buffer(build.empty(count).float()) if has_sinks else None
        self.group, self.ranks = name_of(build.groups.cp), build.plan.layout.context
        self.recompute = build.recomputes("core_attn")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, runs: Tensor, group: int = 0, groups: int = 1) -> Tensor:
        """Attend with one `group` of this rank's heads, out of `groups`."""
        sinks = self.sinks if self.sinks is None or groups == 1 else self.sinks.chunk(groups)[group]
        attend, inputs = self._attend if self.ranks == 1 else self._attend_across_ranks, (q, k, v, runs, sinks)
        return checkpoint(attend, *inputs, use_reentrant=False) if self.recompute else attend(*inputs)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, runs: Tensor, sinks: Tensor | None) -> Tensor:
        if sinks is not None:
            return sink_attention(q, k, v, runs, sinks, self.scale, self.window)
        return attention(q, k, v, runs, self.scale, self.window)

    def _attend_across_ranks(self, q: Tensor, k: Tensor, v: Tensor, runs: Tensor, sinks: Tensor | None) -> Tensor:
        copies = key_copies(k.shape[1], self.ranks)
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        q, k, v = (by_heads(x, self.group, self.ranks) for x in (q, k, v))
        return by_tokens(self._attend(q, k, v, runs, sinks), self.group, self.ranks)

    def slots(self) -> Iterator[WeightSlot]:
        if self.sinks is not None:
            mine = slice(self.first_head, self.first_head + len(self.sinks))
            yield WeightSlot(f"{self.module}.sinks", (self.heads,), (mine,), self.sinks.copy_)


class AttentionBody(nn.Module):
    """`project` and `finish` work token by token, and `across` sees them all. They pass [tokens, heads, size]."""

    core: Core
    linear_proj: ParallelLinear

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, runs: Tensor) -> Tensor:
        return self.finish(*self.across(*self.project(x, cos, sin), runs=runs))

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """Return queries, keys, values, and the output's gate if there is one."""
        raise NotImplementedError

    def across(
        self, q: Tensor, k: Tensor, v: Tensor, *gate: Tensor, runs: Tensor, group: int = 0, groups: int = 1
    ) -> tuple[Tensor, ...]:
        return self.core(q, k, v, runs, group, groups), *gate

    def finish(self, out: Tensor, gate: Tensor | None = None) -> Tensor:
        return self.linear_proj(out.flatten(1) if gate is None else out.flatten(1) * gate.sigmoid().flatten(1))


class GroupedQueryAttention(AttentionBody):
    def __init__(self, build: BuildContext, layer: int, spec: specs.Attention, scale: float) -> None:
        super().__init__()
        module, self.spec = f"{build.shape.layer_name(layer)}.{spec.module}", spec
        self.linear_qkv = ParallelLinear(build, layer, "qkv")
        self.q_norm = Norm(build, f"{module}.q_norm", spec.head_dim) if spec.qk_norm else nn.Identity()
        self.k_norm = Norm(build, f"{module}.k_norm", spec.head_dim) if spec.qk_norm else nn.Identity()
        self.core = Core(build, module, spec, scale)
        self.linear_proj = ParallelLinear(build, layer, "out")
        self.widths = [length(rows) for rows in self.linear_qkv.spans]
        self.group, self.ranks = name_of(build.groups.tp), build.plan.layout.tensor
        self.sharing = max(self.ranks // spec.kv_heads, 1)  # tensor ranks that each make a part of one key head
        self.first_sharing = build.groups.tp.rank() // self.sharing * self.sharing

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        qkv, heads = self.linear_qkv(x), (-1, self.spec.head_dim)
        if self.sharing == 1:  # split by heads: the compiler then writes the three gradients in place
            q, k, v = qkv.unflatten(1, heads).split([width // self.spec.head_dim for width in self.widths], dim=1)
        else:
            q, k, v = qkv.split(self.widths, dim=1)
            q, k, v = (each.unflatten(1, heads) for each in (q, self._whole_head(k), self._whole_head(v)))
        q, *gate = q.unflatten(1, (-1, 2)).unbind(2) if self.spec.gated else (q,)
        return rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin), v, *gate

    def _whole_head(self, part: Tensor) -> Tensor:
        pieces = all_to_all(part.expand(self.ranks, -1, -1), self.group)
        return pieces[self.first_sharing : self.first_sharing + self.sharing].transpose(0, 1).flatten(1)


class LatentAttention(AttentionBody):
    """The narrow projections are whole on every tensor rank; the heads are split."""

    def __init__(self, build: BuildContext, layer: int, latent: specs.Latent, scale: float) -> None:
        super().__init__()
        module = f"{build.shape.layer_name(layer)}.{latent.module}"
        self.latent, self.heads = latent, latent.heads // build.plan.layout.tensor
        self.queries: nn.Module
        if latent.q_rank:
            self.queries = nn.Sequential(
                ParallelLinear(build, layer, "q_down"),
                Norm(build, f"{module}.q_a_layernorm", latent.q_rank, LATENT_NORM_EPS),
                ParallelLinear(build, layer, "q_up"),
            )
        else:
            self.queries = ParallelLinear(build, layer, "qkv")
        self.kv_down = ParallelLinear(build, layer, "kv_down")
        self.kv_norm = Norm(build, f"{module}.kv_a_layernorm", latent.kv_rank, LATENT_NORM_EPS)
        self.kv_up = ParallelLinear(build, layer, "kv_up")
        self.core = Core(build, module, latent, scale)
        self.linear_proj = ParallelLinear(build, layer, "out")

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        latent, heads = self.latent, (self.heads, -1)
        q, q_rope = self.queries(x).unflatten(1, heads).split([latent.plain_dim, latent.rope_dim], dim=2)
        compressed, k_rope = self.kv_down(x).split([latent.kv_rank, latent.rope_dim], dim=1)
        kv = self.kv_up(self.kv_norm(compressed)).unflatten(1, heads)
        k, v = kv.split([latent.plain_dim, latent.value_dim], dim=2)
        q = torch.cat([q, self._rotate(q_rope, cos, sin)], dim=2)
        k = torch.cat([k, self._rotate(k_rope[:, None], cos, sin).expand(-1, self.heads, -1)], dim=2)
        return q, k, v

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.latent.interleaved_rope:
            x = x.unflatten(2, (-1, 2)).mT.flatten(2)  # reordering q and k alike leaves their products as they were
        return rotate(x, cos, sin)


class Mixer(StreamBranch):
    """Megatron calls this as a layer's attention."""

    def __init__(self, build: BuildContext, scale: float, name: str, **_: Any) -> None:
        layer = build.layer_of(name)
        body: nn.Module
        match spec := build.shape.specs[layer].mixer:
            case specs.Attention():
                body = GroupedQueryAttention(build, layer, spec, scale)
            case specs.Latent():
                body = LatentAttention(build, layer, spec, scale)
            case specs.DeltaNet():
                body = GatedDeltaNet(build, layer, spec)
        super().__init__(build, f"{build.shape.layer_name(layer)}.input_layernorm", body)

    def forward(self, hidden: Tensor, packed_seq_params: PackParams, **_: Any) -> tuple[Tensor, None]:
        return self.add(hidden, *packed_seq_params.inputs), None
