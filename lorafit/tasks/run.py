"""What every task does around its steps: resume, schedule, metrics, checkpoints, stopping and the export."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from lorafit.adapters.form import Form, one_file_serves_both
from lorafit.adapters.peft_config import serving_rank
from lorafit.backends.protocol import StepResult
from lorafit.data.mixture import Splits
from lorafit.engine.adapter import Adapter, Policy
from lorafit.engine.engine import Engine
from lorafit.models.files import read_config
from lorafit.runs.checkpoint import Checkpoint
from lorafit.runs.events import Best, Finished, Started, Stepped, Stopped
from lorafit.runs.export import export_adapter
from lorafit.runs.history import best_checkpoint
from lorafit.runs.metrics import read_metrics
from lorafit.runs.resume import Inputs, checkpoint_to_resume
from lorafit.runs.score import evaluations_without_gain
from lorafit.runs.writer import RunWriter
from lorafit.tasks.schedule import learning_rate
from lorafit.tasks.task import Job

log = logging.getLogger(__name__)

type Metrics = dict[str, float]


class Run:
    """Make one before the engine's first command, so that a checkpoint that does not fit is refused at once. Then:

    with run.adapter(longest) as adapter, run.training(adapter, steps, evaluate):
        while run.continues():
            adapter.forward_backward(...)
            run.end_step(adapter.step(run.lr, run.clip), tokens, progress)
    """

    def __init__(self, job: Job, engine: Engine, data: Splits[Any]) -> None:
        for note in (*data.train.notes, *(data.eval.notes if data.eval else ())):
            log.warning("%s", note)
        self.job, self.engine, self.config = job, engine, job.config
        self.clip = self.config.optimizer.clip
        inputs = Inputs.of(self.config, data)
        self._checkpoint = checkpoint_to_resume(self.config, inputs) if job.resume else None
        self._stopping = False
        self.step = self._checkpoint.step if self._checkpoint else 0  # steps taken
        self.progress = self._checkpoint.manifest.progress if self._checkpoint else {}
        self._writer = RunWriter(replace(engine.plan, config=self.config), inputs, self.step)
        self._score = self._writer.score
        self._costs: list[float | None] = []  # of each evaluation so far
        if self._checkpoint:
            self._saved = self._checkpoint.path
            earlier = read_metrics(self._writer.folder.metrics, self.step)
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
    def training(self, adapter: Adapter, steps: int, evaluate: Callable[[], Metrics] | None) -> Iterator[None]:
        """`evaluate` gives the task's held-out score, and any other metrics. On leaving, the adapter is written."""
        self._adapter, self._evaluate, self.steps = adapter, evaluate, steps
        if self.config.train.eval_every and not evaluate:
            log.warning("train.eval_every has no effect without held-out rows; set data.eval")
        with closing(self._writer):
            self._writer.kernels = self.engine.kernels
            self.job.show(Started(self.step, steps))
            self._step_began = time.perf_counter()
            yield
            if self._has_steps_left():
                self.job.show(Stopped(self._saved))
                return
            if self.step < self.steps:
                since = evaluations_without_gain(self._costs)
                log.info(
                    "Finished at step %d of %d: %s has not improved in %d %s (train.patience).",
                    *(self.step, self.steps, self._score.name, since, "evaluation" + "s" * (since != 1)),
                )
            finished = self._deliver()
        self.job.show(finished)

    def continues(self) -> bool:
        return self._has_steps_left() and not self._stopping

    @property
    def lr(self) -> float:
        """Of the step in hand."""
        return learning_rate(self.config.optimizer, self.step + 1, self.steps)

    def end_step(
        self,
        result: StepResult,
        tokens: int,
        progress: dict[str, Any],
        more: Metrics | None = None,
        rollouts: Iterable[dict[str, Any]] = (),
    ) -> None:
        """Record a step; evaluate and save if due. `progress`, plain JSON, is `self.progress` after a resume."""
        seconds = time.perf_counter() - self._step_began
        metrics = {
            "step": self.step + 1,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": self.lr,
            "tokens": tokens,
            "computed_tokens": result.computed_tokens,
            "tokens_per_s": tokens / seconds,
            "peak_memory_gib": result.peak_memory_gib,
            "step_s": seconds,
            **result.metrics,
            **(more or {}),
        }
        self.step, self.progress = self.step + 1, progress
        evaluation: Metrics = {}
        if self._evaluate and self._is_due(self.config.train.eval_every):
            began = time.perf_counter()
            evaluation = self._evaluate()
            metrics |= evaluation | {"eval_s": time.perf_counter() - began}
            self._costs.append(self._score.cost(evaluation))
        self._writer.record(metrics, rollouts)
        self.job.show(Stepped(metrics))
        self._stopping = self.job.told_to_stop()
        if not self.continues() or self._writer.is_best(evaluation) or self._is_due(self.config.checkpoint.every):
            self._saved = self._writer.save(self._adapter.save, self._adapter.spec, progress, evaluation)
        self._step_began = time.perf_counter()

    def _is_due(self, every: int | None) -> bool:
        return self.step == self.steps or (every is not None and self.step % every == 0)

    def _has_steps_left(self) -> bool:
        patience = self.config.train.patience
        return self.step < self.steps and not (patience and evaluations_without_gain(self._costs) >= patience)

    def _deliver(self) -> Finished:
        """Write `adapter/` from the last checkpoint, or with `train.patience` from the best."""
        config, folder, score = self.config, self._writer.folder, self._score
        best, named = best_checkpoint(folder.checkpoints), None
        if best and (cost := best.manifest.score) is not None:
            named = Best(best.path, best.step, score.name, score.value(cost))
        chosen = best if best and config.train.patience else Checkpoint.open(self._saved).verify()
        spec, base = chosen.spec, read_config(config.model.path, config.model.revision)
        write = partial(export_adapter, tokenizer=self.engine.tokenizer, manifest=chosen.manifest)
        self._writer.export(lambda path: write(path, config, spec, chosen.adapter()))
        rank = serving_rank(spec, Form.of(base, "vllm"))
        return Finished(folder.adapter, rank, spec.dora, one_file_serves_both(spec, base), chosen.step, named)
