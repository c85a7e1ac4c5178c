"""From the recipe's `lora` section to the projections that get an adapter. Imports no torch."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from lorafit.adapters.spec import AdapterSpec, Projection, Site
from lorafit.config.lora import LoraConfig
from lorafit.errors import InputError

_LATENT = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
# A target also stands for these names. They cover Mixtral's experts, stacked experts and Megatron's names.
ALIASES = {
    "gate_proj": ("w1",),
    "up_proj": ("w3",),
    "down_proj": ("w2",),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "linear_qkv": ("q_proj", "k_proj", "v_proj", "qkv_proj", *_LATENT),
    "linear_q": ("q_proj",),
    "linear_k": ("k_proj",),
    "linear_v": ("v_proj",),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj", "gate_up_proj", "w1", "w3"),
    "linear_fc1_gate": ("gate_proj", "w1"),
    "linear_fc1_up": ("up_proj", "w3"),
    "linear_fc2": ("down_proj", "w2"),
    "linear_q_proj": ("q_proj",),
    "linear_q_down_proj": ("q_a_proj",),
    "linear_q_up_proj": ("q_b_proj",),
    "linear_kv_down_proj": ("kv_a_proj_with_mqa",),
    "linear_kv_up_proj": ("kv_b_proj",),
}
# Siblings in one group read the same input, so the fused form gives them one A.
FUSED_GROUP = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv") | dict.fromkeys(
    ("gate_proj", "up_proj", "w1", "w3"), "gate_up"
)
ALWAYS_FROZEN = {"lm_head", "output_layer", "embed_tokens", "word_embeddings", "router", "gate", "shared_expert_gate"}


def select_sites(lora: LoraConfig, projections: Iterable[Projection]) -> AdapterSpec:
    """The adapter that `lora` describes on a model with these projections."""
    projections = list(projections)
    return build_spec(lora, projections, select_modules(lora, projections))


def select_modules(lora: LoraConfig, projections: Sequence[Projection]) -> set[str]:
    """The modules that `target_modules` names and `exclude_modules` does not."""
    modules = [projection.module for projection in projections]
    patterns = lora.patterns
    chosen: dict[str, set[str]] = {key: set() for key in patterns}
    problems = []
    for key in patterns:
        for pattern in patterns[key]:
            matches = _matches(pattern, modules)
            chosen[key].update(matches)
            # Excluding the head or the router asks for what is so already.
            if not matches and not (key == "exclude_modules" and pattern in ALWAYS_FROZEN):
                problems.append(f"lora.{key}: {pattern!r} matches no projection. {_advice(pattern, modules)}")
    if problems:
        raise InputError(*problems)
    if selected := chosen["target_modules"] - chosen["exclude_modules"]:
        return selected
    raise InputError("lora.target_modules: with lora.exclude_modules taken away, it leaves none to train.")


def build_spec(
    lora: LoraConfig, projections: Sequence[Projection], selected: set[str], stacked: bool | None = None
) -> AdapterSpec:
    """Put adapters of `lora`'s rank, scale and type on the selected modules.

    A stacked expert's gate and up are one matrix, so they share an A. `stacked` overrides the family's way.
    """
    adapted = [projection for projection in projections if projection.module in selected]
    if problems := _expert_problems(lora, projections, adapted):
        raise InputError(*problems)
    sites = {}
    owners: dict[tuple[str, str], str] = {}
    for projection in adapted:
        module = owner = projection.module
        if lora.type == "fused" or (projection.stacked if stacked is None else stacked and projection.is_expert):
            parent, _, leaf = module.rpartition(".")
            owner = owners.setdefault((parent, FUSED_GROUP.get(leaf, leaf)), module)
        rank = (lora.expert_rank or lora.rank) if projection.is_expert else lora.rank
        sites[module] = Site(projection, rank, lora.alpha / (math.sqrt(rank) if lora.rslora else rank), owner)
    skipped = {projection.leaf for projection in projections if projection.module not in selected}
    everywhere = tuple(sorted({projection.leaf for projection in adapted} - skipped))
    return AdapterSpec(sites, lora.rank, lora.alpha, lora.dropout, lora.rslora, lora.dora, everywhere)


def _matches(pattern: str, modules: list[str]) -> list[str]:
    """A pattern names a run of a module's dotted parts. After a number or a range it may skip parts."""
    if pattern == "all-linear":
        return modules
    # A range that runs past the last layer was written for another model.
    ends = [f".{name}.{int(last)}." for name, last in re.findall(r"(\w+)\.\d+-(\d{1,4})", pattern)]
    if not all(any(end in f".{module}" for module in modules) for end in ends):
        return []
    search = re.compile(r"\." + "".join(map(_part_regex, pattern.split(".")))).search
    return [module for module in modules if search(f".{module}.")]


def _part_regex(part: str) -> str:
    if numbers := re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part):
        first, last = int(numbers[1]), int(numbers[2] or numbers[1])
        return rf"(?:{'|'.join(map(str, range(first, last + 1)))})\.(?:.*\.)?"
    if part in ALIASES:
        return rf"(?:{'|'.join((part, *ALIASES[part]))})\."
    return ".*".join(map(re.escape, re.split(r"\*+", part))) + r"\."


def _advice(pattern: str, modules: list[str]) -> str:
    leaf = pattern.rpartition(".")[2]
    if leaf in ALWAYS_FROZEN:
        return "The embedding, the head and the router always stay frozen."
    leaves = list(dict.fromkeys(module.rpartition(".")[2] for module in modules))
    names = [*leaves, "all-linear", *(alias for alias, meant in ALIASES.items() if set(meant) & set(leaves))]
    nearest = difflib.get_close_matches(leaf.lower(), names, n=1)
    guess = f"Did you mean {nearest[0]}? " if nearest and leaf not in names else ""
    return f"{guess}The model has {', '.join(leaves)}; the last in full is {modules[-1]}."


def _expert_problems(lora: LoraConfig, projections: Sequence[Projection], adapted: list[Projection]) -> list[str]:
    if not any(projection.is_expert for projection in adapted):
        return ["lora.expert_rank: no routed expert gets an adapter. Remove it."] if lora.expert_rank else []
    problems = []
    if lora.dora:
        problems.append("lora.dora: routed experts cannot take DoRA. Add lora.exclude_modules=[experts].")
    if len(adapted) < len(projections):
        present, chosen = _count_experts(projections), _count_experts(adapted)
        problems += [
            f"lora.target_modules: {leaf} is adapted in {count} of the {present[block, leaf]} experts of {block}. "
            "A layer's experts run as one product: adapt all of them or none."
            for (block, leaf), count in chosen.items()
            if count < present[block, leaf]
        ][:1]
    return problems


def _count_experts(projections: Iterable[Projection]) -> Counter[tuple[str, str]]:
    parts = (projection.module.rsplit(".", 2) for projection in projections if projection.is_expert)
    return Counter((block, leaf) for block, _, leaf in parts)
