"""A process for the user's code, which gets its main thread, so `signal.alarm` works. A hang or crash ends it alone."""

import asyncio
import ctypes
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from lorafit.rl.failures import encodable
from lorafit.runs.files import open_private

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


PR_SET_CHILD_SUBREAPER = 36


def supervise(work: Callable[[], NoReturn], lifeline: Connection, closing: Connection) -> None:
    """Ends the work when `lifeline` speaks or closes, and sends its exit code there. `closing` is the work's alone."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # orphans become our children
    worker = os.fork()
    if not worker:
        lifeline.close()
        os.setpgid(0, 0)
        work()
    closing.close()
    threading.Thread(target=_kill_when_told, args=(worker, lifeline), daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)  # all at once, so that none can start another
    while _has_children() and (killed := list(filter(_kill, _children()))):
        for child in killed:
            os.waitpid(child, 0)
    with suppress(OSError):  # the run may be gone
        lifeline.send(os.waitstatus_to_exitcode(ended[1]))


def _kill_when_told(worker: int, lifeline: Connection) -> None:
    with suppress(EOFError, OSError):
        lifeline.recv()
    _kill(worker)


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):  # one started by sudo is not ours to end
        return False
    return True


def _has_children() -> bool:
    """Spares a search of all processes, which is slow when hundreds of episodes end."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _children() -> Iterator[int]:
    for process in filter(lambda path: path.name.isdecimal(), Path("/proc").iterdir()):
        with suppress(OSError):  # it has just ended
            if f"\nPPid:\t{os.getpid()}\n".encode() in (process / "status").read_bytes():
                yield int(process.name)


def load(name: str) -> Any:
    """What `file.py:name` names."""
    file, _, attribute = name.rpartition(":")
    return getattr(_module(Path(file)), attribute)


@cache
def event_loop() -> asyncio.Runner:
    """One loop for all calls, since a client that is kept between calls is tied to it."""
    return asyncio.Runner()


@cache
def _module(file: Path) -> ModuleType:
    sys.path.append(str(file.parent))  # it may import its neighbours, but a `math.py` there hides nothing
    spec = importlib.util.spec_from_file_location(f"reward_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), Connection(int(sys.argv[2])))
