"""A config as others may see it, and how two configs differ."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorafit.config.paths import HUB_ID
from lorafit.config.schema import Config

# Text may hold a key, a private address or a path, so it is shared only under the keys listed here.
SHARED_WORDS = {
    "task", "backend", "model.revision", "model.dtype", "model.loader", "model.quantize", "data.csv_quoting",
    "lora.target_modules", "lora.exclude_modules", "lora.type", "lora.init", "recompute.granularity",
    "recompute.method", "recompute.modules", "optimizer.schedule", "optimizer.betas", "train.loggers", "dpo.loss",
    "grpo.loss", "rollout.engine", "rollout.stop", "distill.teacher_revision", "distill.teacher_quantize",
    "distill.teacher_backend",
}  # fmt: skip
SHARED_NAMES = {
    "model.path", "data.train", "data.eval", "lora.from_adapter", "grpo.reward", "grpo.tools", "grpo.environment",
    "eval.reward", "distill.teacher",
}  # fmt: skip
ENTRY_KEYS = ("path", "name", "config", "split", "weight", "style")  # these keys of a source or a reward may be shared


def shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a report, a model card or a logger may show, by dotted key."""
    shared = {}
    for key, value in flat_settings(settings).items():
        if key in SHARED_NAMES:
            shared[key] = _names(value)
        elif key in SHARED_WORDS or isinstance(value, int | float | None) or value == "auto":
            shared[key] = value
    return shared


def public_name(path: str) -> str:
    """A hub id, or the last part of a local path. A server's address is left out."""
    return "a model on a server" if "://" in path else path if is_on_hub(path) else Path(path).name


def is_on_hub(path: str) -> bool:
    return bool(HUB_ID.fullmatch(path)) and not Path(path).exists()


def changed_keys(old: Config, new: Config) -> dict[str, str]:
    """Each key that differs, with its two values in words where those may be shared."""
    settings = old.model_dump(mode="json"), new.model_dump(mode="json")
    (before, after), (was, now) = map(flat_settings, settings), map(shareable, settings)
    return {
        key: f"was {json.dumps(was[key])} and is now {json.dumps(now[key])}"
        if key in was and key in now and was[key] != now[key]
        else "has changed"
        for key in before | after
        if before.get(key) != after.get(key)
    }


def flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the settings to `section.key`. A key's own value stays whole, even if it is a mapping."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def _names(value: Any) -> Any:
    if isinstance(value, list):
        return [_names(item) for item in value]
    if isinstance(value, dict):
        return {key: _names(value[key]) for key in ENTRY_KEYS if value.get(key) is not None}
    return public_name(value) if isinstance(value, str) else value
