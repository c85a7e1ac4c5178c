"""A run's checkpoints: how each is stored, which is the latest or the best, and which to keep.

A checkpoint is whole tensors in safetensors shards, and a JSON manifest. Nothing in it depends on the layout.
"""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from lorafit.adapters.peft_config import ExportLayout, one_file_serves_both, serving_rank, why_only_merged
from lorafit.adapters.spec import AdapterSpec
from lorafit.config.data import NO_DATA
from lorafit.config.engine import ModelConfig
from lorafit.config.schema import Config
from lorafit.errors import InputError
from lorafit.models.files import read_config
from lorafit.models.prompting import Prompting
from lorafit.models.weights import in_buckets
from lorafit.runs.events import Finished
from lorafit.runs.files import new_folder, replace_text
from lorafit.runs.folder import CHECKPOINT_NAME, RunFolder, numbered
from lorafit.runs.formats import FORMAT_VERSION, upgrade_manifest
from lorafit.runs.metrics import read_metrics
from lorafit.runs.ownership import Ownership
from lorafit.runs.score import Evaluation, Result, best_of, ranking_metric

MANIFEST = "checkpoint.json"
SHARD_BYTES = 256 << 20
MOMENTS = (".exp_avg", ".exp_avg_sq")

log = logging.getLogger(__name__)


class DamagedCheckpoint(InputError):
    pass


