"""An adapter's settings, names and layout of experts, such that PEFT and vLLM read the same update. Imports no torch.

transformers stacks a layer's experts into two parameters, so to PEFT gate and up are one adapter. Where they have an A
each, that one has twice the rank.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from lorafit.adapters.spec import AdapterSpec, Projection, TableSite
from lorafit.errors import InputError
from lorafit.models.files import read_json
from lorafit.models.storage import WRAPPER_PREFIX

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
TOKENS_KEY = "lorafit_tokens"  # there too: for each table, the tokens whose rows are the last ranks of its LoRA
MOST_EXPORTED_RANK = 512  # vLLM's highest
# vLLM has LoRA layers for the embedding and the LM head of these families, up to this many rows.
VLLM_ADAPTS_TABLES = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"}
VLLM_MOST_ROWS = 258_048
TOWERS = re.compile(r"(visual|(vision|audio)_(tower|model)|connector|multi_modal_projector|embed_(vision|audio))\.")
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


@dataclass(frozen=True)
class AdapterHeader:
    """What a PEFT adapter's folder says of it, without its values."""

    folder: Path
    config: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]  # of the text decoder's tensors, by decoder name
    metadata: dict[str, str]
    adapts_tower: bool

    @classmethod
    def read(cls, folder: Path) -> "AdapterHeader":
        is_pickled = (folder / PICKLED_FILE).is_file() and not (folder / WEIGHTS_FILE).is_file()
        for name in (CONFIG_FILE, PICKLED_FILE if is_pickled else WEIGHTS_FILE):
            if not (folder / name).is_file():
                raise InputError(f"lora.from_adapter: there is no {folder / name}.{_what_was_meant(folder, name)}")
        in_file, metadata = _shapes_and_metadata(folder, is_pickled)
        shapes = {decoder_name(key.removeprefix(KEY_PREFIX)): shape for key, shape in in_file.items()}
        text = {name: shape for name, shape in shapes.items() if not TOWERS.match(name)}
        return cls(folder, read_json(folder / CONFIG_FILE), text, metadata, len(text) < len(shapes))


def _what_was_meant(folder: Path, name: str) -> str:
    if (folder / "adapter" / name).is_file():
        return f" Did you mean {folder / 'adapter'}?"
    if any((folder / each).exists() for each in ("checkpoints", "checkpoint.json")):
        return " Finish the run, or write this step's adapter with `lorafit export-adapter`."
    return " Name one of the sweep's points." * (folder / "sweep.json").exists()


def _shapes_and_metadata(folder: Path, is_pickled: bool) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
    if is_pickled:
        from lorafit.adapters.peft_tables import adapter_tensors  # only torch reads such a file

        return {key: tuple(tensor.shape) for key, tensor in adapter_tensors(folder).items()}, {}
    try:
        with safe_open(folder / WEIGHTS_FILE, "numpy") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}, file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"lora.from_adapter: {folder / WEIGHTS_FILE} is damaged: {error}") from error


def one_file_serves_both(spec: AdapterSpec, config_json: Mapping[str, Any]) -> bool:
    return not spec.expert_rank or ExportLayout.of(config_json, "peft") == ExportLayout.of(config_json, "vllm")


def decoder_name(name: str) -> str:
    """Return a module's or a tensor's name within the text decoder, whichever class held that."""
    return renamed_block(WRAPPER_PREFIX.sub("", name))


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
    (ranks, alphas), experts = _own_patterns(spec), expert_patterns(spec, layout)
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
        "rank_pattern": ranks | experts["rank_pattern"],
        "alpha_pattern": alphas | experts["alpha_pattern"],
        **_table_fields(spec),
        "use_rslora": spec.rslora,
        "use_dora": spec.dora,
        "bias": "none",
        "inference_mode": True,
    }


def serving_rank(spec: AdapterSpec, layout: ExportLayout | None = None) -> int:
    """Return what vLLM's `max_lora_rank` must reach: it counts every rank that the config mentions."""
    experts = expert_patterns(spec, layout or ExportLayout.native(spec))["rank_pattern"]
    return max([spec.rank, *experts.values(), *_own_patterns(spec)[0].values()])


