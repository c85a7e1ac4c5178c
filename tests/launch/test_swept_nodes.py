import os
import signal

import pytest

from tests.commands import Launched, curve, make_project, read_metrics, train_here
from tests.tasks.test_sweep import statuses


def test_two_nodes_run_a_sweep_and_a_signal_to_either_stops_both(world, tiny, tmp_path, free_port):
    recipe, out = make_project(tmp_path, tiny("qwen3")), tmp_path / "out"
    command = ["sft", recipe, f"--output={out}", "--sweep=optimizer.lr=1e30,3e-3", "--sweep=train.steps=3,100000"]
    flags = ["--nproc=1", "--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port}"]
    environment = {"env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    with (
        Launched(*command, *flags, "--node-rank=0", **environment) as first,
        Launched(*command, *flags, "--node-rank=1", **environment) as second,
    ):
        second.wait_until(lambda: read_metrics(out / "lr-3e-3_steps-100000"))
        second.process.send_signal(signal.SIGTERM)
        assert "unfinished" in first.finish(128 + signal.SIGTERM)
        second.finish(128 + signal.SIGTERM)
    assert list(statuses(out).values()) == ["failed", "failed", "done", "unfinished"]
    alone = train_here(world, recipe, tmp_path / "alone", "train.steps=3")
    assert curve(out / "lr-3e-3_steps-3") == pytest.approx(curve(alone), rel=1e-4)
