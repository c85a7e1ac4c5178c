"""`lorafit sft` and `lorafit grpo`."""

from collections.abc import Callable
from typing import Annotated

import typer

from lorafit.cli.arguments import GpuMemory, GpuName, recipes_and_overrides
from lorafit.cli.console import console
from lorafit.cli.dry_run import show_dry_run
from lorafit.cli.plan_table import show_plan
from lorafit.config.load import load_draft
from lorafit.errors import InputError
from lorafit.launch.nodes import Nodes, find_nodes
from lorafit.launch.prepare import checked_plan, ranks_here
from lorafit.plan.plan import Plan
from lorafit.runs.folder import RunFolder
from lorafit.runs.loggers import logger_problems

WORDS = "A YAML file or the name of a shipped recipe, then settings such as train.epochs=3."


def training_command(task: str) -> Callable[..., None]:
    def train(
        words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE] KEY=VALUE", help=WORDS)] = None,
        model: Annotated[str | None, typer.Option(help="Sets model.path.")] = None,
        data: Annotated[str | None, typer.Option(help="Sets data.train.")] = None,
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
        recipes, overrides = recipes_and_overrides(words)
        if len(recipes) > 1:
            raise InputError(f"{recipes[1]}: give one recipe, and write each setting as KEY=VALUE with no spaces")
        if resume and overwrite:
            raise InputError("--resume continues a run and --overwrite replaces it; give one of them")
        is_elsewhere = gpu is not None or gpu_memory is not None
        if is_elsewhere and not dry_run:
            raise InputError("--gpu and --gpu-memory plan for another machine, so they go with --dry-run")
        # A dry run meets no other node, so it needs only their number.
        nodes = Nodes(nnodes, node_rank or 0) if dry_run and nnodes else find_nodes(nnodes, node_rank, rdzv_endpoint)
        flags = {"task": task, "model.path": model, "data.train": data, "output_dir": output}
        draft = load_draft(next(iter(recipes), None), overrides, flags)
        draft, ranks = ranks_here(draft, nproc, nodes.count, is_elsewhere)
        if nodes.rank == 0:
            draft = draft.with_problems(() if is_elsewhere else logger_problems(draft.config))
            draft = draft.with_problems(RunFolder(draft.config.output_dir).problems(draft.config, resume, overwrite))
        plan = checked_plan(draft, ranks, gpu_memory, not no_memory_check, gpu=gpu, nodes=nodes.count)
        if dry_run:
            show_dry_run(plan)
            return
        if nodes.rank == 0:
            show_plan(plan)
        _launch(plan, nodes, resume, overwrite)

    return train


def _launch(plan: Plan, nodes: Nodes, resume: bool, overwrite: bool) -> None:
    from lorafit.cli.display import Display
    from lorafit.launch.launcher import train
    from lorafit.launch.signals import Interrupted, StopSignals

    display, signals = Display(plan.config), StopSignals()
    try:
        train(plan, nodes, display.show, signals, resume=resume, overwrite=overwrite)
    except Interrupted:
        console.print("Stopped at once, without a new checkpoint.")
        raise typer.Exit(signals.exit_status) from None
    finally:
        display.close()
    if display.stopped:
        raise typer.Exit(signals.exit_status)
