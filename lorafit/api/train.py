"""From a request to train, by the command line or from Python, to a checked Sweep, and from that to its result."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from lorafit.api.planning import PlannedRecipe, checked_plan, ranks_here
from lorafit.api.rows import RowReader
from lorafit.api.sweep import Ranking, Sweep, Trial
from lorafit.config.grid import Axis, Point, make_grid
from lorafit.config.load import Draft, load_draft
from lorafit.config.schema import Config
from lorafit.engine.launch.nodes import Nodes, find_nodes
from lorafit.errors import InputError
from lorafit.rl.teacher_tokens import check_vocabulary
from lorafit.runs.folder import RunFolder
from lorafit.runs.metrics import logger_problems, read_metrics
from lorafit.runs.score import best_of, ranking_metric
from lorafit.runs.sweep import point_begun_with, read_sweep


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


@dataclass(frozen=True)
class TrainingRequest:
    task: str
    recipe: Path | None = None  # a YAML file, or a run folder to resume
    overrides: Sequence[str] = ()  # KEY=VALUE words
    flags: Mapping[str, Any] = field(default_factory=dict)  # values by dotted key
    options: Options = Options()
    axes: Sequence[Axis] | None = None  # None for a single run


def prepare(request: TrainingRequest) -> Sweep:
    """Check the settings, read the rows and plan each run. A single run is a sweep of one point."""
    options, nodes = request.options, _nodes(request.options)
    is_grid = request.axes is not None
    points = [Point("", {})] if request.axes is None else make_grid(request.axes, request.overrides, request.flags)
    drafts = [_draft(request, point) for point in points]
    if nodes.rank == 0 and not is_grid:  # a sweep's folder is checked below, once its points are known
        drafts = [drafts[0].with_problems(_folder_problems(drafts[0], options))]

    # Plan before reading the rows, so that a wrong setting is refused at once. The rows then settle what follows them.
    reader, trials = RowReader(options.resume, download=not options.dry_run), []
    for point, draft, first in zip(points, drafts, _plan_all(points, drafts, options, nodes), strict=True):
        check_vocabulary(first.plan)
        rows = reader.read(first.config)
        try:
            config, plan = _plan(replace(draft, config=rows.settled(draft.config)), options, nodes)
        except InputError as error:
            named = (choice for choice in rows.choices if choice.key in str(error))
            chosen = (f"{choice.key} is {choice.value}, {choice.reason}." for choice in named)
            raise InputError(*error.problems, *chosen) from None
        config = config.model_copy(update={"output_dir": str(Path(config.output_dir, point.name))})
        trials.append(Trial(point, config, plan, rows))

    sweep = Sweep(trials, nodes, options.resume, options.overwrite)
    if nodes.rank == 0 and (problems := list(sweep.folder.problems(sweep.config, sweep.resume, sweep.overwrite))):
        raise InputError(*problems)
    return sweep


def _nodes(options: Options) -> Nodes:
    """It also refuses flags that do not go together."""
    if options.resume and options.overwrite:
        raise InputError("--resume continues a run and --overwrite replaces it; give one of them")
    if options.is_elsewhere and not options.dry_run:
        raise InputError("--gpu and --gpu-memory plan for another machine, so they go with --dry-run")
    if options.dry_run and options.nnodes:  # it meets no other node, so it needs only their number
        return Nodes(options.nnodes, options.node_rank or 0)
    return find_nodes(options.nnodes, options.node_rank, options.rdzv_endpoint)


def _draft(request: TrainingRequest, point: Point) -> Draft:
    """A resumed run keeps the settings that it began with, except where the request states others."""
    task, recipe = request.task, request.recipe
    overrides, flags = [*request.overrides, *point.overrides], {"task": task, **request.flags}
    if recipe and os.path.isdir(recipe):  # noqa: PTH112  (Path.is_dir raises on a long value)
        folder = _folder_to_resume(request, recipe)
        return load_draft(None, overrides, flags | {"output_dir": str(folder.path)}, folder.settings())
    draft = load_draft(recipe, overrides, flags)
    if not request.options.resume:
        return draft
    config = draft.config
    began = point_begun_with(config, point.name) if point.name else RunFolder(config.output_dir).begun_with(task)
    return load_draft(recipe, overrides, flags, began)


def _folder_to_resume(request: TrainingRequest, path: Path) -> RunFolder:
    """Open the run folder that was given in the recipe's place."""
    folder = RunFolder(path.absolute())
    if request.axes is not None:
        raise InputError(f"--sweep: takes a recipe, not the folder {path}; a sweep's folder goes after --output")
    if read_sweep(folder.path):
        raise InputError(f"{path} holds a sweep; to continue it, give the command that started it, with --resume")
    if not folder.config.is_file():
        raise InputError(
            f"{path} is a folder with no {folder.config.name}. Name a recipe, or a run that has taken a step; "
            "a model goes after --model, and data after --data."
        )
    if (own := folder.settings().get("task", request.task)) != request.task:
        raise InputError(f"{path} holds a run of {own}; use `lorafit {own}`")
    if not request.options.resume:
        raise InputError(
            f"{path} is a run folder. Add --resume to continue it; to start a run with its settings, "
            f"name {path / folder.config.name} and a new --output."
        )
    if request.flags.get("output_dir") or "output_dir" in (w.partition("=")[0].strip() for w in request.overrides):
        raise InputError(f"--output: {path} is resumed where it is; to continue elsewhere, copy the folder first")
    return folder


