"""Migrations: what earlier releases stored, read as today's plain data. No other file knows an old format.

Format 1 and format 2 were written by version 0.1. Each has fixtures in tests/runs. Imports no torch.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

from lorafit.adapters.peft_config import WEIGHTS_FILE
from lorafit.adapters.resolve import select_modules
from lorafit.config.engine import LoraConfig
from lorafit.config.schema import TASKS_OF_SECTION
from lorafit.errors import InputError
from lorafit.models.families import read_shape
from lorafit.models.files import read_config, weight_files
from lorafit.runs.fingerprint import adapter_fingerprint, model_fingerprint, model_settings

type Plain = dict[str, Any]

FORMAT_VERSION = 3

# A stored config spells out every key. So if it lacks one of these, it is older than the key, and ran as this says.
ADDED_KEYS: Plain = {
    "data.truncate": True,
    "data.deduplicate_eval": False,
    "data.allow_omissions": True,
    "data.allow_unused_columns": True,
    "eval.rows": None,
    "grpo.leave_out_failures": True,
}
REMOVED_KEYS: tuple[str, ...] = ()
HELD_OUT_METRIC = {"sft": "eval_loss", "dpo": "eval_loss", "grpo": "eval_reward", "distill": "eval_teacher_kl"}

PLAN_KEYS = {"loader", "layout", "recompute", "micro_batch_tokens"}
TOKENIZER = (
    r"tokenizer(_config)?\.json|(special_tokens_map|added_tokens|tekken)\.json|vocab\.(json|txt)|merges\.txt"
    r"|[\w.]+\.(model|tiktoken)|tokenization_\w+\.py|chat_template\.jinja|additional_chat_templates(/\w+\.jinja)?"
)
WRITTEN = re.compile(
    r"config\.yaml|plan\.json|metrics\.jsonl|rollouts/step-\d{6,}\.jsonl"
    r"|tensorboard/events\.out\.tfevents\.[^/]+|wandb/run-id"
    r"|checkpoints/step-\d{6,}(\.damaged)*(/(checkpoint\.json|state-\d{5}\.safetensors))?"
    rf"|adapter(/(adapter_config\.json|adapter_model\.safetensors|README\.md|generation_config\.json|{TOKENIZER}))?"
)


def upgrade_config(stored: Plain) -> Plain:
    """A run's config.yaml, or a checkpoint's config, with today's keys."""
    unused = {section for section, tasks in TASKS_OF_SECTION.items() if stored.get("task") not in tasks}
    if "eval" in stored:  # Version 0.1 had no such section. Its checkpoints hold every task's, with their old defaults.
        unused -= stored.keys()
    config = {name: deepcopy(value) for name, value in stored.items() if name not in unused}
    for key, value in ADDED_KEYS.items():
        section, name = key.split(".")
        if section not in unused:
            config.setdefault(section, {}).setdefault(name, value)
    if config.get("task") == "grpo":  # its held-out answers were sampled as its rollouts were
        config["eval"].setdefault("temperature", config.get("rollout", {}).get("temperature", 1.0))
    for key in REMOVED_KEYS:
        section, name = key.split(".")
        config.get(section, {}).pop(name, None)
    if config.get("lora", {}).get("dora"):
        _exclude_stacked_experts(config["lora"], config["model"])
    return config


def _exclude_stacked_experts(lora: Plain, model: Plain) -> None:
    """Version 0.1 left stacked experts out of a DoRA adapter by itself, where a recipe must now exclude them."""
    try:
        projections = list(read_shape(read_config(model["path"], model.get("revision")), "fsdp2").projections())
    except InputError:  # either the model has moved, or its family is outside the table and stacks no experts
        return
    stated = LoraConfig(**{key: lora[key] for key in ("target_modules", "exclude_modules") if key in lora})
    stacked = {each.module for each in projections if each.stacked}
    if stacked and not lora.get("from_adapter") and stacked & select_modules(stated, projections):
        lora["exclude_modules"] = [*stated.patterns["exclude_modules"], "experts"]


def upgrade_manifest(stored: Plain) -> Plain:
    """Give a checkpoint.json today's fields. `format_version` stays, as it says how the fingerprints were made."""
    config = stored["config"]  # it has no task if `Adapter.save` wrote it in format 3 or later
    manifest = stored | {"config": upgrade_config(config) if "task" in config else config}
    if stored["format_version"] < 2:
        manifest["progress"] = _samples_as_turns(stored["progress"])
    if stored["format_version"] < 3:
        manifest["evaluation"] = _evaluation(stored)
        manifest["progress"] = _samples_as_episodes(manifest["progress"])
    return manifest


