"""Arguments that several commands take."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from lorafit.config.load import shipped
from lorafit.config.paths import DATA_KINDS, DOCUMENT
from lorafit.config.schema import Config
from lorafit.config.yaml_text import MAX_BYTES
from lorafit.data.readers.listing import is_readme, of_one_split
from lorafit.errors import InputError
from lorafit.plan.gpus import CARD_NAMES

log = logging.getLogger(__name__)

SETTING = re.compile(r"[^/=]*=|\s*$")

Model = Annotated[str | None, typer.Option(help="Sets model.path.")]
Data = Annotated[list[str] | None, typer.Option(help="Sets data.train: a file, folder, glob or hub id, or several.")]
Best = Annotated[bool, typer.Option("--best", help="Take the run's checkpoint with the best held-out score.")]
GpuName = Annotated[str | None, typer.Option(metavar="NAME", help=f"Plan for this card: {CARD_NAMES}.")]
GpuMemory = Annotated[float | None, typer.Option(metavar="GIB", help="Plan for GPUs of this size.")]


def recipes_and_overrides(words: list[str] | None) -> tuple[list[Path], list[str]]:
    """A recipe is a file, or else the name of one that ships with lorafit."""
    recipes, overrides = [], []
    for word in words or []:
        if SETTING.match(word) and not _is_file(word):
            overrides.append(word)
        elif word in shipped() and not _is_file(word):
            recipes.append(shipped()[word])
        else:
            recipes.append(Path(word))
    return recipes, overrides


def one_recipe(words: list[str] | None) -> tuple[Path | None, list[str]]:
    recipes, overrides = recipes_and_overrides(words)
    if len(recipes) > 1:
        raise InputError(f"{recipes[1]}: give one recipe, and write each setting as KEY=VALUE with no spaces")
    return next(iter(recipes), None), overrides


def gather_data(
    data: list[str] | None, words: list[str] | None, key: str = "train"
) -> tuple[str | list[str] | None, list[str]]:
    """Join `--data` with the files of a glob that the shell has expanded. The other words are returned too."""
    if not data:
        return None, words or []
    more = [word for word in words or [] if _is_data(word, like=data[0])]
    paths = [*data, *more]
    if more:  # keep the files that the glob would give in quotes
        notes: list[str] = []
        files = list(map(Path, paths))
        if not all(DOCUMENT.fullmatch(file.name) for file in files):
            notes += [f"{file} lies beside rows, so it was not read" for file in files if is_readme(file)]
            files = [file for file in files if not is_readme(file)]
        paths = list(map(str, of_one_split(files, "--data", key, notes)))
        for note in notes:
            log.warning("%s", note)
    return paths[0] if len(paths) == 1 else paths, [word for word in words or [] if word not in more]


def _is_data(word: str, like: str) -> bool:
    path = Path(word)
    if not os.path.exists(word):  # noqa: PTH110  (Path.exists raises on a long value, such as a template)
        return False
    if path.suffix.lower() == ".json" and path.is_file():  # JSON is YAML too
        return not _is_recipe(path) and like.lower().endswith(".json")
    is_data_file = any(kind.fullmatch(path.name) for kind in DATA_KINDS)
    return is_data_file or (path.is_dir() and "/" in word and Path(like).is_dir())


def _is_recipe(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_BYTES else None
    except (OSError, ValueError, RecursionError):  # the data reader will say what is wrong
        return False
    return isinstance(content, dict) and content.keys() <= Config.model_fields.keys()


def _is_file(word: str) -> bool:
    return os.path.isfile(word)  # noqa: PTH113  (Path.is_file raises on a long value, such as a template)
