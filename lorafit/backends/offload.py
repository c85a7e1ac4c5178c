"""An adapter that waits on disk. Each rank writes its own buffers as they are, with any gradient that is pending."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from lorafit.backends.adapter import AdapterState
from lorafit.backends.trainer import Trainer
from lorafit.errors import RunError

COUNTERS = ("steps", "passes", "computed_tokens", "sums", "batch")


class OffloadedAdapter:
    def __init__(self, adapter: AdapterState, file: Path) -> None:
        self._file, self._arguments = file, (adapter.spec, adapter.optimizer, adapter.seed)
        self._counters = {name: getattr(adapter, name) for name in COUNTERS}
        self._reached = adapter.flat.reached_factors
        try:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            save_file({name: buffer.cpu() for name, buffer in adapter.local_state().items()}, file)
        except (OSError, SafetensorError) as error:
            raise RunError(f"{file} could not be written: {error}") from error

    def read(self, trainer: Trainer) -> AdapterState:
        adapter = trainer.add_adapter(*self._arguments)
        vars(adapter).update(self._counters)
        adapter.flat.reached_factors = self._reached
        try:
            with safe_open(self._file, "pt") as file:
                for name, buffer in adapter.local_state().items():
                    buffer.copy_(file.get_tensor(name))
        except (OSError, SafetensorError) as error:
            raise RunError(f"{self._file} could not be read: {error}") from error
        return adapter

    def remove(self) -> None:
        self._file.unlink(missing_ok=True)
