"""What the server keeps under `--output`. The checkpoint tinker://RUN/KIND/NAME is the folder RUN/KIND/NAME there."""

import re
import shutil
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError

from lorafit.errors import InputError, RunError
from lorafit.runs.files import PARTIAL, replace_text, scratch_path, writing
from lorafit.server.protocol import Lora, Save

STATES, SAMPLERS, EXTERNAL = "weights", "sampler_weights", "external_weights"
TYPES = {STATES: "training", SAMPLERS: "sampler", EXTERNAL: "external"}  # the SDK's name for each kind
RUN = re.compile(r"[0-9a-f]{16}:train:[0-9]{1,19}")
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.+=,@-]{0,127}")
RUN_FILE, BASE_FILE = "run.json", "base-fingerprint.txt"


class NotFound(InputError):
    pass


class Address(NamedTuple):
    """A checkpoint. Only `of` and `parse` make one, so that no part of it can lead out of the store."""

    run: str
    kind: str
    name: str

    @classmethod
    def of(cls, run: str, kind: str, name: str) -> Self:
        if not RUN.fullmatch(run) or kind not in TYPES:
            raise NotFound(f"There is no checkpoint {f'tinker://{run}/{kind}/{name}'[:200]!r} on this server.")
        if not NAME.fullmatch(name):
            raise InputError(
                f"The name {name[:200]!r} must be 1 to 128 of the characters A-Z a-z 0-9 _ . + = , @ -, "
                "and start with a letter, a digit or _."
            )
        return cls(run, kind, name)

    @classmethod
    def parse(cls, path: str) -> Self:
        if not path.startswith("tinker://") or len(parts := path.removeprefix("tinker://").split("/")) != 3:
            raise InputError(f"{path[:200]!r} is not a path like tinker://RUN/{STATES}/NAME.")
        return cls.of(*parts)

    def __str__(self) -> str:
        return f"tinker://{'/'.join(self)}"


class RunRecord(BaseModel):
    """run.json."""

    id: str
    lora: Lora
    user_metadata: dict[str, str] | None
    created: datetime


class Note(BaseModel):
    """What the client said of a checkpoint. It lies beside the folder, which stays an ordinary checkpoint."""

    expires_at: datetime | None = None
    user_metadata: dict[str, str] | None = None


class Store:
    """Any thread may read it. Only the Engine's thread changes it, so nothing vanishes while the ranks read it."""

    def __init__(self, root: Path) -> None:
        self.root, self.offloaded = root, root / ".offloaded-adapters"

    def open(self, fingerprint: str) -> None:
        """Refuse the folder of another base, and tidy what a killed server left."""
        base = self.root / BASE_FILE
        if base.exists() and base.read_text() != fingerprint and self.run_ids():
            raise InputError(f"--output: {self.root} holds the adapters of another model. Name another folder.")
        replace_text(base, fingerprint)
        shutil.rmtree(self.offloaded, ignore_errors=True)
        for scratch in [path for run in self.run_ids() for path in (self.root / run).glob(f"*/.*{PARTIAL}")]:
            folder = scratch.with_name(scratch.name[1:].removesuffix(PARTIAL))
            if (scratch / "old").is_dir() and not folder.exists():  # it was killed in the middle of an overwrite
                (scratch / "old").rename(folder)
            shutil.rmtree(scratch, ignore_errors=True)

    def run_ids(self) -> list[str]:
        return [file.parent.name for file in self.root.glob(f"*/{RUN_FILE}") if RUN.fullmatch(file.parent.name)]

    def run(self, run: str) -> RunRecord:
        if not RUN.fullmatch(run) or not (file := self.root / run / RUN_FILE).is_file():
            raise NotFound(f"There is no training run {run[:200]!r} on this server.")
        return _read(RunRecord, file)

    def add_run(self, record: RunRecord) -> None:
        with writing(self.root / record.id):
            (self.root / record.id).mkdir(0o700, exist_ok=True)
        replace_text(self.root / record.id / RUN_FILE, record.model_dump_json())

    def checkpoints(self, run: str) -> list[Address]:
        folders = [folder for kind in TYPES for folder in (self.root / run / kind).glob("*/")]
        return [Address.of(run, each.parent.name, each.name) for each in folders if NAME.fullmatch(each.name)]

    def folder(self, address: Address) -> Path:
        if not (folder := self.root.joinpath(*address)).is_dir():
            raise NotFound(f"There is no checkpoint {address} on this server.")
        return folder

    def note(self, address: Address) -> Note:
        file = self._note_file(address)
        return _read(Note, file) if file.exists() else Note()

    def save(self, address: Address, write: Callable[[Path], object], request: Save, overwrite: bool = False) -> None:
        folder = self.root.joinpath(*address)
        if folder.exists() and not overwrite:
            hint = "pass overwrite=True" if address.kind == STATES else "delete it"
            raise InputError(f"{address} exists. Give another name, or {hint}.")
        self._note_file(address).unlink(missing_ok=True)  # first, so that an earlier expiry never hits the new weights
        write(folder)
        self._write_note(address, request.ttl_seconds, request.user_metadata)

    def set_ttl(self, address: Address, seconds: int | None) -> None:
        self.folder(address)
        self._write_note(address, seconds, self.note(address).user_metadata)

    def delete(self, address: Address) -> None:
        folder = self.folder(address)
        with writing(folder):
            shutil.rmtree(folder.rename(scratch_path(folder)))  # a half-removed checkpoint is never listed
            self._note_file(address).unlink(missing_ok=True)

    def expired(self) -> Iterator[Address]:
        for address in (each for run in self.run_ids() for each in self.checkpoints(run)):
            if self.has_expired(address):
                yield address

    def has_expired(self, address: Address) -> bool:
        return (end := self.note(address).expires_at) is not None and end < datetime.now(UTC)

    def _write_note(self, address: Address, ttl: int | None, metadata: dict[str, str] | None) -> None:
        note = Note(expires_at=datetime.now(UTC) + timedelta(seconds=ttl) if ttl else None, user_metadata=metadata)
        replace_text(self._note_file(address), note.model_dump_json())

    def _note_file(self, address: Address) -> Path:
        return self.root / address.run / address.kind / f".{address.name}.json"


def _read[M: BaseModel](kind: type[M], file: Path) -> M:
    try:
        return kind.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        raise RunError(f"{file} is damaged or unreadable.") from None
