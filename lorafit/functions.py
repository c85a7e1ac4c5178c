"""The training commands and `eval` as Python functions. Like the commands, they parse and print."""

import json
import logging
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Protocol, overload

from pydantic import TypeAdapter, ValidationError

from lorafit.api.objects import store_functions, store_rows
from lorafit.api.sweep import Method
from lorafit.api.train import Options, RunResult, SweepResult, TrainingRequest, run_result, sweep_result
from lorafit.cli.arguments import recipes_and_overrides
from lorafit.cli.console import show_log_records
from lorafit.cli.evaluate import evaluate_and_show
from lorafit.cli.train import train_and_show
from lorafit.config.changes import flat_settings
from lorafit.config.grid import MAX_POINTS, Axis, as_text
from lorafit.config.keywords import as_plain, as_settings
from lorafit.config.yaml_text import dotted_items
from lorafit.engine.launch.signals import Interrupted
from lorafit.errors import InputError, RunError
from lorafit.runs.comparison import EvalResult

type Place = str | PathLike[str]
type Grid = Mapping[str, Any]

ARGUMENTS = """`recipe` is a YAML file or the name of a shipped recipe. The keywords are a recipe's sections, as dicts,
and the command's flags, such as `nproc` and `resume`. `model` and `data` may be just a path, and rows may be given as a
list of dicts or a `datasets.Dataset`. With `sweep`, as in `{"optimizer.lr": [1e-4, 3e-4]}`, it trains each combination
of the values on one load of the model. `method` is a training loop of your own, which is called with each `Run`.

Raises InputError for wrong input and RunError for a run that failed. Ctrl-C saves, then raises KeyboardInterrupt."""


class TrainingFunction(Protocol):
    @overload
    def __call__(self, recipe: Place | None = None, *, sweep: None = None, **settings: Any) -> RunResult: ...
    @overload
    def __call__(self, recipe: Place | None = None, *, sweep: Grid, **settings: Any) -> SweepResult: ...


def _function(task: str, summary: str) -> Any:
    def train(
        recipe: Place | None = None,
        *,
        model: Place | Mapping[str, Any] | None = None,
        data: Any = None,
        output: Place | None = None,
        sweep: Grid | None = None,
        method: Method | None = None,
        **settings: Any,
    ) -> RunResult | SweepResult:
        options = _take_options(settings)
        recipes, overrides = recipes_and_overrides([] if recipe is None else [fspath(recipe)])
        sections = {name: store_functions(section, name) for name, section in settings.items()}
        flags = as_settings({"model": model, "data": store_rows(data), "output": output, **sections})
        if flags.pop("task", task) != task:
            raise InputError(f"task: lorafit.{task}() runs {task}; remove the keyword, or call another function")
        if not (method is None or callable(method)):
            raise InputError("method: give a function that takes a lorafit.Run")
        axes = None if sweep is None else _axes(sweep)
        return _train(TrainingRequest(task, next(iter(recipes), None), overrides, flags, options, axes), method)

    train.__name__ = train.__qualname__ = task
    train.__doc__ = f"{summary}, as `lorafit {task}` does.\n\n{ARGUMENTS}"
    return train


sft: TrainingFunction = _function("sft", "Train an adapter on examples")
dpo: TrainingFunction = _function("dpo", "Train an adapter on rows with a `prompt`, a `chosen` and a `rejected` reply")
kto: TrainingFunction = _function("kto", "Train an adapter on examples whose `label` says if the reply is a good one")
grpo: TrainingFunction = _function("grpo", "Train an adapter on rewards, such as `grpo={'reward': function}`")
distill: TrainingFunction = _function("distill", "Train an adapter to write like `distill={'teacher': model}`")


def evaluate(
    *targets: Place | RunResult | SweepResult | Iterable[Place | RunResult | SweepResult],
    data: Any = None,
    reward: Any = None,
    by: str | None = None,
    output: Place | None = None,
    best: bool = False,
    nproc: int | None = None,
    **sections: Mapping[str, Any],
) -> EvalResult:
    """Score adapters beside their base, as `lorafit eval` does.

    A target is a run, a checkpoint, a sweep, an adapter's folder or what a training function returned. `data` is a
    path, rows, or the `data` section. `reward` is a name, a function, or a list of them. The other keywords are a
    recipe's sections, such as `eval={"samples": 8}`.

    Raises InputError for wrong input and RunError for an evaluation that failed.
    """
    from lorafit.api.evaluate import EvalRequest  # imports torch

    named: list[Any] = [each for entry in targets for each in (entry if isinstance(entry, list | tuple) else [entry])]
    paths = [fspath(each.output if isinstance(each, RunResult | SweepResult) else each) for each in named]
    if isinstance(data, Mapping) and "path" not in data:
        sections["data"], data = {key: value for key, value in data.items() if key != "eval"}, data.get("eval")
    settings = flat_settings(as_settings({name: store_functions(each, name) for name, each in sections.items()}))
    overrides = [f"{key}={as_text(value)}" for key, value in settings.items()]
    listed = reward if isinstance(reward, list | tuple) else [] if reward is None else [reward]
    rows, rewards = as_plain(store_rows(data, "data.eval")), as_plain(store_functions(listed, "reward"))
    folder = None if output is None else Path(output).expanduser()
    with _as_in_python():
        return evaluate_and_show(EvalRequest(paths, overrides, rows, rewards, by, folder, best, nproc), answers=0)


@contextmanager
def _as_in_python() -> Iterator[None]:
    """Show the log, and end on a signal as a Python program does."""
    if not logging.getLogger("lorafit").hasHandlers():  # a program that has set up logging gets the records there
        show_log_records()
    try:
        yield
    except Interrupted as stop:
        if stop.exit_status == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(stop.exit_status) from None


def _train(request: TrainingRequest, method: Method | None) -> RunResult | SweepResult:
    with _as_in_python():
        sweep = train_and_show(request, method)
    if sweep.ranking is None:
        return run_result(sweep.config, has_run=not request.options.dry_run)
    if all(outcome.error for outcome in sweep.ranking.current.values()):
        raise RunError(sweep.ranking.failures)
    return sweep_result(sweep.ranking)


def _take_options(settings: dict[str, Any]) -> Options:
    given = {flag.name: settings.pop(flag.name) for flag in fields(Options) if flag.name in settings}
    try:
        return TypeAdapter(Options).validate_python(given)
    except ValidationError as error:
        raise InputError(*(f"{e['loc'][0]}: {e['msg']}, not {e['input']!r}" for e in error.errors())) from None


def _axes(grid: Grid) -> list[Axis]:
    """Keys may be dotted, or nested as in a recipe. A value may be whatever the key's own keyword takes."""
    if not isinstance(grid, Mapping):
        raise InputError("sweep: give a dict of keys and their values, such as {'optimizer.lr': [1e-4, 3e-4]}")
    axes = []
    for key, values in dotted_items("", dict(grid)):
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"{key}: a sweep takes a list of values, not {values!r}")
        store = store_rows if key in ("data.train", "data.eval") else store_functions
        listed = values if isinstance(values, set | frozenset) else list(islice(values, MAX_POINTS + 1))
        try:
            axes.append(Axis(key, json.loads(json.dumps([store(value, key) for value in as_plain(listed)]))))
        except TypeError as error:
            raise InputError(f"{key}: a swept value is not plain data: {error}") from None
    return axes
