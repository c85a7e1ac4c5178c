"""`lorafit eval`."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from lorafit.cli.console import console, show_warning
from lorafit.cli.data_flag import gather_data

if TYPE_CHECKING:
    from lorafit.runs.comparison import Comparison


def evaluate(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help="A run stands for its last checkpoint.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="Rows to score. [default: those that the run held out]")
    ] = None,
    nproc: Annotated[int | None, typer.Option(min=1, help="Ranks. [default: this node's GPUs]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
) -> None:
    """Compare an adapter with its base model on held-out rows: by loss after SFT, by reward after GRPO."""
    from lorafit.launch.signals import Interrupted
    from lorafit.runs.history import find_checkpoint
    from lorafit.tasks.evaluate import evaluation_plan, run_evaluation, scratch_folder

    if as_json:
        logging.getLogger("lorafit").setLevel(logging.WARNING)  # notices would go to stdout
    paths, overrides = gather_data(data, overrides)
    checkpoint = find_checkpoint(source)
    with scratch_folder() as scratch:
        plan = evaluation_plan(checkpoint, scratch, overrides, paths, nproc)
        for warning in plan.warnings:
            show_warning(warning)
        try:
            comparison = run_evaluation(plan)
        except Interrupted as interrupted:
            raise typer.Exit(interrupted.exit_status) from None
    if as_json:
        console.print(json.dumps({"step": checkpoint.step} | comparison.model_dump()))
    else:
        console.print(_table(comparison))
        console.print(f"Step {checkpoint.step}, {comparison.examples:,} examples; ± one standard error.")


def _table(comparison: "Comparison") -> Table:
    figures = {"base": comparison.base, "adapter": comparison.adapter, "difference": comparison.difference}
    cells = [
        f"{figure.mean:.4f}" + ("" if figure.standard_error is None else f" ± {figure.standard_error:.4f}")
        for figure in figures.values()
    ]
    table = Table("", *figures, box=box.SIMPLE)
    table.add_row(comparison.metric, *cells)
    return table
