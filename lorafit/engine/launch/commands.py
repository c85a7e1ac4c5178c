"""The messages between a launcher and its processes, failures among them, and the futures that wait for a reply."""

import itertools
import json
import logging
import os
import signal
import threading
import traceback
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from lorafit.engine.launch.nodes import Nodes
from lorafit.errors import InputError, RunError
from lorafit.plan.plan import Plan
from lorafit.processes import exit_in_words

log = logging.getLogger(__name__)

RANK = "lorafit.engine.rank:Rank"
STOP = "stop"  # tells a rank that the launcher has had a signal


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


@dataclass(frozen=True)
class Assignment:
    """What a launcher asks of its ranks."""

    plan: Plan
    request: Mapping[str, Any] = field(default_factory=dict)  # the user's keys and flags, on which all nodes must agree
    entry: str = RANK  # a class, as `module:name`, which is made with the World and whose methods are the commands

    def differences(self, other: "Assignment") -> list[str]:
        """The layouts are not compared: unequal nodes may each choose another, and all take node 0's."""
        ours, theirs = ({**each.request, "--nproc": each.plan.layout.ranks} for each in (self, other))
        return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


@dataclass(frozen=True)
class StartRanks:
    """The launcher's one message to its agent."""

    assignment: Assignment
    nodes: Nodes
    has_gpus: bool


@dataclass(frozen=True)
class Command:
    """A call of a method, which every rank makes."""

    number: int
    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Reply:
    number: int
    value: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class Joined:
    """A rank has met all the others."""

    failure_file: Path  # the same on all nodes, and new for each attempt


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Done:
    """A rank has obeyed its last command."""

    failure: Failure | None  # the task's, which only node 0 has seen


@dataclass(frozen=True)
class Exited:
    """The agent reports that one of its ranks has gone."""

    local_rank: int
    code: int


class Refused(Exception):
    """Wraps an error that every rank raises, and that leaves them able to go on. Any other error ends the job."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Pending:
    """The futures that wait for a Reply."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._futures: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def add(self) -> tuple[int, Future[Any]]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # what has been sent cannot be called back
        with self._lock:
            if self.error:
                raise self.error
            self._futures[number := next(self._numbers)] = future
        return number, future

    def resolve(self, reply: Reply) -> None:
        with self._lock:
            future = self._futures.pop(reply.number, None)  # None once all have been failed
        if future and reply.error:
            future.set_exception(reply.error)
        elif future:
            future.set_result(reply.value)

    def fail(self, error: Exception) -> None:
        """No more replies will come. The first error stays, and later calls raise it too."""
        with self._lock:
            self.error = self.error or error
            futures, self._futures = self._futures, {}
        for future in futures.values():
            future.set_exception(self.error)
