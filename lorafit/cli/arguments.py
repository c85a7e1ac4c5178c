"""Arguments that several commands take."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from lorafit.config.shipped import shipped
from lorafit.errors import InputError
from lorafit.plan.gpus import CARD_NAMES
from lorafit.runs.folder import RunFolder
from lorafit.runs.sweep import read_sweep

SETTING = re.compile(r"[^/=]*=|\s*$")

A_RUN = "A run stands for the step that it delivered, or else for its last checkpoint."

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


def open_run_folder(
    task: str, recipe: Path | None, overrides: Sequence[str], flags: Mapping[str, Any], resume: bool
) -> RunFolder | None:
    """The run folder that stands in the recipe's place, if one does."""
    if recipe is None or not os.path.isdir(recipe):  # noqa: PTH112
        return None
    folder = RunFolder(recipe.absolute())
    if read_sweep(folder.path):
        raise InputError(f"{recipe} holds a sweep; to continue it, give the command that started it, with --resume")
    if not folder.config.is_file():
        raise InputError(
            f"{recipe} is a folder with no {folder.config.name}. Name a recipe, or a run that has taken a step; "
            "a model goes after --model, and data after --data."
        )
    if (own := folder.settings().get("task", task)) != task:
        raise InputError(f"{recipe} holds a run of {own}; use `lorafit {own}`")
    if not resume:
        raise InputError(
            f"{recipe} is a run folder. Add --resume to continue it; to start a run with its settings, "
            f"name {recipe / folder.config.name} and a new --output."
        )
    if flags.get("output_dir") or any(word.partition("=")[0].strip() == "output_dir" for word in overrides):
        raise InputError(f"--output: {recipe} is resumed where it is; to continue elsewhere, copy the folder first")
    return folder


def _is_file(word: str) -> bool:
    return os.path.isfile(word)  # noqa: PTH113  (Path.is_file raises on a long value, such as a template)
