"""The ways that buckets of merged weights reach vLLM."""

import base64
import os
import pickle
import shutil
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import httpx
import torch
from safetensors.torch import save
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from lorafit.errors import RunError
from lorafit.sampling.buckets import Bucket
from lorafit.sampling.vllm.client import Server, ServerRefusal, concurrently, post_all
from lorafit.sampling.vllm.process import free_port
from lorafit.world import World

# Packed, vLLM loads a whole chunk in one call. No bucket reaches this size, so each is exactly one chunk.
CHUNK_BYTES = 2**40


class Transport(Protocol):
    def send(self, buckets: Iterable[Bucket]) -> None:
        """Load these into every server. It returns once they have."""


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
