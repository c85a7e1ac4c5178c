"""Everything that a run writes into its folder, from one process."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lorafit.config.schema import Config
from lorafit.config.yaml_text import dump_yaml
from lorafit.plan.plan import Plan
from lorafit.plan.report import plan_record
from lorafit.runs.checkpoint import Checkpoint, History, Manifest
from lorafit.runs.files import flush, replace_text, writing
from lorafit.runs.folder import RunFolder, numbered
from lorafit.runs.metrics import append_metrics, open_loggers, rewind_metrics
from lorafit.runs.ownership import ROLLOUTS_NAME, Ownership
from lorafit.runs.score import Evaluation, Result


class RunWriter:
    """The folder stays as it is until a step has succeeded, so a start that fails costs an earlier run nothing.

    With no checkpoint that it `resumes`, it replaces whatever run the folder holds.
    """

    def __init__(self, config: Config, plan: Plan, kernels: dict[str, Any], resumes: Checkpoint | None) -> None:
        self._plan, self._kernels, self._config = plan, kernels, config
        self._folder = RunFolder(config.output_dir)
        self._first_step = resumes.step if resumes else 0
        self._whole_lines = self._first_step - bool(resumes and resumes.manifest.pending_metrics)
        self._open = ExitStack()
        self._has_begun = False

    def write_rollouts(self, step: int, rollouts: Iterable[dict[str, Any]]) -> None:
        self._begin()
        if lines := [json.dumps({"step": step, **row}, ensure_ascii=False) + "\n" for row in rollouts]:
            path = self._folder.rollouts / f"step-{step:06}.jsonl"
            self._owned.claim(path)
            replace_text(path, "".join(lines))

    def write_metrics(self, metrics: dict[str, float]) -> None:
        self._begin()
        append_metrics(self._folder.metrics, metrics)
        with writing(self._folder.path):
            self._log(metrics)

    def save(self, write: Callable[[Path, Manifest], object], manifest: Manifest) -> Checkpoint:
        """Have `write` make a checkpoint, then remove those that are no longer wanted."""
        self._begin()
        self._flush_metrics()
        path = self._folder.checkpoint(manifest.step)
        self._owned.replace_folder(path, lambda staged: write(staged, manifest))
        self._history.add(manifest)
        return Checkpoint.open(path)

    def add_evaluation(self, checkpoint: Checkpoint, evaluation: Evaluation | None) -> Checkpoint:
        """Call it after `write_metrics` of the same step."""
        self._flush_metrics()
        checkpoint = checkpoint.add_evaluation(evaluation)
        self._history.add(checkpoint.manifest)
        return checkpoint

    def deliver(self, write: Callable[[Path], object], result: Result) -> None:
        """Have `write` make the adapter's folder. A run that took no step keeps the config that it was trained with."""
        owned = self._owned if self._has_begun else Ownership(self._folder.path)
        owned.claim(self._folder.result)
        owned.replace_folder(self._folder.adapter, write)
        replace_text(self._folder.result, result.model_dump_json(indent=2) + "\n")

    def close(self) -> None:
        self._open.close()

    def _flush_metrics(self) -> None:
        """A checkpoint must not outlive the lines before it."""
        with writing(self._folder.metrics):
            flush(self._folder.metrics)

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        folder, config = self._folder, self._config
        self._owned = owned = Ownership(folder.path)
        # Checkpoints go first: a kill must not leave some that a resume would take for this run's.
        outdated = sorted(self._outdated(), key=lambda path: path.parent != folder.checkpoints)
        with writing(folder.path), owned.claiming_new(folder.tensorboard, folder.wandb):
            self._log = self._open.enter_context(open_loggers(config, self._first_step))  # a logger may still refuse
        owned.remove(*outdated)
        owned.remove_leftovers()
        owned.claim(folder.plan, folder.config, folder.metrics)
        replace_text(folder.plan, json.dumps(plan_record(self._plan, self._kernels), indent=2) + "\n")
        replace_text(folder.config, dump_yaml(config.as_recipe()))
        rewind_metrics(folder.metrics, self._whole_lines)
        self._history = History(folder.checkpoints, owned, config.checkpoint.keep, self._first_step)

    def _outdated(self) -> list[Path]:
        """Return the earlier run's results, or on a resume the rollouts of the steps that are taken again."""
        folder = self._folder
        if self._first_step:
            rollouts = numbered(folder.rollouts, ROLLOUTS_NAME)
            return [path for step, path in rollouts.items() if step > self._first_step and path in self._owned]
        rewritten = {folder.plan} | ({folder.wandb_id} if "wandb" in self._config.train.loggers else set())
        return [path for path in self._owned.results() if path not in rewritten]
