"""The commands that read a trained run: `eval`, `export-adapter` and `report`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich import box
from rich.table import Table

from lorafit.cli.arguments import Best, gather_data
from lorafit.cli.console import console, printable, show_warning
from lorafit.config.schema import Config
from lorafit.errors import InputError
from lorafit.runs.files import is_vacant
from lorafit.runs.ownership import is_report
from lorafit.runs.sweep import runs_in

if TYPE_CHECKING:
    from lorafit.api.chat import Answers
    from lorafit.runs.checkpoint import Checkpoint
    from lorafit.runs.score import Comparison

ANSWERS = 3
PROMPT_CHARACTERS = 400
HOW_MANY = f"After SFT, how many rows to answer with both models. [default: {ANSWERS}, and with --json 0]"
EVAL_ROWS = "Rows to score. [default: those that the run held out]"
A_RUN = "A run stands for the step that it delivered, or else for its last checkpoint."
READER = "Whose layout of experts to write, where they differ. The default is peft."
FORMAT = "peft for PEFT and vLLM; gguf for llama.cpp and Ollama."
TRUST = "Sets model.trust_remote_code, which a run's folder cannot."
PAGE = "[default: report.html in the run's folder; for several runs, in this one]"
SOURCE = f"{A_RUN} With --merge or --format gguf, an adapter's folder will do too."


def evaluate(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help=A_RUN)],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    data: Annotated[list[str] | None, typer.Option(help=EVAL_ROWS)] = None,
    answers: Annotated[int | None, typer.Option(min=0, help=HOW_MANY)] = None,
    best: Best = False,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks. [default: this node's GPUs]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
) -> None:
    """Compare an adapter with its base model on held-out rows: by loss, reward or teacher_kl, as it was trained."""
    from lorafit.api.evaluate import evaluation_plan, run_evaluation, scratch_folder
    from lorafit.runs.checkpoint import find_checkpoint

    if as_json:
        logging.getLogger("lorafit").setLevel(logging.WARNING)  # notices would go to stdout
    paths, overrides = gather_data(data, overrides, "eval")
    checkpoint = find_checkpoint(source, best)
    if answers and checkpoint.config.task != "sft":
        raise InputError("--answers: it is for a run of SFT. `lorafit chat --compare` answers after any run.")
    if answers is None:
        answers = ANSWERS if checkpoint.config.task == "sft" and not as_json else 0
    with scratch_folder() as scratch:
        config, plan = evaluation_plan(checkpoint, scratch, overrides, paths, nproc)
        for warning in plan.warnings:
            show_warning(warning)
        comparison = run_evaluation(config, plan, checkpoint.config.lora)
    if as_json:
        report = {"step": checkpoint.step} | comparison.model_dump(exclude_defaults=True)
        if answers:
            report["answers"] = [asdict(each) for each in _answers(checkpoint, config, answers)]
        console.print(json.dumps(report))
        return
    console.print(_table(comparison))
    is_dpo, start = config.task == "dpo", checkpoint.config.lora.from_adapter
    count = f"{comparison.examples:,} {'pairs' if is_dpo else 'examples'}"
    console.print(f"Step {checkpoint.step}, {count}; ± one standard error.")
    if config.has_reference and start:
        console.print(printable(f"The base has the adapter that the run started from, {start}."))
    for each in _answers(checkpoint, config, answers) if answers else ():
        _show_answers(each)


def _answers(checkpoint: "Checkpoint", config: Config, count: int) -> list["Answers"]:
    """The scores are right without answers, so a model that cannot answer here gives only a warning."""
    from lorafit.api.chat import held_out_answers
    from lorafit.runs.trained import from_checkpoint

    try:
        return held_out_answers(config, from_checkpoint(checkpoint, config.model), count)
    except InputError as error:
        show_warning(f"No answers are shown. {error}")
        return []


def _show_answers(answers: "Answers") -> None:
    texts = asdict(answers)
    if len(answers.prompt) > PROMPT_CHARACTERS:
        texts["prompt"] = f"{answers.prompt[: PROMPT_CHARACTERS // 2]} … {answers.prompt[-PROMPT_CHARACTERS // 2 :]}"
    console.print()
    for label, text in texts.items():
        console.print(f"{label.capitalize() + ':':9}", style="bold", end="")
        console.print(printable(text.strip()).replace("\n", "\n" + " " * 9))


def _table(comparison: "Comparison") -> Table:
    table = Table("", "base", "adapter", "difference", box=box.SIMPLE)
    for row in (comparison, *comparison.more):
        cells = [
            f"{figure.mean:.4f}" + ("" if figure.standard_error is None else f" ± {figure.standard_error:.4f}")
            for figure in (row.base, row.adapter, row.difference)
        ]
        table.add_row(row.metric, *cells)
    return table


def export_adapter(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help=SOURCE)],
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    best: Best = False,
    merge: Annotated[bool, typer.Option("--merge", help="Write the whole model with the adapter added in.")] = False,
    model: Annotated[str | None, typer.Option(help="Where the base model is now, if it has moved.")] = None,
    reader: Annotated[Literal["peft", "vllm"] | None, typer.Option("--for", help=READER)] = None,
    kind: Annotated[Literal["peft", "gguf"], typer.Option("--format", case_sensitive=False, help=FORMAT)] = "peft",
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
    from lorafit.api.export import export  # imports torch

    form: Any = "merged" if merge else "gguf" if kind == "gguf" else reader or "peft"
    console.print(printable("\n".join(export(source, output, form, best, model, trust_remote_code))))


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
