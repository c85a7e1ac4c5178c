"""The training commands, `sft`, `dpo`, `kto`, `grpo` and `distill`, and what they show."""

import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import timedelta
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from lorafit.api.planning import recipe_assumptions
from lorafit.api.sweep import Method, Ranking, Sweep
from lorafit.api.train import Options, TrainingRequest, prepare
from lorafit.cli.arguments import Data, GpuMemory, GpuName, Model, gather_data, one_recipe
from lorafit.cli.console import console, printable, show_table, show_warning
from lorafit.cli.plan_table import show_choices, show_plan
from lorafit.config.grid import Axis, as_text
from lorafit.config.schema import Config
from lorafit.config.yaml_text import dump_yaml
from lorafit.engine.launch.signals import Interrupted
from lorafit.errors import RunError
from lorafit.runs.events import Event, Finished, Started, Stepped, Stopped
from lorafit.runs.score import METRIC_OF_TASK, METRICS, REWARD
from lorafit.runs.serve import serve_command

WORDS = "A YAML file, a shipped recipe's name or a run folder to --resume, then settings such as train.epochs=3."
DRY_RUN = "Read the data, show the plan and the run's length, and stop."
SWEEP = "Train with each of these values in turn, on one load of the model. Repeat it for a grid."

SHOWN_PARTS = 4
SHOWN = {
    "reward": "reward {:.3f}",
    "teacher_kl": "teacher_kl {:.4f}",
    "loss": "loss {:z.4f}",
    "accuracy": "accuracy {:.2f}",
    "tokens_per_s": "{:,.0f} tokens/s",
}


def training_command(task: str, method: Method | None = None) -> Callable[..., None]:
    def command(
        words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] KEY=VALUE", help=WORDS)] = None,
        model: Model = None,
        data: Data = None,
        output: Annotated[str | None, typer.Option(metavar="DIR", help="Sets output_dir.")] = None,
        sweep: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,C", help=SWEEP)] = None,
        nproc: Annotated[int | None, typer.Option(min=1, help="Ranks on each node. [default: its GPUs]")] = None,
        nnodes: Annotated[int | None, typer.Option(min=1, help="Nodes in the job. [default: Slurm's, or 1]")] = None,
        node_rank: Annotated[int | None, typer.Option(min=0, help="This node's number, from 0.")] = None,
        rdzv_endpoint: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where nodes meet node 0.")] = None,
        resume: Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint, if any.")] = False,
        overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output folder's run.")] = False,
        dry_run: Annotated[bool, typer.Option("--dry-run", help=DRY_RUN)] = False,
        gpu: GpuName = None,
        gpu_memory: GpuMemory = None,
        no_memory_check: Annotated[bool, typer.Option("--no-memory-check", help="Run though it may not fit.")] = False,
    ) -> None:
        paths, words = gather_data(data, words)
        axes = [Axis.parse(word) for word in sweep] if sweep else None
        recipe, overrides = one_recipe(words)
        flags = {"model.path": model, "data.train": paths, "output_dir": output}
        options = Options(
            nproc, nnodes, node_rank, rdzv_endpoint, resume, overwrite, dry_run, gpu, gpu_memory, no_memory_check
        )
        ranking = train_and_show(TrainingRequest(task, recipe, overrides, flags, options, axes), method).ranking
        if ranking and ranking.failures:
            raise RunError(ranking.failures)

    return command


