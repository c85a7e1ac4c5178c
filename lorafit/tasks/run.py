"""What every task does around its steps: resume, schedule, metrics, checkpoints, stopping and the export."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from lorafit.backends.protocol import StepResult
from lorafit.data.dataset import Splits
from lorafit.engine.adapter import Adapter, Policy
from lorafit.engine.engine import Engine
from lorafit.errors import RunError
from lorafit.runs.checkpoint import Checkpoint, Manifest
from lorafit.runs.events import Started, Stepped, Stopped
from lorafit.runs.export import export_adapter
from lorafit.runs.folder import RunFolder
from lorafit.runs.history import best_checkpoint, finished
from lorafit.runs.metrics import as_json, read_metrics
from lorafit.runs.resume import Inputs, checkpoint_to_resume, lasting_changes
from lorafit.runs.score import SCORE_OF_TASK, Evaluation, Result, evaluations_without_gain
from lorafit.runs.writer import RunWriter
from lorafit.tasks.schedule import learning_rate
from lorafit.tasks.task import Job

log = logging.getLogger(__name__)

type Metrics = dict[str, float]


class Run:
    """Make one before the engine's first command, so that a checkpoint that does not fit is refused at once. Then:

    with run.adapter(longest) as adapter, run.training(adapter, steps):
        while run.continues():
            if run.evaluation_is_due:
                run.record_evaluation(scores of run.held_out)
            else:
                adapter.forward_backward(...)
                run.take_step(tokens, progress)
    """

    def __init__(self, job: Job, engine: Engine, data: Splits[Any]) -> None:
        for note in (*data.train.notes, *(data.eval.notes if data.eval else ())):
            log.warning("%s", note)
        self.job, self.engine, self.config = job, engine, job.config
        self.folder = RunFolder(self.config.output_dir)
        self.held_out: Sequence[Any] = data.eval.sample(self.config.eval.rows) if data.eval else ()
        if data.eval and len(self.held_out) < len(data.eval):
            log.info(
                "Scoring the same %d of %d held-out rows each time (eval.rows).", len(self.held_out), len(data.eval)
            )
        self._inputs = Inputs.of(self.config, data)
        engine.renderer, prompting = data.renderer, data.renderer.prompting
        stop = self.config.rollout.stop if self.config.samples else prompting.stop
        self._prompting = prompting.but(stop=stop, plain_text=self._inputs.plain_text)
        self._score = SCORE_OF_TASK[self.config.task]
        self._stopping = False

        self.step = 0  # steps taken
        self.progress: dict[str, Any] = {}
        self._checkpoint = checkpoint_to_resume(self.config, self._inputs) if job.resume else None  # the latest
        self._changes: list[str] = []
        self._start: Evaluation | None = None
        self._pending: Metrics | None = None  # the last step's metrics, until it has been evaluated
        self._costs: list[float | None] = []  # of each evaluation since step 1
        if self._checkpoint:
            self._resume(self._checkpoint)

    def _resume(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.manifest
        self.step, self.progress, self._start = saved.step, saved.progress, saved.start
        self._changes = lasting_changes(checkpoint, self.config)
        if line := saved.pending_metrics:
            self._pending = {name: math.nan if value is None else value for name, value in line.items()}
            self._pending["step"] = saved.step
        earlier = read_metrics(self.folder.metrics, self.step - bool(line))
        self._costs = [self._score.cost(line) for line in earlier if "eval_s" in line]

    @contextmanager
    def adapter(self, longest: int) -> Iterator[Adapter]:
        """The adapter to train, as the checkpoint left it if the run resumes. `longest` is a Datum's tokens."""
        spec = self._checkpoint.spec if self._checkpoint else None  # the same targets may select more by now
        with self.engine.adapter_for(self.config, spec=spec) as adapter:
            adapter.rehearse(longest)  # to run out of GPU memory in the first minute rather than the tenth hour
            if self._checkpoint:
                adapter.restore(self._checkpoint)
            yield adapter

    def reference(self) -> Policy:
        """The policy that the run started from, frozen. Close it afterwards."""
        if self.config.lora.from_adapter:
            return self.engine.adapter_for(self.config, trainable=False)
        return self.engine.base

    @contextmanager
    def training(self, adapter: Adapter, steps: int) -> Iterator[None]:
        """On leaving, the adapter is delivered. An error saves the steps so far, if the ranks have survived it."""
        self._adapter, self.steps = adapter, steps
        if isinstance(self.config.train.eval_every, int) and not self.held_out:
            log.warning("train.eval_every has no effect without held-out rows; set data.eval")
        self._writer = RunWriter(replace(self.engine.plan, config=self.config), self.engine.kernels, self._checkpoint)
        self._phase_began = self._saved_at = time.perf_counter()
        with closing(self._writer):
            if self._pending and not self.held_out:  # the resume has taken the held-out rows away
                self._finish_evaluation(None)
            if self.step or not self.held_out:
                self.job.show(Started(self.step, steps))
            try:
                yield
            except Exception:
                self._save_after_error()
                raise
            if self._has_steps_left():
                self.job.show(Stopped(self._save().path))
                return
            self._deliver()
        self.job.show(finished(self.folder, self.config.model))

    def continues(self) -> bool:
        """Whether there is a step to take, or an evaluation to record."""
        return self.evaluation_is_due or (self._has_steps_left() and not self._stopping)

    @property
    def evaluation_is_due(self) -> bool:
        """True at the start, and after some steps, until `record_evaluation` is called."""
        return bool(self.held_out) and (self._pending is not None or (self.step == 0 and self._start is None))

    @property
    def lr(self) -> float:
        """The rate of the next step."""
        return learning_rate(self.config.optimizer, self.step + 1, self.steps)

    def take_step(
        self,
        tokens: int,
        progress: dict[str, Any],
        metrics: Metrics | None = None,
        rollouts: Iterable[dict[str, Any]] = (),
    ) -> StepResult:
        """Update the adapter, log the step, and save if due. `progress`, plain JSON, is `self.progress` on a resume."""
        lr = self.lr
        result = self._adapter.step(lr, self.config.optimizer.clip)
        self.step, self.progress = self.step + 1, progress
        seconds = time.perf_counter() - self._phase_began
        line = {
            "step": self.step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": lr,
            "tokens": tokens,
            "computed_tokens": result.computed_tokens,
            "tokens_per_s": tokens / seconds,
            "peak_memory_gib": result.peak_memory_gib,
            "step_s": seconds,
            **result.metrics,
            **(metrics or {}),
        }
        self._writer.write_rollouts(self.step, rollouts)
        is_scheduled = self._is_due(self.config.checkpoint.every) or self._would_be_unsaved_too_long(seconds)
        if self.held_out and self._is_due(self.config.train.eval_every):
            self._pending = line
            self._save(is_scheduled)  # an evaluation may fail, or take long
        else:
            self._record(line)
            if is_scheduled:
                self._save()
        self._phase_began = time.perf_counter()
        return result

    def record_evaluation(
        self, scores: Sequence[float | None], weights: Sequence[int] | None = None, metrics: Metrics | None = None
    ) -> None:
        """`scores` has one for each of `held_out`, or None. The run's score is their sum over the weights' sum."""
        more = {f"eval_{name}": value for name, value in (metrics or {}).items()}
        evaluation = Evaluation.of(self._score.name, scores, weights, more)
        if self._pending is None:
            self._start = evaluation
            log.info("%s %.4f at the start", evaluation.metric, evaluation.metrics.get(evaluation.metric, math.nan))
            self.job.show(Started(self.step, self.steps))
        else:
            seconds = time.perf_counter() - self._phase_began
            self._pending |= {evaluation.metric: math.nan} | more | evaluation.metrics | {"eval_s": seconds}
            self._costs.append(evaluation.cost)
            self._finish_evaluation(evaluation)
        self._phase_began = time.perf_counter()

    def _finish_evaluation(self, evaluation: Evaluation | None) -> None:
        assert self._pending is not None and self._checkpoint is not None
        line, self._pending = self._pending, None
        self._record(line)
        self._checkpoint = self._writer.add_evaluation(self._checkpoint, evaluation)

    def _record(self, line: Metrics) -> None:
        self._writer.write_metrics(line)
        self.job.show(Stepped(line))
        self._stopping = self.job.told_to_stop()

    def _is_due(self, every: int | str | None) -> bool:
        return self.step == self.steps or (isinstance(every, int) and self.step % every == 0)

    def _would_be_unsaved_too_long(self, step_seconds: float) -> bool:
        minutes = self.config.checkpoint.minutes
        return minutes is not None and time.perf_counter() - self._saved_at + step_seconds > 60 * minutes

    def _has_steps_left(self) -> bool:
        patience = self.config.train.patience
        return self.step < self.steps and not (patience and evaluations_without_gain(self._costs) >= patience)

    def _save(self, is_scheduled: bool = True) -> Checkpoint:
        """A checkpoint of the last step. Weights that have diverged never take the place of sound ones."""
        if self._checkpoint and self._checkpoint.step == self.step:
            return self._checkpoint
        if not self._adapter.is_finite():
            raise self._diverged()
        manifest = Manifest(
            step=self.step,
            config=self.config.as_recipe(),
            spec=self._adapter.spec,
            progress=self.progress,
            changes=self._changes,
            start=self._start,
            pending_metrics=self._pending and as_json(self._pending),
            is_scheduled=is_scheduled,
            prompting=self._prompting,
            **asdict(self._inputs),
        )
        self._checkpoint = self._writer.save(self._adapter.save, manifest)
        self._saved_at = time.perf_counter()
        return self._checkpoint

    def _save_after_error(self) -> None:
        if not (self.step and self.engine.is_open):
            return
        try:
            if self._pending:  # a resume evaluates the step, and writes this line again
                self._writer.write_metrics(self._pending)
            self._adapter.zero_grad()
            log.info("Step %d is saved in %s. The same command with --resume continues.", self.step, self._save().path)
        except RunError as error:  # the first error is the one to raise
            log.warning("Step %d could not be saved. %s", self.step, error)

    def _diverged(self) -> RunError:
        return RunError(
            f"Step {self.step}: the run has diverged, as the model's output is no longer finite. No adapter is "
            "written. Try a lower optimizer.lr."
        )

    def _deliver(self) -> None:
        """Write `adapter/`, from the last step unless an earlier one is surely better."""
        if self.step < self.steps:
            since = evaluations_without_gain(self._costs)
            log.info(
                "Finished at step %d of %d: %s has not improved in %d %s (train.patience).",
                *(self.step, self.steps, self._score.name, since, "evaluation" + "s" * (since != 1)),
            )
        chosen = self._save().verify()
        last = chosen.manifest.evaluation
        if last and last.value is None and not self.config.train.patience:
            raise self._diverged()
        if (best := best_checkpoint(self.folder.checkpoints)) and best.manifest.evaluation:
            gain = last and best.manifest.evaluation.gain_over(last)
            if self.config.train.patience or (gain and gain.mean > 0 and gain.is_beyond_noise):
                chosen = best
        manifest = chosen.manifest
        trained_by = chosen.config.model_copy(update={"model": self.config.model})  # the base may have moved
        write = partial(export_adapter, prompting=self._prompting, manifest=manifest)
        result = Result.of(chosen.step, self.step, manifest.start, manifest.evaluation)
        self._writer.deliver(lambda path: write(path, trained_by, chosen.spec, chosen.adapter()), result)
