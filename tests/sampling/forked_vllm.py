"""The fork server for real vLLM on a CPU, which runs in vLLM's own environment.

A cold `vllm serve` imports itself three times: in the API server, to inspect the model, and in the engine. Here the
server is a fork, the inspection runs in it, and the engine is forked from it. Nothing else of vLLM is changed.
"""

import os
import sys
from multiprocessing.connection import Connection

from tests.fork_server import become, preload, serve

MODULES = [
    *(f"vllm.entrypoints.cli.{name}" for name in ("main", "serve", "benchmark.main", "openai", "run_batch", "launch")),
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.qwen3",
]


def run_here(_program, command):
    """Takes the place of the `exec` with which lorafit's supervised process becomes vLLM."""
    from vllm.entrypoints.cli.main import main

    os.execvp, sys.argv = execvp, command
    sys.exit(main())


if __name__ == "__main__":
    os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="-1")
    set_on_import = preload(MODULES)
    from vllm import envs
    from vllm.model_executor.models import registry

    envs.environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
    registry._run_in_subprocess = lambda inspect: inspect()
    execvp, os.execvp = os.execvp, run_here
    become(serve(Connection(int(sys.argv[1]))), set_on_import)
