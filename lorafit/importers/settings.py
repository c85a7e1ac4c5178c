"""Reads another tool's config as dotted keys, from YAML files, launch scripts and KEY=VALUE words."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import webencodings

from lorafit.config.yaml_text import MAX_BYTES, dotted_items, parse_yaml, read_yaml
from lorafit.errors import InputError
from lorafit.importers.script import SETTING, UNKNOWN, read_script

REFERENCE = re.compile(r"\$\{(?:oc\.select:)?(\.*)([\w.]+)(?:,[^{}]*)?\}")  # OmegaConf's
MAX_LINKS = 10


def read_settings(files: Sequence[Path], words: Sequence[str]) -> dict[str, Any]:
    """Later files and words win. A value that the text does not settle is UNKNOWN."""
    settings: dict[str, Any] = {}
    for file in files:
        is_yaml = file.suffix.lower() in (".yaml", ".yml", ".json")
        settings = _merged(settings, _from_yaml(file) if is_yaml else _from_script(file))
    for word in words:
        if not (setting := SETTING.fullmatch(word)):
            raise InputError(f"{word}: write a setting as KEY=VALUE with no spaces")
        settings = _merged(settings, dict(dotted_items(setting[1], _typed(setting[3]))))
    return {key: _resolved(key, settings) for key in settings}


def _from_yaml(file: Path, children: int = 0) -> dict[str, Any]:
    tree = read_yaml(file)
    if not isinstance(tree, dict):
        raise InputError(f"{file}: holds no `key: value` lines")
    if children > MAX_LINKS:
        raise InputError(f"{file}: its `defaults` lead back to it")
    parents = tree.get("defaults")
    parents = parents if isinstance(parents, list) else [parents]
    settings: dict[str, Any] = {}
    # NeMo-RL's `defaults` name files, which we can read. Hydra's name config groups.
    if all(isinstance(parent, str) and parent.endswith((".yaml", ".yml")) for parent in parents):
        del tree["defaults"]
        for parent in (file.parent / name for name in parents):
            inherited = _from_yaml(parent, children + 1) if parent.is_file() else {"defaults": str(parent)}
            settings = _merged(settings, inherited)
    return _merged(settings, dict(dotted_items("", tree)))


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Later keys come last, so they also win over another spelling. A null or a list replaces the section before it."""
    sections = tuple(f"{key}." for key, value in later.items() if value is None or isinstance(value, list))
    return {key: value for key, value in earlier.items() if key not in later and not key.startswith(sections)} | later


def _from_script(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{file}: a script may be at most {MAX_BYTES >> 20} MiB")
        text, _ = webencodings.decode(content, "utf-8", errors="strict")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file}: cannot be read as text: {error}") from None
    words = read_script(re.sub(r"\r\n?", "\n", text), str(file))
    return {key: value for name, word in words.items() for key, value in dotted_items(name, _typed(word))}


def _typed(text: str) -> Any:
    if UNKNOWN in text:
        return UNKNOWN
    if " " in text and text[0] not in "[{'\"":  # a sentence, in which YAML would find comments and keys
        return text
    try:
        return parse_yaml(text, "the value")
    except InputError:  # Hydra takes bare text that YAML does not
        return text


def _resolved(key: str, settings: dict[str, Any]) -> Any:
    for _ in range(MAX_LINKS):
        value = settings.get(key, UNKNOWN)
        if not (reference := REFERENCE.fullmatch(str(value))):
            return UNKNOWN if "${" in str(value) or value == "???" else None if value == "None" else value
        dots, name = reference.groups()
        key = ".".join([*key.split(".")[: -len(dots)], name]) if dots else name
    return UNKNOWN
