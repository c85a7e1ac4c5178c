"""A rough shape for a model outside the table."""

import re
from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, ValidationError

from lorafit.models.families.decoder import DecoderConfig
from lorafit.models.families.spec import Experts, Mlp, ModelShape

RECURRENT = re.compile(r"mamba|ssm|state_size|linear_(attn|attention|key)|conv_")  # in the keys of config.json


class Lookalike(DecoderConfig):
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

    def feed_forward(self, layer: int) -> Mlp | Experts:
        if not self.experts or layer % self.sparse_step:
            return super().feed_forward(layer)
        width = self.moe_intermediate_size or self.intermediate_size
        return Experts(self.experts, self.num_experts_per_tok or 1, width, normalize=True)


def rough_shape(config_json: dict[str, Any]) -> ModelShape | None:
    """Read a model that `read_shape` refuses as if it were a Llama, to check a layout and to guess at memory."""
    try:
        return Lookalike.model_validate(config_json.get("text_config") or config_json).shape()
    except ValidationError:  # it names its sizes otherwise, which the plan reports
        return None


def has_recurrent_layers(config_json: dict[str, Any]) -> bool:
    """Whether some layers keep a state in place of keys and values, as Mamba's and linear attention's do."""
    fields = config_json.get("text_config") or config_json
    return any(RECURRENT.search(str(name)) for name in (*fields, *(fields.get("layer_types") or ())))


def rough_excess(config_json: dict[str, Any]) -> float:
    """The factor by which `rough_shape` may overstate a model's weights. Only gated MLPs are as large as a Llama's."""
    fields = config_json.get("text_config") or config_json
    is_gated = fields.get("hidden_act") in ("silu", "swish") or "hidden_activation" in fields  # the latter is Gemma's
    return 1.1 if is_gated else 2.0
