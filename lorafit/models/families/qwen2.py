"""Qwen2 and Qwen2.5."""

from dataclasses import replace

from pydantic import PositiveInt

from lorafit.models.families.decoder import DecoderConfig, LayerTypes
from lorafit.models.families.spec import Attention


class Qwen2(DecoderConfig):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: LayerTypes | None = None

    def attention(self, layer: int) -> Attention:
        window = self.sliding_window if self.use_sliding_window and self.slides(layer) else None
        return replace(super().attention(layer), window=window, qkv_bias=True)

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
