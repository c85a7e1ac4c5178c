"""A run's checkpoints together: which is the latest, which the best, and which to keep."""

import logging
from collections.abc import Iterable
from pathlib import Path

from lorafit.errors import InputError
from lorafit.runs.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint
from lorafit.runs.folder import CHECKPOINT_NAME, RunFolder, numbered
from lorafit.runs.ownership import Ownership

log = logging.getLogger(__name__)


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    """Oldest first."""
    return numbered(checkpoints, CHECKPOINT_NAME)


def latest_checkpoint(checkpoints: Path) -> Checkpoint | None:
    return _first_whole(reversed(saved_steps(checkpoints).values()), checkpoints)


def best_checkpoint(checkpoints: Path) -> Checkpoint | None:
    """By held-out score; of equal ones, the earliest."""
    scores = {path: score for path in saved_steps(checkpoints).values() if (score := _score(path)) is not None}
    return _first_whole(sorted(scores, key=scores.__getitem__), checkpoints)


def find_checkpoint(path: Path, best: bool = False) -> Checkpoint:
    """`path` is a checkpoint, or a run. A run stands for its latest, or with `best` or `train.patience` its best."""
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
    if (best or run.settings().get("train.patience")) and (checkpoint := best_checkpoint(checkpoints)):
        return checkpoint
    if (checkpoint := latest_checkpoint(checkpoints)) is None:
        raise InputError(f"{path} holds no checkpoint; name a run folder, or one of its checkpoints/step-* folders")
    if best:
        raise InputError(
            f"--best: no checkpoint of {path} has a held-out score. A run gets them from data.eval or "
            "data.eval_fraction, with train.eval_every. Remove the flag to take the last."
        )
    return checkpoint


def _first_whole(paths: Iterable[Path], checkpoints: Path) -> Checkpoint | None:
    """None means that there are no `paths`: if all are damaged, that is an error."""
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
    """Keeps the last few checkpoints, the best, and any that holds a file of the user's."""

    def __init__(self, checkpoints: Path, owned: Ownership, keep: int, step: int) -> None:
        """Any checkpoint after `step`, where the run now stands, was found damaged. It is set aside, not removed."""
        self.checkpoints = checkpoints
        self.owned = owned
        self.keep = keep
        self.scores: dict[int, float] = {}
        for saved, path in saved_steps(checkpoints).items():
            if saved > step:
                aside = path
                while aside.exists():
                    aside = aside.with_name(f"{aside.name}.damaged")
                owned.rename(path, aside)
            elif (score := _score(path)) is not None:
                self.scores[saved] = score

    def is_best(self, score: float | None) -> bool:
        return score is not None and all(score < other for other in self.scores.values())

    def add(self, step: int, score: float | None) -> None:
        """Call once the new checkpoint is whole."""
        if score is not None:
            self.scores[step] = score
        best = min(self.scores, key=self.scores.__getitem__, default=None)
        for saved, path in list(saved_steps(self.checkpoints).items())[: -self.keep]:
            if saved != best and not self.owned.foreign(path):
                self.owned.remove(path)
                self.scores.pop(saved, None)


def _score(path: Path) -> float | None:
    try:
        return Checkpoint.open(path).manifest.score
    except DamagedCheckpoint as error:
        log.warning("%s", error)
        return None
