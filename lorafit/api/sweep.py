"""Training: the points of a grid take turns on one engine, each as an ordinary run. A run is a sweep of one point."""

import importlib
import inspect
import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lorafit.api.rows import Rows
from lorafit.config.changes import flat_settings
from lorafit.config.grid import Point
from lorafit.config.schema import Config
from lorafit.engine.launch.launcher import Launcher
from lorafit.engine.launch.nodes import Nodes
from lorafit.engine.launch.signals import Interrupted
from lorafit.errors import RunError
from lorafit.plan.memory import estimate
from lorafit.plan.plan import Plan
from lorafit.plan.rollout import served_adapter
from lorafit.rl.reward_function import TrainerState
from lorafit.runs.events import Event, Finished, Stepped, Stopped
from lorafit.runs.folder import RunFolder
from lorafit.runs.metrics import as_json, read_metrics
from lorafit.runs.score import ACCURACY, LOSS, REWARD, Metric, ranking_metric
from lorafit.runs.sweep import Outcome, SweepFolder, SweepRecord, read_sweep

if TYPE_CHECKING:
    from lorafit.engine.engine import Engine
    from lorafit.run import Run

log = logging.getLogger(__name__)

type Method = Callable[["Run"], None]


@dataclass
class Trial:
    """One point's run, with the plan that it would have alone."""

    point: Point
    config: Config
    plan: Plan
    rows: Rows
    finished: Finished | None = None

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.output_dir)


class Sweep:
    def __init__(self, trials: Sequence[Trial], nodes: Nodes, resume: bool, overwrite: bool) -> None:
        self.trials, self.nodes, self.resume, self.overwrite = trials, nodes, resume, overwrite
        self.ranking = Ranking(trials, resume, overwrite) if trials[0].point.settings else None
        self.folder = self.ranking.folder if self.ranking else trials[0].folder
        largest = max(trials, key=lambda trial: _demands(trial.plan))
        warnings = tuple(dict.fromkeys(warning for trial in trials for warning in trial.plan.warnings))
        longest = max(trial.config.longest_sequence(trial.rows.splits.train.longest) for trial in trials)
        self.config = largest.config.model_copy(update={"output_dir": str(self.folder.path)})
        plan = replace(largest.plan.changed(usage={"probe_tokens": longest}), warnings=warnings)
        self.plan = _with_most_tables(plan, trials)  # the engine's

    def train(self, show: Callable[[Event], None], method: Method | None = None) -> None:
        """Train by the task's own method, or by the user's. It raises Interrupted if a signal stopped the training.

        A point of a grid that fails raises nothing: its outcome has the error.
        """
        has_stopped = False

        def hear(event: Event) -> None:
            nonlocal has_stopped
            has_stopped |= isinstance(event, Stopped)
            show(event)

        request = flat_settings(self.config.model_dump(mode="json", exclude={"output_dir"})) | {"--resume": self.resume}
        launcher = Launcher(self.folder.logs / f"node-{self.nodes.rank}.log", self.nodes, hear, request)
        if self.nodes.rank:  # the other nodes write only their logs
            with launcher.signals.listening():
                launcher.host(self.plan)
        else:
            from lorafit.engine.engine import Engine  # imports torch

            with (
                self.folder.claimed(self.config, self.resume, self.overwrite),
                self.folder.keeping_warnings(self.plan.warnings),
                launcher.signals.listening(),
                Engine(self.plan, launcher=launcher) as engine,
            ):
                self.train_on(engine, launcher, method)
        if has_stopped:
            # Without a signal here, it was a rank or another node that was told to stop.
            raise Interrupted(launcher.signals.received or signal.SIGTERM)

    def train_on(self, engine: "Engine", launcher: Launcher, method: Method | None = None) -> None:
        from lorafit.run import Run  # imports torch

        script = _script_of(method) if method else None
        method = method or importlib.import_module(f"lorafit.tasks.{self.config.task}").train
        stop, is_grid = launcher.told_to_stop, self.ranking is not None
        new_run = partial(Run, resume=self.resume, script=script, told_to_stop=stop, shares_engine=is_grid)
        with self.ranking.recording() if self.ranking else ExitStack():
            for number, trial in enumerate(self.trials, 1):
                with self._turn_of(trial, number, engine, launcher):
                    _tell_about_rows(trial)
                    show = partial(self._hear, trial, launcher.announce)
                    with new_run(trial.config, engine, trial.rows.splits, show=show) as run, _grading(run, trial.rows):
                        method(run)
                if self.ranking and self.ranking.outcome_of(trial).status == "unfinished":
                    break
                if number < len(self.trials) and launcher.told_to_stop():
                    launcher.announce(Stopped(self.folder.path))
                    break

    @contextmanager
    def _turn_of(self, trial: Trial, number: int, engine: "Engine", launcher: Launcher) -> Iterator[None]:
        """A point of a grid that fails ends the sweep only if it takes the engine with it, or if its input is wrong."""
        if self.ranking is None:
            yield
            return
        log.info("\nPoint %d of %d: %s", number, len(self.trials), trial.point.name)
        folder, outcome = trial.folder, self.ranking.outcome_of(trial)
        with folder.claimed(trial.config, self.resume, self.overwrite), folder.keeping_warnings(trial.plan.warnings):
            outcome.status = "unfinished"
            try:
                yield
            except RunError as error:
                if not engine.is_open:
                    raise
                launcher.told_to_stop()  # it raises if the ranks have only just ended
                outcome.status, outcome.error = "failed", str(error)
                log.warning("%s failed: %s", outcome.name, error)
        self.ranking.record_end(trial)

    def _hear(self, trial: Trial, show: Callable[[Event], None], event: Event) -> None:
        if isinstance(event, Finished):
            trial.finished = event
        if self.ranking and isinstance(event, Stepped | Finished):
            self.ranking.record_progress(trial, event)
        show(event)


