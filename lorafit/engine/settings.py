"""The keywords of `Engine` and `Engine.adapter`, checked as a recipe's are."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lorafit.config.data import NO_DATA
from lorafit.config.keywords import as_settings
from lorafit.config.load import load_config, load_draft
from lorafit.config.rollout import RolloutConfig
from lorafit.config.schema import Config
from lorafit.engine.arguments import check_count
from lorafit.engine.launch.prepare import checked_plan, ranks_here
from lorafit.errors import InputError
from lorafit.plan.plan import Plan

# Of the sections that an engine takes only in part, or not at all, the keys that concern it.
ENGINE_KEYS = {
    "train": ("micro_batch_tokens", "share_prefixes", "compile", "cuda_graphs", "seed"),
    "data": ("packing",),
    "optimizer": ("betas", "eps", "weight_decay"),
}
WHOLE = ("backend", "parallel", "recompute", "megatron", "rollout")
AMPLE_BATCH = 1024  # sequences, so that the plan does not keep micro-batches small for want of data


def engine_plan(
    model: Any,
    nproc: int | None,
    max_length: int,
    max_rank: int,
    check_memory: bool,
    scratch: Path,
    sections: Mapping[str, Any],
) -> Plan:
    """The plan of the largest run that the engine may be asked for, which samples if there is a `rollout` section."""
    given = as_settings({"model": model, **sections})
    if problems := list(_misplaced(sections)):
        raise InputError(*problems)
    largest: dict[str, Any] = {
        "task": "sft",
        "output_dir": str(scratch),
        "data.train": NO_DATA,
        "data.max_length": check_count("max_length", max_length, least=2),
        "lora.rank": check_count("max_rank", max_rank),
        "train.batch_size": AMPLE_BATCH,
    }
    if sections.get("rollout") is not None:
        new_tokens = min(RolloutConfig().max_new_tokens, max_length - 1)
        largest |= {"task": "grpo", "grpo.reward": "exact_match", "rollout.max_new_tokens": new_tokens}
    nproc = None if nproc is None else check_count("nproc", nproc)
    draft, ranks = ranks_here(load_draft(flags=largest | given), nproc, nodes=1)
    return checked_plan(draft, ranks, check_memory=check_memory)


def adapter_config(engine: Config, lora: Mapping[str, Any], optimizer: Any, seed: int | None) -> Config:
    """The engine's config, with this adapter's sections."""
    if problems := list(_misplaced({"optimizer": optimizer})):
        raise InputError(*problems)
    inherited = {f"optimizer.{key}": value for key, value in engine.optimizer}
    inherited |= {"model.path": engine.model.path, "data.train": NO_DATA}
    given = {"lora": lora, "optimizer": optimizer, "train": {"seed": engine.train.seed if seed is None else seed}}
    own = load_config(flags=inherited | as_settings(given))
    train = engine.train.model_copy(update={"seed": own.train.seed})
    return engine.model_copy(update={"lora": own.lora, "optimizer": own.optimizer, "train": train})


def _misplaced(sections: Mapping[str, Any]) -> Iterator[str]:
    for name, section in sections.items():
        if name in ENGINE_KEYS:
            for key in section if isinstance(section, Mapping) else ():
                if key not in ENGINE_KEYS[name]:
                    yield f"{name}.{key}: has no effect on an engine, which takes only {', '.join(ENGINE_KEYS[name])}"
        elif name not in WHOLE:
            hint = "give its keys to engine.adapter()" if name == "lora" else f"use {', '.join([*WHOLE, *ENGINE_KEYS])}"
            yield f"{name}: is no section of an engine; {hint}"
