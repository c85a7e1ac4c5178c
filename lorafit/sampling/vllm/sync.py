"""Gives vLLM the policy: as an adapter, or merged into its base weights by one of several transports."""

import base64
import json
import os
import pickle
import shutil
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import torch
from safetensors.torch import save
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from lorafit.adapters.peft import peft_tensors
from lorafit.adapters.peft_config import CONFIG_FILE, WEIGHTS_FILE, ExportLayout, peft_config
from lorafit.adapters.spec import AdapterSpec
from lorafit.errors import RunError
from lorafit.sampling.vllm.client import Server, ServerRefusal, concurrently, free_port, post_all
from lorafit.sampling.weights import Bucket, Extent, Part, broadcast_buckets
from lorafit.world import World

type Sync = MergedSync | AdapterSync
type Transport = WeightTransfer | Files  # its `send` returns once every server has loaded the buckets

# Packed, vLLM loads a whole chunk in one call. No bucket reaches this size, so each is exactly one chunk.
CHUNK_BYTES = 2**40


class WeightTransfer(ABC):
    """vLLM's weight-transfer API. A subclass moves one bucket."""

    def __init__(self, servers: Sequence[Server]) -> None:
        self.servers = servers

    def send(self, buckets: Iterable[Bucket]) -> None:
        post_all(self.servers, "/start_weight_update")
        for bucket in buckets:
            self.move(bucket)
        post_all(self.servers, "/finish_weight_update", {})

    @abstractmethod
    def move(self, bucket: Bucket) -> None: ...

    def update(self, info: dict[str, Any]) -> None:
        post_all(self.servers, "/update_weights", {"update_info": info})


class SharedMemory(WeightTransfer):
    """Sends memory files to a vLLM that lorafit starts, which reads them with the backend in `plugin/`."""

    def move(self, bucket: Bucket) -> None:
        if self.servers:
            with memory_file(bucket.cpu().tensors()) as path:
                self.update({"path": str(path)})


class Ipc(WeightTransfer):
    """Each rank lends its copy of the bucket, by CUDA IPC, to the vLLM worker on its own GPU."""

    def __init__(self, servers: Sequence[Server], world: World, tensor: int) -> None:
        super().__init__(servers)
        self.world, self.tensor = world, tensor
        self.gpu = str(torch.cuda.get_device_properties(world.device).uuid)
        post_all(servers, "/init_weight_transfer_engine", {"init_info": {"packed": True}})

    def move(self, bucket: Bucket) -> None:
        handle = reduce_tensor(bucket.data)[1]
        torch.cuda.synchronize(self.world.device)
        by_gpu = dict(self.world.share((self.gpu, handle))[self.world.rank : self.world.rank + self.tensor])
        self.update(ipc_info(bucket, by_gpu))
        self.world.barrier()  # every rank keeps its bucket until its worker has read it

    def send(self, buckets: Iterable[Bucket]) -> None:
        super().send(buckets)
        torch.cuda.ipc_collect()


class Nccl(WeightTransfer):
    """Broadcasts to servers on other GPUs, as rank 0 of a group with their workers. It needs vLLM installed."""

    def __init__(self, servers: Sequence[Server], device: torch.device) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        super().__init__(servers)
        self.device = device
        group, offsets = nccl_group(servers)
        joins = [
            partial(server.post, "/init_weight_transfer_engine", {"init_info": group | {"rank_offset": offset}})
            for server, offset in zip(servers, offsets, strict=True)
        ]
        self.communicator = self._together(partial(trainer_init, group), *joins)

    def move(self, bucket: Bucket) -> None:
        def broadcast() -> None:
            self.communicator.broadcast(bucket.data, src=0, stream=torch.cuda.current_stream())
            torch.cuda.synchronize()

        self._together(broadcast, partial(self.update, tensor_info(bucket)))

    def close(self) -> None:
        self.communicator.destroy()

    def _together(self, ours: Callable[[], Any], *theirs: Callable[[], Any]) -> Any:
        """Each side blocks until the other arrives; a server's error must not leave this one waiting for ever."""

        def on_device() -> Any:
            with torch.cuda.device(self.device):
                return ours()

        return concurrently(lambda work: work(), [on_device, *theirs])[0]


class Files:
    """Writes files for outside servers, which need only vLLM's own `reload_weights`."""

    def __init__(self, servers: Sequence[Server], folder: Path) -> None:
        self.servers, self.folder = servers, folder / "merged"

    def send(self, buckets: Iterable[Bucket]) -> None:
        self.folder.mkdir()
        try:
            for number, bucket in enumerate(buckets):
                (self.folder / f"model-{number:05}.safetensors").write_bytes(save(bucket.cpu().tensors()))
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(self.folder)}}
            post_all(self.servers, "/collective_rpc", call)
        except ServerRefusal as error:
            raise RunError(f"rollout.sync_dir: check that every server can read {self.folder}. {error}") from None
        finally:
            shutil.rmtree(self.folder)


@contextmanager
def memory_file(tensors: Mapping[str, Tensor]) -> Iterator[Path]:
    """A safetensors file that only memory holds. Unlike one in /dev/shm, it has no quota and dies with the process."""
    with os.fdopen(os.memfd_create("lorafit"), "wb") as file:
        file.write(save(dict(tensors)))
        file.flush()
        yield Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


def tensor_info(bucket: Bucket) -> dict[str, Any]:
    return {
        "names": [slot.name for slot in bucket.slots],
        "dtype_names": [str(slot.dtype).removeprefix("torch.") for slot in bucket.slots],
        "shapes": [list(slot.shape) for slot in bucket.slots],
    }


