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

from lorafit.adapters.peft_config import ExportLayout
from lorafit.adapters.tables import table_overrides
from lorafit.config.engine import EngineSettings
from lorafit.errors import InputError
from lorafit.models.families import read_vision
from lorafit.models.files import context_length, read_config
from lorafit.models.image_processor import image_settings
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import load_tokenizer
from lorafit.plan.memory import vllm_sequence_limit, vllm_share
from lorafit.plan.plan import Plan
from lorafit.plan.rollout import reshapes_tables, served_adapter, vllm_executable
from lorafit.sampling.protocol import MOST_TOP_LOGPROBS
from lorafit.sampling.vllm.client import Server, VllmProcess, free_port
from lorafit.sampling.vllm.sync import AdapterSync, Ipc, MergedSync, Nccl, SharedMemory, Sync, Transport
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
    rollout = plan.settings.rollout
    executable = vllm_executable(rollout)
    if executable is None:
        raise InputError(
            f"rollout.executable: there is no program {rollout.executable or 'vllm'}. Install lorafit[vllm], or name "
            "the vllm of another environment; rollout.engine=transformers needs neither."
        )
    _require_updatable(plan, world.device)
    backend = _backend(plan, world.device)
    log.info(
        "Sampling with vLLM, %s; %s. Starting it now.",
        "colocated" if rollout.colocate else "not colocated",
        f"merged weights go by {ROUTES[backend]}" if plan.merge_lora else "the adapter goes by shared memory",
    )
    servers, tokenizer = list[Server](), _own_tokenizer(plan, stack)
    for devices in _engine_devices(plan, world):
        url, address = _address(rollout.vllm_args, devices[0] // plan.rollout_tensor, stack)
        options = tokenizer | serve_options(plan, world.device, backend) | address
        log_file = Path(plan.settings.output_dir, "logs", f"vllm-{world.rank + len(servers)}.log")
        process = VllmProcess(executable, model, options, _variables(plan, world.device, backend, devices), log_file)
        stack.enter_context(closing(process))
        servers.append(stack.enter_context(closing(Server(url, rollout.timeout, process))))
    for server in servers:
        server.wait_until_ready()
    transport, sleeps = _transport(backend, servers, world, plan.rollout_tensor, stack), rollout.colocate
    if plan.merge_lora:
        has_base = not (plan.quantizes_base or reshapes_tables(plan))
        return servers, MergedSync(servers, transport, world, sleeps, layerwise=not sleeps, has_base=has_base)
    form, base_transport = ExportLayout.of(read_config(str(model)), "vllm"), transport if plan.quantizes_base else None
    return servers, AdapterSync(servers, world, form, folder=None, base_transport=base_transport)


def serve_options(plan: Plan, device: torch.device, backend: Backend) -> dict[str, Any]:
    settings, rollout = plan.settings, plan.settings.rollout
    options: dict[str, Any] = {
        "dtype": plan.dtype,
        "max_model_len": settings.data.max_length,
        "hf_overrides": _config_overrides(plan) or None,
        "tensor_parallel_size": plan.rollout_tensor,
        "logprobs_mode": "processed_logprobs",  # at the sampling temperature
        "enable_scale_out": True,  # the routes that take and give tokens, and abort a request
        "max_logprobs": MOST_TOP_LOGPROBS,
        "trust_remote_code": settings.model.trust_remote_code or None,
        "disable_uvicorn_access_log": True,
    }
    options |= _image_options(settings)
    if device.type == "cuda":
        options["gpu_memory_utilization"] = vllm_share(plan)
        options["max_num_seqs"] = vllm_sequence_limit(plan)
        options["enable_sleep_mode"] = rollout.colocate or None
    else:
        options["enforce_eager"] = True
    if plan.merge_lora or plan.quantizes_base:
        options["weight_transfer_config"] = {"backend": backend}
        options["worker_extension_cls"] = "lorafit_transfer.Extension" if backend == "lorafit_files" else None
    if plan.merge_lora and reshapes_tables(plan):
        options["load_format"] = "dummy"  # the checkpoint no longer fits, and the first sync sends every weight
    if not plan.merge_lora:
        options["enable_lora_embedding_modules"] = bool(plan.table_sites) or None
        adapter = served_adapter(settings, plan.spec)
        options |= {"enable_lora": True, "max_lora_rank": adapter.slot_rank, "max_loras": adapter.slots}
        options["max_expert_lora_rank"] = adapter.expert_rank if plan.sizes and plan.sizes.experts else None
    return options | {name: value for name, value in rollout.vllm_args.items() if value is not None}


def _image_options(settings: EngineSettings) -> dict[str, Any]:
    """Without images, a vision tower would take memory that the plan does not leave it."""
    model, start = settings.model, settings.lora.from_adapter
    if not (settings.data.images and read_vision(read_config(model.path, model.revision))):
        return {"language_model_only": True}
    stored = Prompting.read(Path(start)).image_kwargs if start else None
    return {"limit_mm_per_prompt": {"video": 0, "audio": 0}, "mm_processor_kwargs": image_settings(model, stored)}


def _config_overrides(plan: Plan) -> dict[str, Any]:
    config_json = read_config(plan.settings.model.path, plan.settings.model.revision)
    tables = table_overrides(plan.adapter, config_json) if plan.adapter and plan.merge_lora else {}
    if not (positions := _stretched_positions(plan, config_json)):
        return tables
    if not config_json.get("text_config"):
        return tables | positions
    return tables | {"text_config": tables.get("text_config", {}) | positions}


def _own_tokenizer(plan: Plan, stack: ExitStack) -> dict[str, Any]:
    """vLLM searches its own decoding for the stop strings, so it needs the new tokens."""
    if not (plan.settings.model.new_tokens and (tokenizer := load_tokenizer(plan.settings.model))):
        return {}
    tokenizer.save_pretrained(folder := stack.enter_context(TemporaryDirectory(prefix="lorafit-")))
    return {"tokenizer": folder}


def _stretched_positions(plan: Plan, config_json: dict[str, Any]) -> dict[str, Any]:
    """vLLM takes max_position_embeddings to include YaRN's stretch, though users add YaRN and leave that as it was."""
    stated = (config_json.get("text_config") or config_json).get("max_position_embeddings")
    if not (stated and stated < plan.settings.data.max_length <= (context := context_length(config_json))):
        return {}
    return {"max_position_embeddings": context}


def _require_updatable(plan: Plan, device: torch.device) -> None:
    """vLLM's CPU kernel packs the experts' weights only at the first load, and it has none for their adapters."""
    if device.type == "cpu" and plan.sizes and plan.sizes.experts:
        raise InputError("rollout.engine: on a CPU, vLLM cannot update a mixture of experts. Use transformers.")


def _address(vllm_args: dict[str, Any], number: int, stack: ExitStack) -> tuple[str, dict[str, Any]]:
    """Returns the URL of this node's `number`-th engine, and the options that make it listen there.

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
    """When the adapter is synced apart, the base goes at most once, so it takes the route that needs no set-up."""
    if device.type != "cuda" or not plan.merge_lora:
        return "lorafit_files"
    if plan.settings.rollout.colocate:
        return "ipc"
    return "nccl" if find_spec("vllm") else "lorafit_files"


def _transport(backend: Backend, servers: Sequence[Server], world: World, tensor: int, stack: ExitStack) -> Transport:
    if backend == "nccl":
        return stack.enter_context(closing(Nccl(servers, world.device)))
    return Ipc(servers, world, tensor) if backend == "ipc" else SharedMemory(servers)


def _engine_devices(plan: Plan, world: World) -> list[range]:
    """Returns the GPUs of each engine that this rank starts. vLLM's own GPUs come after the trainer's."""
    rollout, tensor = plan.settings.rollout, plan.rollout_tensor
    local_rank, local_ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if rollout.colocate:
        if local_ranks % tensor:
            raise InputError(f"rollout.tensor: {tensor} must divide the {local_ranks} GPUs of each node.")
        return [] if local_rank % tensor else [range(local_rank, local_rank + tensor)]
    gpus = rollout.own_gpus
    if world.device.type == "cuda" and local_ranks + gpus > torch.cuda.device_count():
        raise InputError(f"rollout.gpus: the trainer leaves fewer than {gpus} free on node 0. Lower --nproc.")
    return [range(first, first + tensor) for first in range(local_ranks, local_ranks + gpus, tensor)]


def _variables(plan: Plan, device: torch.device, backend: Backend, devices: range) -> dict[str, str]:
    rollout = plan.settings.rollout
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    variables = {"VLLM_SERVER_DEV_MODE": "1"}  # the routes for sleep and weights
    if device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        names = visible.split(",") if visible else [str(index) for index in range(torch.cuda.device_count())]
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(names[index] for index in devices)
    else:
        defaults |= CPU_VARIABLES
        variables["CUDA_VISIBLE_DEVICES"] = "-1"  # vLLM takes an empty value for Ray's, and then fails in Triton
    if not plan.merge_lora:
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    elif not rollout.colocate:
        variables["VLLM_RELOAD_MODE"] = "layerwise"
    elif backend == "ipc":
        variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # IPC handles go as a pickle
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | variables
