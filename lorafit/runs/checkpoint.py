"""One checkpoint: whole tensors in safetensors shards, and a JSON manifest. Nothing in it depends on the layout."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from lorafit.adapters.spec import AdapterSpec
from lorafit.config.schema import Config
from lorafit.errors import InputError
from lorafit.models.weights import in_buckets
from lorafit.runs.files import new_folder

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
SHARD_BYTES = 256 << 20
MOMENTS = (".exp_avg", ".exp_avg_sq")


class DamagedCheckpoint(InputError):
    pass


class Versioned(BaseModel):
    format_version: int


class Manifest(Versioned):
    step: int  # with `train.seed`, this is the whole state of the schedule and of every random generator
    progress: dict[str, Any]  # the loop's own state: its place in the data
    score: float | None  # of this step's evaluation; lower is better
    evaluation: dict[str, float] = {}  # all of that evaluation's finite metrics; not in format 1
    examples: dict[str, int] = {}  # how many there are, by config key; not in format 1
    fingerprints: dict[str, str]  # of the model and of the data's tokens, by config key
    sources: dict[str, str] = {}  # of the data's files, by config key; not in format 1
    versions: dict[str, str] = {}  # of the packages that made tokens of those files; not in format 1
    plain_text: bool = False  # every token was trained on, as in documents; not in format 1
    files: dict[str, str] = {}  # each shard's SHA-256
    config: Config
    spec: AdapterSpec


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Reads the manifest alone; `verify` reads the rest."""
        try:
            text = (path / MANIFEST).read_bytes()
            if (version := Versioned.model_validate_json(text).format_version) > FORMAT_VERSION:
                raise InputError(f"{path} has format version {version}, which needs a newer lorafit")
            return cls(path, Manifest.model_validate_json(text))
        except (FileNotFoundError, ValidationError) as error:
            raise DamagedCheckpoint(f"{path} is damaged: {MANIFEST} is missing or unreadable") from error

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def config(self) -> Config:
        return self.manifest.config

    @property
    def spec(self) -> AdapterSpec:
        return self.manifest.spec

    def verify(self) -> "Checkpoint":
        for name, digest in self.manifest.files.items():
            if not (self.path / name).is_file():
                raise DamagedCheckpoint(f"{self.path} is damaged: {name} is missing")
            with (self.path / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise DamagedCheckpoint(f"{self.path} is damaged: {name} does not match its checksum")
        return self

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """What `Trainer.state` gave, in its order, read one tensor at a time."""
        for shard in self.manifest.files:
            with safetensors.safe_open(self.path / shard, "pt") as file:
                for name in file.metadata()["order"].split():
                    yield name, file.get_tensor(name)

    def adapter(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor) for name, tensor in self.state() if not name.endswith(MOMENTS))


def write_checkpoint(path: Path, manifest: Manifest, state: Iterable[tuple[str, Tensor]]) -> None:
    """Holds one shard in memory at a time."""
    with new_folder(path) as partial:
        files = {}
        copies = ((name, tensor.contiguous().clone()) for name, tensor in state)  # safetensors refuses shared buffers
        for number, shard in enumerate(in_buckets(copies, SHARD_BYTES), start=1):
            name = f"state-{number:05d}.safetensors"
            content = safetensors.torch.save(shard, {"order": " ".join(shard)})
            (partial / name).write_bytes(content)
            files[name] = hashlib.sha256(content).hexdigest()
        (partial / MANIFEST).write_text(manifest.model_copy(update={"files": files}).model_dump_json(), "utf-8")
