"""The commands that read a trained run: `export-adapter` and `report`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from lorafit.cli.arguments import Best
from lorafit.cli.console import console, printable
from lorafit.errors import InputError
from lorafit.runs.files import is_vacant
from lorafit.runs.ownership import is_report
from lorafit.runs.sweep import runs_in

A_RUN = "A run stands for the step that it delivered, or else for its last checkpoint."
READER = "Whose layout of experts to write, where they differ. The default is peft."
FORMAT = "peft for PEFT and vLLM; gguf for llama.cpp and Ollama."
BASE_GGUF = "A GGUF of the base, to copy beside the adapter with any new tokens and a head of its own."
TRUST = "Sets model.trust_remote_code, which a run's folder cannot."
PAGE = "[default: report.html in the run's folder; for several runs, in this one]"
SOURCE = f"{A_RUN} With --merge or --format gguf, an adapter's folder will do too."


def export_adapter(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help=SOURCE)],
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    best: Best = False,
    merge: Annotated[bool, typer.Option("--merge", help="Write the whole model with the adapter added in.")] = False,
    model: Annotated[str | None, typer.Option(help="Where the base model is now, if it has moved.")] = None,
    reader: Annotated[Literal["peft", "vllm"] | None, typer.Option("--for", help=READER)] = None,
    kind: Annotated[Literal["peft", "gguf"], typer.Option("--format", case_sensitive=False, help=FORMAT)] = "peft",
    base_gguf: Annotated[Path | None, typer.Option(metavar="FILE", help=BASE_GGUF)] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help=TRUST)] = False,
) -> None:
    """Write a checkpoint's adapter for PEFT and vLLM or for llama.cpp, or merged into its base. Needs no GPU."""
    if not is_vacant(output):
        raise InputError(f"--output: {output} is not an empty folder. Name a new one.")
    if merge and reader:
        raise InputError("--for: a merged model is the same for every reader. Remove it, or --merge.")
    if kind == "gguf" and merge:
        raise InputError(
            "--format gguf writes an adapter, not a whole model. Remove --merge; or remove --format, and give the "
            "merged model to llama.cpp's convert_hf_to_gguf.py."
        )
    if kind == "gguf" and reader:
        raise InputError("--for: a GGUF adapter has one layout. Remove it, or --format.")
    if base_gguf and kind != "gguf":
        raise InputError("--base-gguf: goes with --format gguf.")
    from lorafit.api.export import export  # imports torch

    form: Any = "merged" if merge else "gguf" if kind == "gguf" else reader or "peft"
    console.print(printable("\n".join(export(source, output, form, best, model, trust_remote_code, base_gguf))))


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs, or of sweeps.")],
    output: Annotated[Path | None, typer.Option(metavar="FILE", help=PAGE)] = None,
) -> None:
    """Write one self-contained HTML page: curves, time by phase, config differences, and rollouts."""
    from lorafit.runs.report import report_page

    if output is None:
        output = (runs[0] if len(runs) == 1 else Path()) / "report.html"
        if output.exists() and not is_report(output):
            raise InputError(f"{output} exists and is not a lorafit report; name the page with --output")
    if output.exists() and output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output: {output} exists and is not a page; name an .html file")
    try:
        page = report_page([run for path in runs for run in runs_in(path)])
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"{error.filename or output}: {error.strerror}") from None
    console.print(printable(f"Wrote {output}"))
