"""`lorafit grpo` on two ranks with the real vLLM that it starts, and what is left when either of them dies."""

import socket
from contextlib import suppress

import psutil
import pytest
import torch

from tests.commands import Launched, read_metrics, train_here
from tests.grpo import VLLM_DTYPE, VLLM_KL_LIMIT, check_multi_turn, multi_turn

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="needs four GPUs, or none"),
]


def launch(recipe, vllm, output, *settings):
    settings = [
        "rollout.engine=vllm",
        f"rollout.executable={vllm}",
        "train.steps=10000",
        f"model.dtype={VLLM_DTYPE}",
        *settings,
    ]
    return Launched("grpo", recipe, *settings, "--nproc", 2, "--output", output)


def servers_of(launched):
    """Each server of the job, by the path of its socket."""
    servers = {}
    for process in launched.descendants:
        with suppress(psutil.NoSuchProcess):
            if "serve" in process.cmdline():
                servers |= {c.laddr: process for c in process.net_connections("unix") if c.laddr.endswith("vllm.sock")}
    return servers


def is_free(path):
    with socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(path) != 0


def test_colocated_ranks_play_episodes_and_a_killed_run_leaves_nothing_and_resumes(world, recipe, vllm, tmp_path):
    settings = [*multi_turn(recipe.parent), "checkpoint.every=1", "train.steps=8", f"model.dtype={VLLM_DTYPE}"]
    with launch(recipe, vllm, tmp_path, *settings, "parallel.tensor=2") as launched:
        launched.wait_until(lambda: len(read_metrics(tmp_path)) >= 3)
        sockets = list(servers_of(launched))
        launched.process.kill()
        assert "Sampling with vLLM, colocated" in launched.finish(status=-9)
    assert len(sockets) == 2
    assert all(map(is_free, sockets))
    before = check_multi_turn(tmp_path, VLLM_KL_LIMIT)
    after = check_multi_turn(train_here(world, recipe, tmp_path, *settings, resume=True), VLLM_KL_LIMIT)
    assert after[:2] == before[:2]
    assert [line["step"] for line in after] == list(range(1, 9))


def test_a_dead_vllm_ends_the_job_with_a_message(recipe, vllm, tmp_path):
    settings = ["rollout.colocate=false", "rollout.gpus=2", "rollout.overlap=true", "rollout.merge_lora=false"]
    with launch(recipe, vllm, tmp_path, *settings, "parallel.pipeline=2") as launched:
        launched.wait_until(lambda: len(read_metrics(tmp_path)) >= 3)
        servers = servers_of(launched)
        servers[min(servers)].kill()
        output = launched.finish(status=1)
    assert "vLLM has exited: Exit status -9" in output
    assert "Traceback" not in output
    assert len(servers) == 2
    assert all(map(is_free, servers))
    assert read_metrics(tmp_path)[0]["rollout_kl"] < VLLM_KL_LIMIT
