"""An adapter with all that it takes to use it, from a run, a checkpoint or an adapter's folder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from lorafit.adapters.peft import read_adapter
from lorafit.adapters.peft_config import CONFIG_FILE
from lorafit.adapters.resolve import adapter_spec
from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.build import model_projections
from lorafit.config.data import NO_DATA
from lorafit.config.load import load_config
from lorafit.config.lora import LoraConfig
from lorafit.config.model import ModelConfig
from lorafit.errors import InputError
from lorafit.models.files import model_folder, read_config, read_json
from lorafit.models.tokenizer import TEMPLATE_FILE, Tokenizer, load_tokenizer
from lorafit.runs.checkpoint import Checkpoint, DamagedCheckpoint
from lorafit.runs.folder import RunFolder
from lorafit.runs.history import find_checkpoint, saved_steps
from lorafit.runs.resume import require_base_of
from lorafit.runs.usage import MODEL_KEYS, Usage


@dataclass(frozen=True)
class Trained:
    model: ModelConfig
    tokenizer: Tokenizer | None
    usage: Usage
    spec: AdapterSpec
    tensors: dict[str, Tensor]
    checkpoint: Checkpoint | None  # of its run, which knows the base by its weights

    @cached_property
    def base(self) -> Path:
        """The folder of `model`. It is fetched only now, since an export may need no weights."""
        return _base_folder(self.model, self.checkpoint)


def open_trained(path: Path, overrides: Sequence[str] = (), best: bool = False) -> Trained:
    """`overrides` are KEY=VALUE words for the `model` section."""
    if folder := adapter_folder(path, best):
        return _from_folder(folder, overrides)
    checkpoint = find_checkpoint(path, best)
    settings = checkpoint.config.model.model_dump(mode="json")
    copy = RunFolder(checkpoint.path.parent.parent).adapter / TEMPLATE_FILE
    if settings["chat_template"] and copy.is_file():  # the file that the recipe names may have changed or gone
        settings["chat_template"] = str(copy)
    return from_checkpoint(checkpoint, _with_overrides(settings, overrides))


def adapter_folder(path: Path, best: bool) -> Path | None:
    """The adapter's folder that `path` stands for; None if it stands for a checkpoint."""
    run = RunFolder(path)
    if not best and (run.adapter / CONFIG_FILE).is_file() and not saved_steps(run.checkpoints):
        return run.adapter  # the checkpoints were removed to save room
    if not (path / CONFIG_FILE).is_file():
        return None
    if best:
        raise InputError(f"--best: {path} is one adapter. Name its run.")
    return path


def from_checkpoint(checkpoint: Checkpoint, model: ModelConfig) -> Trained:
    read_config(model.path, model.revision)  # says why a base is missing, as the tokenizer's error would not
    usage = Usage.of(checkpoint.config, checkpoint.manifest.plain_text)
    return Trained(model, load_tokenizer(model), usage, checkpoint.spec, dict(checkpoint.adapter()), checkpoint)


@contextmanager
def if_base_is_wrong(advice: str) -> Iterator[None]:
    """Each command has its own way to name another base."""
    try:
        yield
    except InputError as error:
        if str(error).startswith("model.path"):
            raise InputError(*error.problems, advice) from None
        raise


def _from_folder(folder: Path, overrides: Sequence[str]) -> Trained:
    peft, checkpoint = read_json(folder / CONFIG_FILE), _checkpoint_beside(folder.absolute())
    if checkpoint:
        usage = Usage.of(checkpoint.config, checkpoint.manifest.plain_text)
        settings = checkpoint.config.model.model_dump(mode="json", exclude={"chat_template"})
    else:
        usage = Usage.read(folder)
        settings = {"path": peft.get("base_model_name_or_path"), "revision": peft.get("revision")}
        settings |= usage.model_dump(mode="json", include=MODEL_KEYS)
    model = _with_overrides(settings, overrides)
    projections = model_projections(_base_folder(model, checkpoint), model.trust_remote_code)
    try:
        spec = adapter_spec(LoraConfig(from_adapter=str(folder)), projections)
    except InputError as error:
        problems = (each.removeprefix("lora.from_adapter: ") for each in error.problems)
        raise InputError(*(each.replace("cannot be continued", "cannot be used") for each in problems)) from None
    own = model.model_copy(update={"path": str(folder), "revision": None})
    tokenizer = load_tokenizer(own) or load_tokenizer(model)
    return Trained(model, tokenizer, usage, spec, dict(read_adapter(folder, spec)), checkpoint)


def _base_folder(model: ModelConfig, checkpoint: Checkpoint | None) -> Path:
    folder = model_folder(model.path, model.revision)
    if checkpoint:
        require_base_of(checkpoint, model.path, folder)
    return folder


def _checkpoint_beside(adapter: Path) -> Checkpoint | None:
    """It knows the base by its weights, and knows what the adapters of version 0.1 do not record."""
    run = RunFolder(adapter.parent)
    for path in reversed(saved_steps(run.checkpoints).values()) if adapter == run.adapter else ():
        with suppress(DamagedCheckpoint):  # the adapter does not need it
            return Checkpoint.open(path)
    return None


def _with_overrides(settings: dict[str, Any], overrides: Sequence[str]) -> ModelConfig:
    if others := [word for word in overrides if not word.startswith("model.")]:
        raise InputError(f"{others[0]}: only the model's keys, such as model.dtype=bfloat16, can follow the run")
    words = [f"model={json.dumps(settings, ensure_ascii=False)}", *overrides]
    return load_config(None, words, {"data.train": NO_DATA}).model
