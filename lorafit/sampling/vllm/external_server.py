"""The servers at `rollout.server_url`: checks that they were started to suit the run, and how to sync to them."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lorafit.adapters.peft_config import ExportLayout
from lorafit.config.engine import EngineSettings
from lorafit.errors import InputError, RunError
from lorafit.models.files import read_config
from lorafit.plan.plan import Plan
from lorafit.plan.rollout import reshapes_tables
from lorafit.sampling.vllm.client import Server, ServerRefusal, post_all
from lorafit.sampling.vllm.restore import Undo, restored_afterwards
from lorafit.sampling.vllm.sync import AdapterSync, Files, MergedSync, Nccl, Sync, Transport
from lorafit.world import World

log = logging.getLogger(__name__)

FOR_ADAPTERS = "with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"


def join_servers(plan: Plan, world: World, stack: ExitStack) -> tuple[list[Server], Sync]:
    rollout = plan.settings.rollout
    servers = [stack.enter_context(closing(Server(url, rollout.timeout))) for url in rollout.servers]
    if _merges(plan, servers):
        return servers, _merged_sync(plan, world, servers, stack)
    return servers, _adapter_sync(plan, world, servers, stack)


def _merges(plan: Plan, servers: Sequence[Server]) -> bool:
    """Unless the recipe says so, no base is overwritten on a server that takes adapters, as others may be using it."""
    settings = plan.settings
    if settings.rollout.merge_lora != "auto":
        return plan.merge_lora
    is_quantized = bool(read_config(settings.model.path, settings.model.revision).get("quantization_config"))
    serves_teacher = settings.teacher is not None and settings.teacher.path in settings.rollout.servers
    is_shared = serves_teacher or any(map(_takes_adapters, servers))
    if plan.merge_lora and is_shared:
        kinds = "DoRA, a rank above 512, or an embedding or head that vLLM cannot adapt"
        reason = "its quantised base" if plan.quantizes_base else f"its kind of adapter ({kinds})"
        raise InputError(
            f"rollout.merge_lora: for {reason}, this run must overwrite the base of the servers at rollout.server_url, "
            "which serve others too. Set it to true to allow that; the base is put back at the end."
        )
    return not (is_shared or is_quantized or reshapes_tables(plan))


def _require_table_layers(server: Server) -> None:
    """A server with LoRA on its head refuses `prompt_logprobs`, and nothing else shows whether it has that."""
    try:
        server.post("/v1/completions", {"prompt": [1, 2], "max_tokens": 1, "prompt_logprobs": 0})
    except ServerRefusal as error:
        if error.status == 400:
            return
        raise
    raise InputError(
        f"rollout.server_url: {server.url} would leave out the adapter's part in the embedding and the LM head. "
        "Start it with --enable-lora-embedding-modules."
    )


def _adapter_sync(plan: Plan, world: World, servers: Sequence[Server], stack: ExitStack) -> AdapterSync:
    settings = plan.settings
    for server in servers:
        if not _takes_adapters(server):
            raise InputError(f"rollout.server_url: to take an adapter, {server.url} must be started {FOR_ADAPTERS}.")
        _check_sampling(server, settings)
        if plan.table_sites:
            _require_table_layers(server)
    folder = stack.enter_context(_sync_folder(settings))
    undos = [Undo(server.url, server.timeout, adapter_folder=str(folder)) for server in servers]
    stack.enter_context(restored_afterwards(undos))
    log.info("Sampling with vLLM at %s; the adapter goes through %s.", ", ".join(settings.rollout.servers), folder)
    form = ExportLayout.of(read_config(settings.model.path, settings.model.revision), "vllm")
    return AdapterSync(servers, world, form, folder)


def _merged_sync(plan: Plan, world: World, servers: Sequence[Server], stack: ExitStack) -> MergedSync:
    rollout, infos = plan.settings.rollout, [_server_info(server, plan) for server in servers]
    post_all(servers, "/resume")  # a run whose machine died during a sync left them paused
    for server in servers:
        _check_sampling(server, plan.settings)
    backends = [(info["vllm_config"].get("weight_transfer_config") or {}).get("backend") for info in infos]
    can_nccl = set(backends) == {"nccl"} and world.device.type == "cuda" and find_spec("vllm") is not None
    by_nccl = can_nccl and not rollout.sync_dir
    undos = [_base_undo(server, info, by_nccl) for server, info in zip(servers, infos, strict=True)]
    stack.enter_context(restored_afterwards(undos))
    transport: Transport
    if by_nccl:
        transport, route = stack.enter_context(closing(Nccl(servers, world.device))), "by NCCL"
    else:
        folder = stack.enter_context(_sync_folder(plan.settings))
        transport, route = Files(servers, folder), f"through {folder}"
    log.info(
        "Sampling with vLLM at %s; merged weights go %s, and replace the base there until the run ends.",
        *(", ".join(rollout.servers), route),
    )
    modes = [info["vllm_env"].get("VLLM_RELOAD_MODE") for info in infos]
    layerwise = all(m == "layerwise" or (m == "auto" and not b) for m, b in zip(modes, backends, strict=True))
    # Their base may not be ours, so the first sync sends every weight.
    return MergedSync(servers, transport, world, sleeps=False, layerwise=layerwise, has_base=False)


def _base_undo(server: Server, info: dict[str, Any], by_nccl: bool) -> Undo:
    """A server that is sent files forgets where its base came from, and can be told a path but not a revision."""
    model = info["vllm_config"]["model_config"]
    is_pinned = model.get("revision") not in (None, "main")
    if is_pinned and not by_nccl:
        raise InputError(
            f"rollout.server_url: {server.url} was started with --revision, so after merged weights by files its base "
            "could not be put back. Start it from that revision's folder, or set rollout.merge_lora=false."
        )
    path = None if is_pinned else model.get("model_weights") or model["model"]
    version = server.get("/weight_info")["weight_version"]
    return Undo(server.url, server.timeout, weights_path=path, weight_version=version)


def _check_sampling(server: Server, settings: EngineSettings) -> None:
    base = next(model for model in server.get("/v1/models")["data"] if not model.get("parent"))
    if (length := base["max_model_len"]) < settings.data.max_length:
        raise InputError(
            f"data.max_length: vLLM at {server.url} takes only {length} tokens, so a longer prompt and completion "
            f"would stop the run. Set it to {length}, or raise the server's --max-model-len."
        )
    if settings.rollout.temperature != 1 and not server.has_processed_logprobs:
        raise InputError(
            f"rollout.temperature: the log-probs of vLLM at {server.url} ignore the temperature. "
            "Start it with --logprobs-mode processed_logprobs, or sample at 1.0."
        )


def _server_info(server: Server, plan: Plan) -> dict[str, Any]:
    try:
        return server.get("/server_info", config_format="json")
    except ServerRefusal as error:
        if error.status == 500:
            raise RunError(f"{error} To answer that, it needs pip in its environment, or uv on its PATH.") from None
        if error.status != 404:
            raise
    ways = "with VLLM_SERVER_DEV_MODE=1, to take merged weights"
    if not plan.merge_lora:
        ways = f"{FOR_ADAPTERS}, to take an adapter, or {ways}"
    raise InputError(f"rollout.server_url: {server.url} must be started {ways}.")


def _takes_adapters(server: Server) -> bool:
    try:
        server.get("/v1/load_lora_adapter")
    except ServerRefusal as error:
        if error.status not in (404, 405):  # 405 where the route is there, since it takes only POST
            raise
        return error.status == 405
    return True


@contextmanager
def _sync_folder(settings: EngineSettings) -> Iterator[Path]:
    """The folder is named for the run, so runs can share `sync_dir`, and a resume clears what a killed run left."""
    run = hashlib.sha256(str(Path(settings.output_dir).absolute()).encode()).hexdigest()[:12]
    folder = Path(settings.rollout.sync_dir or settings.output_dir, f"sync-{run}").absolute()
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"rollout.sync_dir: {folder.parent} cannot be written: {error.strerror}.") from None
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
