"""`lorafit import-config`."""

from pathlib import Path
from typing import Annotated

import typer

from lorafit.cli.arguments import recipes_and_overrides
from lorafit.cli.console import console, printable, show_warning, stderr
from lorafit.config.yaml_text import dump_yaml
from lorafit.errors import InputError


def import_config(
    words: Annotated[list[str], typer.Argument(metavar="FILE... [KEY=VALUE]...")],
    output: Annotated[Path | None, typer.Option(metavar="RECIPE", help="Write here. [default: print it]")] = None,
) -> None:
    """Turn a verl, SkyRL or NeMo-RL config, or a launch script, into a recipe. A script is read and never run."""
    from lorafit.importers.convert import convert
    from lorafit.importers.settings import read_settings

    imported = convert(read_settings(*recipes_and_overrides(words)))
    text = f"# Imported from {imported.tool}.\n{dump_yaml(imported.recipe)}"
    if output:
        _write_new(output, text)
    else:
        console.print(printable(text), end="")
    _show_left_out(imported.left_out)
    for note in imported.notes:
        show_warning(note)
    if output:
        console.print(printable(f"Wrote {output}. Check it with `lorafit validate-config`."))


def _write_new(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"--output: {path}: {error.strerror}; name another file") from None


def _show_left_out(left_out: dict[str, str]) -> None:
    by_reason: dict[str, list[str]] = {}
    for key, reason in left_out.items():
        by_reason.setdefault(reason, []).append(key)
    # The long lists come first, so that the particular reasons stay on the screen.
    for reason, keys in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        stderr.print(printable(f"Not carried over ({reason}):"), style="bold")
        stderr.print(printable("\n".join(f"  {key}" for key in keys)))
