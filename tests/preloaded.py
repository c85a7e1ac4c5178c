"""A fork server that has imported torch, transformers and Megatron, so that the tests' launches need not.

It starts the `lorafit` commands of `tests.commands.Launched`, and the agents that start ranks. Each is still a process
of its own that runs the product's `__main__`. A launch is cold, as a user's is, when its test has the `cold` marker,
when it sets a variable that the libraries read on import, and on a machine with a GPU.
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
from functools import cache
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recvfds, sendfds
from pathlib import Path

import psutil

from lorafit import processes
from lorafit.engine.launch.cluster import AGENT
from lorafit.noise import hide_library_noise
from lorafit.plan.gpus import find_gpus

# lorafit.cli is left out, since it looks at its terminal on import.
MODULES = [
    "lorafit.backends.megatron.trainer",
    "lorafit.backends.fsdp2.trainer",
    "lorafit.engine.engine",
    "lorafit.engine.rank",
    "lorafit.sampling.build",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.qwen3.modeling_qwen3",
    "typer",
]
READ_ON_IMPORT = ("HF_", "LANG", "LC_", "LD_", "PYTHON", "TMPDIR", "TRITON_")
HARMLESS = ("HF_HUB_DISABLE_PROGRESS_BARS", "PYTHONPATH")
ENVIRONMENT = dict(os.environ)  # before any test has changed it
IS_POSSIBLE = not find_gpus()  # a process that has imported Megatron cannot fork one that uses CUDA

is_cold = False
_cold_spawn, _asking = processes._spawn, threading.Lock()


class Forked(psutil.Process):
    """Has what the tests and lorafit use of a Popen."""

    def __init__(self, replies):
        super().__init__(replies.recv())
        self._replies, self.returncode = replies, None
        replies.send("seen")  # until now it was not reaped, so its id could be looked up

    def poll(self):
        return self.wait() if self.returncode is not None or self._replies.poll() else None

    def wait(self):
        if self.returncode is None:
            with self._replies:
                self.returncode = self._replies.recv()
        return self.returncode


def suits(variables):
    def read_on_import(each):
        return {name: each[name] for name in each if name.startswith(READ_ON_IMPORT) and name not in HARMLESS}

    return IS_POSSIBLE and not is_cold and read_on_import(variables) == read_on_import(ENVIRONMENT)


def start(module, words, variables, folder, descriptors):
    """Runs `python -m module`, in a new session. `descriptors` maps each of its file descriptors to one of ours."""
    replies, theirs = Pipe()
    with _asking, theirs:
        requests = _server()[0]
        requests.send((module, words, dict(variables), str(folder), list(descriptors)))
        with socket.fromfd(requests.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
            sendfds(channel, [theirs.fileno(), *descriptors.values()])
    return Forked(replies)


def install():
    """From now on, lorafit's agents come from the server."""

    def spawn(module, words, variables, output, descriptors):
        if module != AGENT or not suits(variables):
            return _cold_spawn(module, words, variables, output, descriptors)
        with Path(os.devnull).open() as nothing:
            standard = {0: nothing.fileno(), 1: output.fileno(), 2: output.fileno()}
            return start(module, words, variables, Path.cwd(), standard | {each: each for each in descriptors})

    processes._spawn = spawn


def children():
    """The processes that this one has started, by itself or through the server."""
    own = set(psutil.Process().children())
    if not _server.cache_info().currsize:
        return own
    server = psutil.Process(_server()[1].pid)
    return (own - {server}) | (set(server.children(recursive=True)) - set(server.children()))


@cache
def _server():
    requests, theirs = processes.new_lifeline()
    command = [sys.executable, "-P", __file__, str(theirs.fileno())]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "start_new_session": True}
    with theirs:
        variables = ENVIRONMENT | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        return requests, subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()], **options)


def _serve(requests):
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
            _renumber(received[1:], numbers)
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


def _renumber(descriptors, numbers):
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _fork_own_server():
    """A command gets a server of its own, so that its ranks are its descendants. Returns a request in their agents."""
    global _server
    requests, theirs = processes.new_lifeline()
    if not os.fork():
        os.setsid()
        _renumber([os.open(os.devnull, os.O_RDWR) for _ in range(3)], range(3))
        return _serve(theirs)
    theirs.close()
    _server = lambda: (requests, None)  # noqa: E731
    install()
    return None


def _main():
    hide_library_noise()
    gc.disable()
    for name in MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    set_on_import = dict(os.environ.items() - ENVIRONMENT.items())
    request = _serve(Connection(int(sys.argv[1])))
    module, words, variables, folder = (request[0] == "lorafit" and _fork_own_server()) or request
    processes.on_stop_signals(signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(set_on_import | variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    if threads := variables.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    find_gpus.cache_clear()
    sys.argv[1:] = words
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