class Manifest(BaseModel):
    """checkpoint.json. To change what a field means, raise FORMAT_VERSION and add a migration to `formats.py`."""

    format_version: int = FORMAT_VERSION
    step: int  # with `train.seed`, this is the whole state of the schedule and of every random generator
    config: dict[str, Any]  # a run's recipe, or the engine's settings that `Adapter.save` keeps
    spec: AdapterSpec
    progress: dict[str, Any] = {}  # the loop's own state, such as its place in the data
    changes: list[str] = []  # the settings that a resume changed, in words that may be shared
    start: Evaluation | None = None  # the held-out score before step 1
    evaluation: Evaluation | None = None
    pending_metrics: dict[str, float | None] | None = None  # the step's line, while its evaluation is still to come
    is_scheduled: bool = True  # false if it was saved only because the step is evaluated
    examples: dict[str, int] = {}  # the number of examples in data.train and data.eval
    fingerprints: dict[str, str]  # hashes of the model and of the data's tokens, by config key
    sources: dict[str, str] = {}  # hashes of the data's files, by config key
    versions: dict[str, str] = {}  # the versions of the packages that tokenised those files
    plain_text: bool = False  # every token was trained on, as in documents
    script: str | None = None  # the file of the user's own method, if that trained the run
    prompting: Prompting | None = None  # version 0.1 recorded none
    files: dict[str, str] = {}  # each shard's SHA-256


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Reads the manifest alone; `verify` reads the rest."""
        try:
            stored = json.loads((path / MANIFEST).read_bytes())
            if (version := stored["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{path} has format version {version}, which needs a newer lorafit")
            return cls(path, Manifest.model_validate(upgrade_manifest(stored)))
        except PermissionError as error:
            raise InputError(f"{path} cannot be read: a checkpoint is private to the user who trained it") from error
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(f"{path} is damaged: {MANIFEST} is missing or unreadable") from error

    @property
    def step(self) -> int:
        return self.manifest.step

    @cached_property
    def config(self) -> Config:
        """The run's recipe. What `Adapter.save` wrote has no task and no rows, and reads as a recipe without them."""
        stored = self.manifest.config
        try:
            return Config.model_validate(stored | {"data": {"train": NO_DATA} | stored.get("data", {})})
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"][:2]))
            raise InputError(f"{self.path}: its {key} is unknown to this lorafit; it may need a newer one") from None

    @property
    def spec(self) -> AdapterSpec:
        return self.manifest.spec

    def add_evaluation(self, evaluation: Evaluation | None) -> "Checkpoint":
        """Add the step's held-out score. A checkpoint is saved before that is known, as evaluating may fail."""
        manifest = self.manifest.model_copy(update={"evaluation": evaluation, "pending_metrics": None})
        replace_text(self.path / MANIFEST, manifest.model_dump_json())
        return Checkpoint(self.path, manifest)

    def verify(self) -> "Checkpoint":
        for name, digest in self.manifest.files.items():
            if not (self.path / name).is_file():
                raise DamagedCheckpoint(f"{self.path} is damaged: {name} is missing")
            with (self.path / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise DamagedCheckpoint(f"{self.path} is damaged: {name} does not match its checksum")
        return self

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what `Trainer.state` gave, in its order, one tensor at a time."""
        for shard in self.manifest.files:
            with safetensors.safe_open(self.path / shard, "pt") as file:
                for name in file.metadata()["order"].split():
                    yield name, file.get_tensor(name)

    def adapter(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor) for name, tensor in self.state() if not name.endswith(MOMENTS))


def write_checkpoint(path: Path, manifest: Manifest, state: Iterable[tuple[str, Tensor]]) -> None:
    """Only one shard is in memory at a time."""
    with new_folder(path, private=True) as partial:
        files = {}
        copies = ((name, tensor.contiguous().clone()) for name, tensor in state)  # safetensors refuses shared buffers
        for number, shard in enumerate(in_buckets(copies, SHARD_BYTES), start=1):
            name = f"state-{number:05d}.safetensors"
            content = safetensors.torch.save(shard, {"order": " ".join(shard)})
            (partial / name).write_bytes(content)
            files[name] = hashlib.sha256(content).hexdigest()
        manifest = manifest.model_copy(update={"files": files, "format_version": FORMAT_VERSION})
        (partial / MANIFEST).write_text(manifest.model_dump_json(), "utf-8")


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    """Return the checkpoints' folders by step, oldest first."""
    return numbered(checkpoints, CHECKPOINT_NAME)


def latest_checkpoint(checkpoints: Path) -> Checkpoint | None:
    return _first_whole(reversed(saved_steps(checkpoints).values()), checkpoints)


def best_checkpoint(checkpoints: Path) -> Checkpoint | None:
    """Return the checkpoint with the best held-out score. Of equal ones it is the earliest."""
    manifests = {path: _manifest(path) for path in saved_steps(checkpoints).values()}
    scores = _costs({path: each.evaluation for path, each in manifests.items() if each and each.evaluation})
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
    best = best_of(read_metrics(folder.metrics), ranking_metric(latest.config), folder)
    spec, base = latest.spec, read_config(model.path, model.revision)
    rank = serving_rank(spec, ExportLayout.of(base, "vllm"))
    serving = rank, why_only_merged(spec, base), one_file_serves_both(spec, base), bool(spec.tables)
    return Finished(folder.adapter, result, best, *serving)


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
        self._evaluations: dict[int, Evaluation] = {}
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
        costs = _costs(self._evaluations)
        best = min(costs, key=costs.__getitem__, default=None)
        kept = {manifest.step, best, *scheduled[-self.keep :]}
        for step, path in saved.items():
            if step not in kept and not self.owned.foreign(path):
                self.owned.remove(path)
                self._evaluations.pop(step, None)

    def _note(self, manifest: Manifest) -> None:
        if manifest.evaluation:
            self._evaluations[manifest.step] = manifest.evaluation
        if not manifest.is_scheduled:
            self._unscheduled.add(manifest.step)


def _manifest(path: Path) -> Manifest | None:
    try:
        return Checkpoint.open(path).manifest
    except DamagedCheckpoint as error:
        log.warning("%s", error)
        return None


def _costs[K](evaluations: dict[K, Evaluation]) -> dict[K, float]:
    """Give the latest last. Only its metric counts, as a resume may have added or removed `eval.reward`."""
    metrics = [each.metric for each in evaluations.values()]
    return {key: each.cost for key, each in evaluations.items() if each.metric == metrics[-1] and each.cost is not None}