class Ranking:
    """How each point of a grid went, and which is the best. It is kept in the folder's sweep.json."""

    def __init__(self, trials: Sequence[Trial], resume: bool, overwrite: bool) -> None:
        self.keys, self.config = list(trials[0].point.settings), trials[0].config
        self.folder = SweepFolder(trials[0].folder.path.parent, [trial.config for trial in trials], self.keys)
        self.current = {t.point.name: Outcome(name=t.point.name, settings=t.point.settings) for t in trials}
        self.report: Path | None = None
        self._trials, self._resume, self._overwrite, self._has_begun = trials, resume, overwrite, False
        self._earlier = SweepRecord(points=[])

    @property
    def metric(self) -> Metric:
        """The losses of DPO and KTO have another scale at each of their settings, and their accuracy does not."""
        changes_scale = any(key.partition(".")[0] in ("dpo", "kto") for key in self.keys)
        return ACCURACY if changes_scale and not self.config.grades_answers else ranking_metric(self.config)

    @property
    def outcomes(self) -> list[Outcome]:
        """One for every point in the folder, including those of an earlier command."""
        begun = {name for name, outcome in self.current.items() if outcome.status != "waiting"}
        earlier = {each.name: each for each in self._earlier.points if each.name not in begun}
        return list((self.current | earlier).values())

    @property
    def best(self) -> Outcome | None:
        """Finished points are ranked by the step whose adapter they wrote. A tie goes by the loss."""
        done = [each for each in self.outcomes if each.status == "done"]
        scored = [each for each in done if self.metric.cost(each.metrics) is not None]
        return min(scored, key=lambda each: [by.cost(each.metrics) or 0 for by in (self.metric, LOSS)], default=None)

    @property
    def failures(self) -> str | None:
        """A message, if any point of this command failed."""
        failed = [f"{each.name}: {each.error}" for each in self.current.values() if each.error]
        return "\n".join([f"{len(failed)} of {len(self.current)} points failed.", *failed]) if failed else None

    def outcome_of(self, trial: Trial) -> Outcome:
        return self.current[trial.point.name]

    def finished(self, outcome: Outcome) -> Finished | None:
        """It is None if the user has since removed the point's checkpoints."""
        from lorafit.runs.checkpoint import finished, saved_steps  # imports torch

        folder = RunFolder(self.folder.path / outcome.name)
        return finished(folder, self.config.model) if saved_steps(folder.checkpoints) else None

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._earlier = (read_sweep(self.folder.path) if self._resume else None) or self._earlier
        if dropped := {each.name for each in self._earlier.points} - self.current.keys():
            log.info("No longer in the grid, and ranked as they are: %s.", ", ".join(sorted(dropped)))
        self._check_comparable()
        try:
            yield
        finally:
            self._write()
        if self._has_begun:
            self.report = self.folder.write_report()

    def record_progress(self, trial: Trial, event: Stepped | Finished) -> None:
        """As with a run, nothing but logs changes in the folder until a step has succeeded."""
        if isinstance(event, Stepped):
            self.outcome_of(trial).metrics = as_json(event.metrics)
        if not self._has_begun:
            if self._overwrite:
                self.folder.clear(but=trial.folder.path)
            self._has_begun = True
            self._write()

    def record_end(self, trial: Trial) -> None:
        if trial.finished:
            outcome, lines = self.outcome_of(trial), read_metrics(trial.folder.metrics, trial.finished.result.step)
            outcome.status, outcome.metrics = "done", lines[-1] if lines else outcome.metrics
        self._write()

    def _write(self) -> None:
        if self._has_begun:
            metric, best = (self.metric.name, self.best.name) if self.best else (None, None)
            update = {"metric": metric, "best": best, "points": self.outcomes}
            self.folder.write_record(self._earlier.model_copy(update=update))

    def _check_comparable(self) -> None:
        held_out = {rows.fingerprint if (rows := trial.rows.splits.eval) else None for trial in self._trials}
        if held_out == {None}:
            log.warning("Without held-out rows, no point can be named the best; set data.eval or data.eval_fraction.")
        elif len(held_out) > 1:
            log.warning("The points' held-out rows or their tokens differ, so their scores may not be comparable.")
        elif self.metric == REWARD and len({str(t.config.for_answers().grpo.reward) for t in self._trials}) > 1:
            log.warning("Each point has its own reward, so their scores may not be comparable. Set one eval.reward.")


