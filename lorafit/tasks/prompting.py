"""The Renderer of a run: a new one, or the one that the run began with."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lorafit.adapters.peft_config import CONFIG_FILE
from lorafit.config.model import ModelConfig
from lorafit.config.schema import Config
from lorafit.data.chat.renderer import Renderer
from lorafit.models.files import model_folder, read_json, settings_folder
from lorafit.models.tokenizer import load_tokenizer
from lorafit.rl.teacher_tokens import with_teacher_stops
from lorafit.runs.folder import CHECKPOINT_NAME, RunFolder, numbered

if TYPE_CHECKING:
    from lorafit.runs.checkpoint import Checkpoint


def run_renderer(config: Config, resume: bool, download: bool) -> Renderer:
    """Its `model` names a commit where the branch on the hub has moved on from the adapter's base."""
    model, adapter = config.model, config.lora.from_adapter
    if checkpoint := resume and _resumed(config):
        from lorafit.runs.trained import stored_prompting

        stored, began = stored_prompting(checkpoint), checkpoint.config.model
        if (model.path, model.revision) == (began.path, began.revision):
            model = _at_commit(model, stored.revision)
        if model.chat_template == began.chat_template:  # its file may have changed since
            model = model.model_copy(update={"chat_template": None})
        return Renderer.of(stored, model, load_tokenizer(model))
    peft = read_json(file) if adapter and (file := Path(adapter, CONFIG_FILE)).is_file() else {}
    if model.revision is None and model.path == peft.get("base_model_name_or_path"):
        model = _at_commit(model, peft.get("revision"))
    if download:
        model_folder(model.path, model.revision)
    renderer = Renderer.new(config.model_copy(update={"model": model}))
    return with_teacher_stops(renderer, config) if config.task == "distill" else renderer


def _resumed(config: Config) -> "Checkpoint | None":
    """Any checkpoint of the run will do. So will one of a sweep's, whose points all began together."""
    from lorafit.runs.checkpoint import Checkpoint, DamagedCheckpoint  # imports torch

    folder = RunFolder(config.output_dir)
    for checkpoints in (folder.checkpoints, *sorted(folder.path.glob(f"*/{folder.checkpoints.name}"))):
        for path in reversed(numbered(checkpoints, CHECKPOINT_NAME).values()):
            with suppress(DamagedCheckpoint):  # resuming reports it
                checkpoint = Checkpoint.open(path)
                if checkpoints == folder.checkpoints or checkpoint.config.lora.from_adapter == config.lora.from_adapter:
                    return checkpoint
    return None


def _at_commit(model: ModelConfig, commit: str | None) -> ModelConfig:
    if not commit or Path(model.path).is_dir() or settings_folder(model.path, model.revision).name == commit:
        return model
    return model.model_copy(update={"revision": commit})