def upgrade_sweep(stored: Plain) -> Plain:
    """Give a sweep.json today's fields."""
    if stored["format_version"] != 1:
        return stored
    fixed = {"data": {"max_length": 2048}, "train": {"batch_size": 32, "epochs": 1, "eval_every": None}}
    return stored | {"format_version": 2, "defaults": upgrade_config(fixed)}


def _samples_as_turns(progress: Plain) -> Plain:
    """In format 1 a GRPO sample is one completion, and its group has the prompt's tokens."""
    progress = deepcopy(progress)
    for batch in progress.get("waiting", []):
        for group in batch["groups"]:
            for sample in group["samples"]:
                sample["turns"] = [{"read": group["prompt_tokens"], "completion": sample.pop("completion")}]
    return progress


def _samples_as_episodes(progress: Plain) -> Plain:
    """Format 2 nested a sample's score and counts, and kept a batch's old log-probs in one list."""
    progress = deepcopy(progress)
    for batch in progress.get("waiting", []):
        old = batch.pop("old", None)
        remaining = iter(old or ())
        for group in batch["groups"]:
            group["episodes"] = [_episode(sample, remaining if old else None) for sample in group.pop("samples")]
    return progress


def _episode(sample: Plain, old: Iterator[float] | None) -> Plain:
    turns, score, messages = sample["turns"], sample["score"], sample.get("messages", [])
    length = sum(len(turn["completion"]["tokens"]) for turn in turns)
    # Each turn wrote one message of the assistant's. Any earlier ones belong to the prompt.
    written = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    first_reply = written[-len(turns)] if turns and written else len(messages)
    return {
        "asked": messages[:first_reply],
        "replies": messages[first_reply:],
        "turns": turns,
        "text": sample["text"],
        "is_out_of_room": sample.get("is_out_of_room", False),
        **{name: count for name, count in sample.get("counts", {}).items() if name != "turns"},
        "reward": score["reward"],
        "reward_parts": score["parts"],
        "failure": score["failure"],
        "old_logprobs": old and list(islice(old, length)),
        "teacher_logprobs": sample.get("teacher"),
    }


def _evaluation(stored: Plain) -> Plain | None:
    """Formats 1 and 2 kept a `score` in which lower is better, and format 2 the other metrics beside it."""
    if stored["score"] is None:
        return None
    metric = HELD_OUT_METRIC[stored["config"]["task"]]
    value = -stored["score"] if metric == "eval_reward" else stored["score"]
    return {"metric": metric, "metrics": stored.get("evaluation") or {metric: value}}


def is_same_model(version: int, fingerprint: str, original: Path, folder: Path) -> bool:
    """Whether `folder` holds the model of a checkpoint, which was trained on it at `original`."""
    if version > 1:
        return model_fingerprint(folder) == fingerprint
    # Format 1's fingerprint can miss a merge, so the original has the last word while it is where it was.
    is_there = (files := weight_files(original)) and all(map(Path.is_file, [*files, original / "config.json"]))
    if is_there and _format_1_fingerprint(original) == fingerprint:
        return model_fingerprint(folder) == model_fingerprint(original)
    return _format_1_fingerprint(folder) == fingerprint


def is_same_adapter(version: int, fingerprint: str, folder: Path) -> bool:
    """Format 2 knew an adapter by its file's bytes, and later ones know it by its tensors."""
    if version > 2:
        return adapter_fingerprint(folder) == fingerprint
    if not (folder / WEIGHTS_FILE).is_file():
        return False
    with (folder / WEIGHTS_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == fingerprint


def _format_1_fingerprint(folder: Path) -> str:
    """Hash config.json and 16 places in each file of weights."""
    digest = hashlib.sha256(model_settings(folder))
    for path in weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(16):
                digest.update(os.pread(file.fileno(), 1 << 16, size * sample // 16))
    return digest.hexdigest()


def unrecorded_run(folder: Path) -> tuple[list[Path], list[Path]]:
    """Find the paths and trees of a format-1 run, which kept no list of them. Its plan.json shows that it is a run."""
    if not _is_plan(folder / "plan.json"):
        return [], []
    patterns = ("*", "checkpoints/*", "checkpoints/*/*", "adapter/**/*", "rollouts/*", "tensorboard/*", "wandb/*")
    found = (path for pattern in patterns for path in folder.glob(pattern))
    paths = [path for path in found if WRITTEN.fullmatch(str(path.relative_to(folder))) and not path.is_symlink()]
    if (id_file := folder / "wandb/run-id") not in paths:
        return paths, []
    return paths, [path for path in folder.glob("wandb/*run-*") if path.name.endswith(f"-{id_file.read_text()}")]


def _is_plan(path: Path) -> bool:
    try:
        plan = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(plan, dict) and plan.keys() >= PLAN_KEYS
