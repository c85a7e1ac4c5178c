"""Gemma 3 and 4, which train on fsdp2. Their specs serve the memory estimate and the check of targets."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from lorafit.models.families.decoder import DecoderConfig, LayerTypes
from lorafit.models.families.spec import Attention, Experts, Mlp, ModelShape, Shapes, Stack
from lorafit.models.families.vision import Tower, Vision, text_width, vision_fields

TOWER_SIZES = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072}
MOST_SOFT_TOKENS = 1120  # Gemma 4's largest `max_soft_tokens`


@dataclass(frozen=True)
class SharingAttention(Attention):
    """Its keys may serve as its values, or both may be an earlier layer's."""

    lacks: tuple[str, ...] = ()

    def stacks(self, hidden: int) -> dict[str, Stack]:
        stacks = super().stacks(hidden)
        outputs = {name: size for name, size in stacks["qkv"].outputs.items() if name not in self.lacks}
        return stacks | {"qkv": stacks["qkv"]._replace(outputs=outputs)}


@dataclass(frozen=True)
class MlpWithEmbedding(Mlp):
    """The small Gemma 4 models give each layer an embedding of its own, which is gated and added after the MLP."""

    vocab: int = 0
    features: int = 0

    def stacks(self, hidden: int) -> dict[str, Stack]:
        return super().stacks(hidden) | {
            "embedding_gate": Stack("", {"per_layer_input_gate": self.features}, hidden, None),
            "embedding_out": Stack("", {"per_layer_projection": hidden}, self.features, None),
        }

    def tensors(self, hidden: int) -> Shapes:
        """This layer's share of two weights that lie outside the layers."""
        return {"embed_tokens_per_layer": (self.vocab, self.features), "model_projection": (self.features, hidden)}


@dataclass(frozen=True)
class ExpertsBesideMlp(Experts):
    """The routed experts lie in the layer itself, and its dense MLP is their shared expert."""

    @property
    def shared(self) -> Mlp:
        return Mlp(self.shared_width)

    def stacks(self, hidden: int) -> dict[str, Stack]:
        stacks = super().stacks(hidden)
        return {name: stack._replace(module="experts") if stack.is_expert else stack for name, stack in stacks.items()}


class Gemma3(DecoderConfig):
    on_megatron: ClassVar[bool] = False

    vocab_size: PositiveInt = 262208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    tie_word_embeddings: bool = True
    sliding_window: PositiveInt | None = 4096
    final_logit_softcapping: float | None = None
    sliding_window_pattern: PositiveInt = 6
    layer_types: LayerTypes | None = None

    def shape(self) -> ModelShape:
        shape = super().shape()
        specs = tuple(replace(spec, more_norms=self.more_norms()) for spec in shape.specs)
        return replace(shape, specs=specs, capped=bool(self.final_logit_softcapping))

    def more_norms(self) -> int:
        return 2  # after each half

    def slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return (layer + 1) % self.sliding_window_pattern != 0

    def attention(self, layer: int) -> Attention:
        plain, window = super().attention(layer), self.sliding_window if self.slides(layer) else None
        return Attention(plain.heads, plain.kv_heads, plain.head_dim, window, qk_norm=True)

    def unhonoured(self) -> dict[str, Any]:
        return {}  # transformers' own layers compute it


class Gemma4(Gemma3):
    vocab_size: PositiveInt = 262144
    num_hidden_layers: PositiveInt = 30
    sliding_window: PositiveInt | None = 512
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, dict[str, Any]] | None = None  # how transformers saves the two above
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: PositiveInt = 262144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    def more_norms(self) -> int:
        return 2 + 4 * self.enable_moe_block + bool(self.hidden_size_per_layer_input)

    def slides(self, layer: int) -> bool:
        return super().slides(layer) and layer < self.num_hidden_layers - 1

    def reuses_keys(self, layer: int) -> bool:
        return layer >= self.num_hidden_layers - self.num_kv_shared_layers

    def attention(self, layer: int) -> Attention:
        plain, own = super().attention(layer), (self.per_layer_config or {}).get(layer, {})
        keys_are_values = self.attention_k_eq_v and not self.slides(layer)
        if self.per_layer_config is None and not self.slides(layer):
            own = {"head_dim": self.global_head_dim}
            own["num_key_value_heads"] = self.num_global_key_value_heads if keys_are_values else None
        kv_heads, head_dim = own.get("num_key_value_heads") or plain.kv_heads, own.get("head_dim") or plain.head_dim
        lacks = ("k_proj", "v_proj") if self.reuses_keys(layer) else ("v_proj",) * keys_are_values
        return SharingAttention(plain.heads, kv_heads, head_dim, plain.window, qk_norm=True, v_norm=True, lacks=lacks)

    def feed_forward(self, layer: int) -> Mlp | Experts:
        width = self.intermediate_size * (2 if self.use_double_wide_mlp and self.reuses_keys(layer) else 1)
        if self.enable_moe_block and self.num_experts and self.top_k_experts and self.moe_intermediate_size:
            sizes = self.num_experts, self.top_k_experts, self.moe_intermediate_size
            return ExpertsBesideMlp(*sizes, normalize=True, shared_width=width)
        if features := self.hidden_size_per_layer_input:
            return MlpWithEmbedding(width, vocab=self.vocab_size_per_layer_input, features=features)
        return Mlp(width)


def gemma3_vision(config_json: dict[str, Any]) -> Vision:
    fields = vision_fields(config_json, **TOWER_SIZES, image_size=224, patch_size=16)
    patches, tokens = (fields["image_size"] // fields["patch_size"]) ** 2, config_json.get("mm_tokens_per_image", 256)
    projector = fields["hidden_size"] * (text_width(config_json) + patches + 3 * fields["patch_size"] ** 2)
    return Vision(
        token_id=config_json.get("image_token_index", 262144),
        placeholder_id=config_json.get("boi_token_index", 255999),
        processor="Gemma3Processor",
        modules=("vision_tower", "multi_modal_projector"),
        inputs=("pixel_values",),
        tower=Tower.of(fields, projector=projector, patches_per_token=patches // tokens, tokens=tokens),
        fixed=("size", "do_resize", "do_pan_and_scan"),
        bidirectional="all",
        token_types="token_type_ids",
        margin="\n\n",
    )


def gemma4_vision(config_json: dict[str, Any]) -> Vision:
    sizes = TOWER_SIZES | {"num_hidden_layers": 16}
    fields = vision_fields(config_json, **sizes, patch_size=16, pooling_kernel_size=3, position_embedding_size=10240)
    inputs = 2 * fields["position_embedding_size"] + 3 * fields["patch_size"] ** 2
    projector, merged = fields["hidden_size"] * (text_width(config_json) + inputs), fields["pooling_kernel_size"] ** 2
    token = config_json.get("image_token_id", 258880)
    is_bidirectional = (config_json.get("text_config") or {}).get("use_bidirectional_attention") == "vision"
    return Vision(
        token_id=token,
        placeholder_id=token,
        processor="Gemma4Processor",
        modules=("vision_tower", "embed_vision"),
        inputs=("pixel_values", "image_position_ids"),
        tower=Tower.of(fields, projector=projector, patches_per_token=merged, tokens=MOST_SOFT_TOKENS, gated=True),
        fixed=("patch_size", "pooling_kernel_size", "do_resize"),
        bidirectional="sliding" if is_bidirectional else None,
        token_types="mm_token_type_ids",
    )
