"""An adapter's tensors to and from a folder in PEFT's format.

PEFT stacks the adapters of a layer's routed experts. For E experts of rank r, A is [E * r, in] with each expert's rows
together, and B is [out, r * E] with the experts alternating. Gate and up are one matrix, whose rows lie as they do in
the base weight.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafit.adapters.peft_config import (
    CONFIG_FILE,
    FILLERS_KEY,
    KEY_PREFIX,
    TOKENS_KEY,
    WEIGHTS_FILE,
    AdapterHeader,
    ExportLayout,
    decoder_name,
    expert_blocks,
    exported_projections,
    fillers,
    folds_rows,
    has_two_as,
    peft_config,
    renamed_block,
    stacked_modules,
    stated_scale,
)
from lorafit.adapters.peft_tables import by_decoder_name, read_tables, table_tensors
from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.errors import InputError, RunError
from lorafit.models.weights import Sliceable, Weights, own_rows, save_tensors


def peft_tensors(
    spec: AdapterSpec, form: ExportLayout, tensors: Weights, base: Path | None = None
) -> dict[str, Tensor]:
    """Return the adapter under PEFT's keys, with what is trained in fp32. Each site that shares an A gets a copy."""
    saved = spec.saved_shapes()
    ours = {name: tensor[:] if name in saved else tensor[:].float().contiguous() for name, tensor in tensors}
    shapes = spec.shapes() | saved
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
    exported.update(table_tensors(spec, ours, base))
    return {KEY_PREFIX + form.name(name): tensor for name, tensor in exported.items()}


def write_adapter(
    folder: Path,
    spec: AdapterSpec,
    tensors: Weights,
    *,
    base_model: str,
    revision: str | None = None,
    form: ExportLayout | None = None,
    base: Path | None = None,
) -> None:
    """Write the two files that PEFT and vLLM load, if `form` is that of the base model's config."""
    form = form or ExportLayout.native(spec)
    exported = peft_tensors(spec, form, tensors, base)
    metadata = {"format": "pt", FILLERS_KEY: " ".join(filler.module for filler in fillers(spec))}
    if folds_rows(spec) and (folded := {decoder_name(s.table.module): s.tokens for s in spec.tables if s.tokens}):
        metadata[TOKENS_KEY] = json.dumps(folded)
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


def read_adapter(folder: Path, spec: AdapterSpec, base: Path | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of a PEFT adapter in any layout, under the names of `spec`. Trained ones are fp32.

    `base` is the model's folder, which only an adapter with `spec.tables` needs.
    """
    header, stored = AdapterHeader.read(folder), by_decoder_name(folder)
    stored.update(unstack_experts(spec, stored, header.config))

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
    yield from read_tables(header, stored, spec, base)


def stack_experts(spec: AdapterSpec, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the experts' adapters stacked. A projection with no adapter gets zeros."""
    two_as = has_two_as(spec)
    for block, experts in expert_blocks(exported_projections(spec)).items():
        name = renamed_block(block)
        for module, part, apart in ((f"{name}.base_layer", slice(2), two_as), (name, slice(2, 3), False)):
            a, b = stacked_factors(spec, tensors, [expert[part] for expert in experts], apart)
            yield f"{module}.lora_A.weight", a.flatten(0, 1)
            yield f"{module}.lora_B.weight", b.permute(1, 2, 0).flatten(1).contiguous()


def stacked_factors(
    spec: AdapterSpec, tensors: Mapping[str, Tensor], experts: list[list[Projection]], apart: bool
) -> tuple[Tensor, Tensor]:
    """Return A as [experts, rank, in] and B as [experts, out, rank]. `apart` gives each projection its own ranks."""
    rank, first = spec.expert_rank or spec.rank, experts[0][0]
    total = 2 * rank if apart else rank
    a = torch.zeros(len(experts), total, first.in_features)
    b = torch.zeros(len(experts), len(experts[0]) * first.out_features, total)
    for expert, projections in enumerate(experts):
        for place, projection in enumerate(projections):
            if site := spec.sites.get(projection.module):
                ranks = slice(place * rank, (place + 1) * rank) if apart else slice(None)
                a[expert, ranks] = tensors[site.a_name]
                own_rows(b[expert], projection.leaf, projection.interleaved)[:, ranks] = tensors[site.b_name]
    return a, b


def unstack_experts(spec: AdapterSpec, stored: Mapping[str, Sliceable], config: dict[str, Any]) -> dict[str, Tensor]:
    """Split a file's stacked tensors into each site's A and B, by decoder name. It is empty if none are stacked.

    All of an adapter's experts have one rank and one scale. Where the file's differ, A and B are padded with zeros,
    which get no gradient, and B takes the ratio of the scales.
    """
    shapes, two_as, tensors = {name: tensor.shape for name, tensor in stored.items()}, has_two_as(spec), {}
    for block, experts in expert_blocks(exported_projections(spec)).items():
        for module, held in stacked_modules(shapes, block, experts[0]).items():
            a = stored[f"{module}.lora_A.weight"][:].float().unflatten(0, (len(experts), -1))
            b = stored[f"{module}.lora_B.weight"][:].float().unflatten(1, (-1, len(experts))).permute(2, 0, 1)
            is_gate_up = len(held) == 2
            parameter = f"{renamed_block(block)}.{'gate_up_proj' if is_gate_up else 'down_proj'}"
            scale = stated_scale(config, parameter, a.shape[1])
            for expert, projections in enumerate(experts):
                for place, projection in enumerate(projections[:2] if is_gate_up else projections[2:]):
                    if not (site := spec.sites.get(projection.module)):
                        continue
                    start = place * site.rank if two_as else 0
                    own_a = a[expert, start : start + site.rank]
                    own_b = own_rows(b[expert], projection.leaf, projection.interleaved)[:, start : start + site.rank]
                    ratio = 1 if math.isclose(scale, site.scale) else scale / site.scale
                    name, spare = decoder_name(projection.module), site.rank - len(own_a)
                    tensors[f"{name}.lora_A.weight"] = F.pad(own_a, (0, 0, 0, spare))
                    tensors[f"{name}.lora_B.weight"] = F.pad(own_b * ratio, (0, spare))
    return tensors
