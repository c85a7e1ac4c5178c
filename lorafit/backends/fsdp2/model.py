"""Builds a transformers model of any family with no weights, finds its projections, and puts our layers there."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from lorafit.adapters.peft_config import EXPERT_NAMES
from lorafit.adapters.spec import Projection
from lorafit.backends.fsdp2.layers import Meshes, ShardedExperts, ShardedLinear, SplitStyle, planned_styles
from lorafit.backends.trainer import describe
from lorafit.config.engine import ModelConfig
from lorafit.errors import InputError
from lorafit.models.families import VISION
from lorafit.models.files import has_weights
from lorafit.models.sources import Sources, grow_config, model_class, parameters_on_meta
from lorafit.models.storage import INTERLEAVED_FAMILIES, STACKED_FAMILIES, Table
from lorafit.models.vocabulary import needed_rows
from lorafit.models.weights import STACKS, Weights, base_tensors
from lorafit.plan.planner import Survey

log = logging.getLogger(__name__)

ROUTERS = {"gate", "router", "shared_expert_gate"}
# Mamba's kernels read these weights without calling the layer, so an adapter on them would do nothing.
READ_BY_MAMBA = {"dt_proj", "out_proj"}

type Ours = dict[ShardedLinear | ShardedExperts, list[Projection]]


def empty_model(
    folder: Path | str, dtype: torch.dtype, trust_remote_code: bool, revision: str | None = None, rows: int = 0
) -> PreTrainedModel:
    """Build the model with parameters on the meta device. Its embedding and head have at least this many `rows`."""
    try:
        config = AutoConfig.from_pretrained(folder, revision=revision, trust_remote_code=trust_remote_code)
    except ValueError as error:
        raise InputError(f"model.path: transformers cannot read it (see model.trust_remote_code): {error}") from error
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_own_code and config.model_type not in VISION:
        raise InputError(f"model.path: transformers has no causal language model of type {config.model_type}.")
    added_rows = grow_config(config, rows)
    with parameters_on_meta():
        model = model_class(config).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    model.added_rows = added_rows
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


def _drop_other_modalities(model: PreTrainedModel) -> None:
    """Vision and audio towers sit beside the text decoder. Images go through the ImageEncoder's own."""
    decoder = model.get_decoder()
    if model.config.get_text_config() is model.config or decoder in (model, model.base_model):
        return
    for name, child in model.base_model.named_children():
        if decoder not in child.modules() and child is not model.get_output_embeddings():
            setattr(model.base_model, name, None)


def replace_layers(
    model: PreTrainedModel, sources: Sources, meshes: Meshes, quantize: str | None = None, warns: bool = True
) -> Ours:
    """Replace the model's linear layers and experts. Return each new module with its adaptable projections."""
    layers = decoder_layers(model)
    styles = planned_styles(model, layers) if meshes.tensor else {}
    ours: Ours = {}
    unnamed = []
    for name, old in [item for prefix, layer in layers.items() for item in layer.named_modules(prefix=prefix)]:
        new: ShardedLinear | ShardedExperts
        if _is_projection(model, name, old):
            module = sources.module_name(name)
            projection = Projection(module or name, old.in_features, old.out_features)
            style = styles.pop(name, SplitStyle())
            new = ShardedLinear(name, projection, old, style, meshes, quantize if module else None)
            ours[new] = [projection] if module else []
            unnamed += [] if module else [name]
        elif stacks := _expert_stacks(name, old, sources):
            new = ShardedExperts(name, old, stacks, meshes)
            ours[new] = [projection for stack in stacks for projection in stack]
        else:
            unnamed += [name] if hasattr(old, "_apply_gate") else []
            continue
        model.set_submodule(name, new)
    if unsplit := [name for name, style in styles.items() if style != SplitStyle()]:
        raise InputError(f"parallel.tensor: fsdp2 cannot split {unsplit[0]}. Set it to 1.")
    if not any(ours.values()):
        raise InputError(f"model.path: the layers of {model.config.model_type} have no nn.Linear to take an adapter.")
    if unnamed and warns:
        log.warning("%s can take no adapter: the checkpoint does not hold it as plain matrices.", describe(unnamed))
    return ours


