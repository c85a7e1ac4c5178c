"""`lorafit eval`."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from lorafit.cli.console import console, printable, show_warning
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
    """Compare an adapter with its base model on held-out rows: by loss after SFT and DPO, by reward after GRPO."""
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
            comparison = run_evaluation(plan, checkpoint.config.lora)
        except Interrupted as interrupted:
            raise typer.Exit(interrupted.exit_status) from None
    if as_json:
        console.print(json.dumps({"step": checkpoint.step} | comparison.model_dump(exclude_defaults=True)))
    else:
        console.print(_table(comparison))
        is_dpo, start = plan.config.task == "dpo", checkpoint.config.lora.from_adapter
        count = f"{comparison.examples:,} {'pairs' if is_dpo else 'examples'}"
        console.print(f"Step {checkpoint.step}, {count}; ± one standard error.")
        if is_dpo and start:
            console.print(printable(f"The base has the adapter that the run started from, {start}."))


def _table(comparison: "Comparison") -> Table:
    table = Table("", "base", "adapter", "difference", box=box.SIMPLE)
    for row in (comparison, *comparison.more):
        cells = [
            f"{figure.mean:.4f}" + ("" if figure.standard_error is None else f" ± {figure.standard_error:.4f}")
            for figure in (row.base, row.adapter, row.difference)
        ]
        table.add_row(row.metric, *cells)
    return table