def train_and_show(request: TrainingRequest, method: Method | None) -> Sweep:
    """The Python functions share this with the commands. It raises Interrupted if a signal stopped the training."""
    sweep = prepare(request)
    config, plan, ranking, first = sweep.config, sweep.plan, sweep.ranking, sweep.trials[0].rows
    if request.options.dry_run:
        console.print(printable(dump_yaml(config.as_recipe())))
        steps = config.steps_for(len(first.splits.train))
        show_plan(plan, first.workload(config, plan), steps, recipe_assumptions(config, plan))
        show_choices(first.choices)
        for note in dict.fromkeys(note for trial in sweep.trials for note in trial.rows.notes):
            show_warning(note)
        if ranking:
            show_points(ranking, [trial.config.steps_for(len(trial.rows.splits.train)) for trial in sweep.trials])
        return sweep
    if sweep.nodes.rank == 0:
        show_plan(plan)
        show_choices(choice for trial in sweep.trials for choice in trial.rows.choices)
        if ranking:
            show_points(ranking)
    display = Display(config, is_sweep=ranking is not None, is_own_method=method is not None)
    try:
        with closing(display):
            sweep.train(display.show, method)
    except Interrupted:
        if not display.has_saved:
            console.print("Stopped at once, without a new checkpoint.")
        raise
    finally:
        if ranking and any(outcome.status != "waiting" for outcome in ranking.current.values()):
            show_ranking(ranking)
    return sweep


class Display:
    """It shows a run as it goes: by a progress bar on a terminal, and by plain lines elsewhere."""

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
            columns = (
                TextColumn("step"),
                MofNCompleteColumn(),
                BarColumn(),
                TextColumn("{task.description}", markup=False),
            )
            self._bar = Progress(*columns, console=console)
            self._bar.add_task("", total=steps, completed=step)
            self._bar.start()

    def _step(self, metrics: dict[str, float]) -> None:
        step = int(metrics["step"])
        parts = [form.format(metrics[name]) for name, form in SHOWN.items() if name in metrics]
        named = [
            f"{name.partition('/')[2]} {value:.3f}" for name, value in metrics.items() if name.startswith("reward/")
        ]
        if named and "reward" in metrics:
            parts[0] += printable(f" ({', '.join(named[:SHOWN_PARTS])})")
        if metrics.get("staleness"):
            parts.append(f"staleness {metrics['staleness']:.0f}")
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
    if reason := finished.only_merged:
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
        commands.append(serve_command(model, name, adapter, finished.rank, finished.adapter, finished.has_tables))
    talk = ["To talk to it:", _typed(["lorafit", "chat", str(finished.adapter.parent)])]
    lines = [f"The adapter is in {finished.adapter}", *_about_the_scores(finished), *talk, how, *map(_typed, commands)]
    return "\n".join(lines)


def _about_the_scores(finished: Finished) -> list[str]:
    result, best = finished.result, finished.best
    lines = [result.verdict] if result.verdict else []
    if result.verdict and result.metric != REWARD.name:
        lines.append("A loss does not show whether the answers got better. To score those, by this or another reward:")
        lines.append(_typed(["lorafit", "eval", str(finished.adapter.parent), "--reward", "f1"]))
    if not best or (best.step != result.step and best.value == result.score):  # an earlier tie is no better
        return lines
    named = f"The best checkpoint is {best.checkpoint}, with {best.metric} {best.value:.4f}."
    if best.step == result.step:
        earlier = f", not the last, {result.last_step}" * (result.step != result.last_step)
        return [*lines, f"{named} The adapter holds that step{earlier}."]
    run = finished.adapter.parent
    command = ["lorafit", "export-adapter", str(run), "--best", "--output", str(run / "adapter-best")]
    advice = "The adapter holds the last step, within noise of it. To export the best:"
    return [*lines, f"{named} {advice}", _typed(command)]


def _typed(command: list[str]) -> str:
    return f"  {shlex.join(command)}"


def show_points(ranking: Ranking, steps: Sequence[int] | None = None) -> None:
    console.print(printable(f"\nThe plan is for the largest point. Each gets a folder in {ranking.folder.path}:"))
    rows = [[each.name, *map(_setting, each.settings.values())] for each in ranking.current.values()]
    if steps is None:
        show_table(["point", *ranking.keys], rows)
    else:
        show_table(["point", *ranking.keys, "steps"], ([*row, f"{n:,}"] for row, n in zip(rows, steps, strict=True)))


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
    show_table(["point", *ranking.keys, *names, "status"], rows)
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