def why_only_merged(spec: AdapterSpec, config_json: Mapping[str, Any]) -> str | None:
    """Return the reason, or None if vLLM loads the adapter as it is."""
    family = str(config_json.get("model_type"))
    if spec.dora:
        return "vLLM does not load DoRA"
    if reason := why_not_plain_lora(spec):
        return f"vLLM does not load {reason}"
    if spec.tables and family.removesuffix("_text") not in VLLM_ADAPTS_TABLES:
        return f"vLLM takes no adapter on the embedding or the LM head of {family}"
    if spec.tables and spec.tables[1].table.rows > VLLM_MOST_ROWS:
        return f"vLLM takes no adapter on the embedding or the LM head with over {VLLM_MOST_ROWS:,} tokens"
    if serving_rank(spec, ExportLayout.of(config_json, "vllm")) > MOST_EXPORTED_RANK:
        return "vLLM does not load a rank this high"
    return None


def why_not_plain_lora(spec: AdapterSpec) -> str | None:
    """Say what the adapter has that no LoRA on the base's own tables can stand for."""
    if any(site.table.is_grown for site in spec.tables):
        return "an adapter with more tokens than the base has rows"
    if spec.saved_shapes():
        return "an adapter with a whole embedding or LM head"
    if any(len(site.tokens) > MOST_EXPORTED_RANK for site in spec.tables):
        return f"an adapter with the rows of over {MOST_EXPORTED_RANK} tokens"
    return None


def folds_rows(spec: AdapterSpec) -> bool:
    """Whether trained rows are exported as more ranks of a LoRA, and not as PEFT's `trainable_token_indices`.

    Only PEFT reads those, and it refuses them on a table that has LoRA.
    """
    return any(site.rank for site in spec.tables) or not (spec.dora or why_not_plain_lora(spec))


def whole_tables(spec: AdapterSpec) -> list[TableSite]:
    """List the tables that an export holds whole. PEFT fills added rows at random, unless trained rows replace them."""

    def is_needed(site: TableSite) -> bool:
        replaced = () if folds_rows(spec) else site.tokens
        return site.is_saved or not set(range(site.table.stored_rows, site.table.rows)).issubset(replaced)

    needed = list(filter(is_needed, spec.tables))
    return list(spec.tables) if needed and needed[0].table.is_tied else needed


def _table_ranks(spec: AdapterSpec) -> dict[TableSite, int]:
    """The rank of each table's exported LoRA, if it has one."""
    ranks = {site: site.rank + len(site.tokens) * folds_rows(spec) for site in spec.tables}
    return {site: rank for site, rank in ranks.items() if rank}


def _table_fields(spec: AdapterSpec) -> dict[str, Any]:
    adapted = _table_ranks(spec)
    rows = {site.table.leaf: list(site.tokens) for site in spec.tables if site.tokens and site not in adapted}
    saved = [site.table.leaf for site in whole_tables(spec) if site not in adapted and not site.tokens]
    return {key: value for key, value in {"trainable_token_indices": rows, "modules_to_save": saved}.items() if value}


def _own_patterns(spec: AdapterSpec) -> tuple[dict[str, int], dict[str, float]]:
    """State the rank and the alpha of each module, outside the routed experts, that differs from the adapter's."""
    dense = (site for site in spec.sites.values() if not site.projection.is_expert)
    modules = {_from_layers(site.projection.module): (site.rank, site.scale) for site in dense}
    modules |= {site.table.leaf: (rank, site.scale) for site, rank in _table_ranks(spec).items()}
    ranks, alphas = {}, {}
    for module, (rank, scale) in modules.items():
        if rank != spec.rank:
            ranks[re.escape(module)] = rank
        if not math.isclose(scale, lora_scale(spec.alpha, rank, spec.rslora)):
            alphas[re.escape(module)] = scale / lora_scale(1, rank, spec.rslora)
    return ranks, alphas


def lora_scale(alpha: float, rank: int, rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if rslora else rank)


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
    return lora_scale(alpha, rank, bool(config.get("use_rslora")))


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
    tables = [site.table.leaf for site in _table_ranks(spec)]
    in_decoder = all(re.search(r"(language|text)_model\.", each.module) for each in projections)
    if layout.wrapper and projections and in_decoder:
        layers = _decoder_regex([each for each in projections if not each.is_expert] or projections)
        return "|".join([layers, *(rf"(.*\.)?{leaf}" for leaf in tables)])
    return [*dict.fromkeys(_target_name(projection, spec.everywhere) for projection in projections), *tables]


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
