"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases, published in MXFP4."""

from dataclasses import replace

from pydantic import AliasChoices, Field, PositiveInt

from lorafit.models.families.decoder import DecoderConfig, LayerTypes
from lorafit.models.families.spec import Attention, Experts


class GptOss(DecoderConfig):
    vocab_size: PositiveInt = 201088
    hidden_size: PositiveInt = 2880
    intermediate_size: PositiveInt = 2880
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt | None = 128
    layer_types: LayerTypes | None = None
    num_local_experts: PositiveInt = Field(128, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0

    def attention(self, layer: int) -> Attention:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer % 2 == 0
        window, bias = self.sliding_window if slides else None, self.attention_bias
        return replace(super().attention(layer), window=window, qkv_bias=bias, out_bias=bias, sinks=True)

    def feed_forward(self, layer: int) -> Experts:
        return Experts(
            count=self.num_local_experts,
            per_token=self.num_experts_per_tok,
            width=self.intermediate_size,
            normalize=True,
            router="router",
            bias=True,
            clamp=(self.swiglu_alpha, self.swiglu_limit),
            mxfp4=bool(self.quantization_config),
        )
