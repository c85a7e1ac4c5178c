"""`lorafit export-adapter`."""

import shlex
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
    file_format: Annotated[
        Literal["peft", "gguf"],
        typer.Option("--format", case_sensitive=False, help="peft for PEFT and vLLM; gguf for llama.cpp and Ollama."),
    ] = "peft",
) -> None:
    """Write a checkpoint's adapter for PEFT and vLLM or for llama.cpp, or merged into its base. Needs no GPU."""
    if not is_vacant(output):
        raise InputError(f"--output: {output} is not an empty folder. Name a new one.")
    if merge and reader:
        raise InputError("--for: a merged model is the same for every reader. Remove it, or --merge.")
    if file_format == "gguf" and merge:
        raise InputError(
            "--format gguf writes an adapter, not a whole model. Remove --merge; or remove --format, and give the "
            "merged model to llama.cpp's convert_hf_to_gguf.py."
        )
    if file_format == "gguf" and reader:
        raise InputError("--for: a GGUF adapter has one layout. Remove it, or --format.")
    from lorafit.runs.export_checkpoint import export_checkpoint, find_model
    from lorafit.runs.export_gguf import export_gguf, gguf_commands
    from lorafit.runs.history import find_checkpoint
    from lorafit.runs.modelfile import BASE_GGUF

    checkpoint = find_checkpoint(source, best)
    if file_format == "gguf":
        base = find_model(checkpoint, model)
        export_gguf(checkpoint, base, output.resolve())
        console.print(printable(f"Wrote the adapter of step {checkpoint.step} to {output}"))
        console.print(printable(f"Put a GGUF of {base.path} there as {BASE_GGUF}. Then either of these loads both:"))
        for command in gguf_commands(output, base):
            console.print(printable(f"  {shlex.join(command)}"))
        return
    export_checkpoint(checkpoint, output.resolve(), merge, model, reader or "peft")
    console.print(
        printable(f"Wrote the {'merged model' if merge else 'adapter'} of step {checkpoint.step} to {output}")
    )
    if checkpoint.spec.dora and not merge:
        console.print("PEFT loads it, but vLLM does not load DoRA: export with --merge to serve it.")
