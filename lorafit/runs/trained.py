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
from lorafit.adapters.tables import with_tokens_of
from lorafit.backends.build import model_projections
from lorafit.config.data import NO_DATA
from lorafit.config.engine import LoraConfig, ModelConfig
from lorafit.config.load import load_config
from lorafit.data.chat.renderer import Renderer
from lorafit.errors import InputError
from lorafit.models.files import model_folder, read_config, read_json
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import load_tokenizer, saved_template, stated_template
from lorafit.models.vocabulary import needed_rows
from lorafit.runs.checkpoint import Checkpoint, DamagedCheckpoint, find_checkpoint, saved_steps
from lorafit.runs.folder import RunFolder
from lorafit.runs.resume import require_base_of

# The first two are in the Prompting. A stored run may be a stranger's, so only the user turns on remote code.
NOT_FROM_A_RUN = {"chat_template", "chat_template_kwargs", "trust_remote_code"}


@dataclass(frozen=True)
class Trained:
    model: ModelConfig
    renderer: Renderer
    spec: AdapterSpec
    folder: Path | None  # it has the tensors; with None, the checkpoint has them
    checkpoint: Checkpoint | None  # it identifies the base by its weights

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        if self.folder:
            return read_adapter(self.folder, self.spec, self.base if self.spec.tables else None)
        assert self.checkpoint is not None
        return self.checkpoint.adapter()

    @property
    def prompting(self) -> Prompting:
        return self.renderer.prompting

    @cached_property
    def base(self) -> Path:
        """The folder of `model`. It is fetched only now, since an export may need no weights."""
        return _base_folder(self.model, self.checkpoint)


def open_trained(path: Path, overrides: Sequence[str] = (), best: bool = False) -> Trained:
    """`overrides` are KEY=VALUE words for the `model` section."""
    if folder := adapter_folder(path, best):
        return _from_folder(folder, overrides)
    checkpoint = find_checkpoint(path, best)
    return from_checkpoint(checkpoint, _with_overrides(stored_model(checkpoint), overrides))


def stored_model(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the `model` section with which to use a checkpoint. Its Prompting has the rest."""
    settings = checkpoint.config.model.model_dump(mode="json", exclude=NOT_FROM_A_RUN)
    prompting = checkpoint.manifest.prompting
    return settings | ({"revision": prompting.revision} if prompting else {})


def stored_prompting(checkpoint: Checkpoint) -> Prompting:
    """Version 0.1 recorded none. It used the template as it was given, and `Renderer.of` fills in the rest."""
    if checkpoint.manifest.prompting:
        return checkpoint.manifest.prompting
    config = checkpoint.config
    # The file that the recipe names may have changed or gone.
    copy = config.model.chat_template and saved_template(RunFolder(checkpoint.path.parent.parent).adapter)
    return Prompting(
        chat_template=copy or stated_template(config.model),
        stop=config.rollout.stop,
        plain_text=checkpoint.manifest.plain_text,
        **config.model.model_dump(mode="json", include={"chat_template_kwargs", "quantize", "quantize_experts"}),
    )


def adapter_folder(path: Path, best: bool) -> Path | None:
    """Return the adapter's folder that `path` stands for, or None if it stands for a checkpoint."""
    run = RunFolder(path)
    if not best and (run.adapter / CONFIG_FILE).is_file() and not saved_steps(run.checkpoints):
        return run.adapter  # the checkpoints were removed to save room
    if not (path / CONFIG_FILE).is_file():
        return None
    if best:
        raise InputError(f"--best: {path} is one adapter. Name its run.")
    return path


def from_checkpoint(checkpoint: Checkpoint, model: ModelConfig) -> Trained:
    read_config(model.path, model.revision)  # this says why a base is missing; the tokenizer's error would not
    renderer = Renderer.of(stored_prompting(checkpoint), model, load_tokenizer(model))
    return Trained(model, renderer, checkpoint.spec, None, checkpoint)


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
        settings, stored = stored_model(checkpoint), stored_prompting(checkpoint)
        stored = stored.but(chat_template=saved_template(folder) or stored.chat_template)
    else:
        stored = Prompting.read(folder)
        settings = stored.model_dump(include={"revision", "image_kwargs", "quantize", "quantize_experts"})
        settings["path"] = peft.get("base_model_name_or_path")
    model = _with_overrides(settings, overrides)
    base = _base_folder(model, checkpoint)
    try:
        model = with_tokens_of(str(folder), model)
        projections, tables = model_projections(base, model.trust_remote_code, needed_rows(model))
        spec = adapter_spec(LoraConfig(from_adapter=str(folder)), projections, tables, model)
    except InputError as error:
        problems = (each.removeprefix("lora.from_adapter: ") for each in error.problems)
        raise InputError(*(each.replace("cannot be continued", "cannot be used") for each in problems)) from None
    own = model.model_copy(update={"path": str(folder), "revision": None})
    renderer = Renderer.of(stored, model, load_tokenizer(own) or load_tokenizer(model))
    return Trained(model, renderer, spec, folder, checkpoint)


def _base_folder(model: ModelConfig, checkpoint: Checkpoint | None) -> Path:
    folder = model_folder(model.path, model.revision)
    if checkpoint:
        require_base_of(checkpoint, model.path, folder)
    return folder


def _checkpoint_beside(adapter: Path) -> Checkpoint | None:
    """A checkpoint identifies the base by its weights, and has what the adapters of version 0.1 do not record."""
    run = RunFolder(adapter.parent)
    for path in reversed(saved_steps(run.checkpoints).values()) if adapter == run.adapter else ():
        with suppress(DamagedCheckpoint):  # the adapter does not need it
            return Checkpoint.open(path)
    return None


def _with_overrides(settings: dict[str, Any], overrides: Sequence[str]) -> ModelConfig:
    if others := [word for word in overrides if not word.startswith("model.")]:
        raise InputError(f"{others[0]}: only the model's keys, such as model.dtype=bfloat16, can follow the run")

    def load(stored: dict[str, Any]) -> ModelConfig:
        words = [f"model={json.dumps(stored, ensure_ascii=False)}", *overrides]
        return load_config(None, words, {"data.train": NO_DATA}).model

    model = load(settings)
    return model if model.path == settings["path"] else load(settings | {"revision": None})  # that was the old base's
