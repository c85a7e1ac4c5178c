"""From config.json to a ModelShape. A family is a file in this folder and a row of `FAMILIES`."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from lorafit.errors import InputError
from lorafit.models.families.decoder import DecoderConfig
from lorafit.models.families.deepseek_v3 import DeepseekV3, Glm4MoeLite
from lorafit.models.families.gemma import Gemma3, Gemma4, gemma3_vision, gemma4_vision
from lorafit.models.families.gpt_oss import GptOss
from lorafit.models.families.llama import Llama
from lorafit.models.families.mistral import Mistral, Mixtral
from lorafit.models.families.qwen2 import Qwen2
from lorafit.models.families.qwen3 import Qwen3, Qwen3Moe
from lorafit.models.families.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from lorafit.models.families.qwen3_vl import Qwen3VL, qwen3_5_vision, qwen3_vl_vision
from lorafit.models.families.smolvlm import SmolVlm, smolvlm_vision
from lorafit.models.families.spec import ModelShape
from lorafit.models.families.vision import Vision

# These load through Megatron-Bridge. Each model_type has its module under megatron.bridge.models.
BRIDGE_MODULES = {
    "glm4_moe": "glm.glm45_bridge",
    "hy_v3": "hy_v3.hy_v3_bridge",
    "kimi_k2": "kimi.kimi_bridge",
    "mimo": "mimo.mimo_bridge",
    # These also load natively.
    "deepseek_v3": "deepseek.deepseek_v3_bridge",
    "llama": "llama.llama_bridge",
    "qwen2": "qwen.qwen2_bridge",
    "qwen3": "qwen.qwen3_bridge",
    "qwen3_moe": "qwen.qwen3_moe_bridge",
}
FAMILIES: dict[str, type[DecoderConfig]] = {
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "gpt_oss": GptOss,
    "deepseek_v3": DeepseekV3,
    "glm4_moe_lite": Glm4MoeLite,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
}
# Vision-language models: the family of the decoder that `text_config` describes, and the prefix of its names.
WRAPPERS: dict[str, tuple[type[DecoderConfig], str]] = {
    "qwen3_5": (Qwen35, "model.language_model"),
    "qwen3_5_moe": (Qwen35Moe, "model.language_model"),
    "qwen3_vl": (Qwen3VL, "model.language_model"),
    "gemma3": (Gemma3, "language_model.model"),
    "gemma4": (Gemma4, "model.language_model"),
    "idefics3": (SmolVlm, "model.text_model"),
    "smolvlm": (SmolVlm, "model.text_model"),
}
# The families that train on images, and how each takes them.
VISION = {
    "qwen3_5": qwen3_5_vision,
    "qwen3_5_moe": qwen3_5_vision,
    "qwen3_vl": qwen3_vl_vision,
    "qwen3_vl_moe": qwen3_vl_vision,
    "gemma3": gemma3_vision,
    "gemma4": gemma4_vision,
    "idefics3": smolvlm_vision,
    "smolvlm": smolvlm_vision,
}
# Of the fields that Megatron may refuse, transformers computes these. It ignores or refuses the others.
FSDP2_HONOURS = {"hidden_act", "rope_type", "layer_types", "attention_bias", "topk_group", "norm_topk_prob"}
FSDP2_HONOURS |= {"attention_dropout", "router_jitter_noise"}  # which it turns off


def is_native(config_json: dict[str, Any]) -> bool:
    """Whether the Megatron backend has this family's layers."""
    family = _family(str(config_json.get("model_type")))
    return family is not None and family.on_megatron


def unknown_to_megatron(config_json: dict[str, Any]) -> InputError:
    native = [name for name in (*FAMILIES, *WRAPPERS) if is_native({"model_type": name}) and "_text" not in name]
    bridged = [family for family in BRIDGE_MODULES if family not in FAMILIES]
    return InputError(
        f"model.path: the Megatron backend does not know model_type {config_json.get('model_type')!r}. Set "
        "backend=fsdp2, which trains any causal language model of transformers. Megatron has "
        f"{', '.join(native)}, and with model.loader=bridge {', '.join(bridged)}."
    )


def read_shape(config_json: dict[str, Any], backend: str = "megatron") -> ModelShape:
    """Read a model's shape. This refuses a family outside the table, and each field that the backend cannot honour."""
    fields, prefix = _read_fields(config_json)
    honoured = FSDP2_HONOURS if backend == "fsdp2" else ()
    if problems := [_refusal(name, value) for name, value in fields.unhonoured().items() if name not in honoured]:
        raise InputError(*problems)
    block_fp8 = (fields.quantization_config or {}).get("quant_method") == "fp8"
    return replace(fields.shape(), prefix=prefix, block_fp8=block_fp8)


def read_vision(config_json: dict[str, Any]) -> Vision | None:
    """Read how a model takes images. It is None for one that lorafit trains on text alone."""
    read = VISION.get(str(config_json.get("model_type")))
    return read(config_json) if read and config_json.get("vision_config") else None


def takes_no_images(config_json: dict[str, Any]) -> str:
    return (
        f"lorafit cannot train a model of type {config_json.get('model_type')} on images; "
        "take Qwen3.5, Qwen3-VL, Gemma 3 or 4, or SmolVLM, with its vision tower"
    )


def needs_fsdp2(config_json: dict[str, Any]) -> dict[str, Any]:
    """Return the fields, with their values, that fsdp2 honours and that keep this model from Megatron."""
    unhonoured = _read_fields(config_json)[0].unhonoured() if is_native(config_json) else {}
    return unhonoured if unhonoured.keys() <= FSDP2_HONOURS else {}


def _read_fields(config_json: dict[str, Any]) -> tuple[DecoderConfig, str]:
    """Return the text decoder's fields, and the prefix of its names."""
    name, prefix = str(config_json.get("model_type")), "model"
    if (family := _family(name)) is None:
        raise unknown_to_megatron(config_json)
    if name in WRAPPERS:
        outer = ("model_type", "tie_word_embeddings", "quantization_config")
        stated = {key: config_json[key] for key in outer if key in config_json}
        config_json, prefix = (config_json.get("text_config") or {}) | stated, WRAPPERS[name][1]
    try:
        return family.model_validate(config_json), prefix
    except ValidationError as error:
        problems = (f"model.path: {each['loc'][0]} in config.json: {each['msg']}." for each in error.errors())
        raise InputError(*dict.fromkeys(problems)) from None


def _family(model_type: str) -> type[DecoderConfig] | None:
    return WRAPPERS[model_type][0] if model_type in WRAPPERS else FAMILIES.get(model_type)


def _refusal(name: str, value: Any) -> str:
    fix = "backend=fsdp2 would run transformers' own layers, which may ignore or refuse it."
    if name in FSDP2_HONOURS:
        fix = "Set backend=fsdp2, which runs transformers' own layers."
    if name == "quantization_config":
        fix = "Only block FP8 and gpt-oss's MXFP4 load: use the unquantised model, with model.quantize=nf4."
    return f"model.path: config.json has {name} {value!r}, which the Megatron backend cannot honour. {fix}"
