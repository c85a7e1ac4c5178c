"""One run is broken in every way in turn, and still ends where the unbroken run does."""

import os
import resource
import signal
import socket
import subprocess

import numpy as np
import psutil
import pytest

from tests.commands import Launched, adapter_of, checkpoints_of, curve, invoke, make_project, read_metrics
from tests.engines import train_on
from tests.ranks import shared_ranks

# The rate does not depend on the run's length, so that can be set once the breaks are over.
# Checkpoints fall at the ends of epochs.
SETTINGS = ["lora.dropout=0.1", "optimizer.schedule=constant", "optimizer.warmup_steps=2", "checkpoint.every=3"]
LAYOUTS = {"one rank": (1, []), "tensor 2 x pipeline 2": (4, ["parallel.tensor=2", "parallel.pipeline=2"])}


def listening(job):
    found = (line for process in job.descendants if process.is_running() for line in process.net_connections())
    return {line.laddr for line in found if line.status == psutil.CONN_LISTEN}


def kill_the_launcher(job, run, ranks):
    job.wait_until(lambda: checkpoints_of(run))
    addresses = listening(job)
    assert addresses and {address.ip for address in addresses} == {"127.0.0.1"}
    second = invoke(*job.words)
    assert second.exit_code == 2 and "another run is using" in second.output
    job.process.kill()
    job.finish(-signal.SIGKILL)
    for address in addresses:
        socket.create_server(address).close()


def kill_a_rank(job, run, ranks):
    job.rank(ranks - 1).kill()
    first_error = job.finish(1).partition("error: ")[2]
    assert first_error.startswith(f"Rank {ranks - 1} was killed by SIGKILL")
    assert "Traceback" not in job.output


def fill_the_disk(job, run, ranks):
    job.rank(0).rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # less than a shard, and more than any other file
    assert "could not be written: File too large" in job.finish(1)
    assert "Traceback" not in job.output
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == checkpoints_of(run)


def terminate_every_process(job, run, ranks):
    for process in [job.process, *job.descendants]:  # as Slurm does
        if process.is_running():
            process.terminate()
    assert "--resume" in job.finish(128 + signal.SIGTERM)
    assert checkpoints_of(run)[-1] == f"step-{len(read_metrics(run)):06d}"


def press_ctrl_c(job, run, ranks):
    os.killpg(job.process.pid, signal.SIGINT)
    assert "--resume" in job.finish(128 + signal.SIGINT)
    assert checkpoints_of(run)[-1] == f"step-{len(read_metrics(run)):06d}"


BREAKS = {
    "one rank": [kill_the_launcher, press_ctrl_c],
    "tensor 2 x pipeline 2": [kill_the_launcher, kill_a_rank, fill_the_disk, terminate_every_process],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_run_survives_every_kind_of_interruption(name, tiny, tmp_path, monkeypatch):
    ranks, layout = LAYOUTS[name]
    command = ["sft", make_project(tmp_path, tiny("llama3")), *SETTINGS, *layout, "--nproc", ranks, "--output"]
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as on the shared ranks, which must give the same bits
    for interrupt in BREAKS[name]:
        with Launched(*command, run, "train.steps=100000", "--resume") as job:
            job.wait_until(lambda: "/100000" in job.output)
            assert ("Resuming after step" in job.output) == (interrupt != kill_the_launcher)
            interrupt(job, run, ranks)
            assert "damaged" not in job.output
        assert checkpoints_of(run) and not (run / "adapter").exists()
    steps = f"train.steps={len(read_metrics(run)) + 2}"
    for folder in (run, unbroken):
        train_on(shared_ranks(ranks), tmp_path / "sums.yaml", folder, *SETTINGS, *layout, steps, resume=folder == run)
    assert curve(run) == curve(unbroken)
    np.testing.assert_equal(adapter_of(run), adapter_of(unbroken))


def test_ctrl_c_saves_though_it_ends_the_program_that_reads_the_output(tiny, tmp_path):
    command = ["sft", make_project(tmp_path, tiny("llama3")), "train.steps=100000", "checkpoint.every=null"]
    with Launched(*command, "--output", tmp_path / "run", stdout=subprocess.PIPE) as job:
        job.wait_until(lambda: len(read_metrics(tmp_path / "run")) > 1)
        job.process.stdout.close()
        os.killpg(job.process.pid, signal.SIGINT)
        job.finish(128 + signal.SIGINT)
    assert checkpoints_of(tmp_path / "run") == [f"step-{len(read_metrics(tmp_path / 'run')):06d}"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_launcher_that_waits_for_other_nodes_leaves_nothing_behind(number, status, tiny, tmp_path, free_port):
    nodes = ["--nnodes=2", "--node-rank=0", f"--rdzv-endpoint=127.0.0.1:{free_port}"]
    with Launched("sft", make_project(tmp_path, tiny("llama3")), *nodes, "--output", tmp_path / "run") as job:
        job.wait_until(lambda: listening(job))
        job.process.send_signal(number)
        job.finish(status)
    assert invoke("sft", tmp_path / "sums.yaml", "--output", tmp_path / "run", "--dry-run").exit_code == 0
