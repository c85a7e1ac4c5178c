"""Finding the projections in a model of any family, and putting our layers in their place."""

import logging
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from lorafit.adapters.peft_config import EXPERT_NAMES
from lorafit.adapters.spec import Projection
from lorafit.backends.fsdp2.layers import Experts, Linear, Meshes
from lorafit.backends.fsdp2.model import decoder_layers, empty_model
from lorafit.backends.fsdp2.tensor_parallel import Style, planned_styles
from lorafit.backends.guard import describe
from lorafit.errors import InputError
from lorafit.models.experts import STACKS
from lorafit.models.sources import Sources
from lorafit.models.storage import INTERLEAVED_FAMILIES, STACKED_FAMILIES
from lorafit.models.weights import base_tensors

log = logging.getLogger(__name__)

ROUTERS = {"gate", "router", "shared_expert_gate"}
# Mamba's kernels read these weights without calling the layer, so an adapter on them would do nothing.
READ_BY_MAMBA = {"dt_proj", "out_proj"}

type Ours = dict[Linear | Experts, list[Projection]]


def replace_layers(
    model: PreTrainedModel,
    layers: dict[str, nn.Module],
    sources: Sources,
    meshes: Meshes,
    quantize: str | None,
    warns: bool = True,
) -> Ours:
    """Returns each new module with its projections that can take an adapter."""
    styles = planned_styles(model, layers) if meshes.tensor else {}
    ours: Ours = {}
    unnamed = []
    for name, old in [item for prefix, layer in layers.items() for item in layer.named_modules(prefix=prefix)]:
        new: Linear | Experts
        if _is_projection(model, name, old):
            module = sources.module_name(name)
            projection = Projection(module or name, old.in_features, old.out_features)
            new = Linear(name, projection, old, styles.pop(name, Style()), meshes, quantize if module else None)
            ours[new] = [projection] if module else []
            unnamed += [] if module else [name]
        elif stacks := _expert_stacks(name, old, sources):
            new = Experts(name, old, stacks, meshes)
            ours[new] = [projection for stack in stacks for projection in stack]
        else:
            unnamed += [name] if hasattr(old, "_apply_gate") else []
            continue
        model.set_submodule(name, new)
    if unsplit := [name for name, style in styles.items() if style != Style()]:
        raise InputError(f"parallel.tensor: fsdp2 cannot split {unsplit[0]}. Set it to 1.")
    if not any(ours.values()):
        raise InputError(f"model.path: the layers of {model.config.model_type} have no nn.Linear to take an adapter.")
    if unnamed and warns:
        log.warning("%s can take no adapter: the checkpoint does not hold it as plain matrices.", describe(unnamed))
    return ours


def model_projections(folder: Path, trust_remote_code: bool) -> list[Projection]:
    """Found without reading a weight."""
    model = empty_model(folder, torch.float32, trust_remote_code)
    ours = replace_layers(model, decoder_layers(model), Sources(model, base_tensors(folder)), Meshes(), None)
    return [projection for projections in ours.values() for projection in projections]


def _is_projection(model: PreTrainedModel, name: str, module: nn.Module) -> bool:
    parent, _, leaf = name.rpartition(".")
    if not (isinstance(module, nn.Linear) and type(module).__name__.endswith("Linear")):
        return False
    in_mamba = "Mamba" in type(model.get_submodule(parent)).__name__
    return not (ROUTERS & set(name.split(".")) or (in_mamba and leaf in READ_BY_MAMBA))


def _expert_stacks(name: str, module: nn.Module, sources: Sources) -> list[list[Projection]]:
    """Each expert's gate, up and down, if `module` is gated experts whose weights we can find in the checkpoint."""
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
