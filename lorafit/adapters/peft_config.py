"""An adapter's settings, names and layout of experts, such that PEFT and vLLM read the same update. Imports no torch.

transformers stacks a layer's experts into two parameters, so to PEFT gate and up are one adapter. Where they have an A
each, that one has twice the rank.
"""

import math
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

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_FILE = "adapter_model.bin"  # which PEFT wrote before 0.7
KEY_PREFIX = "base_model.model."
FILLERS_KEY = "lorafit_fillers"  # in the weights' metadata
EXPERT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
EACH_EXPERT = r"experts\.\d+\.\w+"
STACKED_GATE_UP = r"experts\.gate_up_proj"
STACKED_DOWN = r"experts\.down_proj"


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
    return renamed_block(re.sub(r"^(?:model\.|language_model\.|text_model\.)+", "", name))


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


def peft_config(
    spec: AdapterSpec, layout: ExportLayout, base_model: str, revision: str | None = None
) -> dict[str, Any]:
    """Make the content of adapter_config.json."""
    # With a task, PEFT would load a multimodal model's decoder alone, whose modules have other names.
    mapping = layout.wrapper and {"base_model_class": layout.wrapper, "parent_library": "transformers"}
    return {
        "peft_type": "LORA",
        "task_type": None if mapping else "CAUSAL_LM",
        "auto_mapping": mapping,
        "base_model_name_or_path": base_model,
        "revision": revision,
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if float(spec.alpha).is_integer() else spec.alpha,
        "lora_dropout": 0.0 if spec.expert_rank else spec.dropout,  # PEFT refuses dropout on stacked experts
        "target_modules": _target_modules(spec, layout),
        "target_parameters": _target_parameters(spec, layout) or None,
        **expert_patterns(spec, layout),
        "use_rslora": spec.rslora,
        "use_dora": spec.dora,
        "bias": "none",
        "inference_mode": True,
    }


def serving_rank(spec: AdapterSpec, layout: ExportLayout | None = None) -> int:
    """Return what vLLM's `max_lora_rank` must reach: it counts every rank that the config mentions."""
    return max([spec.rank, *expert_patterns(spec, layout or ExportLayout.native(spec))["rank_pattern"].values()])


def has_two_as(spec: AdapterSpec) -> bool:
    """Whether any routed expert's gate and up have an A each."""
    experts = expert_blocks(site.projection for site in spec.sites.values()).values()
    downs = [down for _, _, down in EXPERT_NAMES]
    owners = ({spec.sites[each.module].a_owner for each in first if each.leaf not in downs} for first, *_ in experts)
    return any(len(each) == 2 for each in owners)


def expert_patterns(spec: AdapterSpec, layout: ExportLayout) -> dict[str, dict[str, Any]]:
    """State the experts' ranks and alphas, where a reader would otherwise take the wrong ones."""
    rank, ranks, alphas = spec.expert_rank, {}, {}
    if rank and layout.experts == "stacked":
        ranks = {STACKED_DOWN: rank, STACKED_GATE_UP: rank} if rank != spec.rank else {}
        if has_two_as(spec):
            ranks[STACKED_GATE_UP] = 2 * rank
            alphas[STACKED_GATE_UP] = (math.sqrt(2) if spec.rslora else 2) * spec.alpha
    elif rank and layout.experts == "each":  # PEFT's conversion assumes `r` for experts, and a scale of alpha / r
        ranks = {EACH_EXPERT: rank, STACKED_DOWN: rank, STACKED_GATE_UP: 2 * rank} if rank != spec.rank else {}
        alphas = {STACKED_GATE_UP: math.sqrt(2) * spec.alpha} if spec.rslora else {}
    elif rank and rank != spec.rank:
        ranks = {EACH_EXPERT: rank}
    return {"rank_pattern": ranks, "alpha_pattern": alphas}


def stated_scale(config: dict[str, Any], module: str, rank: int) -> float:
    """The scale that PEFT gives a module of this rank."""
    patterns = (config.get("alpha_pattern") or {}).items()
    alpha = next((alpha for pattern, alpha in patterns if pattern_matches(pattern, module)), config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def pattern_matches(pattern: str, module: str) -> bool:
    return re.match(rf"(.*\.)?({pattern})$", module) is not None


def fillers(spec: AdapterSpec) -> list[Projection]:
    """List the expert projections that get a zero adapter on export, as vLLM loads an expert's three or none."""
    missing = {}
    for projection in (site.projection for site in spec.sites.values() if site.projection.is_expert):
        gate, up, down = next(names for names in EXPERT_NAMES if projection.leaf in names)
        sizes = (projection.in_features, projection.out_features)
        hidden, width = reversed(sizes) if projection.leaf == down else sizes
        for leaf, (fan_in, fan_out) in {gate: (hidden, width), up: (hidden, width), down: (width, hidden)}.items():
            module = projection.module.removesuffix(projection.leaf) + leaf
            if module not in spec.sites:
                missing[module] = Projection(module, fan_in, fan_out, True, projection.stacked, projection.interleaved)
    return list(missing.values())


def exported_projections(spec: AdapterSpec) -> list[Projection]:
    return [*(site.projection for site in spec.sites.values()), *fillers(spec)]


def _target_modules(spec: AdapterSpec, layout: ExportLayout) -> list[str] | str:
    """Use short names where they select exactly the exported modules, and full ones elsewhere."""
    projections = [each for each in exported_projections(spec) if layout.experts != "stacked" or not each.is_expert]
    if (
        layout.wrapper
        and projections
        and all(re.search(r"(language|text)_model\.", each.module) for each in projections)
    ):
        return _decoder_regex([each for each in projections if not each.is_expert] or projections)
    return list(dict.fromkeys(_target_name(projection, spec.everywhere) for projection in projections))


def _decoder_regex(projections: list[Projection]) -> str:
    """A vision or audio tower has modules with the same short names."""
    layers, paths = defaultdict(list), defaultdict(list)
    for projection in projections:
        stack, number, path = re.split(r"\.(\d+)\.", decoder_name(projection.module), maxsplit=1)
        layers[stack, path].append(number)
    for (stack, path), numbers in layers.items():
        paths[rf"{re.escape(stack)}\.({'|'.join(numbers)})"].append(re.escape(path))
    choices = "|".join(rf"{where}\.({'|'.join(names)})" for where, names in paths.items())
    decoder = "text_model" if "text_model." in projections[0].module else "language_model"
    return rf".*{decoder}\.(model\.)?({choices})"


def _target_name(projection: Projection, everywhere: tuple[str, ...]) -> str:
    if projection.leaf in everywhere:
        return projection.leaf
    module = _from_layers(projection.module)
    if not projection.is_expert:
        return module
    block = renamed_block(module).rsplit(".", 2)[0]
    return f"{block}.{projection.leaf}"  # the name that PEFT maps to this layer's stacked parameter


def _target_parameters(spec: AdapterSpec, layout: ExportLayout) -> list[str]:
    blocks = expert_blocks(site.projection for site in spec.sites.values()) if layout.experts == "stacked" else {}
    # A multimodal class gets full names, so that PEFT refuses the decoder alone rather than leave it untrained.
    names = (renamed_block(block if layout.wrapper else _from_layers(block)) for block in blocks)
    return [f"{name}.{stack}" for name in names for stack in ("gate_up_proj", "down_proj")]


def _from_layers(module: str) -> str:
    """transformers renames what comes before `layers.` in some families."""
    return re.sub(r"^[\w.]*?\.(?=\w+\.\d+\.)", "", module)
