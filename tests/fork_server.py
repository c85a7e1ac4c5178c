"""A process that imports once, and then forks a copy for each program that it is asked to start.

It needs only psutil, so it also runs in vLLM's environment.
"""

import fcntl
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path

import psutil

from lorafit import processes

ROOT = Path(__file__).parents[1]


class ForkServer:
    """The owner's end."""

    def __init__(self, requests, pid):
        self._requests, self.pid, self._asking = requests, pid, threading.Lock()

    @classmethod
    def run(cls, python, module, variables):
        """`module` calls `preload`, `serve` and `become`."""
        requests, theirs = processes.new_lifeline()
        variables = variables | {"PYTHONPATH": str(ROOT)}
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "start_new_session": True}
        with theirs:
            command = [python, "-P", "-m", module, str(theirs.fileno())]
            return cls(requests, psutil.Popen(command, env=variables, pass_fds=[theirs.fileno()], **options).pid)

    def start(self, module, words, variables, output, descriptors=(), folder=None):
        """Runs `python -m module` in a new session, with these `descriptors` of ours under the same numbers."""
        replies, theirs = Pipe()
        with self._asking, theirs, Path(os.devnull).open() as nothing:
            self._requests.send((module, words, dict(variables), folder or Path.cwd(), [0, 1, 2, *descriptors]))
            with socket.fromfd(self._requests.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
                sendfds(channel, [theirs.fileno(), nothing.fileno(), output.fileno(), output.fileno(), *descriptors])
        return Forked(words, replies)


class Forked(psutil.Process):
    """Has what the tests and lorafit use of a Popen."""

    def __init__(self, args, replies):
        super().__init__(replies.recv())
        self.args, self._replies, self.returncode = args, replies, None
        replies.send("seen")  # until now it was not reaped, so its id could be looked up

    def poll(self):
        return self.wait() if self.returncode is not None or self._replies.poll() else None

    def wait(self):
        if self.returncode is None:
            with self._replies:
                self.returncode = self._replies.recv()
        return self.returncode


def preload(modules):
    """Returns the variables that they set as they are imported."""
    before = set(os.environ.items())
    gc.disable()
    for name in modules:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    return dict(os.environ.items() - before)


def become(request, set_on_import):
    module, words, variables, folder = request
    processes.on_stop_signals(signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(set_on_import | variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    if threads := variables.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    sys.argv[1:] = words
    sys.modules.pop(module, None)  # runpy warns of a module that is imported already
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def serve(requests):
    """Returns in each process that is asked for, with its request. The server exits when its owner closes the line."""
    processes.outlive_stop_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        try:
            *request, numbers = requests.recv()
        except (EOFError, OSError):
            os._exit(0)
        with socket.fromfd(requests.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
            received = recvfds(channel, 1 + len(numbers))
        if not os.fork():
            requests.close()
            _fork_and_report(Connection(received[0]), received[1:])
            renumber(received[1:], numbers)
            return request
        for descriptor in received:
            os.close(descriptor)


def _fork_and_report(replies, descriptors):
    """Returns in a new process. The old one sends the new one's id, and later its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        os.setsid()
        replies.close()
        return
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        replies.send(child)
        replies.recv()
        replies.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def renumber(descriptors, numbers):
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
