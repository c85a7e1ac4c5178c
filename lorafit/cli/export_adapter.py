"""`lorafit export-adapter`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from lorafit.cli.arguments import A_RUN, Best
from lorafit.cli.console import console, printable
from lorafit.errors import InputError
from lorafit.runs.files import is_vacant

SOURCE = f"{A_RUN} With --merge or --format gguf, an adapter's folder will do too."


def export_adapter(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help=SOURCE)],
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
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Sets model.trust_remote_code, which a run's folder cannot.")
    ] = False,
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
    from lorafit.api.export import export  # imports torch

    form: Any = "merged" if merge else "gguf" if file_format == "gguf" else reader or "peft"
    console.print(printable("\n".join(export(source, output, form, best, model, trust_remote_code))))
