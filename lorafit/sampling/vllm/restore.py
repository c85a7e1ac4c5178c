"""Leaves outside servers as a run found them, however the run ends.

A process of its own does it, `python -m lorafit.sampling.vllm.restore`, since a rank may be killed at any time.
It reads what to undo as a line of JSON, and undoes it at the next line or when its input closes.
"""

import json
import logging
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import PurePath
from subprocess import PIPE

from lorafit.errors import RunError
from lorafit.processes import outlive_stop_signals
from lorafit.sampling.vllm.client import Server, concurrently

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Undo:
    """What a run will change on one server: it loads adapters from a folder, or else it overwrites the base."""

    url: str
    timeout: float
    adapter_folder: str | None = None
    weights_path: str | None = None  # from which the server loaded its base; None for wherever it last did
    weight_version: str | None = None


@contextmanager
def restored_afterwards(undos: Sequence[Undo]) -> Iterator[None]:
    command = [sys.executable, "-P", "-m", __name__]
    process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, start_new_session=True)
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):  # it has already ended, which the next line finds
        print(json.dumps([asdict(undo) for undo in undos]), file=process.stdin, flush=True)
    if not process.stdout.readline():
        raise RunError(f"The process that restores the servers afterwards ended with status {process.wait()}.")
    try:
        yield
    finally:
        # A failure must not hide the error that ended the run, or fail a run that is done.
        for failure in process.communicate("\n")[0].splitlines():
            log.warning("%s", failure)
        if process.returncode:
            log.warning("The process that restores the servers ended with status %d. Restart them.", process.returncode)


def _restore(undo: Undo) -> str | None:
    """Returns what went wrong, as one line."""
    with closing(Server(undo.url, undo.timeout)) as server:
        try:
            if undo.adapter_folder:
                _unload_adapters(server, undo.adapter_folder)
            else:
                _reload_base(server, undo)
        except RunError as error:
            left = "the run's adapter" if undo.adapter_folder else "the run's merged weights, until it is restarted"
            return " ".join(f"vLLM at {undo.url} may still hold {left}. {error}".split())
    return None


def _unload_adapters(server: Server, folder: str) -> None:
    for model in server.get("/v1/models")["data"]:
        if model.get("parent") and PurePath(model["root"]).is_relative_to(folder):
            server.post("/v1/unload_lora_adapter", {"lora_name": model["id"]})


def _reload_base(server: Server, undo: Undo) -> None:
    server.post("/pause", mode="wait")
    try:
        server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": undo.weights_path}})
        if not server.post("/reset_prefix_cache")["success"]:
            raise RunError("Its prefix cache could not be reset.")
        server.post("/update_weight_version", {"new_version": undo.weight_version})
    finally:
        server.post("/resume")


def main() -> None:
    outlive_stop_signals()
    undos = [Undo(**fields) for fields in json.loads(sys.stdin.readline())]
    print("ready", flush=True)
    sys.stdin.readline()
    for failure in filter(None, concurrently(_restore, undos)):
        print(failure, file=sys.stderr, flush=True)  # the ranks' log has it even if they are gone
        print(failure, flush=True)


if __name__ == "__main__":
    main()
