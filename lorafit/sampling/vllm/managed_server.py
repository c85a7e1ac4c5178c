"""The servers that lorafit starts: one for each `rollout.tensor` GPUs."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import httpx
import torch

from lorafit.adapters.form import Form
from lorafit.errors import InputError
from lorafit.models.files import read_config, read_json
from lorafit.plan.memory import vllm_share
from lorafit.plan.plan import Plan
from lorafit.plan.rollout import served_adapter, vllm_executable
from lorafit.sampling.vllm.client import Server
from lorafit.sampling.vllm.process import VllmProcess, free_port
from lorafit.sampling.vllm.sync import AdapterSync, MergedSync, Sync
from lorafit.sampling.vllm.transports import Ipc, Nccl, SharedMemory, Transport
from lorafit.world import World

log = logging.getLogger(__name__)

type Backend = Literal["ipc", "nccl", "lorafit_files"]

ROUTES = {"ipc": "CUDA IPC", "nccl": "NCCL", "lorafit_files": "shared memory"}
CPU_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB; it would take most of the memory
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the trainer uses the same cores
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # unbound threads need no worker process of their own
}


def start_servers(plan: Plan, world: World, model: Path, stack: ExitStack) -> tuple[list[Server], Sync]:
    rollout = plan.config.rollout
    executable = vllm_executable(rollout)
    if executable is None:
        raise InputError(
            f"rollout.executable: there is no program {rollout.executable or 'vllm'}. Install lorafit[vllm], or name "
            "the vllm of another environment; rollout.engine=transformers needs neither."
        )
    if world.device.type == "cpu" and plan.sizes and plan.sizes.experts:
        # Its CPU kernel packs the experts' weights only at the first load, and it has none for their adapters.
        raise InputError("rollout.engine: on a CPU, vLLM cannot update a mixture of experts. Use transformers.")
    backend = _backend(plan, world.device)
    log.info(
        "Sampling with vLLM, %s; %s. Starting it now.",
        "colocated" if rollout.colocate else "not colocated",
        f"merged weights go by {ROUTES[backend]}" if rollout.merge_lora else "the adapter goes by shared memory",
    )
    servers: list[Server] = []
    for devices in _engine_devices(plan, world):
        url, address = _address(rollout.vllm_args, devices[0] // rollout.tensor, stack)
        options = serve_options(plan, model, world.device, backend) | address
        log_file = Path(plan.config.output_dir, "logs", f"vllm-{world.rank + len(servers)}.log")
        process = VllmProcess(executable, model, options, _variables(plan, world.device, backend, devices), log_file)
        stack.enter_context(closing(process))
        servers.append(stack.enter_context(closing(Server(url, rollout.timeout, process))))
    for server in servers:
        server.wait_until_ready()
    if not rollout.merge_lora:
        return servers, AdapterSync(servers, world, Form.of(read_config(str(model)), "vllm"), folder=None)
    transport, sleeps = _transport(backend, servers, world, rollout.tensor, stack), rollout.colocate
    return servers, MergedSync(servers, transport, world, sleeps, layerwise=not sleeps, has_base=True)


def serve_options(plan: Plan, model: Path, device: torch.device, backend: Backend) -> dict[str, Any]:
    config, rollout = plan.config, plan.config.rollout
    options: dict[str, Any] = {
        "dtype": plan.dtype,
        "max_model_len": min(config.data.max_length, _positions(model)),
        "tensor_parallel_size": rollout.tensor,
        "logprobs_mode": "processed_logprobs",  # at the sampling temperature
        "trust_remote_code": config.model.trust_remote_code or None,
        "disable_uvicorn_access_log": True,
    }
    if device.type == "cuda":
        options["gpu_memory_utilization"] = vllm_share(plan)
        options["enable_sleep_mode"] = rollout.colocate or None
    else:
        options["enforce_eager"] = True
    if rollout.merge_lora:
        options["weight_transfer_config"] = {"backend": backend}
        options["worker_extension_cls"] = "lorafit_transfer.Extension" if backend == "lorafit_files" else None
    else:
        adapter = served_adapter(config, plan.spec)
        options |= {"enable_lora": True, "max_lora_rank": adapter.slot_rank}
        options["max_expert_lora_rank"] = adapter.expert_rank if plan.sizes and plan.sizes.experts else None
    return options | rollout.vllm_args


def _address(vllm_args: dict[str, Any], number: int, stack: ExitStack) -> tuple[str, dict[str, Any]]:
    """The URL of this node's `number`-th engine, and the options that make it listen there.

    Whoever reaches a server can run code in it, and any local user can reach a port. So unless the recipe asks for
    one, it listens on a Unix socket in a folder that only this user can enter.
    """
    if not {"host", "port"} & vllm_args.keys():
        path = Path(stack.enter_context(TemporaryDirectory(prefix="lorafit-")), "vllm.sock")
        return f"unix:{path}", {"uds": str(path)}
    host = vllm_args.get("host", "127.0.0.1")
    port = int(vllm_args["port"]) + number if "port" in vllm_args else free_port(host)
    url = httpx.URL(scheme="http", host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port=port)
    return str(url), {"host": host, "port": port}


def _backend(plan: Plan, device: torch.device) -> Backend:
    if device.type == "cuda" and plan.config.rollout.colocate:
        return "ipc"
    return "nccl" if device.type == "cuda" and find_spec("vllm") else "lorafit_files"


def _transport(backend: Backend, servers: Sequence[Server], world: World, tensor: int, stack: ExitStack) -> Transport:
    if backend == "nccl":
        return stack.enter_context(closing(Nccl(servers, world.device)))
    return Ipc(servers, world, tensor) if backend == "ipc" else SharedMemory(servers)


def _engine_devices(plan: Plan, world: World) -> list[range]:
    """The node's GPUs for each engine that this rank starts. Those of vLLM's own come after the trainer's."""
    rollout, tensor = plan.config.rollout, plan.config.rollout.tensor
    local_rank, local_ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if rollout.colocate:
        if local_ranks % tensor:
            raise InputError(f"rollout.tensor: {tensor} must divide the {local_ranks} GPUs of each node.")
        return [] if local_rank % tensor else [range(local_rank, local_rank + tensor)]
    if world.device.type == "cuda" and local_ranks + rollout.own_gpus > torch.cuda.device_count():
        raise InputError(
            f"rollout.gpus: the trainer leaves fewer than {rollout.own_gpus} free on node 0. Lower --nproc."
        )
    return [range(first, first + tensor) for first in range(local_ranks, local_ranks + rollout.own_gpus, tensor)]


def _variables(plan: Plan, device: torch.device, backend: Backend, devices: range) -> dict[str, str]:
    rollout = plan.config.rollout
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    variables = {"VLLM_SERVER_DEV_MODE": "1"}  # the routes for sleep and weights
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        names = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(names[index] for index in devices)
    else:
        defaults |= CPU_VARIABLES
    if not rollout.merge_lora:
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    elif not rollout.colocate:
        variables["VLLM_RELOAD_MODE"] = "layerwise"
    elif backend == "ipc":
        variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # IPC handles go as a pickle
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | variables


def _positions(model: Path) -> float:
    """vLLM refuses a length beyond these."""
    config = read_json(model / "config.json")
    stretch = (config.get("rope_scaling") or config.get("rope_parameters") or {}).get("factor", 1)
    return int(config["max_position_embeddings"] * stretch) if "max_position_embeddings" in config else float("inf")
