"""`lorafit export-adapter`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from lorafit.cli.arguments import Best, Source
from lorafit.cli.console import console, printable
from lorafit.errors import InputError
from lorafit.runs.files import is_vacant


def export_adapter(
    source: Source,
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    best: Best = False,
    merge: Annotated[bool, typer.Option("--merge", help="Write the whole model with the adapter added in.")] = False,
    model: Annotated[str | None, typer.Option(help="Where the base model is now, if it has moved.")] = None,
    reader: Annotated[
        Literal["peft", "vllm"] | None,
        typer.Option("--for", help="Whose layout of experts to write, where they differ. The default is peft."),
    ] = None,
) -> None:
    """Write a checkpoint's adapter for PEFT and vLLM, or merged into its base model. Needs no GPU."""
    if not is_vacant(output):
        raise InputError(f"--output: {output} is not an empty folder. Name a new one.")
    if merge and reader:
        raise InputError("--for: a merged model is the same for every reader. Remove it, or --merge.")
    from lorafit.runs.export_checkpoint import export_checkpoint
    from lorafit.runs.history import find_checkpoint

    checkpoint = find_checkpoint(source, best)
    export_checkpoint(checkpoint, output.resolve(), merge, model, reader or "peft")
    console.print(
        printable(f"Wrote the {'merged model' if merge else 'adapter'} of step {checkpoint.step} to {output}")
    )
    if checkpoint.spec.dora and not merge:
        console.print("PEFT loads it, but vLLM does not load DoRA: export with --merge to serve it.")
