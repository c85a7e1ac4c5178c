"""Runs work in a child process, and leaves none of its descendants behind.

A process group is not enough: `timeout`, `setsid` and most sandboxes start their own.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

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
