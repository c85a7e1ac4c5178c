"""Converts another tool's settings into one of our recipes."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from lorafit.config.foreign_keys import TOOLS, WORDS, Tool, our_key
from lorafit.config.schema import Config
from lorafit.config.yaml_text import nested
from lorafit.errors import InputError
from lorafit.importers.rules import GRPO_RULES, REWARD_ARGS, SFT_RULES, PartialRecipe
from lorafit.importers.settings import PROGRAM, UNKNOWN
from lorafit.importers.trainers import TRAINERS, ForeignTrainer

NO_COUNTERPART = "it has no direct counterpart"
OFF: tuple[Any, ...] = (None, "", [])
NULL_MEANS_OFF = (
    "grpo.tis_cap:on", "grpo.kl_cap", "recompute.granularity", "recompute.granularity:override", "optimizer.clip",
)  # fmt: skip
NULLABLE = ("grpo.tis_cap", "optimizer.clip")  # our keys that take null, though it is not their default


@dataclass(frozen=True)
class Imported:
    tool: str
    recipe: dict[str, Any]
    left_out: dict[str, str]  # their keys, and why
    notes: list[str]


def convert(settings: dict[str, Any]) -> Imported:
    program = str(settings.get(PROGRAM))
    settings = {key: value for key, value in settings.items() if key != PROGRAM}
    trainer = _trainer(program, settings)
    tool, task = trainer.tool, trainer.task
    backend = _backend(trainer, settings)
    table = {key: ours for key, ours in (tool.keys["any"] | tool.keys[backend]).items() if key not in trainer.unread}
    recipe = _translate(trainer, table, settings)
    # A key that is stated but not carried, such as one of unknown value, still replaces its default.
    stated = {our_key(table, key) for key, value in settings.items() if value not in OFF} | recipe.origins.keys()
    defaults = trainer.defaults["any"] | trainer.defaults.get(backend, {})
    recipe.values |= {key: value for key, value in defaults.items() if key not in stated}
    recipe.notes += [note for key, note in trainer.notes.items() if key not in stated]
    for rule in GRPO_RULES if task == "grpo" else SFT_RULES:
        rule(recipe)
    for section in ("grpo", "rollout") if task == "sft" else ():
        recipe.drop(section, "it has no effect on SFT")
    recipe.values |= {"task": task, "backend": backend}
    problems = _drop_invalid(recipe)
    ours = dict.fromkeys(key.partition(":")[0] for key in defaults)
    unstated = [key for key in ours if not any(each and each.partition(":")[0] == key for each in stated)]
    if kept := [key for key in unstated if key in recipe.values]:
        recipe.notes.append(f"These follow the defaults of {trainer.name}, not lorafit's: {', '.join(kept)}.")
    needed = ["model.path", "data.train", *(["grpo.reward"] if task == "grpo" else [])]
    if missing := [key for key in needed if key not in recipe.values]:
        recipe.notes.append(f"Still to set: {', '.join(missing)}.")
    left_out = {key: recipe.left_out[key] for key in settings if key in recipe.left_out}
    return Imported(tool.name, _nested(recipe.values), left_out, recipe.notes + problems)


def _trainer(program: str, settings: dict[str, Any]) -> ForeignTrainer:
    """Picks the trainer that the script starts, or else the one that the keys point to."""

    def known_keys(tool: Tool) -> int:
        table = tool.all_keys
        return sum(our_key(table, key) is not None for key in settings)

    started = [trainer for trainer in TRAINERS if re.search(trainer.program, program)]
    tool = max(TOOLS, key=lambda tool: (known_keys(tool), any(trainer.tool is tool for trainer in started)))
    if not known_keys(tool):
        raise InputError("found no key of verl, SkyRL or NeMo-RL; give a .yaml file, or a script with a.b=c words")
    keys = [f"{key}." for key in settings]
    keyed = [each for each in TRAINERS if not each.prefixes or any(key.startswith(each.prefixes) for key in keys)]
    return next(trainer for trainer in (*started, *keyed) if trainer.tool is tool)


def _backend(trainer: ForeignTrainer, settings: dict[str, Any]) -> str:
    table = trainer.tool.all_keys
    stated = [(table[key], value) for key, value in settings.items() if key in table]
    for ours, value in reversed(stated):
        if ours == "backend" and str(value) in WORDS["backend"]:
            return WORDS["backend"][value]
    for backend in ("megatron", "fsdp2"):
        if (f"backend:{backend}", True) in stated:
            return backend
    is_off = ("backend:megatron", False) in stated
    return "megatron" if trainer.tool.keys["megatron"].keys() & settings.keys() and not is_off else trainer.backend


def _translate(trainer: ForeignTrainer, table: dict[str, str], settings: dict[str, Any]) -> PartialRecipe:
    recipe = PartialRecipe()
    for key, value in settings.items():
        ours = our_key(table, key)
        if ours is None:
            recipe.left_out[key] = _why_unread(trainer, key)
        elif value in OFF and ours not in NULL_MEANS_OFF and not ours.startswith(REWARD_ARGS):
            continue
        elif reason := _obstacle(ours, key, value):
            recipe.left_out[key] = reason
        else:
            recipe.origins.setdefault(ours, []).append(key)
            if not (recipe.values.get(ours) and value in (None, False, -1)):  # an older spelling left off loses
                recipe.values[ours] = WORDS[ours][value] if ours in WORDS and value not in OFF else value
    return recipe


def _why_unread(trainer: ForeignTrainer, key: str) -> str:
    tool = trainer.tool
    if key in trainer.unread:
        return f"{trainer.name} does not read it"
    if key == "defaults":
        return "the config that it builds on was not read; give that file first"
    return f"{tool.name} does not read it with this backend" if our_key(tool.all_keys, key) else NO_COUNTERPART


def _obstacle(ours: str, key: str, value: Any) -> str | None:
    if ours.endswith(":by_hand"):
        return f"ours takes another form; set {ours.partition(':')[0]} by hand if you need it"
    if value == UNKNOWN:
        return f"its value is not known without running something; add {key}=VALUE"
    if ours.startswith("--"):
        return f"it is a flag of the command: {ours} {value}"
    if ours in WORDS and value not in OFF and value not in list(WORDS[ours]):
        return f"lorafit has no {value}"
    return None


def _drop_invalid(recipe: PartialRecipe) -> list[str]:
    """Takes out what our schema refuses, and returns what is wrong with the rest."""
    while True:
        try:
            config = Config.model_validate(_nested({"model.path": "-", "data.train": "-"} | recipe.values))
        except ValidationError as error:
            for details in error.errors():
                key = ".".join(map(str, details["loc"][:2]))
                recipe.drop(key, f"{key} does not take its value: {details['msg'].removeprefix('Value error, ')}")
        else:
            problems, key = list(config.problems()), "grpo.group_size"  # its least value depends on the task
            if not (refusal := next((text for text in problems if text.startswith(f"{key}:")), None)):
                return problems
            recipe.drop(key, f"{key} does not take its value:{refusal.partition(':')[2]}")


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    """Nests the keys in the schema's order, without those that only served to work others out."""
    kept = [key for key, value in values.items() if ":" not in key and (value is not None or key in NULLABLE)]
    order = list(Config.model_fields)
    return nested({key: values[key] for key in sorted(kept, key=lambda key: order.index(key.partition(".")[0]))})
