"""Launches that need not import torch, transformers, Megatron or vLLM again, since a fork server has.

The server starts the `lorafit` commands of `tests.commands.Launched`, and the agents that start ranks. Each is still a
process of its own that runs the product's `__main__`. A second server starts the vLLMs of the tests' own process.

A launch is cold, as a user's is, when its test has the `cold` marker, when it sets a variable that the libraries read
on import, and on a machine with a GPU.
"""

import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from lorafit import processes
from lorafit.engine.launch.launcher import AGENT
from lorafit.noise import hide_library_noise
from lorafit.plan.gpus import find_gpus
from tests.fork_server import ForkServer, become, preload, renumber, serve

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
HARMLESS = ("HF_HUB_DISABLE_PROGRESS_BARS", "PYTHONPATH", "PYTHONSAFEPATH")
ENVIRONMENT = dict(os.environ)  # before any test has changed it
IS_POSSIBLE = not find_gpus()  # a process that has imported Megatron cannot fork one that uses CUDA

is_cold = False
_cold_spawn, _servers = processes._spawn, {}


def suits(variables):
    def read_on_import(each):
        return {name: each[name] for name in each if name.startswith(READ_ON_IMPORT) and name not in HARMLESS}

    return IS_POSSIBLE and not is_cold and read_on_import(variables) == read_on_import(ENVIRONMENT)


def server(python=sys.executable, module="tests.preloaded"):
    """It starts when it is first needed."""
    if python not in _servers:
        _servers[python] = ForkServer.run(python, module, ENVIRONMENT | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    return _servers[python]


def install(vllm=None):
    """From now on lorafit's agents are forked, and so is the program `vllm`."""

    def spawn(module, words, variables, output, descriptors):
        start = _cold_spawn
        if suits(variables) and module == AGENT:
            start = server().start
        elif suits(variables) and module == processes.__name__ and words[1] == vllm:
            start = server(str(Path(vllm).with_name("python")), "tests.sampling.forked_vllm").start
        return start(module, words, variables, output, descriptors)

    processes._spawn = spawn


def children():
    """Returns the processes that this one has started, by itself or through a server."""
    found = set(psutil.Process().children())
    for each in (psutil.Process(each.pid) for each in _servers.values()):
        own = set(each.children())  # first, or one that ends between the two looks would count as a launch
        found = (found - {each}) | (set(each.children(recursive=True)) - own)
    return found


def _fork_own_server():
    """A command gets a server of its own, so that its ranks are its descendants. Returns a request in their agents."""
    requests, theirs = processes.new_lifeline()
    if not (pid := os.fork()):
        os.setsid()
        renumber([os.open(os.devnull, os.O_RDWR) for _ in range(3)], range(3))
        return serve(theirs)
    theirs.close()
    _servers[sys.executable] = ForkServer(requests, pid)
    install()
    return None


if __name__ == "__main__":
    hide_library_noise()
    set_on_import = preload(MODULES)
    request = serve(Connection(int(sys.argv[1])))
    find_gpus.cache_clear()
    become((request[0] == "lorafit" and _fork_own_server()) or request, set_on_import)
