"""Why a job ended early, in a form that passes between processes and nodes."""

import json
import logging
import os
import signal
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from lorafit.errors import InputError, RunError
from lorafit.processes import exit_in_words

log = logging.getLogger(__name__)


class OutOfMemory(RunError):
    def __init__(self, message: str, after_loading: bool = False) -> None:
        super().__init__(message)
        self.after_loading = after_loading


@dataclass(frozen=True)
class Failure:
    # The other ranks see a failure as a `lost peer`, whose cause is elsewhere. `closed` is no fault at all.
    kind: Literal["input", "run", "memory", "lost peer", "closed"]
    problems: list[str]
    after_loading: bool = False

    @classmethod
    def of(cls, error: BaseException, who: str) -> "Failure":
        if isinstance(error, InputError):
            return cls("input", list(error.problems))
        if isinstance(error, RunError):
            return cls("run", [str(error)])
        summary = f"{who} failed: {type(error).__name__}: {error}"
        if type(error).__name__ == "OutOfMemoryError":  # by name, as torch itself may be what failed to import
            return cls("memory", [f"{who} ran out of GPU memory."])
        if type(error).__name__.startswith("Dist") or "gloo/transport" in str(error):
            return cls("lost peer", [summary])
        return cls("run", [f"{summary}\n\n{''.join(traceback.format_exception(error))}"])


def death_of(rank: int, code: int) -> Failure:
    """Describes a rank that died without reporting why."""
    if code >= 0:
        return Failure("run", [f"Rank {rank} died" + (f" with exit status {code}." if code else ".")])
    hint = " If nobody sent that, the machine may have run out of memory." if -code == signal.SIGKILL else ""
    return Failure("run", [f"Rank {rank} was {exit_in_words(code)}.{hint}"])


def publish(failure: Failure, file: Path) -> None:
    """Tell the other nodes through the run folder, unless one of them was first."""
    partial = file.with_name(f".{file.name}.{os.uname().nodename}.{os.getpid()}")
    try:
        if not file.exists():
            partial.write_text(json.dumps(asdict(failure)), encoding="utf-8")
            partial.replace(file)
    except OSError as error:
        log.warning("The other nodes could not be told of this failure: %s", error)


def published(file: Path | None) -> Failure | None:
    return Failure(**json.loads(file.read_bytes())) if file and file.exists() else None
