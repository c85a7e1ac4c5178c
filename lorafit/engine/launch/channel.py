"""The line between a launcher and each process that it starts: a Unix socket in a folder only this user can open.

It is also the lifeline. However the launcher dies, the line closes, and each process ends its own process group.
"""

import os
import signal
import threading
from dataclasses import dataclass
from multiprocessing.connection import Client
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from lorafit.engine.launch.failure import Failure
from lorafit.engine.launch.signals import stop_signals

STOP = "stop"


@dataclass(frozen=True)
class Hello:
    pid: int
    rank: int | None  # None for torchrun


@dataclass(frozen=True)
class Joined:
    failure_file: Path  # the same on all nodes, and new for each attempt


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


@dataclass(frozen=True)
class Done:
    failure: Failure | None  # of the task, which only node 0 has seen


@dataclass(frozen=True)
class ExitCodes:
    by_rank: dict[int, int]


class Channel:
    """The started process's end."""

    def __init__(self, address: str, rank: int | None) -> None:
        self.told_to_stop = False
        for number in stop_signals():  # Slurm signals every process of a job, not only the launcher
            signal.signal(number, self._note_stop)
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self._connection = Client(address, "AF_UNIX")
        self._sending = threading.Lock()
        self.send(Hello(os.getpid(), rank))
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: Any) -> None:
        with self._sending:
            self._connection.send(message)

    def _note_stop(self, *_: Any) -> None:
        self.told_to_stop = True

    def _listen(self) -> None:
        try:
            while True:
                message = self._connection.recv()
                if message == STOP:
                    self._note_stop()
                else:
                    self.inbox.put(message)
        except (EOFError, OSError):
            os.killpg(os.getpid(), signal.SIGKILL)
