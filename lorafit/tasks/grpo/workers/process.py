"""A process for the user's code, which gets its main thread, so `signal.alarm` works. A hang or crash ends it alone."""

import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path
from typing import Any, NoReturn

from lorafit.runs.files import open_private
from lorafit.tasks.grpo.workers.supervisor import supervise
from lorafit.tasks.grpo.workers.user_code import encodable

GRACE = 0.5  # seconds in which async calls that timed out can still say so themselves
IMPORT_SECONDS = 600.0  # the user's file may load a model
START_SECONDS = 120.0  # for a busy machine to start a process, or to hand it a call
LONGEST_WAIT = 2_000_000  # seconds; `poll` takes no more
# A scheduler sends these to every process of a job, and a run that is told to stop finishes its step first.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
FORK, BEGUN = "fork", "begun"
NO_ROOM = (
    "{key}: no process can be started for it ({error}). Raise the limits on open files and on processes "
    "(`ulimit -n`, `ulimit -u`), or free some memory."
)


class ProcessEnded(Exception):
    """The process ended before it answered."""


class TimedOut(ProcessEnded):
    """It was ended for taking too long."""


class NeverBegan(ProcessEnded):
    """It ended before it took up the call."""


class Worker:
    """Whenever it ends, so does every process that was started in it."""

    def __init__(self, calls: Connection, lifeline: Connection, process: subprocess.Popen[bytes] | None = None) -> None:
        self._calls, self._lifeline, self._process = calls, lifeline, process

    @classmethod
    def start(cls, log_file: Path | None = None) -> "Worker":
        """What it prints is appended to `log_file`, or without one goes where this process's output does."""
        (calls, its_calls), (lifeline, its_lifeline) = Pipe(), Pipe()
        if log_file:
            log_file.parent.mkdir(parents=True, exist_ok=True)
        with (
            its_calls,
            its_lifeline,
            open(log_file, "ab", opener=open_private) if log_file else nullcontext() as output,
        ):
            descriptors = [its_calls.fileno(), its_lifeline.fileno()]
            process = subprocess.Popen(
                # -P: a user's random.py in the working folder must not replace the standard library's.
                [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                start_new_session=True,  # it must outlive a kill of the run's process group, to clear up
            )
        return cls(calls, lifeline, process)

    def fork(self) -> "Worker":
        """A copy, with all that this one has imported. It ends with this one, if not before."""
        # Every descriptor is opened before the request is sent, so that running out of them leaves no half of one.
        with _as_socket(self._calls) as channel:
            (calls, its_calls), (lifeline, its_lifeline) = Pipe(), Pipe()
            with its_calls, its_lifeline, suppress(OSError):  # if this one has ended, the copy's first call says so
                self._calls.send(FORK)
                sendfds(channel, [its_calls.fileno(), its_lifeline.fileno()])
        return Worker(calls, lifeline)

    @property
    def alive(self) -> bool:
        return not self._lifeline.closed and not self._lifeline.poll()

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
        with suppress(EOFError, OSError):  # it has ended already
            self._lifeline.send(None)
            self._lifeline.recv()  # comes once its last descendant has gone
        if self._process:
            self._process.wait()
        self._lifeline.close()
        self._calls.close()

    def _cause(self) -> str:
        try:
            if not self._lifeline.poll(GRACE):  # it has only closed its connection
                self._lifeline.send(None)
            code = self._lifeline.recv()
        except (EOFError, OSError):
            code = self._process.wait() if self._process else -signal.SIGKILL
        names = {number.value: number.name for number in signal.Signals}  # most real-time signals have none
        return f"status {code}" if code >= 0 else f"killed by {names.get(-code, f'signal {-code}')}"


def loading_failure(ended: ProcessEnded) -> str:
    return f"cannot be loaded: importing its file {'hangs' if isinstance(ended, TimedOut) else f'exits: it {ended}'}"


def _exit_in_words(request: SystemExit) -> str:
    code = request.code
    return f"status {code or 0}" if isinstance(code, int | None) else encodable(f"status 1: {code}")


def _as_socket(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)


def _serve(connection: Connection) -> NoReturn:
    """Never exits in order: that would wait for the threads and processes that the user's code left."""
    _outlive_stop_signals()
    os.register_at_fork(after_in_child=lambda: _on_stop_signals(signal.SIG_DFL))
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
            with suppress(OSError):  # a closed terminal or a full disk is no failure of the user's code
                sys.stdout.flush()
            connection.send((seconds, result))
    except EOFError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _fork(connection: Connection) -> None:
    with suppress(ChildProcessError):  # copies that have ended
        while os.waitpid(0, os.WNOHANG)[0]:
            pass
    with _as_socket(connection) as channel:
        its_calls, its_lifeline = recvfds(channel, 2)
    with Connection(its_calls) as calls, Connection(its_lifeline) as lifeline:
        try:
            is_copy = not os.fork()
        except OSError:  # the copy's first call finds its connection closed, and the other copies live on
            return
        if is_copy:
            connection.close()
            main(calls, lifeline)
            os._exit(0)


def _outlive_stop_signals() -> None:
    _on_stop_signals(lambda *_: None)  # not SIG_IGN, which the programs that it starts would inherit


def _on_stop_signals(handler: Any) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def main(connection: Connection, lifeline: Connection) -> None:
    _outlive_stop_signals()
    supervise(lambda: _serve(connection), lifeline, closing=connection)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Connection(int(sys.argv[2])))
