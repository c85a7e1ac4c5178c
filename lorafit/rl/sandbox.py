"""Processes for the user's rewards, tools and environments, so that a hang or a crash costs only one call.

The code runs on its process's main thread, so `signal.alarm` works. This is no defence against hostile code.
"""

import asyncio
import importlib.util
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from lorafit.processes import (
    Child,
    end_with_parent,
    exit_in_words,
    inherited_lines,
    new_lifeline,
    on_stop_signals,
    outlive_stop_signals,
)
from lorafit.rl.failures import encodable
from lorafit.runs.files import open_log

GRACE = 0.5  # An async call that timed out has this many more seconds to say so itself.
IMPORT_SECONDS = 600.0  # The user's file may load a model.
START_SECONDS = 120.0  # A busy machine may take this long to start a process, or to hand it a call.
LONGEST_WAIT = 2_000_000  # seconds; `poll` takes no more
FORK, BEGUN = "fork", "begun"
NO_ROOM = (
    "{key}: no process can be started for it ({error}). Raise the limits on open files and on processes "
    "(`ulimit -n`, `ulimit -u`), or free some memory."
)


class ProcessEnded(Exception):
    """The process ended before it answered."""


class TimedOut(ProcessEnded):
    """The process was ended because the call took too long."""


class NeverBegan(ProcessEnded):
    """The process ended before it took up the call."""


class CodeWorker:
    """A process that runs one call at a time. When it ends, so does every process that was started in it."""

    def __init__(self, calls: Connection, child: Child) -> None:
        self._calls, self._child = calls, child

    @classmethod
    def start(cls, log_file: Path | None = None) -> "CodeWorker":
        """Start a worker. What it prints is appended to `log_file`, or else goes where this process's output does."""
        calls, its_calls = Pipe()
        with its_calls, open_log(log_file) if log_file else nullcontext() as output:
            return cls(calls, Child.start(__name__, [its_calls], output))

    def fork(self) -> "CodeWorker":
        """Start a copy that has all that this worker has imported. The copy ends when this worker does, or before."""
        # Every descriptor is opened before the request is sent, so that running out of them leaves no half of one.
        with _as_socket(self._calls) as channel:
            (calls, its_calls), (lifeline, its_lifeline) = Pipe(), new_lifeline()
            with its_calls, its_lifeline, suppress(OSError):  # If this one has ended, the copy's first call fails.
                self._calls.send(FORK)
                sendfds(channel, [its_calls.fileno(), its_lifeline.fileno()])
        return CodeWorker(calls, Child(lifeline))

    @property
    def alive(self) -> bool:
        return self._child.exit_code() is None

    def run[T](self, timeout: float, function: Callable[..., T], *args: Any) -> T:
        """The worker counts the call's time, so a slow start and an answer that is read late cost it nothing."""
        failed: type[ProcessEnded] = NeverBegan
        limit = min(timeout + GRACE, LONGEST_WAIT)
        result: Any
        try:
            self._calls.send((function, args))
            if self._calls.poll(START_SECONDS) and self._calls.recv() == BEGUN:
                failed = ProcessEnded
                seconds, result = self._calls.recv() if self._calls.poll(limit) else (limit, None)
                result = result if seconds < limit else TimedOut()
            else:
                result = NeverBegan(f"did not answer for {START_SECONDS:g} s")
        except (EOFError, OSError):
            result = failed(f"ended its process ({self._cause()})")
        if isinstance(result, SystemExit):
            result = ProcessEnded(f"ended its process ({_exit_in_words(result)})")
        if isinstance(result, ProcessEnded):
            self.close()
            raise result
        return result

    def close(self) -> None:
        self._child.end()
        self._calls.close()

    def _cause(self) -> str:
        self._child.exit_code(GRACE)  # It is killed only if it has closed its connection and lives on.
        return exit_in_words(self._child.end() or 0)


def loading_failure(ended: ProcessEnded) -> str:
    return f"cannot be loaded: importing its file {'hangs' if isinstance(ended, TimedOut) else f'exits: it {ended}'}"


def _exit_in_words(request: SystemExit) -> str:
    code = request.code
    return f"status {code or 0}" if isinstance(code, int | None) else encodable(f"status 1: {code}")


def _as_socket(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def _serve(connection: Connection) -> NoReturn:
    """Answer calls, and leave by `os._exit`: a normal exit would wait for threads that the user's code left."""
    outlive_stop_signals()
    os.register_at_fork(after_in_child=lambda: on_stop_signals(signal.SIG_DFL))
    try:
        while True:
            if (message := connection.recv()) == FORK:
                _fork(connection)
                continue
            function, args = message
            connection.send(BEGUN)
            start = time.monotonic()
            try:
                result = function(*args)
            except SystemExit as request:
                result = SystemExit(request.code if isinstance(request.code, int | None) else str(request.code)[:500])
            seconds = time.monotonic() - start
            with suppress(OSError):  # A closed terminal or a full disk is no failure of the user's code.
                sys.stdout.flush()
            connection.send((seconds, result))
    except EOFError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _fork(connection: Connection) -> None:
    with suppress(ChildProcessError):  # Reap the copies that have ended.
        while os.waitpid(0, os.WNOHANG)[0]:
            pass
    with _as_socket(connection) as channel:
        its_calls, its_lifeline = recvfds(channel, 2)
    with Connection(its_calls) as calls, Connection(its_lifeline) as lifeline:
        try:
            is_copy = not os.fork()
        except OSError:  # The copy's first call finds its connection closed, and the other copies live on.
            return
        if is_copy:
            connection.close()
            main(lifeline, calls)


def main(lifeline: Connection, calls: Connection) -> NoReturn:
    outlive_stop_signals()
    end_with_parent(lifeline, [calls])
    _serve(calls)


def load(name: str) -> Any:
    """Import the object that `file.py:name` names."""
    file, _, attribute = name.rpartition(":")
    return getattr(_module(Path(file)), attribute)


@cache
def event_loop() -> asyncio.Runner:
    """Return the one loop that all calls share, since a client that is kept between calls is tied to it."""
    return asyncio.Runner()


@cache
def _module(file: Path) -> ModuleType:
    sys.path.append(str(file.parent))  # It may import its neighbours, but a `math.py` there hides nothing.
    spec = importlib.util.spec_from_file_location(f"reward_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    main(*inherited_lines())
