"""The commands about recipes: `validate-config`, `recipes` and `import-config`."""

import difflib
import json
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from lorafit.api.planning import PlannedRecipe, checked_plan, ranks_here, recipe_assumptions
from lorafit.cli.arguments import GpuMemory, GpuName, Model, gather_data, recipes_and_overrides
from lorafit.cli.console import console, printable, show_error, show_warning, stderr
from lorafit.cli.plan_table import show_plan
from lorafit.config.load import SHIPPED_FOLDER, Draft, companions, load_draft, shipped, summary
from lorafit.config.yaml_text import dump_yaml
from lorafit.errors import InputError
from lorafit.plan.gpus import stated_gpu
from lorafit.plan.report import forecast, plan_record
from lorafit.plan.rollout import describe_sampler
from lorafit.plan.search import fits
from lorafit.runs.metrics import logger_problems

NPROC = "Ranks on each of --nnodes nodes; without that flag, in the whole job. [default: as for a run here]"


def validate_config(
    words: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE]... [KEY=VALUE]...")] = None,
    model: Model = None,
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
    files, overrides = recipes_and_overrides(words)
    all_valid = True
    for recipe in files if files else [None]:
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


def recipes(
    name: Annotated[str | None, typer.Argument(help="The recipe to copy. Without it, all are listed.")] = None,
    output: Annotated[Path, typer.Option(help="The folder to copy it into.", metavar="DIR")] = Path(),
) -> None:
    """List the recipes that ship with lorafit, or copy one, with the files that it names, to edit."""
    known = shipped()
    if name is None:
        table = Table(box=None, show_header=False, pad_edge=False)
        table.add_column(style="bold", no_wrap=True)
        for stem, recipe in known.items():
            table.add_row(stem, summary(recipe))
        console.print(table, soft_wrap=False)
        console.print("\nCopy one with: lorafit recipes NAME")
        return
    wanted = name.lower().removesuffix(".yaml")
    if wanted not in known:
        guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(wanted, known, n=1))
        raise InputError(f"No shipped recipe is named {name}.{guess} `lorafit recipes` lists them.")
    recipe = known[wanted]
    _copy([Path(recipe.name), *companions(recipe)], output)
    console.print(f"Check it with: lorafit validate-config {printable(shlex.quote(str(output / recipe.name)))}")


def _copy(files: list[Path], output: Path) -> None:
    try:
        for file in files:
            if (output / file).exists() and (output / file).read_bytes() != (SHIPPED_FOLDER / file).read_bytes():
                raise InputError(f"{output / file} exists and differs. Move it, or choose another --output.")
        for file in files:
            if not (output / file).exists():
                (output / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(SHIPPED_FOLDER / file, output / file)
            console.print(printable(str(output / file)))
    except OSError as error:
        raise InputError(f"--output: cannot copy into {output}: {error}") from error


def import_config(
    words: Annotated[list[str], typer.Argument(metavar="FILE... [KEY=VALUE]...")],
    output: Annotated[Path | None, typer.Option(metavar="RECIPE", help="Write here. [default: print it]")] = None,
) -> None:
    """Turn a verl, SkyRL or NeMo-RL config, or a launch script, into a recipe. A script is read and never run."""
    from lorafit.importers.convert import convert
    from lorafit.importers.settings import read_settings

    imported = convert(read_settings(*recipes_and_overrides(words)))
    text = f"# Imported from {imported.tool}.\n{dump_yaml(imported.recipe)}"
    if output:
        _write_new(output, text)
    else:
        console.print(printable(text), end="")
    _show_left_out(imported.left_out)
    for note in imported.notes:
        show_warning(note)
    if output:
        console.print(printable(f"Wrote {output}. Check it with `lorafit validate-config`."))


def _write_new(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"--output: {path}: {error.strerror}; name another file") from None


def _show_left_out(left_out: dict[str, str]) -> None:
    by_reason: dict[str, list[str]] = {}
    for key, reason in left_out.items():
        by_reason.setdefault(reason, []).append(key)
    # The long lists come first, so that the particular reasons stay on the screen.
    for reason, keys in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        stderr.print(printable(f"Not carried over ({reason}):"), style="bold")
        stderr.print(printable("\n".join(f"  {key}" for key in keys)))
