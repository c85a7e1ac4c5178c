"""From config.json to a ModelShape. A class for each family holds the fields we read, with transformers' defaults."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from lorafit.errors import InputError
from lorafit.models.bridged import BRIDGE_MODULES
from lorafit.plan.shape import Experts, Latent, ModelShape

ROPE_TYPES = ("default", "linear", "llama3", "yarn")

type LayerTypes = list[Literal["full_attention", "sliding_attention"]]


class Decoder(BaseModel):
    model_config = ConfigDict(defer_build=True)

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

    def shape(self) -> ModelShape:
        return ModelShape(
            family=self.model_type,
            layers=self.num_hidden_layers,
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
            mlp_width=self.intermediate_size,
            vocab=self.vocab_size,
            norm_eps=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            windows=self.windows(),
        )

    def windows(self) -> tuple[int | None, ...]:
        return (None,) * self.num_hidden_layers

    def unhonoured(self) -> dict[str, Any]:
        """The fields whose values our layers do not compute, with those values."""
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
        if (share := rope.get("partial_rotary_factor", self.partial_rotary_factor)) not in (None, 1):
            found["partial_rotary_factor"] = share
        if quantization := self.quantization_config:
            method = quantization.get("quant_method")
            if method != "fp8" or not quantization.get("weight_block_size"):
                found["quantization_config"] = method
        return found


class Llama(Decoder):
    attention_bias: bool = False
    mlp_bias: bool = False

    def shape(self) -> ModelShape:
        bias = self.attention_bias
        return replace(super().shape(), qkv_bias=bias, out_bias=bias, mlp_bias=self.mlp_bias)


class Mistral(Decoder):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    sliding_window: PositiveInt | None = 4096
    layer_types: LayerTypes | None = None

    def windows(self) -> tuple[int | None, ...]:
        return (self.sliding_window,) * self.num_hidden_layers

    def unhonoured(self) -> dict[str, Any]:
        # With this field, transformers builds another family's model.
        return super().unhonoured() | ({"layer_types": sorted(set(self.layer_types))} if self.layer_types else {})


class Mixtral(Mistral):
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = Field(8, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 2
    router_jitter_noise: float = 0.0

    def shape(self) -> ModelShape:
        experts = Experts(
            count=self.num_local_experts,
            per_token=self.num_experts_per_tok,
            width=self.intermediate_size,
            layers=frozenset(range(self.num_hidden_layers)),
            normalize=True,
            block="block_sparse_moe",
            names=("w1", "w3", "w2"),
        )
        return replace(super().shape(), experts=experts)

    def unhonoured(self) -> dict[str, Any]:
        jitter = self.router_jitter_noise
        return super().unhonoured() | ({"router_jitter_noise": jitter} if jitter else {})


class Qwen2(Decoder):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: LayerTypes | None = None

    def shape(self) -> ModelShape:
        return replace(super().shape(), qkv_bias=True)

    def windows(self) -> tuple[int | None, ...]:
        window = self.sliding_window if self.use_sliding_window else None
        return tuple(window if self.slides(layer) else None for layer in range(self.num_hidden_layers))

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers

    def unhonoured(self) -> dict[str, Any]:
        miscounted = self.layer_types and len(self.layer_types) != self.num_hidden_layers
        return super().unhonoured() | ({"layer_types": self.layer_types} if miscounted else {})


class Qwen3(Qwen2):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def shape(self) -> ModelShape:
        return replace(super().shape(), qkv_bias=self.attention_bias, out_bias=self.attention_bias, qk_norm=True)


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

    def shape(self) -> ModelShape:
        sparse = range(self.decoder_sparse_step - 1, self.num_hidden_layers, self.decoder_sparse_step)
        experts = Experts(
            count=self.num_experts,
            per_token=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            layers=frozenset(sparse).difference(self.mlp_only_layers or ()),
            normalize=self.norm_topk_prob,
        )
        return replace(super().shape(), experts=experts if experts.layers else None)

    def slides(self, layer: int) -> bool:
        return True


class DeepseekV3(Decoder):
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

    def shape(self) -> ModelShape:
        latent = Latent(
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            rope_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            interleaved_rope=bool(self.rope_interleave),
        )
        experts = Experts(
            count=self.n_routed_experts,
            per_token=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            layers=self.sparse_layers(),
            normalize=bool(self.norm_topk_prob),
            shared_width=self.n_shared_experts * self.moe_intermediate_size,
            sigmoid=True,
            groups=self.n_group,
            groups_per_token=self.topk_group,
            scale=self.routed_scaling_factor,
        )
        head_dim = latent.plain_dim + latent.rope_dim
        return replace(super().shape(), head_dim=head_dim, latent=latent, experts=experts if experts.layers else None)

    def sparse_layers(self) -> frozenset[int]:
        return frozenset(range(self.first_k_dense_replace, self.num_hidden_layers))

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

    def sparse_layers(self) -> frozenset[int]:
        kinds = self.mlp_layer_types or ["dense"] + ["sparse"] * self.num_hidden_layers
        return frozenset(layer for layer, kind in enumerate(kinds[: self.num_hidden_layers]) if kind == "sparse")


class Lookalike(Decoder):
    """Any other decoder, under the names that most of them use. What it does not state is not guessed."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    experts: NonNegativeInt | None = Field(
        None, validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None
    sparse_step: PositiveInt = Field(
        1, validation_alias=AliasChoices("decoder_sparse_step", "expert_layer_period", "interleave_moe_layer_step")
    )

    def shape(self) -> ModelShape:
        if not self.experts:
            return super().shape()
        width = self.moe_intermediate_size or self.intermediate_size
        layers = frozenset(range(0, self.num_hidden_layers, self.sparse_step))
        experts = Experts(self.experts, self.num_experts_per_tok or 1, width, layers, normalize=True)
        return replace(super().shape(), experts=experts)


