"""Runs the checks in one torchrun launch, and starts it again after each that crashes or hangs."""

import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import lorafit
from lorafit.doctor.checks import Check, Row

PATIENCE = 420  # seconds for one check, compiling included
POLL_SECONDS, EXIT_SECONDS = 0.2, 40


class Workspace:
    """A private folder, through which the ranks get their checks and give their results."""

    def __init__(self, path: Path) -> None:
        self.path, self.models, self.log = path, path / "models", path / "output.log"
        self.checks, self.started, self.errors = path / "checks", path / "started", path / "errors"
        self._output_start = 0

    def rows(self, index: int) -> Path:
        return self.path / f"rows-{index}"

    @contextmanager
    def running(self, words: Sequence[str], variables: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
        """A Python module, run with this copy of lorafit and no network."""
        variables = variables | os.environ | {"HF_HUB_OFFLINE": "1", "HF_ASSETS_CACHE": str(self.path / "cache")}
        if (source := Path(lorafit.__file__).parents[1]) == Path.cwd():  # `python -m lorafit` in a checkout
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(source), variables.get("PYTHONPATH")]))
        with self.log.open("ab") as log:
            self._output_start, command = log.tell(), [sys.executable, "-P", "-m", *words]
            process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.terminate()  # first, as it has processes of its own to end
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
            process.kill()
            process.wait()

    def output(self) -> str:
        """Of the module that ran last."""
        return self.log.read_bytes()[self._output_start :].decode(errors="replace")


def run_on_ranks(checks: Sequence[Check], ranks: int, space: Workspace) -> Generator[Row, None, None]:
    """Yields each row as it is ready."""
    space.checks.write_bytes(pickle.dumps(checks))
    index = 0
    while index < len(checks):
        with _torchrun(space, ranks, index) as process:
            while process.poll() is None or space.rows(index).exists():
                if space.rows(index).exists():
                    yield from pickle.loads(space.rows(index).read_bytes())
                    index += 1
                else:
                    time.sleep(POLL_SECONDS)
        if not space.started.exists():
            yield Row("starting the ranks", "FAILED", _cause(space))
            yield from (Row(check.name, "not run", "") for check in checks[index:])
            return
        if index < len(checks):
            yield Row(checks[index].name, "FAILED", _cause(space))
            index += 1


def _torchrun(space: Workspace, ranks: int, first: int) -> AbstractContextManager[subprocess.Popen[bytes]]:
    space.started.unlink(missing_ok=True)
    space.errors.write_text("")
    # torchrun and the ranks meet through files, since their usual store listens on every network interface.
    options = [f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", f"--log-dir={os.devnull}", "--no-python"]
    options += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={space.path}/meeting-{first}"]
    variables = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": str(min(max(len(os.sched_getaffinity(0)) // ranks, 1), 4)),  # more only slow a tiny model
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    rank = [sys.executable, "-P", "-u", "-m", "lorafit.doctor.rank", str(space.path), str(first)]
    return space.running(["torch.distributed.run", *options, *rank], variables)


def _cause(space: Workspace) -> str:
    """The first error is the cause: the other ranks then only complain of a lost peer."""
    output = space.output()
    if re.search(r"^Timeout \(\d", output, re.MULTILINE):  # as faulthandler announces it
        return f"no result in {PATIENCE} s"
    if errors := space.errors.read_text(encoding="utf-8").splitlines():
        return errors[0]
    if signals := re.findall(r"Signal \d+ \((\w+)\)", output):  # in torchrun's summary, whose root cause comes last
        return f"a rank was killed by {signals[-1]}"
    return output.strip().rpartition("\n")[2]
