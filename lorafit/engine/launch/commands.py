"""Commands to the ranks, and their answers as futures."""

import itertools
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from lorafit.engine.launch.failure import Failure
from lorafit.engine.launch.nodes import Nodes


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
