"""A process that runs rewards. They get its main thread, so `signal.alarm` works, and a hang or crash ends it alone."""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

from lorafit.tasks.grpo.rewards.function import timed_out
from lorafit.tasks.grpo.rewards.supervisor import supervise

GRACE = 0.5  # seconds in which async calls that timed out can still say so themselves
LONGEST_WAIT = 2_000_000  # seconds; `poll` takes no more
# A scheduler sends these to every process of a job, and a run that is told to stop finishes its step first.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class ProcessEnded(Exception):
    """The process ended before it answered."""


class RewardProcess:
    """Whenever it ends, so does every process that a reward started in it."""

    def __init__(self, log_file: Path | None = None) -> None:
        """What rewards print is appended to `log_file`, or without one goes where this process's output does."""
        (self.connection, calls), (self._lifeline, lifeline) = Pipe(), Pipe()
        with calls, lifeline, log_file.open("ab") if log_file else nullcontext() as output:
            descriptors = [calls.fileno(), lifeline.fileno()]
            self.process = subprocess.Popen(
                # -P: a user's random.py in the working folder must not replace the standard library's.
                [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                start_new_session=True,  # it must outlive a kill of the run's process group, to clear up
            )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def run[T](self, timeout: float, function: Callable[..., T], *args: Any) -> T:
        start = time.monotonic()
        try:
            self.connection.send((function, args))
            is_answered = self.connection.poll(min(timeout + GRACE, LONGEST_WAIT))
            result = self.connection.recv() if is_answered else ProcessEnded(timed_out(timeout))
        except (EOFError, OSError):
            result = ProcessEnded(f"ended its process ({self._cause()})")
        # An async call that timed out has answered, but what it started still runs.
        if isinstance(result, ProcessEnded) or time.monotonic() - start >= timeout:
            self.close()
        if isinstance(result, SystemExit):
            self.close()
            raise ProcessEnded(f"ended its process ({_exit_in_words(result)})")
        if isinstance(result, ProcessEnded):
            raise result
        return result

    def close(self) -> None:
        with suppress(OSError):  # it has ended already
            self._lifeline.send(None)
        self.process.wait()
        self._lifeline.close()
        self.connection.close()

    def _cause(self) -> str:
        try:
            if not self._lifeline.poll(GRACE):  # it has only closed its connection
                self._lifeline.send(None)
            code = self._lifeline.recv()
        except (EOFError, OSError):
            code = self.process.wait()
        return f"status {code}" if code >= 0 else f"killed by {signal.Signals(-code).name}"


def _exit_in_words(request: SystemExit) -> str:
    return f"status {request.code or 0}" if isinstance(request.code, int | None) else f"status 1: {request.code}"


def _serve(connection: Connection) -> NoReturn:
    """Never exits in order: that would wait for the threads and processes that a reward left."""
    os.register_at_fork(after_in_child=lambda: _on_stop_signals(signal.SIG_DFL))
    try:
        while True:
            function, args = connection.recv()
            try:
                result = function(*args)
            except SystemExit as request:
                result = SystemExit(request.code if isinstance(request.code, int | None) else str(request.code)[:500])
            with suppress(OSError):  # a closed terminal or a full disk is no failure of the reward
                sys.stdout.flush()
            connection.send(result)
    except EOFError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _on_stop_signals(handler: Any) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def main(connection: Connection, lifeline: Connection) -> None:
    _on_stop_signals(lambda *_: None)  # not SIG_IGN, which the programs that a reward starts would inherit
    supervise(lambda: _serve(connection), lifeline, closing=connection)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Connection(int(sys.argv[2])))
