"""The two ways to give vLLM the policy: merged into its base weights, or as an adapter."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from safetensors.torch import save
from torch import Tensor

from lorafit.adapters.peft import peft_tensors
from lorafit.adapters.peft_config import CONFIG_FILE, WEIGHTS_FILE, ExportLayout, peft_config
from lorafit.adapters.spec import AdapterSpec
from lorafit.errors import RunError
from lorafit.sampling.buckets import Part, broadcast_buckets
from lorafit.sampling.vllm.client import Server, ServerRefusal, post_all
from lorafit.sampling.vllm.transports import Transport, memory_file
from lorafit.sampling.weights import Extent
from lorafit.world import World


class Sync(Protocol):
    sleep_level: int

    @property
    def needs(self) -> Extent: ...

    @property
    def base_transport(self) -> Transport | None:
        """Set if the trainer's quantised base must go to the servers before the first `push`."""

    def push(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None: ...

    def request_fields(self) -> dict[str, Any]:
        """Returns the fields that make a completion request use the policy."""

    def version_of(self, answer: dict[str, Any], choice: dict[str, Any]) -> str:
        """Returns the version that the server says a completion came from."""


@dataclass
class MergedSync:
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

    def request_fields(self) -> dict[str, Any]:
        return {"return_weight_versions": True}

    def version_of(self, answer: dict[str, Any], choice: dict[str, Any]) -> str:
        return ", ".join(span["version"] for span in choice.get("weight_versions") or [])


@dataclass
class AdapterSync:
    """Each version is loaded under a name of its own, so no prefix that another one cached can be reused."""

    servers: Sequence[Server]
    world: World
    form: ExportLayout
    folder: Path | None  # outside servers may evict the adapter and read it again; with None it stays in memory
    base_transport: Transport | None = None
    sleep_level: int = 1  # the base must survive
    needs: Extent = "adapter"
    loaded: str | None = None

    def push(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        buckets = [bucket.cpu() for bucket in broadcast_buckets(self.world, weights) if self.servers]
        tensors = {name: tensor for bucket in buckets for name, tensor in bucket.tensors().items()}
        if self.servers:
            with self._published(spec, tensors, version) as path:
                self._load(version, path)
        self._unload()
        self.loaded = version

    def _unload(self) -> None:
        if self.loaded:
            post_all(self.servers, "/v1/unload_lora_adapter", {"lora_name": self.loaded})
            if self.folder:
                shutil.rmtree(self.folder / self.loaded)
            self.loaded = None

    def request_fields(self) -> dict[str, Any]:
        return {"model": self.loaded}

    def version_of(self, answer: dict[str, Any], choice: dict[str, Any]) -> str:
        return answer["model"]

    @contextmanager
    def _published(self, spec: AdapterSpec, tensors: Mapping[str, Tensor], version: str) -> Iterator[Path]:
        exported = peft_tensors(spec, self.form, tensors.items())
        with ExitStack() as stack:
            path = (self.folder or Path(stack.enter_context(TemporaryDirectory()))) / version
            path.mkdir()
            (path / CONFIG_FILE).write_text(json.dumps(peft_config(spec, self.form, base_model="")))
            if self.folder:
                (path / WEIGHTS_FILE).write_bytes(save(exported))
            else:
                (path / WEIGHTS_FILE).symlink_to(stack.enter_context(memory_file(exported)))
            yield path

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
