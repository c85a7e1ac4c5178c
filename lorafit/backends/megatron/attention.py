"""Grouped-query and latent attention over a pack.

Under context parallelism a rank holds a run of the pack's tokens. Around the attention kernel an all-to-all trades that
for all the tokens of a few heads, so every rank has the same causal work, whatever the pack holds.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorafit.backends.megatron.exchange import all_to_all, name_of
from lorafit.backends.megatron.layers import LATENT_NORM_EPS, Norm, StreamBranch
from lorafit.backends.megatron.linear import Linear
from lorafit.backends.megatron.parts import Parts
from lorafit.backends.sharding import length
from lorafit.kernels.attention import attention
from lorafit.kernels.pointwise import rotate


@dataclass
class PackParams(PackedSeqParams):
    """Megatron hands this to each attention layer."""

    inputs: tuple[Tensor, ...] = ()  # cos, sin, runs


class Core(nn.Module):
    def __init__(self, parts: Parts, layer: int, scale: float) -> None:
        super().__init__()
        self.scale, self.window = scale, parts.shape.windows[layer]
        self.group, self.ranks = name_of(parts.groups.cp), parts.plan.layout.context
        self.recompute = parts.recomputes("core_attn")

    def forward(self, *inputs: Tensor) -> Tensor:
        attend = self._attend if self.ranks == 1 else self._attend_across_ranks
        out = checkpoint(attend, *inputs, use_reentrant=False) if self.recompute else attend(*inputs)
        return out.flatten(1)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, runs: Tensor) -> Tensor:
        return attention(q, k, v, runs, self.scale, self.window)

    def _attend_across_ranks(self, q: Tensor, k: Tensor, v: Tensor, runs: Tensor) -> Tensor:
        copies = self.ranks // math.gcd(self.ranks, k.shape[1])  # so that each rank gets whole key heads
        q, k, v = (self._by_heads(x) for x in (q, k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)))
        out = all_to_all(self._attend(q, k, v, runs).unflatten(0, (self.ranks, -1)), self.group)
        return out.transpose(0, 1).flatten(1, 2)

    def _by_heads(self, x: Tensor) -> Tensor:
        return all_to_all(x.unflatten(1, (self.ranks, -1)).transpose(0, 1), self.group).flatten(0, 1)


class GroupedQuery(nn.Module):
    def __init__(self, parts: Parts, layer: int, scale: float) -> None:
        super().__init__()
        module, shape = f"model.layers.{layer}.self_attn", parts.shape
        self.linear_qkv = Linear(parts, [f"{module}.{x}_proj" for x in "qkv"], "rows", shape.qkv_bias)
        self.q_norm = Norm(parts, f"{module}.q_norm", shape.head_dim) if shape.qk_norm else nn.Identity()
        self.k_norm = Norm(parts, f"{module}.k_norm", shape.head_dim) if shape.qk_norm else nn.Identity()
        self.core = Core(parts, layer, scale)
        self.linear_proj = Linear(parts, [f"{module}.o_proj"], "columns", shape.out_bias)
        self.head_dim, self.heads = shape.head_dim, [length(rows) // shape.head_dim for rows in self.linear_qkv.spans]

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, runs: Tensor) -> Tensor:
        q, k, v = self.linear_qkv(x).unflatten(1, (-1, self.head_dim)).split(self.heads, dim=1)
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        return self.linear_proj(self.core(q, k, v, runs))


class Latent(nn.Module):
    """The narrow projections are whole on every tensor rank; the heads are split."""

    def __init__(self, parts: Parts, layer: int, scale: float) -> None:
        super().__init__()
        module, shape, latent = f"model.layers.{layer}.self_attn", parts.shape, parts.shape.latent
        assert latent is not None
        self.latent, self.heads = latent, shape.heads // parts.plan.layout.tensor
        self.queries: nn.Module
        if latent.q_rank:
            self.queries = nn.Sequential(
                Linear(parts, [f"{module}.q_a_proj"], None, shape.qkv_bias),
                Norm(parts, f"{module}.q_a_layernorm", latent.q_rank, LATENT_NORM_EPS),
                Linear(parts, [f"{module}.q_b_proj"], "rows"),
            )
        else:
            self.queries = Linear(parts, [f"{module}.q_proj"], "rows")
        self.kv_down = Linear(parts, [f"{module}.kv_a_proj_with_mqa"], None, shape.qkv_bias)
        self.kv_norm = Norm(parts, f"{module}.kv_a_layernorm", latent.kv_rank, LATENT_NORM_EPS)
        self.kv_up = Linear(parts, [f"{module}.kv_b_proj"], "rows")
        self.core = Core(parts, layer, scale)
        self.linear_proj = Linear(parts, [f"{module}.o_proj"], "columns", shape.out_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, runs: Tensor) -> Tensor:
        latent, heads = self.latent, (self.heads, -1)
        q, q_rope = self.queries(x).unflatten(1, heads).split([latent.plain_dim, latent.rope_dim], dim=2)
        compressed, k_rope = self.kv_down(x).split([latent.kv_rank, latent.rope_dim], dim=1)
        kv = self.kv_up(self.kv_norm(compressed)).unflatten(1, heads)
        k, v = kv.split([latent.plain_dim, latent.value_dim], dim=2)
        q = torch.cat([q, self._rotate(q_rope, cos, sin)], dim=2)
        k = torch.cat([k, self._rotate(k_rope[:, None], cos, sin).expand(-1, self.heads, -1)], dim=2)
        return self.linear_proj(self.core(q, k, v, runs))

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.latent.interleaved_rope:
            x = x.unflatten(2, (-1, 2)).mT.flatten(2)  # reordering q and k alike leaves their products as they were
        return rotate(x, cos, sin)


class Attention(StreamBranch):
    def __init__(self, parts: Parts, scale: float, name: str, **_: Any) -> None:
        layer = parts.layer_of(name)
        body = (Latent if parts.shape.latent else GroupedQuery)(parts, layer, scale)
        super().__init__(parts, f"model.layers.{layer}.input_layernorm", body)

    def forward(self, hidden: Tensor, packed_seq_params: PackParams, **_: Any) -> tuple[Tensor, None]:
        return self.add(hidden, *packed_seq_params.inputs), None