def _folder_problems(draft: Draft, options: Options) -> Iterator[str]:
    folder = RunFolder(draft.config.output_dir)
    if read_sweep(folder.path):
        yield f"output_dir: {folder.path} holds a sweep; give its --sweep flags, or name another folder with --output"
    else:
        yield from folder.problems(draft.config, options.resume, options.overwrite)


def _plan(draft: Draft, options: Options, nodes: Nodes) -> PlannedRecipe:
    draft, ranks = ranks_here(draft, options.nproc, nodes.count, options.is_elsewhere)
    if nodes.rank == 0 and not options.is_elsewhere:
        draft = draft.with_problems(logger_problems(draft.config))
    check_memory = not options.no_memory_check
    return checked_plan(draft, ranks, options.gpu_memory, check_memory, gpu=options.gpu, nodes=nodes.count)


def _plan_all(points: Sequence[Point], drafts: Sequence[Draft], options: Options, nodes: Nodes) -> list[PlannedRecipe]:
    """Each point is checked as it would be alone, and the problems of all are reported together."""
    plans: list[PlannedRecipe] = []
    problems: list[str] = []
    for draft in drafts:
        try:
            plans.append(_plan(draft, options, nodes))
        except InputError as error:
            problems += error.problems
    if problems := problems or list(_grid_problems(points, plans) if points[0].name else ()):
        raise InputError(*dict.fromkeys(problems))
    return plans


def _grid_problems(points: Sequence[Point], plans: Sequence[PlannedRecipe]) -> Iterator[str]:
    seen: dict[str, Point] = {}
    for point, plan in zip(points, plans, strict=True):
        if (first := seen.setdefault(plan.config.model_dump_json(), point)) is not point:
            yield f"--sweep: a value is given twice, so {' '.join(first.overrides)} would run twice; remove one"
            break
    if os.environ.get("WANDB_RUN_ID") and any("wandb" in plan.config.train.loggers for plan in plans):
        yield "WANDB_RUN_ID: would log every point to one run; unset it, and group them with WANDB_RUN_GROUP"


@dataclass(frozen=True)
class RunResult:
    """A finished run."""

    output: Path  # the run folder
    adapter: Path  # the folder that PEFT and vLLM load
    metrics: list[dict[str, float]] = field(repr=False)  # a dict for each step, including those before a resume
    best_checkpoint: Path | None = field(default=None, kw_only=True)  # by held-out score, if there is one


@dataclass(frozen=True)
class PointResult(RunResult):
    """One run of a sweep. If it has an `error`, it wrote no adapter."""

    name: str
    settings: dict[str, Any]  # its value of each swept key
    error: str | None


@dataclass(frozen=True)
class SweepResult:
    """A sweep of which at least one point finished."""

    output: Path
    points: list[PointResult]  # in the order that they ran
    best: PointResult | None  # by held-out score; None without held-out rows
    report: Path | None  # None after a dry run


def run_result(config: Config, has_run: bool) -> RunResult:
    folder = RunFolder(config.output_dir)
    lines = read_metrics(folder.metrics) if has_run else []
    best = best_of(lines, ranking_metric(config), folder)
    return RunResult(folder.path, folder.adapter, lines, best_checkpoint=best.checkpoint if best else None)


def sweep_result(ranking: Ranking) -> SweepResult:
    points = {}
    for outcome in ranking.outcomes:
        config = ranking.config.model_copy(update={"output_dir": str(ranking.folder.path / outcome.name)})
        run = run_result(config, has_run=bool(outcome.metrics))
        point = PointResult(**vars(run), name=outcome.name, settings=outcome.settings, error=outcome.error)
        points[point.name] = point
    best = points[ranking.best.name] if ranking.best else None
    return SweepResult(ranking.folder.path, list(points.values()), best, ranking.report)
