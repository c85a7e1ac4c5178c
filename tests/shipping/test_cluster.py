"""The Slurm job, as far as it can be tried with no cluster."""

import re
import signal
import time
from contextlib import closing
from pathlib import Path

import psutil

from lorafit.engine.launch.signals import stop_signals
from lorafit.sampling.vllm.client import VllmProcess

SBATCH = Path(__file__).parents[2] / "scripts" / "slurm.sbatch"
# As vLLM does, it sets a handler of its own that ends it on SIGTERM.
SERVER = """#!/bin/sh
trap exit TERM
echo started
until [ -e "$2/go" ]; do sleep 0.05; done
echo alive
"""


def test_the_warning_of_the_time_limit_stops_the_run_and_spares_its_sampler(tmp_path):
    [(name, seconds)] = re.findall(r"(?m)^#SBATCH --signal=(\w+)@(\d+)$", SBATCH.read_text())
    warning, program, log = signal.Signals[f"SIG{name}"], tmp_path / "vllm", tmp_path / "log"
    assert warning in stop_signals()
    assert int(seconds) >= 1200  # a step of long rollouts, and a save
    program.write_text(SERVER)
    program.chmod(0o755)
    with closing(VllmProcess(str(program), tmp_path, {}, {}, log)) as server:
        while "started" not in log.read_text():
            assert not server.exits_within(0)
            time.sleep(0.02)
        supervisor = psutil.Process(server.child.supervisor.pid)
        for process in (supervisor, *supervisor.children()):
            process.send_signal(warning)
        (tmp_path / "go").touch()
        assert server.exits_within(30)
    assert "alive" in log.read_text()
