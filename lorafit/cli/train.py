"""`lorafit sft` and `lorafit grpo`."""

import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import NonNegativeInt, PositiveInt

from lorafit.cli.arguments import GpuMemory, GpuName, recipes_and_overrides
from lorafit.cli.console import console
from lorafit.cli.data_flag import gather_data
from lorafit.cli.dry_run import show_dry_run
from lorafit.cli.plan_table import show_plan
from lorafit.config.load import load_draft
from lorafit.errors import InputError
from lorafit.launch.nodes import Nodes, find_nodes
from lorafit.launch.prepare import checked_plan, ranks_here
from lorafit.launch.signals import Interrupted, StopSignals
from lorafit.plan.plan import Plan
from lorafit.runs.folder import RunFolder
from lorafit.runs.loggers import logger_problems

WORDS = "A YAML file or the name of a shipped recipe, then settings such as train.epochs=3."


@dataclass(frozen=True)
class Options:
    """The flags that set no key of the recipe."""

    nproc: PositiveInt | None = None
    nnodes: PositiveInt | None = None
    node_rank: NonNegativeInt | None = None
    rdzv_endpoint: str | None = None
    resume: bool = False
    overwrite: bool = False
    dry_run: bool = False
    gpu: str | None = None
    gpu_memory: float | None = None
    no_memory_check: bool = False


def training_command(task: str) -> Callable[..., None]:
    def train(
        words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] KEY=VALUE", help=WORDS)] = None,
        model: Annotated[str | None, typer.Option(help="Sets model.path.")] = None,
        data: Annotated[
            list[str] | None, typer.Option(help="Sets data.train: a file, folder, glob or hub id, or several.")
        ] = None,
        output: Annotated[str | None, typer.Option(metavar="DIR", help="Sets output_dir.")] = None,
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
        recipes, overrides = recipes_and_overrides(words)
        if len(recipes) > 1:
            raise InputError(f"{recipes[1]}: give one recipe, and write each setting as KEY=VALUE with no spaces")
        flags = {"model.path": model, "data.train": paths, "output_dir": output}
        options = Options(
            nproc, nnodes, node_rank, rdzv_endpoint, resume, overwrite, dry_run, gpu, gpu_memory, no_memory_check
        )
        try:
            run_training(task, next(iter(recipes), None), overrides, flags, options)
        except Interrupted as interrupted:
            raise typer.Exit(interrupted.exit_status) from None

    return train


def run_training(
    task: str, recipe: Path | None, overrides: Sequence[str], flags: Mapping[str, Any], options: Options
) -> Plan:
    """The whole of a training command, which the Python functions share. Raises Interrupted if a signal stopped it."""
    resume, overwrite = options.resume, options.overwrite
    if resume and overwrite:
        raise InputError("--resume continues a run and --overwrite replaces it; give one of them")
    is_elsewhere = options.gpu is not None or options.gpu_memory is not None
    if is_elsewhere and not options.dry_run:
        raise InputError("--gpu and --gpu-memory plan for another machine, so they go with --dry-run")
    if options.dry_run and options.nnodes:  # it meets no other node, so it needs only their number
        nodes = Nodes(options.nnodes, options.node_rank or 0)
    else:
        nodes = find_nodes(options.nnodes, options.node_rank, options.rdzv_endpoint)
    draft = load_draft(recipe, overrides, {"task": task, **flags})
    draft, ranks = ranks_here(draft, options.nproc, nodes.count, is_elsewhere)
    if nodes.rank == 0:
        draft = draft.with_problems(() if is_elsewhere else logger_problems(draft.config))
        draft = draft.with_problems(RunFolder(draft.config.output_dir).problems(draft.config, resume, overwrite))
    check_memory = not options.no_memory_check
    plan = checked_plan(draft, ranks, options.gpu_memory, check_memory, gpu=options.gpu, nodes=nodes.count)
    if options.dry_run:
        show_dry_run(plan)
        return plan
    if nodes.rank == 0:
        show_plan(plan)
    _launch(plan, nodes, resume, overwrite)
    return plan


def _launch(plan: Plan, nodes: Nodes, resume: bool, overwrite: bool) -> None:
    from lorafit.cli.display import Display
    from lorafit.tasks.launcher import train

    display, signals = Display(plan.config), StopSignals()
    try:
        train(plan, nodes, display.show, signals, resume=resume, overwrite=overwrite)
    except Interrupted:
        console.print("Stopped at once, without a new checkpoint.")
        raise
    finally:
        display.close()
    if display.stopped:
        # Without a signal here, it was a rank or another node that was told to stop.
        raise Interrupted(signals.received or signal.SIGTERM)
