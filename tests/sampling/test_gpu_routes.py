"""The parts of the GPU routes that can be checked apart from a vLLM on a GPU, which test_vllm.py uses if it can."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lorafit.plan.memory import vllm_sequence_limit, vllm_share
from lorafit.plan.sampler import state_bytes
from lorafit.sampling.vllm.client import command_line
from lorafit.sampling.vllm.managed_server import serve_options
from lorafit.sampling.vllm.sync import Ipc, ipc_info, nccl_group, tensor_info
from lorafit.sampling.weights import Bucket
from tests.engines import plan_for
from tests.grpo import make_project
from tests.plan import shapes

BF16 = "model.dtype=bfloat16"
# The steps of vLLM's IPC engine, in another process.
RECEIVER = """
import base64, json, pickle, sys, torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor
handles = pickle.loads(base64.b64decode(json.load(sys.stdin)["ipc_handles_pickled"]))
gpu = str(torch.cuda.get_device_properties(0).uuid)
print(json.dumps(rebuild_cuda_tensor(*handles[gpu]).tolist()))
"""


@pytest.mark.vllm
def test_vllm_parses_what_is_sent_to_it_on_gpus(vllm, recipe, tiny, tmp_path):
    def words(backend, *settings, recipe=recipe):
        plan = plan_for(recipe, tmp_path, "rollout.engine=vllm", *settings)
        return command_line(serve_options(plan, torch.device("cuda"), backend))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        group, offsets = nccl_group([SimpleNamespace(url=url, get=lambda _, n=n: {"world_size": n}) for n in (2, 4)])
    tensors = {"a": torch.randn(3, 3).bfloat16(), "b": torch.randn(4), "c": torch.randn(1).bfloat16()}
    bucket, values = Bucket.pack(tensors, torch.device("cpu")), {name: each.tolist() for name, each in tensors.items()}
    experts = make_project(tmp_path, tiny("qwen3_moe"))
    # The share that a refusal tells the user to unset must then be the plan's, and not vLLM's own default.
    unset = "rollout.vllm_args.gpu_memory_utilization=null"
    hybrid = shapes.plan_for("Qwen3.5-27B", f"grpo.reward=gsm8k {unset}", gpu="H200")
    sent = {
        "command_lines": [
            words("ipc", "rollout.offload_base=true"),
            words("nccl", "rollout.colocate=false"),
            words(
                "lorafit_files", "rollout.merge_lora=false", "lora.rank=12", "lora.expert_rank=2", BF16, recipe=experts
            ),
            command_line(serve_options(hybrid, torch.device("cuda"), "ipc")),
        ],
        "delta_net": asdict(hybrid.shape.delta_net),
        "nccl_init": group | {"rank_offset": offsets[1]},
        "nccl_update": tensor_info(bucket),
        "ipc_update": ipc_info(bucket, {"gpu0": "handle0", "gpu1": "handle1"}),
        "bucket": bucket.data.tolist(),
    }
    (tmp_path / "sent").write_text(json.dumps(sent))
    command = [Path(vllm).with_name("python"), Path(__file__).with_name("gpu_calls.py"), "sent", "read"]
    variables = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1", "VLLM_TARGET_DEVICE": "cpu"}
    subprocess.run(command, cwd=tmp_path, env=os.environ | variables, check=True)
    assert json.loads((tmp_path / "read").read_text()) == {
        "servers": [["ipc", True, 0.75], ["nccl", False, 0.9]],
        "slots": [16, 2],
        "hybrid": [True, vllm_share(hybrid), vllm_sequence_limit(hybrid), state_bytes(hybrid, hybrid.shape) / 48],
        "nccl_group": [3, 7, True],
        "by_nccl": values,
        "by_ipc": values,
        "ipc_handles": [{"gpu0": "handle0", "gpu1": "handle1"}, True],
    }


@pytest.mark.gpu
def test_another_process_reads_each_bucket_through_its_ipc_handles(world):
    received = []

    def post(path, body):
        if path == "/update_weights":
            text = subprocess.check_output(
                [sys.executable, "-c", RECEIVER], input=json.dumps(body["update_info"]), text=True
            )
            received.append(json.loads(text))

    buckets = [Bucket.pack({name: torch.randn(4, 4) for name in names}, world.device) for names in ("ab", "c")]
    Ipc([SimpleNamespace(post=post)], world, tensor=1).send(buckets)
    assert received == [bucket.data.tolist() for bucket in buckets]
