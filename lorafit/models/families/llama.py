"""Llama 2 and 3, and SmolLM2."""

from dataclasses import replace

from lorafit.models.families.decoder import DecoderConfig
from lorafit.models.families.spec import Attention, Mlp


class Llama(DecoderConfig):
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=self.attention_bias, out_bias=self.attention_bias)

    def feed_forward(self, layer: int) -> Mlp:
        return Mlp(self.intermediate_size, self.mlp_bias)
