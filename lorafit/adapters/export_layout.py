"""The names and the layout of experts in which PEFT and vLLM look for a family's adapter. Imports no torch."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lorafit.adapters.spec import AdapterSpec, Projection

type Reader = Literal["peft", "vllm"]

# vLLM wants stacked experts of these families, and one adapter for each expert of all others.
VLLM_STACKS = {"qwen3_5_moe", "gpt_oss", "gemma4", "gemma4_text"}
# PEFT always takes stacked experts. Of these families it also takes one adapter for each expert, and stacks them.
PEFT_CONVERTS = {
    *("mixtral", "minimax", "minimax_m2", "qwen2_moe", "qwen3_moe", "qwen3_next", "olmoe", "flex_olmo", "afmoe"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "dots1", "mellum"),
    *("ernie4_5_moe", "longcat_flash", "solar_open", "hunyuan_v1_moe", "exaone_moe", "cohere2_moe", "sarvam_mla"),
    "kimi_k2",  # whose own code keeps its experts apart
}


@dataclass(frozen=True)
class ExportLayout:
    experts: Literal["stacked", "each", "each_for_vllm"] = "each"  # the last is a file that PEFT cannot load
    wrapper: str | None = None  # the multimodal class that holds the text decoder

    @classmethod
    def of(cls, config_json: Mapping[str, Any], reader: Reader = "peft") -> "ExportLayout":
        """Choose the layout that both readers load, or this reader's if there is none."""
        family, wrapper = config_json.get("model_type"), None
        if config_json.get("text_config") and not config_json.get("auto_map"):
            wrapper = next(iter(config_json.get("architectures") or ()), None)
        if family in PEFT_CONVERTS:
            return cls("each", wrapper)
        return cls("stacked" if family in VLLM_STACKS or reader == "peft" else "each_for_vllm", wrapper)

    @classmethod
    def native(cls, spec: AdapterSpec) -> "ExportLayout":
        """Lay experts out as their family publishes them, which lorafit reads back as the same adapter."""
        return cls("stacked" if any(site.projection.stacked for site in spec.sites.values()) else "each")

    def name(self, module: str) -> str:
        """A text-only model that was saved from a multimodal one keeps a prefix which its class does not have."""
        return module if self.wrapper else module.replace("model.language_model.", "model.", 1)


def one_file_serves_both(spec: AdapterSpec, config_json: Mapping[str, Any]) -> bool:
    return not spec.expert_rank or ExportLayout.of(config_json, "peft") == ExportLayout.of(config_json, "vllm")


def decoder_name(name: str) -> str:
    """Return a module's or a tensor's name within the text decoder, whichever class held that."""
    return renamed_block(re.sub(r"^(?:model\.|language_model\.)+", "", name))


def renamed_block(name: str) -> str:
    """transformers renames the block that holds the experts of Mixtral and its like."""
    return name.replace(".block_sparse_moe.", ".mlp.")


def expert_blocks(projections: Iterable[Projection]) -> dict[str, list[list[Projection]]]:
    """Group the routed experts' projections by block, then by expert, in the order gate, up, down."""
    found: dict[str, dict[int, list[Projection]]] = defaultdict(lambda: defaultdict(list))
    order = ("gate_proj", "w1", "up_proj", "w3", "down_proj", "w2")
    for each in sorted((each for each in projections if each.is_expert), key=lambda each: order.index(each.leaf)):
        block, expert, _ = each.module.rsplit(".", 2)
        found[block][int(expert)].append(each)
    return {block: [experts[number] for number in sorted(experts)] for block, experts in found.items()}


def stacked_modules(
    shapes: Mapping[str, tuple[int, ...]], block: str, expert: list[Projection]
) -> dict[str, list[Projection]]:
    """Find the modules under which a file stacks this block's adapters, each with one expert's projections.

    `shapes` has the file's, by decoder name. PEFT wraps gate_up first and down around that, so the block's own name
    stands for down, unless gate_up is alone.
    """
    outer, (gate, up, down) = decoder_name(block), expert
    if f"{outer}.base_layer.lora_A.weight" in shapes:
        return {f"{outer}.base_layer": [gate, up], outer: [down]}
    if not (a := shapes.get(f"{outer}.lora_A.weight")):
        return {}
    is_gate_up = (a[-1], *shapes.get(f"{outer}.lora_B.weight", ())[:1]) == (gate.in_features, 2 * gate.out_features)
    return {outer: [gate, up] if is_gate_up else [down]}
