"""`lorafit recipes`."""

import difflib
import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from lorafit.cli.console import console, printable
from lorafit.config.shipped import FOLDER, companions, shipped, summary
from lorafit.errors import InputError


def recipes(
    name: Annotated[str | None, typer.Argument(help="The recipe to copy. Without it, all are listed.")] = None,
    output: Annotated[Path, typer.Option(help="The folder to copy it into.", metavar="DIR")] = Path(),
) -> None:
    """List the recipes that ship with lorafit, or copy one, with the files that it names, to edit."""
    if name is None:
        _show_all()
        return
    recipe = _find(name)
    _copy([Path(recipe.name), *companions(recipe)], output)
    console.print(f"Check it with: lorafit validate-config {printable(shlex.quote(str(output / recipe.name)))}")


def _show_all() -> None:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    for name, recipe in shipped().items():
        table.add_row(name, summary(recipe))
    console.print(table, soft_wrap=False)
    console.print("\nCopy one with: lorafit recipes NAME")


def _find(name: str) -> Path:
    known, wanted = shipped(), name.lower().removesuffix(".yaml")
    if wanted not in known:
        guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(wanted, known, n=1))
        raise InputError(f"No shipped recipe is named {name}.{guess} `lorafit recipes` lists them.")
    return known[wanted]


def _copy(files: list[Path], output: Path) -> None:
    try:
        present = [file for file in files if (output / file).exists()]
        if changed := [file for file in present if (output / file).read_bytes() != (FOLDER / file).read_bytes()]:
            raise InputError(f"{output / changed[0]} exists and differs. Move it, or choose another --output.")
        for file in files:
            if file not in present:
                (output / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(FOLDER / file, output / file)
            console.print(printable(str(output / file)))
    except OSError as error:
        raise InputError(f"--output: cannot copy into {output}: {error}") from error