def model_projections(
    folder: Path, trust_remote_code: bool, rows: int = 0
) -> tuple[list[Projection], tuple[Table, ...]]:
    """List the model's projections and tables without reading a weight."""
    model = empty_model(folder, torch.float32, trust_remote_code, rows=rows)
    sources = Sources(model, base_tensors(folder), model.added_rows)
    ours = replace_layers(model, sources, Meshes())
    return [projection for projections in ours.values() for projection in projections], sources.tables


def _is_projection(model: PreTrainedModel, name: str, module: nn.Module) -> bool:
    parent, _, leaf = name.rpartition(".")
    if not (isinstance(module, nn.Linear) and type(module).__name__.endswith("Linear")):
        return False
    in_mamba = "Mamba" in type(model.get_submodule(parent)).__name__
    return not (ROUTERS & set(name.split(".")) or (in_mamba and leaf in READ_BY_MAMBA))


def _expert_stacks(name: str, module: nn.Module, sources: Sources) -> list[list[Projection]]:
    """List each expert's gate, up and down, if `module` is gated experts whose weights are in the checkpoint."""
    parameters, family = dict(module.named_parameters()), sources.model.config.model_type
    interleaved = family in INTERLEAVED_FAMILIES
    plain = getattr(module, "is_concatenated", False) and not getattr(module, "is_transposed", True)
    expected = {*STACKS, *(f"{stack}_bias" for stack in STACKS if interleaved)}
    if not (plain or interleaved) or parameters.keys() != expected:
        return []
    if parts := sources.converted.get(f"{name}.down_proj"):
        block, _, leaf, _ = parts[0][0].rsplit(".", 3)
    else:
        block, _, leaf = sources.renamed.get(f"{name}.down_proj", "").rpartition(".")
    count, hidden, width = parameters["down_proj"].shape
    hidden, width = (width, hidden) if interleaved else (hidden, width)
    names = next((names for names in EXPERT_NAMES if names[2] == leaf), ())
    sizes = [(hidden, width), (hidden, width), (width, hidden)]
    stacks = [
        [
            Projection(f"{block}.{expert}.{leaf}", *size, True, family in STACKED_FAMILIES, interleaved)
            for leaf, size in zip(names, sizes, strict=False)
        ]
        for expert in range(count)
    ]
    stored = all(f"{projection.module}.weight" in sources.by_expert for stack in stacks for projection in stack)
    return stacks if names and stored else []


def survey(base: ModelConfig) -> Survey:
    model = empty_model(base.path, torch.float32, base.trust_remote_code, base.revision, needed_rows(base))
    lookalike, sources = _lookalike(model), Sources(model, _stored(model, Path(base.path)), model.added_rows)
    ours = replace_layers(model, sources, Meshes(), warns=False)
    return Survey(
        [projection for projections in ours.values() for projection in projections], sources.tables, lookalike
    )


def _stored(model: PreTrainedModel, folder: Path) -> Weights:
    """Return the checkpoint's tensors if they are at hand, or empty ones as transformers would save them."""
    if has_weights(folder):
        return base_tensors(folder)
    return revert_weight_conversion(model, model.state_dict()).items()


def _lookalike(model: PreTrainedModel) -> dict[str, Any]:
    """Make the config of a Llama with this model's attention, and with MLPs that hold the rest of its weights."""
    config, embedding = model.config.get_text_config(), model.get_input_embeddings().weight
    fields = config.to_dict()

    def stated(*names: str) -> int | None:
        values = (fields.get(config.attribute_map.get(name, name)) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    (vocab, hidden), layers = embedding.shape, len(decoder_layers(model))
    tied, heads = model.get_output_embeddings().weight is embedding, stated("num_attention_heads")
    heads, head_dim = (heads, stated("head_dim") or hidden // heads) if heads else (8, 1)
    kv_heads = stated("num_key_value_heads") or heads
    experts = stated("num_experts", "num_local_experts", "n_routed_experts")
    in_layer = (model.num_parameters() - (2 - tied) * embedding.numel()) / layers
    width = (in_layer / hidden - 2 * (heads + kv_heads) * head_dim) / (3 * (experts or 1))
    return {
        "model_type": model.config.model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "tie_word_embeddings": tied,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "intermediate_size": max(round(width / kv_heads), 1) * kv_heads,  # so that it splits wherever the heads do
        "num_experts": experts,
        "num_experts_per_tok": stated("num_experts_per_tok", "top_k_experts"),
    }
