"""What a model of any family is made of, from its config alone: before its weights are downloaded."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from lorafit.backends.fsdp2.adapt import replace_layers
from lorafit.backends.fsdp2.layers import Meshes
from lorafit.backends.fsdp2.model import decoder_layers, empty_model
from lorafit.config.model import ModelConfig
from lorafit.models.files import weight_files
from lorafit.models.sources import Sources
from lorafit.models.weights import Sliceable, base_tensors
from lorafit.plan.survey import Survey


def survey(base: ModelConfig) -> Survey:
    model = empty_model(base.path, torch.float32, base.trust_remote_code, base.revision)
    lookalike, sources = _lookalike(model), Sources(model, _stored(model, Path(base.path)))
    ours = replace_layers(model, decoder_layers(model), sources, Meshes(), None, warns=False)
    return Survey([projection for projections in ours.values() for projection in projections], lookalike)


def _stored(model: PreTrainedModel, folder: Path) -> Iterable[tuple[str, Sliceable]]:
    """The checkpoint's tensors if they are at hand, or empty ones as transformers would save them."""
    if (files := weight_files(folder)) and all(file.is_file() for file in files):
        return base_tensors(folder)
    return revert_weight_conversion(model, model.state_dict()).items()


def _lookalike(model: PreTrainedModel) -> dict[str, Any]:
    """Its attention is as the config states, and its MLPs or experts are as wide as the remaining weights make them."""
    config, embedding = model.config.get_text_config(), model.get_input_embeddings().weight
    fields = config.to_dict()

    def stated(*names: str) -> int | None:
        values = (fields.get(config.attribute_map.get(name, name)) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    (vocab, hidden), layers = embedding.shape, len(decoder_layers(model))
    tied, heads = model.get_output_embeddings().weight is embedding, stated("num_attention_heads")
    heads, head_dim = (heads, stated("head_dim") or hidden // heads) if heads else (8, 1)
    kv_heads, experts = (
        stated("num_key_value_heads") or heads,
        stated("num_experts", "num_local_experts", "n_routed_experts"),
    )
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
