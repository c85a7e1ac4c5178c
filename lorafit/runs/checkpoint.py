"""One checkpoint: whole tensors in safetensors shards, and a JSON manifest. Nothing in it depends on the layout."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from lorafit.adapters.spec import AdapterSpec
from lorafit.config.data import NO_DATA
from lorafit.config.schema import Config
from lorafit.errors import InputError
from lorafit.models.prompting import Prompting
from lorafit.models.weights import in_buckets
from lorafit.runs.files import new_folder, replace_text
from lorafit.runs.formats import FORMAT_VERSION, upgrade_manifest
from lorafit.runs.score import Evaluation

MANIFEST = "checkpoint.json"
SHARD_BYTES = 256 << 20
MOMENTS = (".exp_avg", ".exp_avg_sq")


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
