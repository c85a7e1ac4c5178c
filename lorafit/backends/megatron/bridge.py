"""A family outside our table, as Megatron-Bridge describes it.

Bridge supplies the architecture, as a Megatron config, and the checkpoint's name for each of Megatron's weights. Both
are put into our terms, so the model is built from our layers and has every layout.
"""

import dataclasses
import importlib
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec
from types import ModuleType, SimpleNamespace
from typing import Any

from transformers import AutoConfig

from lorafit.adapters.resolve import adapter_spec
from lorafit.errors import InputError
from lorafit.models.families import BRIDGE_MODULES
from lorafit.models.families.decoder import ROPE_TYPES
from lorafit.models.families.spec import Attention, Experts, Latent, LayerSpec, Mlp, ModelShape
from lorafit.models.files import model_folder, read_json
from lorafit.models.vocabulary import needed_rows
from lorafit.models.weights import Sliceable, Weights, base_tensors
from lorafit.plan.layout import layout_problems
from lorafit.plan.plan import Plan

# Our layers compute only these values of Megatron's config.
REQUIRED = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "attention_dropout": 0.0,
    "rotary_interleaved": False,
    "softmax_scale": None,
    "window_size": None,
}
# These map Megatron's names to ours, for the weights that take no adapter.
MODEL_NAMES = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
LAYER_NAMES = {
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
}


def through_bridge(plan: Plan, weights: Weights | None = None) -> tuple[Plan, Weights]:
    """Return the plan with the model's shape and adapter, and the weights under the names that our layers know."""
    model = plan.settings.model
    folder = model_folder(model.path, model.revision)
    family = read_json(folder / "config.json")["model_type"]
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except ValueError as error:
        raise InputError(f"model.trust_remote_code: {family} has its own config class: {error}") from error
    provider, mapping = _describe(family, config)
    if problems := [_refusal(name, value) for name, value in _unhonoured(provider, config).items()]:
        raise InputError(*problems)
    shape = _shape(family, provider, config, mapping).with_rows(needed_rows(model))
    if problems := layout_problems(plan.settings, plan.layout, shape):
        raise InputError(*problems)
    spec = adapter_spec(plan.settings.lora, shape.projections(), shape.tables(), model)
    plan = dataclasses.replace(plan, shape=shape, spec=spec)
    return plan, _renamed(weights or base_tensors(folder), mapping, shape)


def _describe(family: str, config: Any) -> tuple[Any, Any]:
    """Bridge's provider and mapping registry for this config."""
    with _quietly():
        module = _import_alone(f"megatron.bridge.models.{BRIDGE_MODULES[family]}")
        bridge = next(each for each in vars(module).values() if getattr(each, "MODEL_TYPE", None) == family)()
        bridge.hf_config, bridge.hf_pretrained = config, SimpleNamespace(config=config)
        try:
            return bridge.provider_bridge(bridge.hf_pretrained), bridge.mapping_registry()
        except ValueError as error:
            raise InputError(f"model.loader: Megatron-Bridge refuses this model: {error}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Bridge reports each optional package that it misses, none of which is used, and sets up the root logger."""
    level, handlers = logging.root.level, logging.root.handlers[:]
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        logging.root.setLevel(level)
        logging.root.handlers[:] = handlers


def _import_alone(name: str) -> ModuleType:
    """Bridge's `__init__` files import every model that it has, and its LoRA layers need TransformerEngine."""
    lora_layers = ModuleType("megatron.bridge.peft.lora_layers")
    for unused in ("LinearAdapter", "LoRALinear", "LoRATopKRouter"):
        setattr(lora_layers, unused, type(unused, (), {}))
    sys.modules.setdefault(lora_layers.__name__, lora_layers)
    packages = [f"megatron.bridge{part}" for part in ("", ".peft", ".models", ".models.conversion")]
    for package in (*packages, name.rpartition(".")[0]):
        if package not in sys.modules and (spec := find_spec(package)):
            sys.modules[package] = module_from_spec(spec)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"model.loader: Megatron-Bridge needs {error.name}: install lorafit[bridge].") from error


