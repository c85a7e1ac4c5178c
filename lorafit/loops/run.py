"""What SFT and GRPO do around their steps: resume, schedule, metrics, checkpoints, stopping and the export.

Every rank makes the same calls; only the leader touches the run folder.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from lorafit.adapters.peft_config import serving_rank
from lorafit.backends.protocol import StepResult
from lorafit.backends.single import Trainer
from lorafit.data.mixture import Splits
from lorafit.loops.job import Job
from lorafit.loops.schedule import learning_rate
from lorafit.runs.checkpoint import write_checkpoint
from lorafit.runs.events import Finished, Started, Stepped, Stopped
from lorafit.runs.export import export_adapter
from lorafit.runs.resume import Inputs, checkpoint_to_resume
from lorafit.runs.writer import RunWriter

log = logging.getLogger(__name__)

type Metrics = dict[str, float]


class Run:
    """Make one before the model loads, so that a checkpoint that does not fit is refused at once. Then:

    run.rehearse(trainer, longest)
    run.restore(trainer)
    with run.training(trainer, tokenizer, steps, evaluate):
        while run.continues():
            ...
            run.end_step(trainer.step(run.lr), tokens, progress)
    """

    def __init__(self, job: Job, data: Splits[Any]) -> None:
        for note in (*data.train.notes, *(data.eval.notes if data.eval else ())):
            log.warning("%s", note)
        self.job, self.world, self.config = job, job.world, job.plan.config
        inputs = self.world.on_leader(lambda: Inputs.of(self.config, data))
        self._checkpoint = self.world.on_leader(
            lambda: checkpoint_to_resume(self.config, inputs) if job.resume else None
        )
        self._stopping = False
        self.step = self._checkpoint.step if self._checkpoint else 0  # steps taken
        self.progress = self._checkpoint.manifest.progress if self._checkpoint else {}
        self._writer = RunWriter(job.plan, inputs, self.step)

    def rehearse(self, trainer: Trainer, longest: int) -> None:
        """Run out of GPU memory in the first minute rather than the tenth hour. `longest` is an example's tokens."""
        if self.world.device.type == "cuda":
            trainer.rehearse(longest)

    def restore(self, trainer: Trainer) -> None:
        """Load the checkpoint, if this run resumes one."""
        if self._checkpoint:
            trainer.load_state(self._checkpoint.state(), self._checkpoint.step)

    @contextmanager
    def training(
        self, trainer: Trainer, tokenizer: Any, steps: int, evaluate: Callable[[], Metrics] | None
    ) -> Iterator[None]:
        """`evaluate` gives `eval_loss` or `eval_reward`, and any other metrics. On leaving, the adapter is written."""
        self._trainer, self._evaluate, self.steps = trainer, evaluate, steps
        if self.config.train.eval_every and not evaluate:
            log.warning("train.eval_every has no effect without held-out rows; set data.eval")
        with closing(self._writer):
            self.job.show(Started(self.step, steps))
            self._step_began = time.perf_counter()
            yield
            if self.step < self.steps:
                self.job.show(Stopped(self._saved))
                return
            spec, tensors = trainer.spec, trainer.adapter_state()
            write = partial(export_adapter, config=self.config, spec=spec, tensors=tensors, tokenizer=tokenizer)
            adapter = self._on_leader_with(tensors, lambda: self._writer.export(write))
        self.job.show(Finished(adapter, serving_rank(spec), spec.dora))

    def continues(self) -> bool:
        return self.step < self.steps and not self._stopping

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
            "tokens_per_s": tokens / seconds,
            "peak_memory_gib": result.peak_memory_gib,
            "step_s": seconds,
            **result.metrics,
            **(more or {}),
        }
        self.step, self.progress = self.step + 1, progress
        if self._evaluate and self._is_due(self.config.train.eval_every):
            began = time.perf_counter()
            metrics |= self._evaluate()
            metrics["eval_s"] = time.perf_counter() - began
        if self.world.is_leader:
            self._writer.record(metrics, rollouts)
        self.job.show(Stepped(metrics))
        self._stopping = self.world.any(self.job.told_to_stop())
        score = _score(metrics)
        is_best = score is not None and self.world.on_leader(lambda: self._writer.is_best(score))
        if self._stopping or is_best or self._is_due(self.config.checkpoint.every):
            spec, state = self._trainer.spec, self._trainer.state()
            write = partial(write_checkpoint, state=state)
            self._saved = self._on_leader_with(state, lambda: self._writer.save(write, spec, progress, score))
        self._step_began = time.perf_counter()

    def _is_due(self, every: int | None) -> bool:
        return self.step == self.steps or (every is not None and self.step % every == 0)

    def _on_leader_with[T](self, stream: Iterator[Any], consume: Callable[[], T]) -> T:
        """The other ranks feed the stream by running through it, and then wait for the leader."""
        if not self.world.is_leader:
            deque(stream, maxlen=0)
        return self.world.on_leader(consume)


def _score(metrics: Metrics) -> float | None:
    """Lower is better."""
    score = -metrics["eval_reward"] if "eval_reward" in metrics else metrics.get("eval_loss", math.nan)
    return score if math.isfinite(score) else None
