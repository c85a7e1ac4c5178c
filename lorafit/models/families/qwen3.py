"""Qwen3, dense and with experts."""

from dataclasses import replace

from pydantic import AliasChoices, Field, PositiveInt

from lorafit.models.families.qwen2 import Qwen2
from lorafit.models.families.spec import Attention, Experts, Mlp


class Qwen3(Qwen2):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def attention(self, layer: int) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, out_bias=bias, qk_norm=True)


class Qwen3Moe(Qwen3):
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: PositiveInt = Field(128, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def feed_forward(self, layer: int) -> Mlp | Experts:
        if (layer + 1) % self.decoder_sparse_step or layer in (self.mlp_only_layers or ()):
            return super().feed_forward(layer)
        return Experts(self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size, self.norm_topk_prob)

    def slides(self, layer: int) -> bool:
        return True
