"""A function for each training command."""

import logging
import signal
from collections.abc import Mapping
from dataclasses import fields
from os import PathLike, fspath
from typing import Any, overload

from pydantic import TypeAdapter, ValidationError

from lorafit.api.objects import store_functions, store_rows
from lorafit.api.results import RunResult, SweepResult, run_result, sweep_result
from lorafit.api.sweep import Grid, axes_of
from lorafit.cli.arguments import recipes_and_overrides
from lorafit.cli.console import show_log_records
from lorafit.cli.sweep import failures
from lorafit.cli.train import Options, run_sweep, run_training
from lorafit.config.keywords import as_settings
from lorafit.engine.launch.signals import Interrupted
from lorafit.errors import InputError, RunError

type Place = str | PathLike[str]


@overload
def sft(recipe: Place | None = None, *, sweep: None = None, **settings: Any) -> RunResult: ...
@overload
def sft(recipe: Place | None = None, *, sweep: Grid, **settings: Any) -> SweepResult: ...
def sft(
    recipe: Place | None = None,
    *,
    model: Place | Mapping[str, Any] | None = None,
    data: Any = None,
    output: Place | None = None,
    sweep: Grid | None = None,
    **settings: Any,
) -> RunResult | SweepResult:
    """Train an adapter on examples, as `lorafit sft` does.

    `recipe` is a YAML file or the name of a shipped recipe. The keywords are a recipe's sections, as dicts, and the
    command's flags, such as `nproc` and `resume`. `model` and `data` may be just a path, and rows may be given as a
    list of dicts or a `datasets.Dataset`. With `sweep`, as in `{"optimizer.lr": [1e-4, 3e-4]}`, it trains each
    combination of the values on one load of the model.

    Raises InputError for wrong input and RunError for a run that failed. Ctrl-C saves, then raises KeyboardInterrupt.
    """
    return _train("sft", recipe, model, data, output, sweep, settings)


@overload
def dpo(recipe: Place | None = None, *, sweep: None = None, **settings: Any) -> RunResult: ...
@overload
def dpo(recipe: Place | None = None, *, sweep: Grid, **settings: Any) -> SweepResult: ...
def dpo(
    recipe: Place | None = None,
    *,
    model: Place | Mapping[str, Any] | None = None,
    data: Any = None,
    output: Place | None = None,
    sweep: Grid | None = None,
    **settings: Any,
) -> RunResult | SweepResult:
    """Train an adapter on pairs of preferences, as `lorafit dpo` does.

    The arguments are those of `sft`. A row has `prompt`, `chosen` and `rejected`.
    """
    return _train("dpo", recipe, model, data, output, sweep, settings)


@overload
def grpo(recipe: Place | None = None, *, sweep: None = None, **settings: Any) -> RunResult: ...
@overload
def grpo(recipe: Place | None = None, *, sweep: Grid, **settings: Any) -> SweepResult: ...
def grpo(
    recipe: Place | None = None,
    *,
    model: Place | Mapping[str, Any] | None = None,
    data: Any = None,
    output: Place | None = None,
    sweep: Grid | None = None,
    **settings: Any,
) -> RunResult | SweepResult:
    """Train an adapter on rewards, as `lorafit grpo` does.

    The arguments are those of `sft`. A reward may be a function, as in `grpo={"reward": score}`.
    """
    return _train("grpo", recipe, model, data, output, sweep, settings)


@overload
def distill(recipe: Place | None = None, *, sweep: None = None, **settings: Any) -> RunResult: ...
@overload
def distill(recipe: Place | None = None, *, sweep: Grid, **settings: Any) -> SweepResult: ...
def distill(
    recipe: Place | None = None,
    *,
    model: Place | Mapping[str, Any] | None = None,
    data: Any = None,
    output: Place | None = None,
    sweep: Grid | None = None,
    **settings: Any,
) -> RunResult | SweepResult:
    """Train an adapter to write as a teacher does, as `lorafit distill` does.

    The arguments are those of `sft`. Name the teacher as in `distill={"teacher": "Qwen/Qwen3-8B"}`.
    """
    return _train("distill", recipe, model, data, output, sweep, settings)


def _train(
    task: str, recipe: Place | None, model: Any, data: Any, output: Any, sweep: Grid | None, settings: dict[str, Any]
) -> RunResult | SweepResult:
    options = _take_options(settings)
    recipes, overrides = recipes_and_overrides([] if recipe is None else [fspath(recipe)])
    sections = {name: store_functions(section, name) for name, section in settings.items()}
    flags = as_settings({"model": model, "data": store_rows(data), "output": output, **sections})
    if flags.pop("task", task) != task:
        raise InputError(f"task: lorafit.{task}() runs {task}; remove the keyword, or call the other task's function")
    if not logging.getLogger("lorafit").hasHandlers():  # a program that has set up logging gets the records there
        show_log_records()
    request = (task, next(iter(recipes), None), overrides, flags, options)
    try:
        if sweep is None:
            return run_result(run_training(*request).config, has_run=not options.dry_run)
        swept = run_sweep(*request, axes_of(sweep))
    except Interrupted as stop:
        if stop.exit_status == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(stop.exit_status) from None
    if all(trial.outcome.error for trial in swept.trials):
        raise RunError(failures(swept))
    return sweep_result(swept)


def _take_options(settings: dict[str, Any]) -> Options:
    given = {flag.name: settings.pop(flag.name) for flag in fields(Options) if flag.name in settings}
    try:
        return TypeAdapter(Options).validate_python(given)
    except ValidationError as error:
        raise InputError(*(f"{e['loc'][0]}: {e['msg']}, not {e['input']!r}" for e in error.errors())) from None
