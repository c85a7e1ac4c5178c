"""The training commands: `sft`, `dpo`, `kto`, `grpo` and `distill`."""

from collections.abc import Callable
from contextlib import closing
from typing import Annotated

import typer

from lorafit.api.planning import recipe_assumptions
from lorafit.api.sweep import Method, Sweep
from lorafit.api.train import Options, TrainingRequest, prepare
from lorafit.cli.arguments import GpuMemory, GpuName, gather_data, one_recipe
from lorafit.cli.console import console, printable
from lorafit.cli.display import Display, show_points, show_ranking
from lorafit.cli.plan_table import show_choices, show_plan
from lorafit.config.grid import Axis
from lorafit.config.yaml_text import dump_yaml
from lorafit.engine.launch.signals import Interrupted
from lorafit.errors import RunError

WORDS = "A YAML file, a shipped recipe's name or a run folder to --resume, then settings such as train.epochs=3."
SWEEP = "Train with each of these values in turn, on one load of the model. Repeat it for a grid."


def training_command(task: str, method: Method | None = None) -> Callable[..., None]:
    def command(
        words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] KEY=VALUE", help=WORDS)] = None,
        model: Annotated[str | None, typer.Option(help="Sets model.path.")] = None,
        data: Annotated[
            list[str] | None, typer.Option(help="Sets data.train: a file, folder, glob or hub id, or several.")
        ] = None,
        output: Annotated[str | None, typer.Option(metavar="DIR", help="Sets output_dir.")] = None,
        sweep: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B,C", help=SWEEP)] = None,
        nproc: Annotated[int | None, typer.Option(min=1, help="Ranks on each node. [default: its GPUs]")] = None,
        nnodes: Annotated[int | None, typer.Option(min=1, help="Nodes in the job. [default: Slurm's, or 1]")] = None,
        node_rank: Annotated[int | None, typer.Option(min=0, help="This node's number, from 0.")] = None,
        rdzv_endpoint: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where nodes meet node 0.")] = None,
        resume: Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint, if any.")] = False,
        overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output folder's run.")] = False,
        dry_run: Annotated[
            bool, typer.Option("--dry-run", help="Read the data, show the plan and the run's length, and stop.")
        ] = False,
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
