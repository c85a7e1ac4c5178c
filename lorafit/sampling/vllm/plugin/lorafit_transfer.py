"""Adds a backend to vLLM's weight-transfer API, which reads each bucket from a file. It runs in vLLM's workers."""

from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload


@dataclass
class FileInfo(WeightTransferUpdateInfo):
    path: str


class FileEngine(WeightTransferEngine):
    """It starts, loads and finishes as the NCCL and IPC backends do."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = FileInfo

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """A file needs no rendezvous."""

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))  # the base class would wait for an accelerator

    def receive_weights(self, update_info: FileInfo) -> None:
        self.model.load_weights(load_file(update_info.path).items())

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        """Nothing is held between buckets."""


class Extension:
    """lorafit names this as the worker extension, so that each worker imports this file before it loads the model."""


WeightTransferEngineFactory.register_engine("lorafit_files", FileEngine)