def ipc_info(bucket: Bucket, handle_by_gpu: dict[str, Any]) -> dict[str, Any]:
    """A bucket goes as a whole packed transfer of one chunk."""
    handles = base64.b64encode(pickle.dumps(handle_by_gpu)).decode()
    return tensor_info(bucket) | {"ipc_handles_pickled": handles, "chunk_capacity": CHUNK_BYTES, "last": True}


def nccl_group(servers: Sequence[Server]) -> tuple[dict[str, Any], list[int]]:
    """Returns where the group meets and how it packs, and the rank of each server's first worker."""
    *offsets, size = accumulate((server.get("/get_world_size")["world_size"] for server in servers), initial=1)
    address = _own_address(httpx.URL(servers[0].url))
    group = {"master_address": address, "master_port": free_port(address), "world_size": size}
    return group | {"packed": True, "packed_buffer_size_bytes": CHUNK_BYTES}, offsets


def _own_address(server: httpx.URL) -> str:
    """Returns this machine's address as the server sees it."""
    if server.scheme == "unix":
        return "127.0.0.1"
    with socket.create_connection((server.host, server.port or socket.getservbyname(server.scheme))) as connection:
        return connection.getsockname()[0]


@dataclass
class MergedSync:
    """Overwrites the base weights of the servers with the merged ones."""

    servers: Sequence[Server]
    transport: Transport
    world: World
    sleeps: bool  # the servers sleep between rollouts, so a sync need not pause them, and must send every weight
    layerwise: bool  # the servers reload a layer at a time; otherwise they refuse an update that leaves anything out
    has_base: bool  # what they hold outside the adapted layers is known to be the base
    sleep_level: int = 2  # discards the weights, most of which the next sync would replace anyway
    base_transport: None = None  # merged weights hold the base

    @property
    def needs(self) -> Extent:
        """vLLM zeroes what an update leaves out of a fused layer (q, k and v; the experts), so blocks go whole."""
        return "blocks" if self.layerwise and self.has_base and not self.sleeps else "model"

    def push(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        serving = [] if self.sleeps else self.servers
        post_all(serving, "/pause", mode="wait")
        self.transport.send(broadcast_buckets(self.world, weights))
        self.has_base = True
        if not all(answer["success"] for answer in post_all(self.servers, "/reset_prefix_cache")):
            raise RunError("vLLM could not reset its prefix cache, so it would sample with the old weights' cache.")
        post_all(self.servers, "/update_weight_version", {"new_version": version})
        post_all(serving, "/resume")

    def keep_only(self, versions: Collection[str]) -> None:
        """Merged weights stay until the next ones replace them."""

    def model_name(self, version: str) -> str | None:
        """Returns the model that a request for this version names. None is the server's base."""
        return None

    def version_of(self, answer: dict[str, Any], choice: dict[str, Any]) -> str:
        """Returns the version that the server says a completion came from."""
        return ", ".join(span["version"] for span in choice.get("weight_versions") or [])


@dataclass
class AdapterSync:
    """Each version is loaded under a name of its own, so no prefix that another one cached can be reused."""

    servers: Sequence[Server]
    world: World
    form: ExportLayout
    folder: Path | None  # with None, the adapter's file stays in memory
    base_transport: Transport | None = None  # set if the trainer's quantised base must go before the first `push`
    sleep_level: int = 1  # the base must survive
    needs: Extent = "adapter"
    # A server may evict an adapter and read it again, so each version's files stay until it is unloaded.
    loaded: dict[str, ExitStack] = field(default_factory=dict)

    def push(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        buckets = [bucket.cpu() for bucket in broadcast_buckets(self.world, weights) if self.servers]
        tensors = {name: tensor for bucket in buckets for name, tensor in bucket.tensors().items()}
        if self.servers:
            with ExitStack() as files:
                self._load(version, self._publish(spec, tensors, version, files))
                self.loaded[version] = files.pop_all()

    def keep_only(self, versions: Collection[str]) -> None:
        for version in [each for each in self.loaded if each not in versions]:
            with self.loaded.pop(version):
                post_all(self.servers, "/v1/unload_lora_adapter", {"lora_name": version})

    def model_name(self, version: str) -> str | None:
        return version

    def version_of(self, answer: dict[str, Any], choice: dict[str, Any]) -> str:
        return answer["model"]

    def _publish(self, spec: AdapterSpec, tensors: Mapping[str, Tensor], version: str, stack: ExitStack) -> Path:
        """`stack` removes the files."""
        exported = peft_tensors(spec, self.form, tensors.items())
        path = (self.folder or Path(stack.enter_context(TemporaryDirectory(prefix="lorafit-")))) / version
        path.mkdir()
        stack.callback(shutil.rmtree, path, ignore_errors=True)
        (path / CONFIG_FILE).write_text(json.dumps(peft_config(spec, self.form, base_model="")))
        if self.folder:
            (path / WEIGHTS_FILE).write_bytes(save(exported))
        else:
            (path / WEIGHTS_FILE).symlink_to(stack.enter_context(memory_file(exported)))
        return path

    def _load(self, name: str, path: Path) -> None:
        try:
            post_all(self.servers, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)})
        except ServerRefusal as error:
            if self.folder and error.status == 404:
                raise RunError(f"rollout.sync_dir: a server cannot read {path}; use shared storage. {error}") from None
            if self.folder:
                fix = "Start it with --enable-lora and a --max-lora-rank that holds it, or set rollout.merge_lora=true."
                raise RunError(f"rollout.server_url: a server did not take the adapter. {fix} {error}") from None
            raise
