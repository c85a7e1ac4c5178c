"""Everything that a run writes into its folder, from one process."""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lorafit.adapters.spec import AdapterSpec
from lorafit.config.yaml_text import dump_yaml
from lorafit.plan.plan import Plan
from lorafit.plan.record import plan_record
from lorafit.runs.checkpoint import FORMAT_VERSION, Manifest
from lorafit.runs.files import flush, replace_text, writing
from lorafit.runs.folder import ROLLOUTS_NAME, RunFolder, numbered
from lorafit.runs.history import History
from lorafit.runs.loggers import open_loggers
from lorafit.runs.metrics import append_metrics, rewind_metrics
from lorafit.runs.ownership import Ownership
from lorafit.runs.resume import Inputs
from lorafit.runs.score import SCORE_OF_TASK


class RunWriter:
    """Leaves the folder as it is until a step has succeeded, so a start that fails costs an earlier run nothing.

    `step` is that of the checkpoint which the run resumes. At 0, it replaces whatever run the folder holds.
    """

    def __init__(self, plan: Plan, inputs: Inputs, step: int = 0) -> None:
        self.plan, self.config, self.inputs, self.step = plan, plan.config, inputs, step
        self.folder = RunFolder(self.config.output_dir)
        self.score = SCORE_OF_TASK[self.config.task]
        self.kernels: dict[str, Any] | None = None  # for plan.json; set it before the first step is recorded
        self._open = ExitStack()
        self._has_begun = False

    def record(self, metrics: dict[str, float], rollouts: Iterable[dict[str, Any]] = ()) -> None:
        """The next step has been taken. Call this before `is_best` and `save`."""
        self._begin()
        self.step += 1
        if lines := [json.dumps({"step": self.step, **row}, ensure_ascii=False) + "\n" for row in rollouts]:
            path = self.folder.rollouts / f"step-{self.step:06}.jsonl"
            self._owned.claim(path)
            replace_text(path, "".join(lines))
        append_metrics(self.folder.metrics, metrics)
        with writing(self.folder.path):
            self._log(metrics)

    def is_best(self, evaluation: dict[str, float]) -> bool:
        """Whether it beats that of every checkpoint."""
        return self._history.is_best(self.score.cost(evaluation))

    def save(
        self,
        write: Callable[[Path, Manifest], object],
        spec: AdapterSpec,
        progress: dict[str, Any],
        evaluation: dict[str, float] | None = None,
    ) -> Path:
        """Have `write` make a checkpoint of the last recorded step, then remove those that are no longer wanted."""
        finite = {name: value for name, value in (evaluation or {}).items() if math.isfinite(value)}
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            step=self.step,
            progress=progress,
            score=self.score.cost(finite),
            evaluation=finite,
            config=self.config,
            spec=spec,
            **asdict(self.inputs),
        )
        with writing(self.folder.metrics):
            flush(self.folder.metrics)  # a checkpoint must not outlive the lines before it
        path = self.folder.checkpoint(self.step)
        self._owned.replace_folder(path, lambda staged: write(staged, manifest))
        self._history.add(self.step, manifest.score)
        return path

    def export(self, write: Callable[[Path], object]) -> Path:
        """Have `write` make the adapter's folder."""
        self._begin()  # a resumed run may have had no step left to take
        self._owned.replace_folder(self.folder.adapter, write)
        return self.folder.adapter

    def close(self) -> None:
        self._open.close()

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        folder = self.folder
        self._owned = owned = Ownership(folder.path)
        # Checkpoints go first: a kill must not leave some that a resume would take for this run's.
        outdated = sorted(self._outdated(), key=lambda path: path.parent != folder.checkpoints)
        with writing(folder.path), owned.claiming_new(folder.tensorboard, folder.wandb):
            self._log = self._open.enter_context(open_loggers(self.config, self.step))  # which may yet refuse
        owned.remove(*outdated)
        owned.remove_leftovers()
        owned.claim(folder.plan, folder.config, folder.metrics)
        replace_text(folder.plan, json.dumps(plan_record(self.plan, self.kernels), indent=2) + "\n")
        replace_text(folder.config, dump_yaml(self.config.as_recipe()))
        rewind_metrics(folder.metrics, self.step)
        self._history = History(folder.checkpoints, owned, self.config.checkpoint.keep, self.step)

    def _outdated(self) -> list[Path]:
        """The earlier run's results; or on a resume, the rollouts of the steps that are taken again."""
        if self.step:
            later = (path for step, path in numbered(self.folder.rollouts, ROLLOUTS_NAME).items() if step > self.step)
            return [path for path in later if path in self._owned]
        rewritten = {self.folder.plan} | ({self.folder.wandb_id} if "wandb" in self.config.train.loggers else set())
        return [path for path in self._owned.results() if path not in rewritten]
