"""An adapter with all that it takes to use it, from a run, a checkpoint or an adapter's folder."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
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
from lorafit.config.schema import ModelConfig
from lorafit.errors import InputError
from lorafit.models.files import model_folder, read_json
from lorafit.models.tokenizer import TEMPLATE_FILE, Tokenizer, load_tokenizer
from lorafit.runs.checkpoint import Checkpoint, DamagedCheckpoint
from lorafit.runs.folder import RunFolder
from lorafit.runs.history import find_checkpoint, saved_steps
from lorafit.runs.resume import require_base_of
from lorafit.runs.usage import MODEL_KEYS, Usage


@dataclass(frozen=True)
class Trained:
    model: ModelConfig
    base: Path  # the folder of `model`
    tokenizer: Tokenizer | None
    usage: Usage
    spec: AdapterSpec
    tensors: dict[str, Tensor]


def open_trained(path: Path, overrides: Sequence[str] = (), best: bool = False) -> Trained:
    """`overrides` are KEY=VALUE words for the `model` section."""
    run = RunFolder(path)
    if not best and (run.adapter / CONFIG_FILE).is_file() and not saved_steps(run.checkpoints):
        path = run.adapter  # the checkpoints were removed to save room
    if not (path / CONFIG_FILE).is_file():
        checkpoint = find_checkpoint(path, best)
        return from_checkpoint(
            checkpoint, _with_overrides(trained_model(checkpoint).model_dump(mode="json"), overrides)
        )
    if best:
        raise InputError(f"--best: {path} is one adapter. Name its run.")
    return _from_folder(path, overrides)


def trained_model(checkpoint: Checkpoint) -> ModelConfig:
    """With the run's own copy of the chat template: the file that the recipe names may have changed or gone."""
    model, copy = checkpoint.config.model, RunFolder(checkpoint.path.parent.parent).adapter / TEMPLATE_FILE
    return model.model_copy(update={"chat_template": str(copy)}) if model.chat_template and copy.is_file() else model


def from_checkpoint(checkpoint: Checkpoint, model: ModelConfig) -> Trained:
    base = model_folder(model.path, model.revision)
    require_base_of(checkpoint, model.path, base)
    usage = Usage.of(checkpoint.config, checkpoint.manifest.plain_text)
    return Trained(model, base, _tokenizer(model, base), usage, checkpoint.spec, dict(checkpoint.adapter()))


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
    base = model_folder(model.path, model.revision)
    if checkpoint:
        require_base_of(checkpoint, model.path, base)
    projections = model_projections(base, model.trust_remote_code)
    try:
        spec = adapter_spec(LoraConfig(from_adapter=str(folder)), projections)
    except InputError as error:
        problems = (each.removeprefix("lora.from_adapter: ") for each in error.problems)
        raise InputError(*(each.replace("cannot be continued", "cannot be used") for each in problems)) from None
    tokenizer = _tokenizer(model, folder) or _tokenizer(model, base)
    return Trained(model, base, tokenizer, usage, spec, dict(read_adapter(folder, spec)))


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
    try:
        return load_config(None, words, {"data.train": NO_DATA}).model
    except InputError as error:
        moved = ["If it has moved, add model.path=FOLDER."] if str(error).startswith("model.path") else []
        raise InputError(*error.problems, *moved) from None


def _tokenizer(model: ModelConfig, folder: Path) -> Tokenizer | None:
    """From a folder, which spares the requests that a hub id costs."""
    return load_tokenizer(model.model_copy(update={"path": str(folder), "revision": None}))
