"""What a run or a sweep shows as it goes: a progress bar on a terminal, plain lines elsewhere."""

import shlex
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from rich.cells import cell_len
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from lorafit.api.sweep import Ranking
from lorafit.cli.console import console, printable
from lorafit.config.grid import as_text
from lorafit.config.schema import Config
from lorafit.runs.events import Event, Finished, Started, Stepped, Stopped
from lorafit.runs.score import METRIC_OF_TASK, METRICS
from lorafit.runs.serve import serve_command, why_only_merged

SHOWN = {
    "loss": "loss {:z.4f}",
    "reward": "reward {:.3f}",
    "teacher_kl": "teacher_kl {:.4f}",
    "accuracy": "accuracy {:.2f}",
    "tokens_per_s": "{:,.0f} tokens/s",
}


class Display:
    def __init__(self, config: Config, is_sweep: bool, is_own_method: bool) -> None:
        self.config, self._is_sweep, self._is_own_method = config, is_sweep, is_own_method
        self.has_saved = False  # whether it has stopped with a checkpoint
        self._steps = 0
        self._first: tuple[int, float] | None = None  # the first step includes warming up, so timing starts after it
        self._bar: Progress | None = None

    def show(self, event: Event) -> None:
        match event:
            case Started(step, steps):
                self._start(step, steps)
            case Stepped(metrics):
                self._step(metrics)
            case Stopped(checkpoint):
                self.close()
                self.has_saved = True
                console.print(printable(f"Stopped, and saved {checkpoint}. The same command with --resume continues."))
                if not (self._is_sweep or self._is_own_method):
                    command = shlex.join(["lorafit", self.config.task, self.config.output_dir])
                    console.print(printable(f"So does: {command} --resume"))
            case Finished():
                self.close()
                if not self._is_sweep:  # only a sweep's best point gets a closing message
                    console.print(printable(closing_message(self.config, event)))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _start(self, step: int, steps: int) -> None:
        self.close()
        self._steps, self._first = steps, None
        if console.is_interactive:
            columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=console)
            self._bar.add_task("", total=steps, completed=step)
            self._bar.start()

    def _step(self, metrics: dict[str, float]) -> None:
        step = int(metrics["step"])
        parts = [form.format(metrics[name]) for name, form in SHOWN.items() if name in metrics]
        self._first = self._first or (step, time.monotonic())
        if self._first[0] < step < self._steps:
            pace = (time.monotonic() - self._first[1]) / (step - self._first[0])
            parts.append(f"{timedelta(seconds=round(pace * (self._steps - step)))} left")
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step, description="  ".join(parts))
        else:
            console.print("  ".join([f"step {step}/{self._steps}", *parts]))
        for name in (score.name for score in METRICS):
            if name in metrics:
                console.print(f"{name} {metrics[name]:.4f} at step {step}")


def closing_message(config: Config, finished: Finished) -> str:
    adapter, model = finished.adapter, config.model
    if reason := why_only_merged(finished.dora, finished.rank):
        merged = str(adapter.with_name("merged"))
        how = f"{reason}, so merge it and serve the result:"
        commands = [["lorafit", "export-adapter", str(adapter.parent), "--merge", "--output", merged]]
        commands.append(["vllm", "serve", merged])
    else:
        name = adapter.parent.name
        how = f"To serve it as the model `{name}`:"
        commands = []
        if not finished.for_vllm:
            how = f"vLLM reads this model's experts in another layout than PEFT does. {how}"
            adapter = adapter.with_name("adapter-vllm")
            commands = [["lorafit", "export-adapter", str(adapter.parent), "--for", "vllm", "--output", str(adapter)]]
        commands.append(serve_command(model, name, adapter, finished.rank, finished.adapter))
    talk = ["To talk to it:", _typed(["lorafit", "chat", str(finished.adapter.parent)])]
    lines = [f"The adapter is in {finished.adapter}", *_about_the_scores(finished), *talk, how, *map(_typed, commands)]
    return "\n".join(lines)


def _about_the_scores(finished: Finished) -> list[str]:
    result, best = finished.result, finished.best
    lines = [result.verdict] if result.verdict else []
    if not best:
        return lines
    named = f"The best checkpoint is {best.checkpoint}, with {best.metric} {best.value:.4f}."
    if best.step == result.step:
        earlier = f", not the last, {result.last_step}" * (result.step != result.last_step)
        return [*lines, f"{named} The adapter holds that step{earlier}."]
    run = finished.adapter.parent
    command = ["lorafit", "export-adapter", str(run), "--best", "--output", str(run / "adapter-best")]
    return [
        *lines,
        f"{named} The adapter holds the last step, within noise of it. To export the best:",
        _typed(command),
    ]


def _typed(command: list[str]) -> str:
    return f"  {shlex.join(command)}"


def show_points(ranking: Ranking, steps: Sequence[int] | None = None) -> None:
    console.print(printable(f"\nThe plan is for the largest point. Each gets a folder in {ranking.folder.path}:"))
    rows = [[each.name, *map(_setting, each.settings.values())] for each in ranking.current.values()]
    if steps is None:
        _show_table(["point", *ranking.keys], rows)
    else:
        _show_table(["point", *ranking.keys, "steps"], ([*row, f"{n:,}"] for row, n in zip(rows, steps, strict=True)))


def show_ranking(ranking: Ranking) -> None:
    outcomes, best = ranking.outcomes, ranking.best
    own, metric = METRIC_OF_TASK[ranking.config.task], ranking.metric.name
    wanted = dict.fromkeys(["step", own.in_training, own.name, metric])
    names = [name for name in wanted if any(name in outcome.metrics for outcome in outcomes)]
    rows = []
    for outcome in outcomes:
        figures = [_figure(name, outcome.metrics.get(name)) for name in names]
        settings = (_setting(outcome.settings.get(key)) for key in ranking.keys)
        rows.append([outcome.name, *settings, *figures, "best" if outcome is best else outcome.status])
    console.print()
    _show_table(["point", *ranking.keys, *names, "status"], rows)
    if ranking.report:
        console.print(printable(f"\nThe report is {ranking.report}"))
    if best:
        so_far = " so far" * any(outcome.status in ("waiting", "unfinished") for outcome in outcomes)
        console.print(f"The best point{so_far} is {best.name}, with {metric} {_figure(metric, best.metrics[metric])}.")
        if ending := ranking.finished(best):
            console.print(printable(closing_message(ranking.config, ending)))
    elif any(outcome.status == "done" for outcome in outcomes):
        console.print("No point is named the best, as none that finished has a held-out score.")


def _setting(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else as_text(value)


def _figure(name: str, value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if name == "step" else f"{value:.4f}"


def _show_table(heading: list[str], rows: Iterable[list[str]]) -> None:
    """These are plain lines, because Rich's tables would cut or fold the names, which are for copying."""
    lines = [list(map(printable, row)) for row in (heading, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        console.print("  ".join(cells).rstrip(), style="bold" if line is lines[0] else None)
