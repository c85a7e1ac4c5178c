"""A function for each training command."""

import json
import logging
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lorafit.api.objects import store_functions, store_rows
from lorafit.cli.arguments import recipes_and_overrides
from lorafit.cli.console import show_log_records
from lorafit.cli.train import Options, run_training
from lorafit.config.keywords import as_settings
from lorafit.errors import InputError
from lorafit.launch.signals import Interrupted
from lorafit.runs.folder import RunFolder

type Place = str | PathLike[str]


@dataclass(frozen=True)
class RunResult:
    """A finished run."""

    output: Path  # the run folder
    adapter: Path  # the folder that PEFT and vLLM load
    metrics: list[dict[str, float]] = field(repr=False)  # for each step, those before a resume too


def sft(
    recipe: Place | None = None,
    *,
    model: Place | Mapping[str, Any] | None = None,
    data: Any = None,
    output: Place | None = None,
    **settings: Any,
) -> RunResult:
    """Train an adapter on examples, as `lorafit sft` does.

    `recipe` is a YAML file or the name of a shipped recipe. The keywords are a recipe's sections, as dicts, and the
    command's flags, such as `nproc` and `resume`. `model` and `data` may be just a path, and rows may be given as a
    list of dicts or a `datasets.Dataset`.

    Raises InputError for wrong input and RunError for a run that failed. Ctrl-C saves, then raises KeyboardInterrupt.
    """
    return _train("sft", recipe, model, data, output, settings)


def dpo(
    recipe: Place | None = None,
    *,
    model: Place | Mapping[str, Any] | None = None,
    data: Any = None,
    output: Place | None = None,
    **settings: Any,
) -> RunResult:
    """Train an adapter on pairs of preferences, as `lorafit dpo` does.

    The arguments are those of `sft`. A row has `prompt`, `chosen` and `rejected`.
    """
    return _train("dpo", recipe, model, data, output, settings)


def grpo(
    recipe: Place | None = None,
    *,
    model: Place | Mapping[str, Any] | None = None,
    data: Any = None,
    output: Place | None = None,
    **settings: Any,
) -> RunResult:
    """Train an adapter on rewards, as `lorafit grpo` does.

    The arguments are those of `sft`. A reward may be a function, as in `grpo={"reward": score}`.
    """
    return _train("grpo", recipe, model, data, output, settings)


def _train(task: str, recipe: Place | None, model: Any, data: Any, output: Any, settings: dict[str, Any]) -> RunResult:
    options = _take_options(settings)
    recipes, overrides = recipes_and_overrides([] if recipe is None else [fspath(recipe)])
    sections = {name: store_functions(section, name) for name, section in settings.items()}
    flags = as_settings({"model": model, "data": store_rows(data), "output": output, **sections})
    if flags.pop("task", task) != task:
        raise InputError(f"task: lorafit.{task}() runs {task}; remove the keyword, or call the other task's function")
    if not logging.getLogger("lorafit").hasHandlers():  # a program that has set up logging gets the records there
        show_log_records()
    try:
        plan = run_training(task, next(iter(recipes), None), overrides, flags, options)
    except Interrupted as stop:
        if stop.exit_status == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(stop.exit_status) from None
    folder = RunFolder(plan.config.output_dir)
    lines = [] if options.dry_run else folder.metrics.read_bytes().splitlines()
    return RunResult(folder.path, folder.adapter, list(map(json.loads, lines)))


def _take_options(settings: dict[str, Any]) -> Options:
    given = {flag.name: settings.pop(flag.name) for flag in fields(Options) if flag.name in settings}
    try:
        return TypeAdapter(Options).validate_python(given)
    except ValidationError as error:
        raise InputError(*(f"{e['loc'][0]}: {e['msg']}, not {e['input']!r}" for e in error.errors())) from None