FAMILIES: dict[str, type[Decoder]] = {
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "deepseek_v3": DeepseekV3,
    "glm4_moe_lite": Glm4MoeLite,
}


def is_native(config_json: dict[str, Any]) -> bool:
    return str(config_json.get("model_type")) in FAMILIES


def read_shape(config_json: dict[str, Any]) -> ModelShape:
    """Raises InputError for a family outside the table, and for each field that the Megatron backend cannot honour."""
    if not is_native(config_json):
        bridged = [family for family in BRIDGE_MODULES if family not in FAMILIES]
        raise InputError(
            f"model.path: the Megatron backend does not know model_type {config_json.get('model_type')!r}. Set "
            "backend=fsdp2, which trains any causal language model of transformers. Megatron has "
            f"{', '.join(FAMILIES)}, and with model.loader=bridge {', '.join(bridged)}."
        )
    try:
        fields = FAMILIES[config_json["model_type"]].model_validate(config_json)
    except ValidationError as error:
        problems = (f"model.path: {each['loc'][0]} in config.json: {each['msg']}." for each in error.errors())
        raise InputError(*dict.fromkeys(problems)) from None
    if unhonoured := fields.unhonoured():
        raise InputError(*(_refusal(name, value) for name, value in unhonoured.items()))
    return fields.shape()


def rough_shape(config_json: dict[str, Any]) -> ModelShape | None:
    """A model that `read_shape` refuses, as if it were a Llama: enough to check a layout and to guess at memory."""
    try:
        return Lookalike.model_validate(config_json.get("text_config") or config_json).shape()
    except ValidationError:  # it names its sizes otherwise, which the plan reports
        return None


def rough_excess(config_json: dict[str, Any]) -> float:
    """The factor by which `rough_shape` may overstate a model's weights. Only gated MLPs are as large as a Llama's."""
    fields = config_json.get("text_config") or config_json
    is_gated = fields.get("hidden_act") in ("silu", "swish") or "hidden_activation" in fields  # the latter is Gemma's
    return 1.1 if is_gated else 2.0


def _refusal(name: str, value: Any) -> str:
    fix = "Set backend=fsdp2, which runs transformers' own layers."
    if name == "quantization_config":
        fix = "Of quantised checkpoints only block FP8 loads: use the unquantised model, with model.quantize=nf4."
    return f"model.path: config.json has {name} {value!r}, which the Megatron backend cannot honour. {fix}"
