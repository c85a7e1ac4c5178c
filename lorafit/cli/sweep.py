"""`--sweep`: planning each point, and what a sweep shows."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len

from lorafit.cli.console import console, printable
from lorafit.cli.display import Display, closing_message
from lorafit.config.grid import Point, as_text
from lorafit.errors import InputError
from lorafit.plan.plan import Plan
from lorafit.runs.events import Event, Finished, Started
from lorafit.runs.score import SCORE_OF_TASK
from lorafit.tasks.sweep import Sweep


def plan_points(points: Sequence[Point], planners: Sequence[Callable[[], Plan]]) -> list[Plan]:
    """Each is checked as it would be alone, and the problems of all are reported together."""
    plans: list[Plan] = []
    problems: list[str] = []
    for planner in planners:
        try:
            plans.append(planner())
        except InputError as error:
            problems += error.problems
    if problems := problems or [*_repeats(points, plans), *_shared_log(plans)]:
        raise InputError(*dict.fromkeys(problems))
    return plans


def _repeats(points: Sequence[Point], plans: Sequence[Plan]) -> Iterator[str]:
    seen: dict[str, Point] = {}
    for point, plan in zip(points, plans, strict=True):
        if (first := seen.setdefault(plan.config.model_dump_json(), point)) is not point:
            yield f"--sweep: a value is given twice, so {' '.join(first.overrides)} would run twice; remove one"
            return


def _shared_log(plans: Sequence[Plan]) -> Iterator[str]:
    if os.environ.get("WANDB_RUN_ID") and any("wandb" in plan.config.train.loggers for plan in plans):
        yield "WANDB_RUN_ID: would log every point to one run; unset it, and group them with WANDB_RUN_GROUP"


class SweepDisplay(Display):
    """One point after another. Only the best gets a closing message."""

    def show(self, event: Event) -> None:
        if isinstance(event, Started | Finished):
            self.close()
            self._first = None
        if not isinstance(event, Finished):
            super().show(event)


def show_points(sweep: Sweep, steps: Sequence[int] | None = None) -> None:
    console.print(printable(f"\nThe plan is for the largest point. Each gets a folder in {sweep.folder.path}:"))
    rows = [[trial.outcome.name, *map(_setting, trial.outcome.settings.values())] for trial in sweep.trials]
    if steps is None:
        _show_table(["point", *sweep.keys], rows)
    else:
        _show_table(["point", *sweep.keys, "steps"], ([*row, f"{n:,}"] for row, n in zip(rows, steps, strict=True)))


def show_results(sweep: Sweep) -> None:
    outcomes, best = sweep.outcomes, sweep.best
    own, metric = SCORE_OF_TASK[sweep.plan.config.task], sweep.score.name
    wanted = dict.fromkeys(["step", own.in_training, own.name, metric])
    names = [name for name in wanted if any(name in outcome.metrics for outcome in outcomes)]
    rows = []
    for outcome in outcomes:
        figures = [_figure(name, outcome.metrics.get(name)) for name in names]
        settings = (_setting(outcome.settings.get(key)) for key in sweep.keys)
        rows.append([outcome.name, *settings, *figures, "best" if outcome is best else outcome.status])
    console.print()
    _show_table(["point", *sweep.keys, *names, "status"], rows)
    if sweep.report:
        console.print(printable(f"\nThe report is {sweep.report}"))
    if best:
        so_far = " so far" * any(outcome.status in ("waiting", "unfinished") for outcome in outcomes)
        console.print(f"The best point{so_far} is {best.name}, with {metric} {_figure(metric, best.metrics[metric])}.")
        if ending := sweep.finished(best):
            console.print(printable(closing_message(sweep.plan.config, ending)))
    elif any(outcome.status == "done" for outcome in outcomes):
        console.print("No point is named the best, as none that finished has a held-out score.")


def failures(sweep: Sweep) -> str | None:
    """In words, if any point failed."""
    failed = [f"{trial.outcome.name}: {trial.outcome.error}" for trial in sweep.trials if trial.outcome.error]
    return "\n".join([f"{len(failed)} of {len(sweep.trials)} points failed.", *failed]) if failed else None


def _setting(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else as_text(value)


def _figure(name: str, value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if name == "step" else f"{value:.4f}"


def _show_table(heading: list[str], rows: Iterable[list[str]]) -> None:
    """Plain lines: Rich's tables would cut or fold the names, which are for copying."""
    lines = [list(map(printable, row)) for row in (heading, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        console.print("  ".join(cells).rstrip(), style="bold" if line is lines[0] else None)
