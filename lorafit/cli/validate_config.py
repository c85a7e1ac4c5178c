"""`lorafit validate-config`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from lorafit.api.planning import PlannedRecipe, checked_plan, ranks_here, recipe_assumptions
from lorafit.cli.arguments import GpuMemory, GpuName, gather_data, recipes_and_overrides
from lorafit.cli.console import console, printable, show_error
from lorafit.cli.plan_table import show_plan
from lorafit.config.load import Draft, load_draft
from lorafit.errors import InputError
from lorafit.plan.gpus import stated_gpu
from lorafit.plan.report import forecast, plan_record
from lorafit.plan.rollout import describe_sampler
from lorafit.plan.search import fits
from lorafit.runs.metrics import logger_problems

NPROC = "Ranks on each of --nnodes nodes; without that flag, in the whole job. [default: as for a run here]"


def validate_config(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE]... [KEY=VALUE]...")] = None,
    model: Annotated[str | None, typer.Option(help="Sets model.path.")] = None,
    data: Annotated[list[str] | None, typer.Option(help="Sets data.train.")] = None,
    nproc: Annotated[int | None, typer.Option(min=1, help=NPROC)] = None,
    nnodes: Annotated[int | None, typer.Option(min=1, help="Nodes in the job.")] = None,
    gpu: GpuName = None,
    gpu_memory: GpuMemory = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON for each recipe.")] = False,
) -> None:
    """Check recipes against the model's config.json and the GPU, and estimate their memory and speed."""
    is_elsewhere = stated_gpu(gpu, gpu_memory) is not None

    def plan_of(draft: Draft) -> PlannedRecipe:
        ranks = nproc
        if nnodes:
            draft, ranks = ranks_here(draft, nproc, nnodes, is_elsewhere)
        if not is_elsewhere:
            draft = draft.with_problems(logger_problems(draft.config))
        return checked_plan(draft, ranks, gpu_memory, gpu=gpu, nodes=nnodes or 1)

    paths, words = gather_data(data, words)
    recipes, overrides = recipes_and_overrides(words)
    all_valid = True
    for recipe in recipes if recipes else [None]:
        planned = None
        problems: tuple[str, ...] = ()
        try:
            planned = plan_of(load_draft(recipe, overrides, {"model.path": model, "data.train": paths}))
        except InputError as error:
            all_valid, problems = False, error.problems
        (_print_json if as_json else _print_text)(recipe, planned, problems)
    if not all_valid:
        raise typer.Exit(2)


def _print_json(recipe: Path | None, planned: PlannedRecipe | None, problems: tuple[str, ...]) -> None:
    config, plan = planned or (None, None)
    speed = forecast(plan) if plan else None
    report: dict[str, Any] = {
        "recipe": recipe and str(recipe),
        "valid": plan is not None,
        "errors": problems,
        "warnings": plan.warnings if plan else [],
        "assumed": list(recipe_assumptions(*planned)) if planned else [],
        "sampler": describe_sampler(plan) if plan and plan.settings.samples else None,
        "config": config and config.as_recipe(),
        "plan": plan and plan_record(plan),
        "estimated_speed": speed and asdict(speed),
    }
    console.print(json.dumps(report))


def _print_text(recipe: Path | None, planned: PlannedRecipe | None, problems: tuple[str, ...]) -> None:
    for problem in problems:
        show_error(problem)
    verdict = f"{len(problems)} problem{'s' * (len(problems) != 1)}"
    if planned:
        show_plan(planned.plan, assumed=recipe_assumptions(*planned))
        console.print("The rows, the tokenizer and the weights were not read; --dry-run reads the first two.")
        verdict = "valid" if fits(planned.plan) else "may not fit; otherwise valid"
    console.print(printable(f"{recipe or 'The config'}: {verdict}"))
