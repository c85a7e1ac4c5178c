"""An adapter's tensors to and from a folder in PEFT's format."""

import json
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from lorafit.adapters.export_layout import ExportLayout, decoder_name
from lorafit.adapters.peft_config import (
    CONFIG_FILE,
    FILLERS_KEY,
    KEY_PREFIX,
    PICKLED_FILE,
    WEIGHTS_FILE,
    fillers,
    peft_config,
)
from lorafit.adapters.spec import AdapterSpec
from lorafit.adapters.stacking import stack_experts, unstack_experts
from lorafit.errors import InputError, RunError
from lorafit.models.files import read_json
from lorafit.models.weights import Sliceable, Weights, save_tensors, stored_tensors


def peft_tensors(spec: AdapterSpec, form: ExportLayout, tensors: Weights) -> dict[str, Tensor]:
    """Return the adapter under PEFT's keys, in fp32. Each site that shares an A gets a copy of it."""
    ours = {name: tensor[:].float().contiguous() for name, tensor in tensors}
    shapes = spec.shapes()
    if wrong := set(shapes.items()) ^ {(name, tuple(tensor.shape)) for name, tensor in ours.items()}:
        raise RunError(f"The adapter cannot be exported: {min(wrong)[0]} is missing, extra or of the wrong shape.")
    stacks, rank = form.experts == "stacked", spec.expert_rank or spec.rank
    exported = dict(stack_experts(spec, ours)) if stacks else {}
    for module, site in spec.sites.items():
        if not (stacks and site.projection.is_expert):
            a = ours[site.a_name]
            exported[f"{module}.lora_A.weight"] = a if site.a_owner == module else a.clone()
            exported |= {name: ours[name] for name in (site.b_name, site.magnitude_name) if name in ours}
    for filler in () if stacks else fillers(spec):
        exported[f"{filler.module}.lora_A.weight"] = torch.zeros(rank, filler.in_features)
        exported[f"{filler.module}.lora_B.weight"] = torch.zeros(filler.out_features, rank)
    return {KEY_PREFIX + form.name(name): tensor for name, tensor in exported.items()}


def write_adapter(
    folder: Path,
    spec: AdapterSpec,
    tensors: Weights,
    *,
    base_model: str,
    revision: str | None = None,
    form: ExportLayout | None = None,
) -> None:
    """Write the two files that PEFT and vLLM load, if `form` is that of the base model's config."""
    form = form or ExportLayout.native(spec)
    exported = peft_tensors(spec, form, tensors)
    metadata = {"format": "pt", FILLERS_KEY: " ".join(filler.module for filler in fillers(spec))}
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(exported, folder / WEIGHTS_FILE, metadata)
    (folder / CONFIG_FILE).write_text(json.dumps(peft_config(spec, form, base_model, revision), indent=2) + "\n")


def require_finite(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Pass the tensors on, and raise at the first that holds NaN or infinity."""
    for name, tensor in tensors:
        if not tensor.isfinite().all():
            raise RunError(
                f"Nothing is exported: {name} holds NaN or infinity, so training has diverged. Export an earlier "
                "checkpoint, or train again with a lower optimizer.lr."
            )
        yield name, tensor


def adapter_tensors(folder: Path) -> Mapping[str, Sliceable]:
    """Open an adapter's tensors under PEFT's keys. A pickled file is read as tensors alone, so it runs no code."""
    if (folder / WEIGHTS_FILE).is_file() or not (file := folder / PICKLED_FILE).is_file():
        return stored_tensors([folder / WEIGHTS_FILE])
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(f"{file} is damaged, or holds more than tensors ({type(error).__name__})") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{file} should hold tensors by name, as PEFT saves them")
    return {str(name): tensor.detach() for name, tensor in tensors.items()}


def read_adapter(folder: Path, spec: AdapterSpec) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of a PEFT adapter in any layout, in fp32 and under the names of `spec`."""
    in_file = adapter_tensors(folder).items()
    stored: dict[str, Sliceable] = {decoder_name(key.removeprefix(KEY_PREFIX)): tensor for key, tensor in in_file}
    stored.update(unstack_experts(spec, stored, read_json(folder / CONFIG_FILE)))

    def read(name: str) -> Tensor:
        return stored[decoder_name(name)][:].float()

    for module, site in spec.sites.items():
        if site.a_owner == module:
            yield site.a_name, read(site.a_name)
        elif not torch.equal(read(f"{module}.lora_A.weight"), read(site.a_name)):
            raise InputError(
                f"lora.type: fused shares one A between {site.a_owner} and {module}, but they differ in {folder}. "
                "Use lora.type=canonical."
            )
        yield site.b_name, read(site.b_name)
        if spec.dora:
            yield site.magnitude_name, read(site.magnitude_name)
