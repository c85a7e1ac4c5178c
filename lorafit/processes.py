"""Child processes that end with their parent: the ranks, reward workers, vLLM and the data pool.

Each runs under a small supervisor process, which holds one end of a socket called the lifeline. Only the parent holds
the other end, so the lifeline closes however the parent dies. The supervisor then kills the child and what it started.
"""

import atexit
import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, NoReturn, Self

# A scheduler sends these to every process of a job, and a run that is told to stop finishes its step first.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
GRACE_SECONDS = 5  # between SIGTERM and SIGKILL, for a program that `Child.run` started
PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 1, 15, 36

_PARENT_ENDS: weakref.WeakSet[Connection] = weakref.WeakSet()


def new_lifeline() -> tuple[Connection, Connection]:
    """Returns the parent's end and the supervisor's. A process that is forked later does not get the parent's."""
    ours, theirs = Pipe()
    _PARENT_ENDS.add(ours)
    return ours, theirs


class Child:
    """The parent's handle on a supervised process. Any thread may use it."""

    def __init__(self, lifeline: Connection, supervisor: subprocess.Popen[bytes] | None = None) -> None:
        self.supervisor = supervisor  # None if another process forked it
        self._lifeline, self._reading = lifeline, threading.Lock()
        self._exit_code: int | None = None

    @classmethod
    def start(
        cls,
        module: str,
        lines: Sequence[Connection] = (),
        output: IO[bytes] | None = None,
        variables: Mapping[str, str] = os.environ,
        arguments: Sequence[str] = (),
    ) -> Self:
        """Run a module of lorafit, which gets its lifeline and these `lines` from `inherited_lines`."""
        ours, theirs = new_lifeline()
        descriptors, variables = [line.fileno() for line in (theirs, *lines)], dict(variables)
        if (source := Path(__file__).parents[1]) == Path.cwd():  # `python -m lorafit` in a checkout
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source), variables.get("PYTHONPATH")]))
        with theirs:
            words = [",".join(map(str, descriptors)), *arguments]
            return cls(ours, _spawn(module, words, variables, output, descriptors))

    @classmethod
    def run(cls, command: Sequence[str], output: IO[bytes], variables: Mapping[str, str]) -> Self:
        """Run any program."""
        return cls.start(__name__, output=output, variables=variables, arguments=command)

    def exit_code(self, seconds: float | None = 0) -> int | None:
        """Wait until it and its descendants have gone, or return None after `seconds`. A signal's code is negative."""
        if self._exit_code is None and self._lifeline.poll(seconds):
            with self._reading:
                if self._exit_code is None:
                    try:
                        self._exit_code = self._lifeline.recv()
                    except (EOFError, OSError):  # the supervisor itself died
                        self._exit_code = self.supervisor.wait() if self.supervisor else -signal.SIGKILL
        return self._exit_code

    def end(self, seconds: float | None = None) -> int | None:
        """Kill it unless it has ended, and return its `exit_code`."""
        with suppress(OSError):  # it has ended already
            self._lifeline.send(None)
        if (code := self.exit_code(seconds)) is not None:
            self._lifeline.close()
            if self.supervisor:
                self.supervisor.wait()
        return code


def exit_in_words(code: int) -> str:
    names = {number.value: number.name for number in signal.Signals}  # most real-time signals have none
    return f"status {code}" if code >= 0 else f"killed by {names.get(-code, f'signal {-code}')}"


def inherited_lines() -> list[Connection]:
    """In a module that `Child.start` runs, returns its lifeline and then the other lines."""
    descriptors = [int(word) for word in sys.argv[1].split(",")]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return [Connection(descriptor) for descriptor in descriptors]


def end_with_parent(
    lifeline: Connection, lines: Sequence[Connection] = (), grace: float = 0, spares_sessions: bool = False
) -> None:
    """Fork, and return in the new process. The old one stays behind as its supervisor, and closes its copy of `lines`.

    When the lifeline closes or brings a message, the supervisor kills the new process, `grace` seconds after a SIGTERM.
    However that process ends, all its descendants are killed too. `spares_sessions` leaves out those with a process
    group of their own, which must then end by themselves.
    """
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans become the supervisor's children, so that it can find them
    if not (child := fork()):
        os.setpgid(0, 0)
        lifeline.close()
        return
    try:
        for line in lines:
            line.close()
        threading.Thread(target=_kill_when_told, args=(child, lifeline, grace), daemon=True).start()
        while (ended := os.wait())[0] != child:
            pass
        _kill_descendants(child, spares_sessions)
        with suppress(OSError):  # the parent may be gone
            lifeline.send(os.waitstatus_to_exitcode(ended[1]))
        os._exit(0)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)


def fork() -> int:
    """As `os.fork`, but the kernel kills the new process when the calling thread ends."""
    parent = os.getpid()
    if not (child := os.fork()):
        _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    return child


def on_stop_signals(handler: Any) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, handler)


def outlive_stop_signals() -> None:
    on_stop_signals(lambda *_: None)  # not SIG_IGN, which the programs that it starts would inherit


def set_name(name: str) -> None:
    """`top` and `ps -e` show its first 15 bytes."""
    _prctl(PR_SET_NAME, name.encode())


def collect_rarely() -> None:
    """Spare a command two seconds of searching torch's long-lived objects for garbage.

    A rank must not call this, since its garbage may hold VRAM.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _spawn(
    module: str, words: Sequence[str], variables: dict[str, str], output: IO[bytes] | None, descriptors: Sequence[int]
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        # -P: a user's random.py in the working folder must not replace the standard library's.
        [sys.executable, "-P", "-m", module, *words],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C is for the parent, and the supervisor must outlive a kill of its group
    )


def _kill_when_told(child: int, lifeline: Connection, grace: float) -> None:
    with suppress(EOFError, OSError):
        lifeline.recv()
    if grace and _signal(-child, signal.SIGTERM):
        time.sleep(grace)
    _signal(child)


def _kill_descendants(leader: int, spares_sessions: bool) -> None:
    if _signal(-leader):  # the whole group at once, so that none of it can start another process
        with suppress(ChildProcessError):
            while spares_sessions:  # a killed process holds its VRAM until it has gone
                os.waitpid(-leader, 0)
    # `timeout`, `setsid` and most sandboxes start groups of their own.
    while not spares_sessions and _has_children() and (killed := list(filter(_signal, _children()))):
        for child in killed:
            os.waitpid(child, 0)


def _signal(pid: int, number: int = signal.SIGKILL) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):  # a process that sudo started is not ours to end
        return False
    return True


def _has_children() -> bool:
    """This spares a search of all processes, which is slow when hundreds of episodes end."""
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


def _prctl(option: int, value: int | bytes) -> None:
    if sys.platform == "linux":  # elsewhere only the data pool runs, and its lifeline is enough
        first = value if isinstance(value, bytes) else ctypes.c_ulong(value)
        ctypes.CDLL(None).prctl(option, first, *map(ctypes.c_ulong, (0, 0, 0)))


def _close_parent_ends() -> None:
    """Otherwise a forked process that outlived a killed parent would keep the parent's children alive."""
    for line in list(_PARENT_ENDS):
        line.close()


def _become(command: list[str]) -> NoReturn:
    outlive_stop_signals()
    end_with_parent(inherited_lines()[0], grace=GRACE_SECONDS)
    for warning in (signal.SIGUSR1, signal.SIGUSR2):  # the program ignores a time limit's warning, so the step can end
        signal.signal(warning, signal.SIG_IGN)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)


os.register_at_fork(after_in_child=_close_parent_ends)

if __name__ == "__main__":
    _become(sys.argv[2:])
