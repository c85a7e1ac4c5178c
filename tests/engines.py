"""Engines for tests, without a launch for each: in this process, or on ranks that many tests share."""

import os
import threading
from concurrent.futures import Future
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from lorafit.api.eval_setup import open_evaluation
from lorafit.api.evaluate import EvalRequest
from lorafit.api.planning import checked_plan
from lorafit.api.rows import load_rows
from lorafit.api.train import Options, TrainingRequest, prepare
from lorafit.cli.evaluate import as_record
from lorafit.config.load import load_draft
from lorafit.engine.engine import Engine
from lorafit.engine.launch.commands import Refused
from lorafit.engine.launch.launcher import Launcher
from lorafit.engine.launch.nodes import Nodes
from lorafit.engine.rank import Rank
from lorafit.errors import RunError
from lorafit.run import Run
from lorafit.runs.comparison import Comparison
from lorafit.world import World


class ThisProcess:
    """The one rank is the test's own process, so a test can look into it or plant a fault there."""

    nproc = 1

    def __init__(self, world):
        self.rank, self.nodes, self.ended = Rank(world), Nodes(), Future()
        self._one_at_a_time = threading.Lock()  # Merged adapters take turns by commands from a thread of their own.

    def submit(self, method, *arguments):
        future = Future()
        try:
            with self._one_at_a_time:
                future.set_result(getattr(self.rank, method)(*arguments))
        except Refused as refusal:
            future.set_exception(refusal.error)
        except BaseException as error:
            self.ended.set_result(error)
            raise
        return future

    def fail(self, failure):
        self.ended.set_result(RunError(*failure.problems))

    def close(self):
        self.rank.close()


class Lender(Launcher):
    """Lends an Engine ranks that are running already: the `world` fixture's one, or the `two_ranks` fixture."""

    def __init__(self, ranks):
        super().__init__(Path(os.devnull))
        self.ranks = ThisProcess(ranks) if isinstance(ranks, World) else ranks

    def start(self, plan):
        self.plan = plan

    def load(self, commands):
        commands()

    def close(self, error):
        if isinstance(self.ranks, ThisProcess):
            self.ranks.close()


def planned(recipe, output, *overrides, ranks=1):
    return checked_plan(load_draft(Path(recipe), overrides, {"output_dir": str(output)}), ranks)


def plan_for(*arguments, **options):
    return planned(*arguments, **options).plan


def open_engine(ranks, plan):
    return Engine(plan, launcher=Lender(ranks))


def planned_adapter(engine):
    """The adapter that the engine was planned for."""
    return engine.adapter(**engine.plan.settings.lora.model_dump(exclude_unset=True))


def scored_on(ranks, *targets, overrides=(), **options):
    """As `lorafit eval` does. Returns its result, and its JSON."""
    request = EvalRequest(
        list(map(str, targets)), overrides, nproc=1 if isinstance(ranks, World) else ranks.nproc, **options
    )
    with open_evaluation(request) as evaluation:
        result = evaluation.run(lambda _log: Lender(ranks))
        return result, as_record(evaluation, result)


def evaluate_on(ranks, target, *overrides, data=None):
    """One target beside its base."""
    return Comparison.model_validate(scored_on(ranks, target, overrides=overrides, data=data)[1])


def train(engine, config, resume=False, data=None, **hooks):
    with Run(config, engine, data or load_rows(config, engine.renderer), resume=resume, **hooks) as run:
        import_module(f"lorafit.tasks.{config.task}").train(run)
    return Path(config.output_dir)


def train_on(ranks, recipe, output, *overrides, resume=False, method=None, show=None, told_to_stop=lambda: False):
    """The recipe's task, as its command runs it. Unlike the command, it replaces whatever the folder holds."""
    flags = {"output_dir": str(output)}
    task = load_draft(Path(recipe), overrides, flags).config.task
    options = Options(nproc=1 if isinstance(ranks, World) else ranks.nproc, resume=resume, overwrite=not resume)
    sweep = prepare(TrainingRequest(task, Path(recipe), overrides, flags, options))
    with open_engine(ranks, sweep.plan) as engine:
        sweep.train_on(engine, SimpleNamespace(announce=show or (lambda _: None), told_to_stop=told_to_stop), method)
    return Path(output)
