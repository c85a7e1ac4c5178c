"""Mistral and Mixtral."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field, PositiveInt

from lorafit.models.families.decoder import DecoderConfig, LayerTypes
from lorafit.models.families.spec import Attention, Experts


class Mistral(DecoderConfig):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    sliding_window: PositiveInt | None = 4096
    layer_types: LayerTypes | None = None

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), window=self.sliding_window)

    def unhonoured(self) -> dict[str, Any]:
        # With this field, transformers builds another family's model.
        return super().unhonoured() | ({"layer_types": sorted(set(self.layer_types))} if self.layer_types else {})


class Mixtral(Mistral):
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = Field(8, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 2
    router_jitter_noise: float = 0.0

    def feed_forward(self, layer: int) -> Experts:
        return Experts(
            count=self.num_local_experts,
            per_token=self.num_experts_per_tok,
            width=self.intermediate_size,
            normalize=True,
            module="block_sparse_moe",
            names=("w1", "w3", "w2"),
        )

    def unhonoured(self) -> dict[str, Any]:
        jitter = self.router_jitter_noise
        return super().unhonoured() | ({"router_jitter_noise": jitter} if jitter else {})
