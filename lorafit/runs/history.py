"""A run's checkpoints together: which is the latest, which the best, and which to keep."""

import logging
from collections.abc import Iterable
from pathlib import Path

from lorafit.adapters.peft_config import ExportLayout, one_file_serves_both, serving_rank
from lorafit.config.model import ModelConfig
from lorafit.errors import InputError
from lorafit.models.files import read_config
from lorafit.runs.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint, Manifest
from lorafit.runs.events import Finished
from lorafit.runs.folder import CHECKPOINT_NAME, RunFolder, numbered
from lorafit.runs.metrics import read_metrics
from lorafit.runs.ownership import Ownership
from lorafit.runs.score import METRIC_OF_TASK, Result, best_of

log = logging.getLogger(__name__)


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    """Return the checkpoints' folders by step, oldest first."""
    return numbered(checkpoints, CHECKPOINT_NAME)


def latest_checkpoint(checkpoints: Path) -> Checkpoint | None:
    return _first_whole(reversed(saved_steps(checkpoints).values()), checkpoints)


def best_checkpoint(checkpoints: Path) -> Checkpoint | None:
    """Return the checkpoint with the best held-out score. Of equal ones it is the earliest."""
    scores = {
        path: score for path in saved_steps(checkpoints).values() if (score := _cost(_manifest(path))) is not None
    }
    return _first_whole(sorted(scores, key=scores.__getitem__), checkpoints)


def find_checkpoint(path: Path, best: bool = False) -> Checkpoint:
    """`path` is a checkpoint or a run. A run stands for the step that it delivered, or else its latest."""
    if CHECKPOINT_NAME.fullmatch(path.name) or (path / MANIFEST).exists():
        if best:
            raise InputError(f"--best: {path} is one checkpoint; name the run's folder, or remove the flag")
        if not path.is_dir():
            known = ", ".join(saved.name for saved in saved_steps(path.parent).values())
            raise InputError(f"{path} does not exist" + (f"; the run has {known}" if known else ""))
        return Checkpoint.open(path).verify()
    if not path.exists():
        raise InputError(f"{path} does not exist; name a run folder, or one of its checkpoints/step-* folders")
    run = RunFolder(path)
    checkpoints = run.checkpoints if saved_steps(run.checkpoints) else path
    result = Result.read(run, max(saved_steps(checkpoints), default=0))
    if result and not best and result.step != result.last_step:
        if not run.checkpoint(result.step).exists():
            raise InputError(f"{path} delivered step {result.step}, whose checkpoint is gone; name {run.adapter}")
        return Checkpoint.open(run.checkpoint(result.step)).verify()
    is_patient = not result and run.settings().get("train", {}).get("patience")
    if (best or is_patient) and (checkpoint := best_checkpoint(checkpoints)):
        return checkpoint
    if (checkpoint := latest_checkpoint(checkpoints)) is None:
        raise InputError(f"{path} holds no checkpoint; name a run folder, or one of its checkpoints/step-* folders")
    if best:
        raise InputError(
            f"--best: no checkpoint of {path} has a held-out score. A run gets them from data.eval or "
            "data.eval_fraction. Remove the flag to take the last."
        )
    return checkpoint


def finished(folder: RunFolder, model: ModelConfig) -> Finished:
    """Gather what a run tells the user once it has delivered its adapter."""
    latest = Checkpoint.open(max(saved_steps(folder.checkpoints).items())[1])
    result = Result.read(folder, latest.step) or Result(step=find_checkpoint(folder.path).step, last_step=latest.step)
    best = best_of(read_metrics(folder.metrics), METRIC_OF_TASK[latest.config.task], folder)
    spec, base = latest.spec, read_config(model.path, model.revision)
    rank = serving_rank(spec, ExportLayout.of(base, "vllm"))
    return Finished(folder.adapter, result, best, rank, spec.dora, one_file_serves_both(spec, base))


def _first_whole(paths: Iterable[Path], checkpoints: Path) -> Checkpoint | None:
    """Return None only if there are no `paths`. If all are damaged, that is an error."""
    damage: list[str] = []
    for path in paths:
        try:
            checkpoint = Checkpoint.open(path).verify()
        except DamagedCheckpoint as error:
            damage += error.problems
            continue
        for problem in damage:
            log.warning("%s; using %s", problem, path.name)
        return checkpoint
    if damage:
        raise InputError(*damage, f"{checkpoints} holds no whole checkpoint")
    return None


class History:
    """It keeps the latest checkpoint, the last few scheduled ones, the best, and any that holds a user's file."""

    def __init__(self, checkpoints: Path, owned: Ownership, keep: int, step: int) -> None:
        """Any checkpoint after `step`, where the run now stands, was found damaged. It is set aside, not removed."""
        self.checkpoints, self.owned, self.keep = checkpoints, owned, keep
        self._costs: dict[int, float] = {}
        self._unscheduled: set[int] = set()
        for saved, path in saved_steps(checkpoints).items():
            if saved > step:
                aside = path
                while aside.exists():
                    aside = aside.with_name(f"{aside.name}.damaged")
                owned.rename(path, aside)
            elif manifest := _manifest(path):
                self._note(manifest)

    def add(self, manifest: Manifest) -> None:
        """Call once the new checkpoint is whole, and again once it has its evaluation."""
        self._note(manifest)
        saved = saved_steps(self.checkpoints)
        scheduled = [step for step in saved if step not in self._unscheduled]
        best = min(self._costs, key=self._costs.__getitem__, default=None)
        kept = {manifest.step, best, *scheduled[-self.keep :]}
        for step, path in saved.items():
            if step not in kept and not self.owned.foreign(path):
                self.owned.remove(path)
                self._costs.pop(step, None)

    def _note(self, manifest: Manifest) -> None:
        if (cost := _cost(manifest)) is not None:
            self._costs[manifest.step] = cost
        if not manifest.is_scheduled:
            self._unscheduled.add(manifest.step)


def _manifest(path: Path) -> Manifest | None:
    try:
        return Checkpoint.open(path).manifest
    except DamagedCheckpoint as error:
        log.warning("%s", error)
        return None


def _cost(manifest: Manifest | None) -> float | None:
    return manifest.evaluation.cost if manifest and manifest.evaluation else None
