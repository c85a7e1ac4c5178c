"""What the families have in common. A family's class holds the fields that we read, with transformers' defaults."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationInfo, field_validator

from lorafit.models.families.spec import Attention, DeltaNet, Experts, Latent, LayerSpec, Mlp, ModelShape
from lorafit.models.storage import quantization_problem

ROPE_TYPES = ("default", "linear", "llama3", "yarn")

type LayerTypes = list[Literal["full_attention", "sliding_attention"]]


class DecoderConfig(BaseModel):
    model_config = ConfigDict(defer_build=True)
    on_megatron: ClassVar[bool] = True  # otherwise its specs serve only the plan
    has_partial_rope: ClassVar[bool] = False

    model_type: str
    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: str = "silu"
    attention_dropout: float | None = 0.0
    partial_rotary_factor: float | None = None
    rope_scaling: dict[str, Any] | None = None  # before transformers 5
    rope_parameters: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None

    @field_validator("layer_types", check_fields=False)
    @classmethod
    def _one_for_each_layer(cls, kinds: list[str] | None, info: ValidationInfo) -> list[str] | None:
        if kinds and len(kinds) != (layers := info.data.get("num_hidden_layers", len(kinds))):
            raise ValueError(f"it names {len(kinds)} layers, and there are {layers}")
        return kinds

    def shape(self) -> ModelShape:
        specs = tuple(LayerSpec(self.mixer(n), self.feed_forward(n)) for n in range(self.num_hidden_layers))
        eps, tied = self.rms_norm_eps, self.tie_word_embeddings
        return ModelShape(self.model_type, self.hidden_size, self.vocab_size, eps, tied, specs)

    def mixer(self, layer: int) -> Attention | Latent | DeltaNet:
        return self.attention(layer)

    def attention(self, layer: int) -> Attention:
        heads = self.num_attention_heads
        return Attention(heads, self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads)

    def feed_forward(self, layer: int) -> Mlp | Experts:
        return Mlp(self.intermediate_size)

    def unhonoured(self) -> dict[str, Any]:
        """Return the fields whose values our layers do not compute, with those values."""
        found: dict[str, Any] = {}
        if self.hidden_act not in ("silu", "swish"):
            found["hidden_act"] = self.hidden_act
        if self.attention_dropout:
            found["attention_dropout"] = self.attention_dropout
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            found["num_key_value_heads"] = self.num_key_value_heads
        rope = self.rope_scaling or self.rope_parameters or {}
        if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in ROPE_TYPES:
            found["rope_type"] = rope_type
        share = rope.get("partial_rotary_factor", self.partial_rotary_factor)
        if share not in (None, 1) and not self.has_partial_rope:
            found["partial_rotary_factor"] = share
        if self.quantization_config and quantization_problem(self.model_dump()):
            found["quantization_config"] = self.quantization_config.get("quant_method")
        return found
