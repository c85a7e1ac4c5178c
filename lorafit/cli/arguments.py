"""Arguments that several commands take."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from lorafit.config.shipped import shipped
from lorafit.plan.gpus import CARD_NAMES

SETTING = re.compile(r"[^/=]*=|\s*$")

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


def _is_file(word: str) -> bool:
    return os.path.isfile(word)  # noqa: PTH113  (Path.is_file raises on a long value, such as a template)
