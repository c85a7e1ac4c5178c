"""A sweep: the points of a grid take turns on one engine, each as an ordinary run."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorafit.config.grid import Point
from lorafit.config.schema import Config
from lorafit.errors import RunError
from lorafit.plan.memory import estimate
from lorafit.plan.plan import Plan
from lorafit.plan.rollout import served_adapter
from lorafit.runs.events import Event, Finished, Stepped, Stopped
from lorafit.runs.folder import RunFolder
from lorafit.runs.metrics import read_metrics
from lorafit.runs.score import ACCURACY, LOSS, REWARD, SCORE_OF_TASK, Score
from lorafit.runs.sweep import Outcome, SweepFolder, SweepRecord, read_sweep
from lorafit.tasks.task import Job, find_task

if TYPE_CHECKING:
    from lorafit.data.dataset import Splits
    from lorafit.engine.engine import Engine

log = logging.getLogger(__name__)


@dataclass
class Trial:
    """A point, with the plan that it would have alone."""

    plan: Plan
    data: "Splits[Any]"
    outcome: Outcome
    finished: Finished | None = None

    @property
    def config(self) -> Config:
        return self.plan.config

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.output_dir)


class Sweep:
    def __init__(
        self,
        points: Sequence[Point],
        plans: Sequence[Plan],
        data: Sequence["Splits[Any]"],
        resume: bool,
        overwrite: bool,
    ) -> None:
        """The `plans` all name the sweep's folder as their output."""
        self.resume, self.overwrite, self.keys = resume, overwrite, list(points[0].settings)
        warnings = tuple(dict.fromkeys(warning for plan in plans for warning in plan.warnings))
        self.plan = replace(max(plans, key=_demands), warnings=warnings)  # the engine's
        self.trials = []
        for point, plan, rows in zip(points, plans, data, strict=True):
            config = plan.config.model_copy(update={"output_dir": str(Path(plan.config.output_dir, point.name))})
            self.trials.append(
                Trial(replace(plan, config=config), rows, Outcome(name=point.name, settings=point.settings))
            )
        self.folder = SweepFolder(self.plan.config.output_dir, [trial.config for trial in self.trials], self.keys)
        self.report: Path | None = None
        self._has_begun = False
        self._earlier = SweepRecord(points=[])

    @property
    def score(self) -> Score:
        """DPO's loss has another scale at each of its settings, and its accuracy does not."""
        sweeps_dpo = any(key.partition(".")[0] == "dpo" for key in self.keys)
        return ACCURACY if sweeps_dpo else SCORE_OF_TASK[self.plan.config.task]

    @property
    def outcomes(self) -> list[Outcome]:
        """Of every point in the folder, those of an earlier command among them."""
        now = {trial.outcome.name: trial.outcome for trial in self.trials}
        earlier = {each.name: each for each in self._earlier.points}
        waiting = {name for name, outcome in now.items() if outcome.status == "waiting"}
        return list((now | {name: each for name, each in earlier.items() if name not in now.keys() - waiting}).values())

    @property
    def best(self) -> Outcome | None:
        """Of those that finished, by the step whose adapter they wrote. A tie goes by the loss."""

        def rank(outcome: Outcome) -> list[float]:
            return [score.cost(outcome.metrics) or 0 for score in (self.score, LOSS)]

        scored = (outcome for outcome in self.outcomes if self.score.cost(outcome.metrics) is not None)
        return min((outcome for outcome in scored if outcome.status == "done"), key=rank, default=None)

    def finished(self, outcome: Outcome) -> Finished | None:
        """None if the user has since removed the point's checkpoints."""
        from lorafit.runs.history import finished, saved_steps

        folder = RunFolder(self.folder.path / outcome.name)
        return finished(folder, self.plan.config.model) if saved_steps(folder.checkpoints) else None

    def train(self, engine: "Engine", show: Callable[[Event], None], told_to_stop: Callable[[], bool]) -> None:
        """A point that fails ends the sweep only if it takes the engine with it, or if its input is wrong."""
        self._read_earlier()
        self._check_comparable()
        engine.renderer = self.trials[0].data.renderer
        self._rehearse(engine, max(trial.data.train.longest for trial in self.trials))
        try:
            for number, trial in enumerate(self.trials, 1):
                log.info("\nPoint %d of %d: %s", number, len(self.trials), trial.outcome.name)
                job = Job(trial.config, self.resume, partial(self._hear, trial, show), told_to_stop, shares_engine=True)
                self._train_point(trial, job, engine)
                if trial.outcome.status == "unfinished":
                    break
                if told_to_stop() and number < len(self.trials):
                    show(Stopped(self.folder.path))
                    break
        finally:
            self._write_record()
        if self._has_begun:
            self.report = self.folder.write_report()

    def _train_point(self, trial: Trial, job: Job, engine: "Engine") -> None:
        folder, outcome = trial.folder, trial.outcome
        with folder.claimed(job.config, self.resume, self.overwrite), folder.keeping_warnings(trial.plan.warnings):
            outcome.status = "unfinished"
            try:
                find_task(job.config.task).train(job, engine, trial.data)
            except RunError as error:
                if not engine.is_open:
                    raise
                job.told_to_stop()  # raises if the ranks have only just ended
                outcome.status, outcome.error = "failed", str(error)
                log.warning("%s failed: %s", outcome.name, error)
            else:
                outcome.status = "done" if trial.finished else "unfinished"
            if trial.finished and (lines := read_metrics(folder.metrics, trial.finished.result.step)):
                outcome.metrics = lines[-1]
        self._write_record()

    def _hear(self, trial: Trial, show: Callable[[Event], None], event: Event) -> None:
        """As with a run, nothing but logs changes until a step has succeeded."""
        if isinstance(event, Finished):
            trial.finished = event
        if isinstance(event, Stepped):
            trial.outcome.metrics = {
                name: value if math.isfinite(value) else None for name, value in event.metrics.items()
            }
        if isinstance(event, Stepped | Finished) and not self._has_begun:
            if self.overwrite:
                self.folder.clear(but=trial.folder.path)
            self._has_begun = True
            self._write_record()
        show(event)

    def _read_earlier(self) -> None:
        self._earlier = (read_sweep(self.folder.path) if self.resume else None) or self._earlier
        if dropped := {each.name for each in self._earlier.points} - {trial.outcome.name for trial in self.trials}:
            log.info("No longer in the grid, and ranked as they are: %s.", ", ".join(sorted(dropped)))

    def _write_record(self) -> None:
        if self._has_begun:
            metric, best = (self.score.name, self.best.name) if self.best else (None, None)
            update = {"metric": metric, "best": best, "points": self.outcomes}
            self.folder.write_record(self._earlier.model_copy(update=update))

    def _check_comparable(self) -> None:
        held_out = {trial.data.eval.fingerprint if trial.data.eval else None for trial in self.trials}
        if held_out == {None}:
            log.warning("Without held-out rows, no point can be named the best; set data.eval or data.eval_fraction.")
        elif len(held_out) > 1:
            log.warning("The points' held-out rows or their tokens differ, so their scores may not be comparable.")
        elif self.score == REWARD and any(t.config.grpo.reward != self.plan.config.grpo.reward for t in self.trials):
            log.warning("Each point is scored by its own grpo.reward, so their scores may not be comparable.")

    def _rehearse(self, engine: "Engine", longest: int) -> None:
        """Run out of GPU memory now, while the job can still start again with a leaner plan, not at a later point."""
        config = self.plan.config
        longest = max(trial.config.longest_sequence(longest) for trial in self.trials)
        if _demands(self.trials[0].plan) < _demands(self.plan):
            with engine.adapter_for(config) as largest:
                largest.rehearse(longest)


def _demands(plan: Plan) -> tuple[float, ...]:
    """An engine that is planned for the greatest of these serves every point."""
    config, adapter = plan.config, served_adapter(plan.settings, plan.spec)
    size = max((phase.rows.get("adapter_and_optimizer", 0) for phase in estimate(plan)), default=0)
    is_tempered = config.rollout.temperature != 1  # an outside server is then checked for it
    return (
        *(config.data.max_length, adapter.rank, adapter.expert_rank, adapter.dora, size),
        *(config.lora.dropout > 0, plan.step_sequences, is_tempered),
    )
