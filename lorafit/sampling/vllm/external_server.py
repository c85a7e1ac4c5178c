"""The servers at `rollout.server_url`: checks that they were started to suit the run, and how to sync to them."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lorafit.adapters.form import Form
from lorafit.config.schema import Config
from lorafit.errors import InputError, RunError
from lorafit.models.files import read_config
from lorafit.plan.plan import Plan
from lorafit.sampling.vllm.client import Refused, Server, post_all
from lorafit.sampling.vllm.sync import AdapterSync, MergedSync, Sync
from lorafit.sampling.vllm.transports import Files, Nccl, Transport
from lorafit.world import World

log = logging.getLogger(__name__)


def join_servers(plan: Plan, world: World, stack: ExitStack) -> tuple[list[Server], Sync]:
    config, rollout = plan.config, plan.config.rollout
    servers = [stack.enter_context(closing(Server(url, rollout.timeout))) for url in rollout.servers]
    sync: Sync
    if rollout.merge_lora:
        sync = _merged_sync(plan, world, servers, stack)
    else:
        sync = _adapter_sync(config, world, servers, stack)
    for server in servers:
        _check_sampling(server, config)
    return servers, sync


def _adapter_sync(config: Config, world: World, servers: Sequence[Server], stack: ExitStack) -> AdapterSync:
    for server in servers:
        _require_lora_routes(server)
    folder = stack.enter_context(_sync_folder(config))
    log.info("Sampling with vLLM at %s; the adapter goes through %s.", ", ".join(config.rollout.servers), folder)
    form = Form.of(read_config(config.model.path, config.model.revision), "vllm")
    sync = AdapterSync(servers, world, form, folder)
    stack.callback(_unload, sync)
    return sync


def _merged_sync(plan: Plan, world: World, servers: Sequence[Server], stack: ExitStack) -> MergedSync:
    rollout, infos = plan.config.rollout, [_server_info(server) for server in servers]
    post_all(servers, "/resume")  # a run that was killed during a sync left them paused
    backends = [(info["vllm_config"].get("weight_transfer_config") or {}).get("backend") for info in infos]
    transport: Transport
    if set(backends) == {"nccl"} and not rollout.sync_dir and world.device.type == "cuda" and find_spec("vllm"):
        transport, route = stack.enter_context(closing(Nccl(servers, world.device))), "by NCCL"
    else:
        folder = stack.enter_context(_sync_folder(plan.config))
        transport, route = Files(servers, folder), f"through {folder}"
    log.info("Sampling with vLLM at %s; merged weights go %s.", ", ".join(rollout.servers), route)
    modes = [info["vllm_env"].get("VLLM_RELOAD_MODE") for info in infos]
    layerwise = all(m == "layerwise" or (m == "auto" and not b) for m, b in zip(modes, backends, strict=True))
    # An earlier run may have left its own merged weights in any layer.
    return MergedSync(servers, transport, world, sleeps=False, layerwise=layerwise, has_base=False)


def _check_sampling(server: Server, config: Config) -> None:
    base = next(model for model in server.get("/v1/models")["data"] if not model.get("parent"))
    if base["max_model_len"] < config.data.max_length:
        log.warning(
            "data.max_length: vLLM at %s takes only %d tokens, so a longer prompt and completion will stop the run.",
            server.url,
            base["max_model_len"],
        )
    if config.rollout.temperature != 1:
        # With one token to choose from, its processed log-prob is 0.
        body = {"prompt": [1, 2, 3], "max_tokens": 1, "top_k": 1, "temperature": 1.0, "logprobs": 0}
        [choice] = server.post("/v1/completions", body, repeatable=True)["choices"]
        if choice["logprobs"]["token_logprobs"][0] < -1e-6:
            raise InputError(
                f"rollout.temperature: the log-probs of vLLM at {server.url} ignore the temperature. "
                "Start it with --logprobs-mode processed_logprobs, or sample at 1.0."
            )


def _server_info(server: Server) -> dict[str, Any]:
    try:
        return server.get("/server_info", config_format="json")
    except Refused as error:
        if error.status != 404:
            raise
        raise InputError(
            f"rollout.server_url: to take merged weights, {server.url} must be started with VLLM_SERVER_DEV_MODE=1."
        ) from None


def _require_lora_routes(server: Server) -> None:
    try:
        server.get("/v1/load_lora_adapter")
    except Refused as error:  # 405 where the route is there, since it takes only POST
        if error.status == 404:
            raise InputError(
                f"rollout.server_url: to take an adapter, {server.url} must be started with --enable-lora and "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
            ) from None


@contextmanager
def _sync_folder(config: Config) -> Iterator[Path]:
    """Named for the run, so that runs can share `sync_dir` and a resumed one clears what it left when it was killed."""
    run = hashlib.sha256(str(Path(config.output_dir).absolute()).encode()).hexdigest()[:12]
    folder = Path(config.rollout.sync_dir or config.output_dir, f"sync-{run}").absolute()
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"rollout.sync_dir: {folder.parent} cannot be written: {error.strerror}.") from None
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _unload(sync: AdapterSync) -> None:
    try:
        sync.unload()
    except RunError as error:  # it must not hide the error that ended the run, or fail one that is done
        log.warning("The run's adapter could not be unloaded: %s", error)