def _unhonoured(provider: Any, config: Any) -> dict[str, Any]:
    found = {name: getattr(provider, name) for name, value in REQUIRED.items() if getattr(provider, name) != value}
    if provider.activation_func.__name__ != "silu":
        found["activation_func"] = provider.activation_func.__name__
    if config.rope_parameters["rope_type"] not in ROPE_TYPES:
        found["rope_type"] = config.rope_parameters["rope_type"]
    if provider.moe_router_enable_expert_bias != (provider.moe_router_score_function == "sigmoid"):
        found["scoring_func"] = provider.moe_router_score_function
    # Bridge ignores these fields, which transformers obeys.
    if getattr(config, "use_sliding_window", False):
        found["use_sliding_window"] = True
    if provider.moe_router_score_function == "sigmoid" and not getattr(config, "norm_topk_prob", True):
        found["norm_topk_prob"] = False
    return found


def _refusal(name: str, value: Any) -> str:
    return f"model.loader: this model has {name} {value!r}, which the bridge cannot honour. Set backend=fsdp2."


def _shape(family: str, provider: Any, config: Any, mapping: Any) -> ModelShape:
    mixer = _latent(provider, config) if provider.multi_latent_attention else _attention(provider)
    experts = _experts(provider, mapping) if provider.num_moe_experts else None
    every = provider.moe_layer_freq  # a flag for each layer, or a period
    sparse = every if isinstance(every, list) else [layer % every == 0 for layer in range(provider.num_layers)]
    specs = tuple(LayerSpec(mixer, experts if experts and flag else Mlp(provider.ffn_hidden_size)) for flag in sparse)
    tied = config.tie_word_embeddings
    return ModelShape(family, provider.hidden_size, provider.vocab_size, provider.layernorm_epsilon, tied, specs)


def _attention(provider: Any) -> Attention:
    return Attention(
        heads=provider.num_attention_heads,
        kv_heads=provider.num_query_groups or provider.num_attention_heads,
        head_dim=provider.kv_channels or provider.hidden_size // provider.num_attention_heads,
        qkv_bias=provider.add_qkv_bias,
        qk_norm=provider.qk_layernorm,
    )


def _latent(provider: Any, config: Any) -> Latent:
    return Latent(
        heads=provider.num_attention_heads,
        bias=provider.add_qkv_bias,
        q_rank=provider.q_lora_rank,
        kv_rank=provider.kv_lora_rank,
        plain_dim=provider.qk_head_dim,
        rope_dim=provider.qk_pos_emb_head_dim,
        value_dim=provider.v_head_dim,
        interleaved_rope=getattr(config, "rope_interleave", True),
    )


def _experts(provider: Any, mapping: Any) -> Experts:
    sigmoid = provider.moe_router_score_function == "sigmoid"
    experts = Experts(
        count=provider.num_moe_experts,
        per_token=provider.moe_router_topk,
        width=provider.moe_ffn_hidden_size,
        normalize=sigmoid or not provider.moe_router_pre_softmax,
        shared_width=provider.moe_shared_expert_intermediate_size or 0,
        sigmoid=sigmoid,
        groups=provider.moe_router_num_groups or 1,
        groups_per_token=provider.moe_router_group_topk or 1,
        scale=provider.moe_router_topk_scaling_factor or 1.0,
    )
    if not experts.shared_width:
        return experts
    # A projection keeps the checkpoint's name, since its adapter is exported under it.
    shared = mapping.megatron_to_hf_lookup("decoder.layers.0.mlp.shared_experts.linear_fc2.weight").hf_param
    return dataclasses.replace(experts, shared_name=shared.split(".")[-3])


def _renamed(weights: Weights, mapping: Any, shape: ModelShape) -> Iterator[tuple[str, Sliceable]]:
    ours = MODEL_NAMES | {
        f"decoder.layers.{layer}.{theirs}": f"model.layers.{layer}.{name}"
        for layer in range(shape.layers)
        for theirs, name in LAYER_NAMES.items()
    }
    names = {found.hf_param: name for key, name in ours.items() if (found := mapping.megatron_to_hf_lookup(key))}
    for name, tensor in weights:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        is_in_layers = layer and int(layer[1]) < shape.layers
        if is_in_layers and name.endswith(".bias") and not mapping.hf_to_megatron_lookup(name):
            raise InputError(_refusal("the weight", name))
        yield names.get(name, name), tensor
