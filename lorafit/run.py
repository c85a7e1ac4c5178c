"""The Run: all that a training loop needs around its steps, from resuming to delivering the adapter."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, Self

from lorafit.backends.protocol import StepResult
from lorafit.config.schema import Config, OptimizerConfig
from lorafit.data.dataset import Splits
from lorafit.data.datum import Datum
from lorafit.engine.adapter import Adapter, Policy
from lorafit.engine.engine import Engine
from lorafit.errors import InputError, RunError
from lorafit.runs.checkpoint import Checkpoint, Manifest, best_checkpoint, finished
from lorafit.runs.events import Event, Started, Stepped, Stopped
from lorafit.runs.export import export_adapter
from lorafit.runs.folder import RunFolder
from lorafit.runs.metrics import as_json, read_metrics
from lorafit.runs.resume import Inputs, checkpoint_to_resume, lasting_changes
from lorafit.runs.score import METRIC_OF_TASK, Evaluation, Result, Scores, evaluations_without_gain, ranking_metric
from lorafit.runs.writer import RunWriter

log = logging.getLogger(__name__)

WARMUP_PERCENT = 3


class Run:
    """One training run. A method is a function that is given a Run, and loops like this:

        while run.continues():
            if run.evaluation_is_due:
                run.record_evaluation(scores of run.adapter on run.held_out)
                continue
            run.adapter.forward_backward(data made from run.take_rows())
            run.take_step(tokens)

    The Run keeps the schedule, the metrics and the checkpoints. When the function returns, the Run writes the adapter.
    If the function raises, the Run saves the steps that were taken.
    """

    def __init__(
        self,
        config: Config,
        engine: Engine,
        data: Splits[Any],
        *,
        resume: bool = False,
        script: str | None = None,
        show: Callable[[Event], None] = lambda event: None,
        told_to_stop: Callable[[], bool] = lambda: False,
        shares_engine: bool = False,
    ) -> None:
        """It sends the engine no command, so a checkpoint that does not fit is refused before the model loads."""
        self.config, self.engine, self.folder = config, engine, RunFolder(config.output_dir)
        self.rows, self.order = data.train, data.train.order(config)
        self.held_out: Sequence[Any] = data.eval.sample(config.eval.rows) if data.eval else ()
        self.shares_engine = shares_engine  # other runs of a sweep follow this one on the same engine
        self.step = self.position = 0  # the steps and the rows that have been taken
        self.unfinished: list[int] = []  # the positions of rows that were taken, and that a resume must take again
        self.state: dict[str, Any] = {}  # the method's own plain JSON, which checkpoints keep
        self.grade: Callable[[Policy], Scores] | None = None  # with `eval.reward`, it scores a policy's answers

        engine.renderer, prompting = data.renderer, data.renderer.prompting
        self._inputs = Inputs.of(config, data, script)
        stop = config.rollout.stop if config.samples else prompting.stop
        self._prompting = prompting.but(stop=stop, plain_text=self._inputs.plain_text)
        self._metric = ranking_metric(config)
        self._show, self._told_to_stop, self._is_stopping = show, told_to_stop, False
        self._open = ExitStack()
        self._has_begun, self._phase_began, self._saved_at = False, 0.0, 0.0
        self._progress: dict[str, Any] = {}  # the position and the state, as they were after the last step
        self._changes: list[str] = []
        self._start: Evaluation | None = None
        self._pending: dict[str, float] | None = None  # the last step's metrics, until the step has been evaluated
        self._costs: list[float | None] = []  # one for each evaluation since step 1
        self._checkpoint = checkpoint_to_resume(config, self._inputs) if resume else None  # always the latest
        if self._checkpoint:
            self._resume(self._checkpoint)

        # A run of whole epochs ends with a short batch. A run that samples takes as many prompts as it needs.
        train = config.train
        self._end = math.inf if train.steps or config.samples else train.epochs * len(self.rows)
        self.steps = config.steps_for(len(self.rows))
        if self._end < math.inf and not script:  # a resume may have changed the batch size
            self.steps = self.step + max(math.ceil((self._end - self.position) / train.batch_size), 0)

    @cached_property
    def adapter(self) -> Adapter:
        """The adapter to train. After a resume it is as the checkpoint left it."""
        lora, seed, adam = self.config.lora, self.config.train.seed, dict(self.config.engine_settings().optimizer)
        if self._checkpoint:
            return self._own(self.engine.load(self._checkpoint, seed=seed, optimizer=adam, dropout=lora.dropout))
        return self._own(self.engine.adapter(**lora.model_dump(exclude_unset=True), seed=seed, optimizer=adam))

    @cached_property
    def reference(self) -> Policy:
        """The policy that the run started from, frozen: the base, with any adapter that it continues and new tokens."""
        if start := self.config.lora.from_adapter:
            return self._own(self.engine.adapter(from_adapter=start, frozen=True))
        return self._own(self.engine.adapter(rank=1, frozen=True) if self.config.model.new_tokens else self.engine.base)

    def continues(self) -> bool:
        """Whether there is a step to take, or an evaluation to record."""
        self._begin()
        return self.evaluation_is_due or (self._has_steps_left() and not self._is_stopping)

    @property
    def evaluation_is_due(self) -> bool:
        """True at the start and after some steps, until `record_evaluation` is called."""
        return bool(self.held_out) and (self._pending is not None or (self.step == 0 and self._start is None))

    def take_rows(self, count: int | None = None) -> list[Any]:
        """The next rows in the run's shuffled order; by default `train.batch_size` of them."""
        return [self.rows[index] for index in self.take_indices(count)]

    def take_indices(self, count: int | None = None) -> list[int]:
        """As `take_rows`, but it gives each row's index in `rows`."""
        size, left = self.config.train.batch_size, self._end - self.position
        if count is None:
            count = int(left) if 0 < left < size else size
        self.position += count
        return self.order.indices(self.position - count, count)

    def take_step(
        self, tokens: int, metrics: Mapping[str, float] | None = None, rollouts: Iterable[dict[str, Any]] = ()
    ) -> StepResult:
        """Update the adapter, log the step, and save a checkpoint if one is due.

        `tokens` counts the step's batch, and is 0 if the method found nothing to train on. `rollouts` are rows for the
        `rollouts/` folder.
        """
        if not self.continues() or self.evaluation_is_due:
            raise InputError("take_step: call it only while run.continues(), and not while run.evaluation_is_due")
        lr = learning_rate(self.config.optimizer, self.step + 1, self.steps)
        progress = _snapshot(self.state) | {"position": self.position}
        progress |= {"unfinished": [*self.unfinished]} if self.unfinished else {}
        if not tokens:  # the optimizer takes a step with no gradient, so that its count stays the run's
            self.adapter.forward_backward([Datum([0, 0])], lambda logprobs: 0 * logprobs[0].sum())
        result = self.adapter.step(lr, self.config.optimizer.clip)
        self.step, self._progress = self.step + 1, progress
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
            **{name: value if isinstance(value, int) else float(value) for name, value in (metrics or {}).items()},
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

    def record_evaluation(self, scores: Scores) -> None:
        """Log the adapter's scores on `held_out`. They decide the best checkpoint and early stopping.

        With `eval.reward`, the Run also has the adapter answer those rows, and that reward decides.
        """
        name = METRIC_OF_TASK[self.config.task].in_training
        if len(scores.values.get(name, ())) != len(self.held_out):
            raise InputError(f"record_evaluation: give a value of `{name}` for each row of run.held_out")
        self._begin()
        if self.grade and self.config.task != "grpo":  # GRPO's own scores are those already
            scores |= self.grade(self.adapter)
        evaluation = Evaluation.of(self._metric.name, scores)
        if self._pending is None:
            self._start = evaluation
            log.info("%s %.4f at the start", evaluation.metric, evaluation.metrics.get(evaluation.metric, math.nan))
            self._show(Started(self.step, self.steps))
        else:
            self._pending |= scores.logged() | {"eval_s": time.perf_counter() - self._phase_began}
            self._costs.append(evaluation.cost)
            self._finish_evaluation(evaluation)
        self._phase_began = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._open:
            if isinstance(error, Exception):
                self._save_after_error()
            if error or not self._has_begun:
                return
            if self._is_stopping and self._has_steps_left():
                self._show(Stopped(self._save().path))
                return
            self._deliver()
        self._show(finished(self.folder, self.config.model))

    def _own[P: Policy](self, policy: P) -> P:
        """The run closes its policies. They render and sample by its settings, which a sweep's engine may not share."""
        policy.settings = self.config.engine_settings()
        self._open.callback(policy.close)
        return policy

    def _resume(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.manifest
        self.step, self._progress, self._start = saved.step, saved.progress, saved.start
        self.state = deepcopy(saved.progress)
        self.position, self.unfinished = self.state.pop("position", 0), self.state.pop("unfinished", [])
        self._changes = lasting_changes(checkpoint, self.config)
        if line := saved.pending_metrics:
            self._pending = {name: math.nan if value is None else value for name, value in line.items()}
            self._pending["step"] = saved.step
        earlier = read_metrics(self.folder.metrics, self.step - bool(line))
        self._costs = [self._metric.cost(line) for line in earlier if self._metric.name in line]

    def _begin(self) -> None:
        """Load the model. This waits for the loop, so that a method's own quick checks can fail first."""
        if self._has_begun:
            return
        if isinstance(self.config.train.eval_every, int) and not self.held_out:
            log.warning("train.eval_every has no effect without held-out rows; set data.eval")
        _ = self.adapter
        self._writer = RunWriter(self.config, self.engine.plan, self.engine.kernels, self._checkpoint)
        self._open.callback(self._writer.close)
        self._has_begun, self._phase_began, self._saved_at = True, time.perf_counter(), time.perf_counter()
        if self._pending and not self.held_out:  # the resume has taken the held-out rows away
            self._finish_evaluation(None)
        if self.step or not self.held_out:
            self._show(Started(self.step, self.steps))

    def _finish_evaluation(self, evaluation: Evaluation | None) -> None:
        assert self._pending is not None and self._checkpoint is not None
        line, self._pending = self._pending, None
        self._record(line)
        self._checkpoint = self._writer.add_evaluation(self._checkpoint, evaluation)

    def _record(self, line: dict[str, float]) -> None:
        self._writer.write_metrics(line)
        self._show(Stepped(line))
        self._is_stopping = self._told_to_stop()

    def _is_due(self, every: int | str | None) -> bool:
        return self.step == self.steps or (isinstance(every, int) and self.step % every == 0)

    def _would_be_unsaved_too_long(self, step_seconds: float) -> bool:
        minutes = self.config.checkpoint.minutes
        return minutes is not None and time.perf_counter() - self._saved_at + step_seconds > 60 * minutes

    def _has_steps_left(self) -> bool:
        patience = self.config.train.patience
        return self.step < self.steps and not (patience and evaluations_without_gain(self._costs) >= patience)

    def _save(self, is_scheduled: bool = True) -> Checkpoint:
        """Save the last step. Weights that have diverged never take the place of sound ones."""
        if self._checkpoint and self._checkpoint.step == self.step:
            return self._checkpoint
        if not self.adapter.is_finite():
            raise self._diverged()
        manifest = Manifest(
            step=self.step,
            config=self.config.as_recipe(),
            spec=self.adapter.spec,
            progress=self._progress,
            changes=self._changes,
            start=self._start,
            pending_metrics=self._pending and as_json(self._pending),
            is_scheduled=is_scheduled,
            prompting=self._prompting,
            **asdict(self._inputs),
        )
        self._checkpoint = self._writer.save(self.adapter.save, manifest)
        self._saved_at = time.perf_counter()
        return self._checkpoint

    def _save_after_error(self) -> None:
        if not (self._has_begun and self.step and self.engine.is_open):
            return
        try:
            if self._pending:  # a resume evaluates the step, and writes this line again
                self._writer.write_metrics(self._pending)
            self.adapter.zero_grad()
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
        if not self.step:
            raise RunError("The method returned before it took a step, so there is no adapter to write.")
        if self.step < self.steps and not self._has_steps_left():
            since = evaluations_without_gain(self._costs)
            why = f"{self._metric.name} has not improved in {since} evaluation{'s' * (since != 1)}"
            log.info("Finished at step %d of %d: %s (train.patience).", self.step, self.steps, why)
        chosen = self._save().verify()
        last = chosen.manifest.evaluation
        if last and last.value is None and not self.config.train.patience:
            raise self._diverged()
        if (best := best_checkpoint(self.folder.checkpoints)) and best.manifest.evaluation:
            gain = last and best.manifest.evaluation.gain_over(last)
            is_comparable = best.manifest.evaluation.metric == self._metric.name
            if (self.config.train.patience and is_comparable) or (gain and gain.mean > 0 and gain.is_beyond_noise):
                chosen = best
        manifest = chosen.manifest
        trained_by = chosen.config.model_copy(update={"model": self.config.model})  # the base may have moved
        write = partial(export_adapter, prompting=self._prompting, manifest=manifest)
        result = Result.of(chosen.step, self.step, manifest.start, manifest.evaluation)
        self._writer.deliver(lambda path: write(path, trained_by, chosen.spec, chosen.adapter()), result)


def _snapshot(state: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(state))
    except TypeError as error:
        raise InputError(f"run.state: a checkpoint keeps only plain JSON. {error}") from None


def learning_rate(optimizer: OptimizerConfig, step: int, steps: int) -> float:
    """`step` counts from 1. This is transformers' schedule, but the warm-up starts one step in, so no rate is 0."""
    assert optimizer.lr is not None, "planning fills in the default"
    warmup = math.ceil(steps * WARMUP_PERCENT / 100) if optimizer.warmup_steps is None else optimizer.warmup_steps
    if step <= warmup:
        return optimizer.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return optimizer.lr * factors[optimizer.schedule]
