"""The messages between a launcher and its node's processes, and the futures that wait for a reply."""

import itertools
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from lorafit.engine.launch.failure import Failure
from lorafit.engine.launch.nodes import Nodes
from lorafit.plan.plan import Plan

RANK = "lorafit.engine.rank:Rank"
STOP = "stop"  # tells a rank that the launcher has had a signal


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


class Ranks(Protocol):
    """What an Engine needs of its processes."""

    nodes: Nodes
    ended: Future[Exception | None]  # done once no rank is left; with the error, if they failed

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Every rank calls the method, after the commands before it. The result is rank 0's."""

    def fail(self, failure: Failure) -> None:
        """End the ranks at once, for this reason. It does not wait."""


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