@contextmanager
def _grading(run: "Run", rows: Rows) -> Iterator[None]:
    """Give the run its `eval.reward`, whatever its method is."""
    from lorafit.rl.grading import Grader  # imports torch

    with ExitStack() as stack:
        if rows.prompts:
            grader = stack.enter_context(Grader.open(run.config, rows.prompts, run.folder.logs))
            prompts = rows.prompts.sample(run.config.eval.rows)
            run.grade = lambda policy: grader.scores(policy, prompts, TrainerState(run.step, run.steps), not run.step)
        yield


def _script_of(method: Method) -> str:
    """Name the file that defines a function, a partial or a callable object."""
    function = getattr(method, "func", method)
    return Path(inspect.getfile(function if inspect.isroutine(function) else type(function).__call__)).name


def _tell_about_rows(trial: Trial) -> None:
    config, rows, held_out = trial.config, trial.rows.splits.train, trial.rows.splits.eval
    for note in trial.rows.notes:
        log.warning("%s", note)
    if held_out and config.eval.rows and config.eval.rows < len(held_out):
        log.info("Scoring the same %d of %d held-out rows each time (eval.rows).", config.eval.rows, len(held_out))
    noun = "prompts" if config.samples else "pairs" if config.task == "dpo" else "examples"
    log.info("Loading the model, to train on %s %s.", f"{len(rows):,}", noun)


def _with_most_tables(plan: Plan, trials: Sequence[Trial]) -> Plan:
    """vLLM must be started for the embedding and the head if any point adapts them."""
    plans = (trial.plan for trial in trials)
    tables = max(plans, key=lambda each: (each.unties, sum(site.is_changed for site in each.table_sites))).table_sites
    spec, surveyed = (each and replace(each, tables=tables) for each in (plan.spec, plan.surveyed_spec))
    return plan if tables == plan.table_sites else replace(plan, spec=spec, surveyed_spec=surveyed)


def _demands(plan: Plan) -> tuple[float, ...]:
    """An engine that is planned for the greatest of these demands can serve every point."""
    settings, adapter = plan.settings, served_adapter(plan.settings, plan.spec)
    size = max((phase.rows.get("adapter_and_optimizer", 0) for phase in estimate(plan)), default=0)
    is_tempered = settings.rollout.temperature != 1  # an outside server is then checked for it
    sizes = settings.data.max_length, adapter.rank, adapter.expert_rank, adapter.dora, size
    return *sizes, settings.lora.dropout > 0, plan.step_sequences, is_tempered
