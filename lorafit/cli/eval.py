"""`lorafit eval`."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from lorafit.cli.arguments import A_RUN, Best, gather_data
from lorafit.cli.console import console, printable, show_warning
from lorafit.config.schema import Config
from lorafit.errors import InputError

if TYPE_CHECKING:
    from lorafit.api.answers import Answers
    from lorafit.runs.checkpoint import Checkpoint
    from lorafit.runs.score import Comparison

ANSWERS = 3
PROMPT_CHARACTERS = 400
HOW_MANY = f"After SFT, how many rows to answer with both models. [default: {ANSWERS}, and with --json 0]"


def evaluate(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help=A_RUN)],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="Rows to score. [default: those that the run held out]")
    ] = None,
    answers: Annotated[int | None, typer.Option(min=0, help=HOW_MANY)] = None,
    best: Best = False,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks. [default: this node's GPUs]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
) -> None:
    """Compare an adapter with its base model on held-out rows: by loss, reward or teacher_kl, as it was trained."""
    from lorafit.api.evaluate import evaluation_plan, run_evaluation, scratch_folder
    from lorafit.runs.history import find_checkpoint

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
    from lorafit.api.answers import held_out_answers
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
