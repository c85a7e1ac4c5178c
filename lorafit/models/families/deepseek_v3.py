"""DeepSeek-V3, and GLM-4.7-Flash, which has its layers."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from lorafit.models.families.decoder import DecoderConfig
from lorafit.models.families.spec import Experts, Latent, Mlp


class DeepseekV3(DecoderConfig):
    vocab_size: PositiveInt = 129280
    hidden_size: PositiveInt = 7168
    intermediate_size: PositiveInt = 18432
    num_hidden_layers: PositiveInt = 61
    num_attention_heads: PositiveInt = 128
    num_key_value_heads: PositiveInt | None = 128
    attention_bias: bool = False
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool | None = True
    n_routed_experts: PositiveInt = Field(256, validation_alias=AliasChoices("n_routed_experts", "num_local_experts"))
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 2048
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    first_k_dense_replace: NonNegativeInt = 3
    # The first releases have these three. transformers ignores them and computes what their defaults say.
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    moe_layer_freq: int = 1

    def mixer(self, layer: int) -> Latent:
        return Latent(
            heads=self.num_attention_heads,
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            rope_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            interleaved_rope=bool(self.rope_interleave),
        )

    def feed_forward(self, layer: int) -> Mlp | Experts:
        if not self.is_sparse(layer):
            return super().feed_forward(layer)
        return Experts(
            count=self.n_routed_experts,
            per_token=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            normalize=bool(self.norm_topk_prob),
            shared_width=self.n_shared_experts * self.moe_intermediate_size,
            sigmoid=True,
            groups=self.n_group,
            groups_per_token=self.topk_group,
            scale=self.routed_scaling_factor,
        )

    def is_sparse(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace

    def unhonoured(self) -> dict[str, Any]:
        fixed = ("attention_bias", "scoring_func", "topk_method", "moe_layer_freq")
        found = super().unhonoured() | self.model_dump(include=set(fixed), exclude_defaults=True)
        if self.num_key_value_heads not in (None, self.num_attention_heads):
            found["num_key_value_heads"] = self.num_key_value_heads
        # transformers ranks a group by its best two experts, and Megatron by as many as a chosen group supplies.
        if self.topk_group < self.n_group and self.num_experts_per_tok // self.topk_group != 2:
            found["topk_group"] = self.topk_group
        if bool(self.norm_topk_prob) != (self.num_experts_per_tok > 1):  # which is when Megatron normalises
            found["norm_topk_prob"] = self.norm_topk_prob
        return found


class Glm4MoeLite(DeepseekV3):
    vocab_size: PositiveInt = 154880
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 10240
    num_hidden_layers: PositiveInt = 47
    num_attention_heads: PositiveInt = 20
    num_key_value_heads: PositiveInt | None = 20
    rms_norm_eps: float = 1e-5
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    n_routed_experts: PositiveInt = Field(64, validation_alias=AliasChoices("n_routed_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 4
    moe_intermediate_size: PositiveInt = 1536
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: float = 1.8
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def is_sparse(self, layer: int) -> bool:
        return self.mlp_layer_types[layer : layer + 1] == ["sparse"] if self.mlp_layer_types else layer > 0
