"""Megatron's HybridModel with our submodules, and the loading of this rank's slices of the base."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from lorafit.backends.megatron.attention import Mixer
from lorafit.backends.megatron.config import BuildContext, WeightSlot, layer_pattern, transformer_config
from lorafit.backends.megatron.experts import Mixture
from lorafit.backends.megatron.layers import MlpBranch, StreamNorm, already_added
from lorafit.backends.sharding import ALL, length, share
from lorafit.backends.trainer import describe
from lorafit.errors import InputError
from lorafit.models.weights import (
    MXFP4_BLOCKS,
    MXFP4_SCALES,
    Mxfp4Tensor,
    Sliceable,
    Weights,
    by_expert,
    with_grown_tables,
)

log = logging.getLogger(__name__)
DECODER = re.compile(r"^model\.(language_model\.)?")  # a text model that was cut from a wrapper may keep its names


def build_model(build: BuildContext, softmax_scale: float) -> HybridModel:
    """Build the model. Its frozen weights stay empty until `load_base`."""
    shape, layout, stage = build.shape, build.plan.layout, build.groups.pp.rank()

    def half(**submodules: object) -> ModuleSpec:
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**submodules))

    attention = ModuleSpec(Mixer, params={"build": build, "scale": softmax_scale})
    stack = HybridStackSubmodules(
        attention_layer=half(self_attention=attention, self_attn_bda=already_added),
        mlp_layer=half(mlp=partial(MlpBranch, build), mlp_bda=already_added),
        moe_layer=half(mlp=partial(Mixture, build), mlp_bda=already_added),
        final_norm=ModuleSpec(StreamNorm, params={"build": build, "module": f"{shape.prefix}.norm"}),
    )
    model = HybridModel(
        transformer_config(build.plan, shape),
        ModuleSpec(HybridStack, submodules=stack),
        vocab_size=_padded_vocab(build),
        max_sequence_length=build.plan.settings.data.max_length,
        hybrid_layer_pattern=layer_pattern(shape, layout),
        pre_process=stage == 0,
        post_process=stage == layout.pipeline - 1,
        # Frozen weights never drift apart, so on a pipeline the first and the last stage each load their own.
        share_embeddings_and_output_weights=shape.tied and layout.pipeline == 1,
        pg_collection=build.groups,
    )
    for weight, _ in vocabulary_weights(model, build):
        weight.requires_grad_(False).zero_()
    if model.pre_process:
        let_gradients_reach_adapters(model.embedding)
    return model


def let_gradients_reach_adapters(embedding: nn.Module) -> None:
    """Make the frozen embedding's output require a gradient. A second call changes nothing.

    A recomputed block whose input needs no gradient is never run backward, so its adapters would silently get none.
    """
    if _require_gradient not in embedding._forward_hooks.values():
        embedding.register_forward_hook(_require_gradient)


def _require_gradient(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    # The view gives it the strides of later layers' inputs. Otherwise the first layer would be compiled apart.
    return output.flatten().view(output.shape).detach().requires_grad_(torch.is_grad_enabled())


def head_weight(model: HybridModel) -> torch.Tensor:
    is_shared = model.share_embeddings_and_output_weights
    return model.shared_embedding_or_output_weight() if is_shared else model.output_layer.weight


def vocabulary_rows(build: BuildContext) -> slice:
    """This rank's part of the vocabulary, without the padding that makes the parts equal."""
    rows = share(_padded_vocab(build), build.groups.tp)
    return slice(rows.start, min(rows.stop, build.shape.vocab))


@torch.no_grad()
def load_base(model: HybridModel, build: BuildContext, weights: Weights) -> None:
    slots = defaultdict(list)
    for slot in _slots(model, build):
        slots[slot.name].append(slot)
    beyond = 0
    for name, tensor in _as_slots_name_them(weights, build):
        layer = re.match(rf"{build.shape.prefix}\.layers\.(\d+)\.", name)
        beyond += bool(layer and int(layer[1]) >= build.shape.layers)
        for slot in slots.pop(name, ()):
            if (shape := tuple(tensor.shape)) != slot.shape:
                raise InputError(f"model.path: {name} has shape {shape}; config.json implies {slot.shape}.")
            slot.fill(tensor[slot.global_index])
    if slots:
        raise InputError(f"model.path: the checkpoint lacks {describe(list(slots))}.")
    if beyond and torch.distributed.get_rank() == 0:
        log.warning("Skipped %d tensors beyond the model's last layer (multi-token prediction).", beyond)


def _as_slots_name_them(weights: Weights, build: BuildContext) -> Iterator[tuple[str, Sliceable]]:
    for name, tensor in with_grown_tables(weights, build.shape.tables()):
        name = DECODER.sub(f"{build.shape.prefix}.", name)
        if isinstance(tensor, Mxfp4Tensor):
            yield from ((name + MXFP4_BLOCKS, tensor.blocks), (name + MXFP4_SCALES, tensor.scales))
        else:
            yield from by_expert({name: tensor}, build.shape.family).items()


def _padded_vocab(build: BuildContext) -> int:
    return math.ceil(build.shape.vocab / build.plan.layout.tensor) * build.plan.layout.tensor


def vocabulary_weights(model: HybridModel, build: BuildContext) -> Iterator[tuple[torch.Tensor, str]]:
    embedding = f"{build.shape.prefix}.embed_tokens.weight"
    if model.pre_process:
        yield model.embedding.word_embeddings.weight, embedding
    if model.post_process and model.output_layer.weight is not None:
        yield model.output_layer.weight, embedding if build.shape.tied else "lm_head.weight"


def _slots(model: HybridModel, build: BuildContext) -> Iterator[WeightSlot]:
    rows = vocabulary_rows(build)
    for weight, name in vocabulary_weights(model, build):
        yield WeightSlot(name, (build.shape.vocab, build.shape.hidden), (rows, ALL), weight[: length(rows)].copy_)
    for module in model.modules():
        if hasattr(module, "slots"):
            yield from module.slots()
