"""Routed experts' adapters to and from PEFT's stacked layout.

For E experts of rank r, A is [E * r, in] with each expert's rows together, and B is [out, r * E] with the experts
alternating. Gate and up are one matrix, whose rows lie as they do in the base weight.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lorafit.adapters.export_layout import decoder_name, expert_blocks, renamed_block, stacked_modules
from lorafit.adapters.peft_config import exported_projections, has_two_as, stated_scale
from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.models.experts import own_rows
from lorafit.models.weights import Sliceable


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
