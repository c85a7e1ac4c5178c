"""`lorafit export-adapter`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from lorafit.cli.arguments import A_RUN, Best
from lorafit.cli.console import console, printable, show_warning
from lorafit.errors import InputError
from lorafit.models.files import read_config
from lorafit.runs.files import is_vacant

if TYPE_CHECKING:
    from lorafit.adapters.export_layout import Reader
    from lorafit.runs.trained import Trained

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
    from lorafit.runs.export_merged import export_merged
    from lorafit.runs.trained import adapter_folder, if_base_is_wrong, open_trained

    folder = adapter_folder(source, best)
    if folder and not (merge or file_format == "gguf"):
        raise InputError(f"{folder} is an adapter already. Add --merge or --format gguf, or name a checkpoint.")
    with if_base_is_wrong("Name the base in --model, as it was before any merge."):
        overrides = [f"model.path={json.dumps(model, ensure_ascii=False)}"] if model else []
        trained = open_trained(source, overrides + ["model.trust_remote_code=true"] * trust_remote_code, best)
        origin = f"step {trained.checkpoint.step}" if trained.checkpoint and not folder else folder
        if merge:
            export_merged(trained, output.resolve())
            advice = []
        else:
            advice = _write_gguf(trained, output) if file_format == "gguf" else _write_peft(trained, output, reader)
    if model and not trained.checkpoint:
        show_warning(f"--model: only its shapes were checked, as {folder} does not record its base's weights.")
    wrote = f"Wrote the {'merged model' if merge else 'adapter'} of {origin} to {output}"
    console.print(printable("\n".join([wrote, *advice])))


def _write_gguf(trained: "Trained", output: Path) -> list[str]:
    """Returns what to do next."""
    from lorafit.runs.export_gguf import BASE_GGUF, export_gguf, gguf_commands

    export_gguf(trained, output.resolve())
    serve, *for_ollama = (f"  {shlex.join(command)}" for command in gguf_commands(output, trained.prompting))
    first = f"Put a GGUF of {trained.model.path} there as {BASE_GGUF}. Then, to serve it with llama.cpp:"
    return [first, serve, "Or to merge the two, and add the result to Ollama:", *for_ollama]


def _write_peft(trained: "Trained", output: Path, reader: "Reader | None") -> list[str]:
    """Returns what to do next."""
    from lorafit.adapters.export_layout import one_file_serves_both
    from lorafit.runs import export
    from lorafit.runs.card import ONE_READER

    assert trained.checkpoint is not None
    model, spec, manifest, reader = trained.model, trained.spec, trained.checkpoint.manifest, reader or "peft"
    config = trained.checkpoint.config.model_copy(update={"model": model})
    export.export_adapter(output.resolve(), config, spec, trained.tensors.items(), trained.prompting, reader, manifest)
    if not one_file_serves_both(spec, read_config(model.path, model.revision)):
        show_warning(ONE_READER[reader])
    return ["PEFT loads it, but vLLM does not load DoRA: export with --merge to serve it."] * spec.dora
