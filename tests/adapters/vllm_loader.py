"""Run by vLLM's own Python: loads adapters as its engine does for their model's class, and saves their updates.

A model with experts cannot start with LoRA on a CPU, so the class stands in for the model.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import PackedLoRALayerWeights
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.peft_helper import PEFTHelper
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.models import ModelRegistry


def stacked_updates(model, block, count):
    """Of gate_up and of down."""
    manager = SimpleNamespace(_is_3d_moe_model=True, _get_lora_layer_weights=LoRAModel.get_lora)
    layer = SimpleNamespace(w13_lora_a_stacked=[torch.empty(0, count)], global_num_experts=count, ep_rank=0)
    LoRAModelManager._stack_moe_lora_weights(manager, model, layer, block)
    lora = model.loras.pop(block)
    return [b @ a for a, b in zip(lora.lora_a, lora.lora_b, strict=True)]


def separate_updates(model, block, names):
    loras = [model.loras.pop(block.removesuffix("experts") + name) for name in names]
    packed = PackedLoRALayerWeights.pack_moe(loras, block).optimize()
    gate, down, up = (b @ a for a, b in zip(packed.lora_a, packed.lora_b, strict=True))
    return [torch.cat([gate, up], dim=1), down]


def updates(folder, architecture, rank, modules, blocks, count, leaves):
    """By the checkpoint's names, which the class maps to its modules as it does for the base weights."""
    kind = ModelRegistry.models[architecture].load_model_cls()
    mapper = kind.hf_to_vllm_mapper.get_rename_mapper() if getattr(kind, "hf_to_vllm_mapper", None) else None
    gate, up, down = leaves
    mapping = RoutedExperts.build_expert_params_mapping(gate, down, up, count, routed_experts_prefix="")
    names = ["experts"] if kind.is_3d_moe_weight else [name.rstrip(".") for _, name, _, _ in mapping]
    helper = PEFTHelper.from_local_dir(folder, None)
    helper.validate_legal(SimpleNamespace(max_lora_rank=rank))
    expected = {*names, *(module.rpartition(".")[2] for module in modules)}
    model = LoRAModel.from_local_checkpoint(
        folder, expected, helper, device="cpu", dtype=torch.float32, weights_mapper=mapper
    )

    def own(module):
        return (mapper._map_name(f"{module}.weight") if mapper else module).removesuffix(".weight")

    found = {}
    for lora in model.loras.values() if kind.is_3d_moe_weight else ():
        lora.optimize()
    for module in modules:
        lora = model.loras.pop(own(module)).optimize()
        found[module] = lora.lora_b @ lora.lora_a
    for block in blocks:
        if kind.is_3d_moe_weight:
            found[block] = stacked_updates(model, own(block), count)
        else:
            found[block] = separate_updates(model, own(block), names)
    assert not model.loras, f"vLLM would not use {min(model.loras)}"
    return found


for folder, case in json.loads(Path(sys.argv[1]).read_text()).items():
    torch.save(updates(folder, **case), f"{folder}/updates.pt")
