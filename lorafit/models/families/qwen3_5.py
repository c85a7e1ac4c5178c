"""Qwen3.5, 3.6 and 3.8, and Qwen3-Next: most layers are gated delta nets, and the rest gated attention."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from lorafit.models.families.decoder import DecoderConfig
from lorafit.models.families.spec import Attention, DeltaNet, Experts, Mlp, ModelShape


class Qwen35(DecoderConfig):
    has_partial_rope: ClassVar[bool] = True

    vocab_size: PositiveInt = 248320
    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    attention_bias: bool = False
    linear_conv_kernel_dim: PositiveInt = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    full_attention_interval: PositiveInt = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    attn_output_gate: bool = True  # transformers ignores it, and vLLM does not

    def shape(self) -> ModelShape:
        return replace(super().shape(), norm_offset=1)

    def mixer(self, layer: int) -> Attention | DeltaNet:
        is_linear = (layer + 1) % self.full_attention_interval > 0
        if self.layer_types:
            is_linear = self.layer_types[layer] == "linear_attention"
        return self.delta_net() if is_linear else self.attention(layer)

    def attention(self, layer: int) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)

    def delta_net(self) -> DeltaNet:
        return DeltaNet(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )

    def unhonoured(self) -> dict[str, Any]:
        found = super().unhonoured() | self.model_dump(include={"attn_output_gate"}, exclude_defaults=True)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            found["linear_num_value_heads"] = self.linear_num_value_heads
        return found


class Qwen35Moe(Qwen35):
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 40
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    def feed_forward(self, layer: int) -> Mlp | Experts:
        return self.experts()

    def experts(self) -> Experts:
        return Experts(
            count=self.num_experts,
            per_token=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            normalize=True,
            shared_width=self.shared_expert_intermediate_size,
            shared_name="shared_expert",
            shared_gate=True,
        )


class Qwen3Next(Qwen35Moe):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 5632
    num_hidden_layers: PositiveInt = 48
    num_experts: PositiveInt = 512
    num_experts_per_tok: PositiveInt = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def delta_net(self) -> DeltaNet:
        return replace(super().delta_net(), by_key_head=True)

    def feed_forward(self, layer: int) -> Mlp | Experts:
        if (layer + 1) % self.decoder_sparse_step or layer in (self.mlp_only_layers or ()):
            return Mlp(self.intermediate_size)
        return replace(self.experts(), normalize=self.norm_topk_prob)
