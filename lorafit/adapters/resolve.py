"""The adapter that a recipe trains: a new one on the projections that `lora` names, or the one that it continues.

Imports no torch.
"""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lorafit.adapters.peft_config import (
    FILLERS_KEY,
    AdapterHeader,
    ExportLayout,
    decoder_name,
    expert_blocks,
    expert_patterns,
    lora_scale,
    pattern_matches,
    stacked_modules,
    stated_scale,
)
from lorafit.adapters.spec import AdapterSpec, Projection, Site
from lorafit.adapters.tables import TABLE_NAMES, continued_table_sites, is_table_key, named_tables, new_table_sites
from lorafit.config.engine import LoraConfig, ModelConfig
from lorafit.errors import InputError
from lorafit.models.storage import Table

log = logging.getLogger(__name__)

type Shapes = dict[str, tuple[int, ...]]

# With any of these set, PEFT computes something other than base + scale * B @ A, or trains more than A and B.
UNSUPPORTED = (
    *("lora_bias", "fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# The other inits change the base weights whenever PEFT loads the adapter.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "lora_ga")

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
FUSED_GROUP = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv")
FUSED_GROUP |= dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up")
ALWAYS_FROZEN = {"router", "gate", "shared_expert_gate"}


def adapter_spec(
    lora: LoraConfig, projections: Iterable[Projection], tables: Sequence[Table] = (), model: ModelConfig | None = None
) -> AdapterSpec:
    """With `from_adapter`, rank, alpha, variant and targets are that adapter's, and stated ones must agree.

    `tables` are the model's embedding and head, and `model` says which tokens they have.
    """
    projections = list(projections)
    if not lora.from_adapter:
        spec = build_spec(lora, projections, select_modules(lora, projections, tables))
        return replace(spec, tables=new_table_sites(lora, tables, model))
    header = AdapterHeader.read(folder := Path(lora.from_adapter))
    if header.adapts_tower:
        log.warning("lora.from_adapter: %s also adapts a vision or audio tower; that part is left out.", folder)
    _refuse(folder, _unsupported_settings(header.config, tables))
    in_layers = {name: shape for name, shape in header.shapes.items() if not is_table_key(name, tables)}
    fillers = set(map(decoder_name, header.metadata.get(FILLERS_KEY, "").split()))
    stacked = _by_expert(folder, in_layers, projections)
    shapes = {name: shape for name, shape in (stacked or in_layers).items() if name.rsplit(".", 2)[0] not in fillers}
    adapted = [each for each in projections if f"{decoder_name(each.module)}.lora_A.weight" in shapes]
    modules = {projection.module for projection in adapted}
    settings = _settings(folder, header.config, shapes, adapted)
    canonical = _with_patterns(build_spec(LoraConfig(**settings), projections, modules, stacked=False), header.config)
    _refuse(folder, _unsupported_patterns(header.config, canonical))
    _refuse(folder, _misfits(shapes, {decoder_name(name): shape for name, shape in canonical.shapes().items()}))
    _refuse(folder, ["it holds no tensors"] * (not header.shapes))
    table_sites = continued_table_sites(header, lora, tables, model)
    modules |= {site.table.module for site in table_sites if site.rank}
    if problems := [*_changed_settings(lora, settings), *_changed_targets(lora, projections, tables, modules)]:
        raise InputError(*problems)
    spec = build_spec(lora.model_copy(update=settings), projections, modules, stacked=stacked is not None)
    return replace(_with_patterns(spec, header.config), tables=table_sites)


def _with_patterns(spec: AdapterSpec, config: dict[str, Any]) -> AdapterSpec:
    """Give each site outside the routed experts the rank and the alpha that the config has for it."""
    sites = dict(spec.sites)
    for module, site in spec.sites.items():
        if not site.projection.is_expert and (config.get("rank_pattern") or config.get("alpha_pattern")):
            ranks = (config.get("rank_pattern") or {}).items()
            rank = next((rank for pattern, rank in ranks if pattern_matches(pattern, module)), site.rank)
            sites[module] = replace(site, rank=rank, scale=stated_scale(config, module, rank))
    return replace(spec, sites=sites)


def _by_expert(folder: Path, shapes: Shapes, projections: list[Projection]) -> Shapes | None:
    """Replace stacked shapes with each expert's, all at the highest rank. Return None if none are stacked."""
    rest, held, ranks = dict(shapes), [], []
    for block, experts in expert_blocks(projections).items():
        for module, own in stacked_modules(shapes, block, experts[0]).items():
            found = [rest.pop(f"{module}.lora_{factor}.weight", ()) for factor in "AB"]
            ranks.append(max(next(iter(found[0]), 0) // len(experts), 1))
            rows = ranks[-1] * len(experts)
            if found != (needed := [(rows, own[0].in_features), (len(own) * own[0].out_features, rows)]):
                _refuse(folder, [f"its A and B of {module} are {found}, and this model needs {needed}"])
            held += [each for expert in experts for each in expert if each.leaf in [one.leaf for one in own]]
    rank = max(ranks, default=0)
    for each in held:
        rest[f"{decoder_name(each.module)}.lora_A.weight"] = (rank, each.in_features)
        rest[f"{decoder_name(each.module)}.lora_B.weight"] = (each.out_features, rank)
    return rest if held else None


def _refuse(folder: Path, reasons: Iterable[str]) -> None:
    if problems := [f"lora.from_adapter: {folder} cannot be continued: {reason}." for reason in reasons]:
        raise InputError(*problems)


def _unsupported_settings(config: dict[str, Any], tables: Sequence[Table]) -> Iterator[str]:
    if config.get("peft_type") != "LORA":
        yield f"its peft_type is {config.get('peft_type')}, not LORA"
    if config.get("bias", "none") != "none":
        yield f"it trains biases (bias: {config['bias']})"
    if config.get("init_lora_weights", True) not in PLAIN_INITS:
        yield f"its init_lora_weights, {config['init_lora_weights']}, changes the base weights"
    yield from (f"it sets {key}, which lorafit does not train" for key in UNSUPPORTED if config.get(key))
    saved = [name.rpartition(".")[2] for name in config.get("modules_to_save") or ()]
    if others := [name for name in saved if name not in named_tables(saved, tables)]:
        yield f"its modules_to_save has {others[0]}, and only the embedding and the LM head can be whole"


def _settings(folder: Path, config: dict[str, Any], shapes: Shapes, adapted: list[Projection]) -> dict[str, Any]:
    expert = next((projection for projection in adapted if projection.is_expert), None)
    settings = {
        "rank": config.get("r"),
        "alpha": config.get("lora_alpha"),
        "rslora": config.get("use_rslora", False),
        "dora": config.get("use_dora", False),
        "expert_rank": shapes[f"{decoder_name(expert.module)}.lora_A.weight"][0] if expert else None,
    }
    try:
        LoraConfig(**settings)
    except ValidationError as error:
        _refuse(folder, [f"its {wrong['loc'][0]} is {wrong['input']!r}" for wrong in error.errors()])
    return settings


def _unsupported_patterns(config: dict[str, Any], spec: AdapterSpec) -> Iterator[str]:
    for key, ours in expert_patterns(spec, ExportLayout()).items():
        # PEFT adds a pattern for stacked experts to the config of any such model; it matches none of our modules.
        foreign = {pattern for pattern, value in (config.get(key) or {}).items() if ours.get(pattern) != value}
        experts = (module for module, site in spec.sites.items() if site.projection.is_expert)
        if any(pattern_matches(pattern, module) for module in experts for pattern in foreign):
            yield f"its {key} names routed experts, which must all have one rank and the adapter's alpha"


def _misfits(found: Shapes, expected: Shapes) -> Iterator[str]:
    if extra := found.keys() - expected.keys():
        yield f"it holds {min(extra)}, but no projection of this model takes it"
    elif name := next((name for name in expected if found.get(name) != expected[name]), None):
        yield f"its {name} is {found.get(name, 'missing')}, and this model needs {expected[name]}"


def _changed_settings(lora: LoraConfig, settings: dict[str, Any]) -> Iterator[str]:
    for key, theirs in settings.items():
        stated = getattr(lora, key)
        if key in lora.model_fields_set and stated not in (theirs, None):
            yield f"lora.{key}: it is {stated}, but {lora.from_adapter} has {theirs}. Remove it to use the adapter's."


def _changed_targets(
    lora: LoraConfig, projections: list[Projection], tables: Sequence[Table], adapted: set[str]
) -> Iterator[str]:
    stated = "target_modules" in lora.model_fields_set or lora.exclude_modules
    if stated and (differing := select_modules(lora, projections, tables) ^ adapted):
        module = min(differing)
        yield (
            f"lora.target_modules: they differ from those of {lora.from_adapter}, which "
            f"{'adapts' if module in adapted else 'does not adapt'} {module}. Remove them to use the adapter's."
        )


def select_modules(lora: LoraConfig, projections: Sequence[Projection], tables: Sequence[Table] = ()) -> set[str]:
    """The modules that `target_modules` names and `exclude_modules` does not."""
    modules = [projection.module for projection in projections]
    patterns = lora.patterns
    chosen: dict[str, set[str]] = {key: set() for key in patterns}
    problems = []
    for key in patterns:
        named = named_tables(patterns[key], tables)
        for pattern in patterns[key]:
            matches = [named[pattern].module] if pattern in named else _matches(pattern, modules)
            chosen[key].update(matches)
            # Excluding the head or the router asks for what is so already.
            if not matches and not (key == "exclude_modules" and pattern in (*ALWAYS_FROZEN, *TABLE_NAMES)):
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
        sites[module] = Site(projection, rank, lora_scale(lora.alpha, rank, lora.rslora), owner)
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
        return "The router always stays frozen."
    leaves = list(dict.fromkeys(module.rpartition(".")[2] for module in modules))
    names = [*leaves, "all-linear", "lm_head", "embed_tokens"]
    names += [*(alias for alias, meant in ALIASES.items() if set(meant) & set(leaves))]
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
