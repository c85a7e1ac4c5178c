"""The training commands: `sft`, `dpo`, `grpo` and `distill`."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import NonNegativeInt, PositiveInt

from lorafit.cli.arguments import GpuMemory, GpuName, open_run_folder, recipes_and_overrides
from lorafit.cli.console import console
from lorafit.cli.data_flag import gather_data
from lorafit.cli.display import Display
from lorafit.cli.dry_run import show_dry_run
from lorafit.cli.plan_table import show_choices, show_plan
from lorafit.cli.sweep import SweepDisplay, failures, plan_points, show_points, show_results
from lorafit.config.grid import Axis, Point, make_grid
from lorafit.config.load import Draft, load_draft
from lorafit.config.schema import Config
from lorafit.engine.launch.nodes import Nodes, find_nodes
from lorafit.engine.launch.prepare import checked_plan, ranks_here
from lorafit.engine.launch.signals import Interrupted, StopSignals
from lorafit.errors import InputError, RunError
from lorafit.plan.plan import Plan
from lorafit.rl.teacher_tokens import check_vocabulary
from lorafit.runs.events import Event
from lorafit.runs.folder import RunFolder
from lorafit.runs.loggers import logger_problems
from lorafit.runs.sweep import point_begun_with, read_sweep
from lorafit.tasks.launcher import train, train_sweep
from lorafit.tasks.rows import RowReader, Rows
from lorafit.tasks.sweep import Sweep

WORDS = "A YAML file, a shipped recipe's name or a run folder to --resume, then settings such as train.epochs=3."
SWEEP = "Train with each of these values in turn, on one load of the model. Repeat it for a grid."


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

    @property
    def is_elsewhere(self) -> bool:
        return self.gpu is not None or self.gpu_memory is not None


def training_command(task: str) -> Callable[..., None]:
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
        axes = [Axis.parse(word) for word in sweep or []]
        recipes, overrides = recipes_and_overrides(words)
        if len(recipes) > 1:
            raise InputError(f"{recipes[1]}: give one recipe, and write each setting as KEY=VALUE with no spaces")
        flags = {"model.path": model, "data.train": paths, "output_dir": output}
        options = Options(
            nproc, nnodes, node_rank, rdzv_endpoint, resume, overwrite, dry_run, gpu, gpu_memory, no_memory_check
        )
        request = (task, next(iter(recipes), None), overrides, flags, options)
        try:
            if not axes:
                run_training(*request)
            elif failed := failures(run_sweep(*request, axes)):
                raise RunError(failed)
        except Interrupted as interrupted:
            raise typer.Exit(interrupted.exit_status) from None

    return command


def run_training(
    task: str, recipe: Path | None, overrides: Sequence[str], flags: Mapping[str, Any], options: Options
) -> Plan:
    """The whole of a training command, which the Python functions share. Raises Interrupted if a signal stopped it."""
    nodes, flags = _nodes(options), {"task": task, **flags}
    if folder := open_run_folder(task, recipe, overrides, flags, options.resume):
        draft = load_draft(None, overrides, flags | {"output_dir": str(folder.path)}, folder.settings())
    else:
        draft = load_draft(recipe, overrides, flags)
        if options.resume:
            draft = load_draft(recipe, overrides, flags, RunFolder(draft.config.output_dir).begun_with(task))
    if nodes.rank == 0:
        draft = draft.with_problems(_folder_problems(draft.config, options))
    plan, rows = _plan_with_rows(
        draft, _plan(draft, options, nodes), RowReader(options.resume, not options.dry_run), options, nodes
    )
    if options.dry_run:
        show_dry_run(plan, rows)
        return plan
    if nodes.rank == 0:
        show_plan(plan)
        show_choices(rows.choices)
    with _watched(Display(plan.config)) as (show, signals):
        train(plan, rows.splits, nodes, show, signals, resume=options.resume, overwrite=options.overwrite)
    return plan


def run_sweep(
    task: str,
    recipe: Path | None,
    overrides: Sequence[str],
    flags: Mapping[str, Any],
    options: Options,
    axes: Sequence[Axis],
) -> Sweep:
    """As `run_training`, for each point of a grid. A point that fails raises nothing: its outcome has the error."""
    if recipe and recipe.is_dir():
        raise InputError(f"--sweep: takes a recipe, not the folder {recipe}; a sweep's folder goes after --output")
    nodes, points = _nodes(options), make_grid(axes, overrides, flags)

    def draft_for(point: Point) -> Draft:
        request = (recipe, [*overrides, *point.overrides], {"task": task, **flags})
        draft = load_draft(*request)
        return load_draft(*request, point_begun_with(draft.config, point.name)) if options.resume else draft

    drafts, reader = [draft_for(point) for point in points], RowReader(options.resume, not options.dry_run)
    first_plans = plan_points(points, [partial(_plan, draft, options, nodes) for draft in drafts])
    plans, rows = zip(
        *(_plan_with_rows(*each, reader, options, nodes) for each in zip(drafts, first_plans, strict=True)), strict=True
    )
    sweep = Sweep(points, plans, [each.splits for each in rows], options.resume, options.overwrite)
    if nodes.rank == 0 and (problems := list(sweep.folder.problems(sweep.plan.config, sweep.resume, sweep.overwrite))):
        raise InputError(*problems)
    if options.dry_run:
        show_dry_run(sweep.plan, rows[0])
        show_points(sweep, [trial.config.steps_for(len(trial.data.train)) for trial in sweep.trials])
        return sweep
    if nodes.rank == 0:
        show_plan(sweep.plan)
        show_choices(choice for each in rows for choice in each.choices)
        show_points(sweep)
    try:
        with _watched(SweepDisplay(sweep.plan.config)) as (show, signals):
            train_sweep(sweep, nodes, show, signals)
    finally:
        if any(trial.outcome.status != "waiting" for trial in sweep.trials):
            show_results(sweep)
    return sweep


def _nodes(options: Options) -> Nodes:
    """Also refuses flags that do not go together."""
    if options.resume and options.overwrite:
        raise InputError("--resume continues a run and --overwrite replaces it; give one of them")
    if options.is_elsewhere and not options.dry_run:
        raise InputError("--gpu and --gpu-memory plan for another machine, so they go with --dry-run")
    if options.dry_run and options.nnodes:  # it meets no other node, so it needs only their number
        return Nodes(options.nnodes, options.node_rank or 0)
    return find_nodes(options.nnodes, options.node_rank, options.rdzv_endpoint)


def _folder_problems(config: Config, options: Options) -> Iterator[str]:
    folder = RunFolder(config.output_dir)
    if read_sweep(folder.path):
        yield f"output_dir: {folder.path} holds a sweep; give its --sweep flags, or name another folder with --output"
    else:
        yield from folder.problems(config, options.resume, options.overwrite)


def _plan(draft: Draft, options: Options, nodes: Nodes) -> Plan:
    draft, ranks = ranks_here(draft, options.nproc, nodes.count, options.is_elsewhere)
    if nodes.rank == 0 and not options.is_elsewhere:
        draft = draft.with_problems(logger_problems(draft.config))
    check_memory = not options.no_memory_check
    return checked_plan(draft, ranks, options.gpu_memory, check_memory, gpu=options.gpu, nodes=nodes.count)


def _plan_with_rows(draft: Draft, plan: Plan, reader: RowReader, options: Options, nodes: Nodes) -> tuple[Plan, Rows]:
    """`plan` was made before the rows were read, so that a wrong setting is refused at once."""
    check_vocabulary(plan)
    rows = reader.read(plan.config)
    try:
        return _plan(replace(draft, config=rows.settled(draft.config)), options, nodes), rows
    except InputError as error:
        chosen = (f"{choice.key} is {choice.value}, {choice.reason}." for choice in rows.choices[:1])
        raise InputError(*error.problems, *chosen) from None


@contextmanager
def _watched(display: Display) -> Iterator[tuple[Callable[[Event], None], StopSignals]]:
    signals = StopSignals()
    try:
        yield display.show, signals
    except Interrupted:
        console.print("Stopped at once, without a new checkpoint.")
        raise
    finally:
        display.close()
    if display.stopped:
        # Without a signal here, it was a rank or another node that was told to stop.
        raise Interrupted(signals.received or signal.SIGTERM)
