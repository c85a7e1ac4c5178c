"""A transformers model without its weights, and what can be told from its structure."""

import re
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedModel

from lorafit.errors import InputError


def empty_model(
    folder: Path | str, dtype: torch.dtype, trust_remote_code: bool, revision: str | None = None
) -> PreTrainedModel:
    """Build the model with parameters on the meta device. Buffers are real, as no checkpoint holds RoPE's."""
    try:
        config = AutoConfig.from_pretrained(folder, revision=revision, trust_remote_code=trust_remote_code)
    except ValueError as error:
        raise InputError(f"model.path: transformers cannot read it (see model.trust_remote_code): {error}") from error
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_code:
        raise InputError(f"model.path: transformers has no causal language model of type {config.model_type}.")
    with register_module_parameter_registration_hook(_on_meta):  # type: ignore[arg-type]
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    _drop_other_modalities(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(re.search(pattern, name) for pattern in model._keep_in_fp32_modules_strict or ()):
            tensor.data = tensor.data.float()
    # The model stays in eval mode: its own dropout and router noise would part the trainer from the sampler.
    return model.requires_grad_(False).eval()


def decoder_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    layers = set(max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters())))
    return {name: module for name, module in model.named_modules() if module in layers}


def why_not_packed(model: PreTrainedModel) -> str | None:
    """Say what keeps this model from running on packs through our attention, if anything does."""
    config = model.config.get_text_config()
    parts = [part for layer in decoder_layers(model).values() for part in layer.modules()]
    if any(isinstance(part, nn.Conv1d) or hasattr(part, "A_log") for part in parts):
        return "its state-space or convolution layers would carry one example into the next"
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"its {min(others)} layers would carry one example into the next"
    if getattr(config, "attn_logit_softcapping", None):
        return "our attention has no soft cap"
    if config.model_type != "gpt_oss" and any(hasattr(part, "sinks") for part in parts):
        return "our attention has only gpt-oss's kind of sinks"
    # A model that takes flash attention needs no mask beyond the causal one and a window.
    decoder = model.get_decoder()
    if not (decoder._supports_attention_backend and decoder._supports_flash_attn):
        return "its attention cannot be replaced by ours"
    return None


def _on_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _drop_other_modalities(model: PreTrainedModel) -> None:
    """Vision and audio towers sit beside the text decoder, and text never enters them."""
    decoder = model.get_decoder()
    if model.config.get_text_config() is model.config or decoder in (model, model.base_model):
        return
    for name, child in model.base_model.named_children():
        if decoder not in child.modules() and child is not model.get_output_embeddings():
            setattr(model.base_model, name, None)
