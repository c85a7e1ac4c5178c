"""The folder that PEFT and vLLM load."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from lorafit.adapters.peft import read_adapter, require_finite, write_adapter
from lorafit.adapters.peft_config import ExportLayout, Reader
from lorafit.adapters.spec import AdapterSpec
from lorafit.config.engine import EngineSettings
from lorafit.config.model import ModelConfig
from lorafit.config.schema import Config
from lorafit.errors import RunError
from lorafit.models.files import read_config
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import GENERATION_CONFIG, Tokenizer, copy_tokenizer, load_tokenizer
from lorafit.runs.card import model_card
from lorafit.runs.checkpoint import Manifest
from lorafit.runs.files import new_folder


def export_adapter(
    folder: Path,
    config: Config | EngineSettings,
    spec: AdapterSpec,
    tensors: Iterable[tuple[str, Tensor]],
    prompting: Prompting,
    reader: Reader = "peft",
    manifest: Manifest | None = None,
) -> None:
    """The folder appears only once its tensors, read back, have proved equal to these.

    `manifest` is that of the checkpoint which they come from, if any.
    """
    model = config.model.model_copy(update={"revision": prompting.revision})
    config, tokenizer = config.model_copy(update={"model": model}), load_tokenizer(model)
    config_json = read_config(model.path, model.revision)
    form = ExportLayout.of(config_json, reader)
    trained: dict[str, bytes] = {}

    def noting_each() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in require_finite(tensors):
            trained[name] = _digest(tensor)
            yield name, tensor

    with new_folder(folder) as partial:
        write_adapter(partial, spec, noting_each(), base_model=model.path, revision=model.revision, form=form)
        exported = {name: _digest(tensor) for name, tensor in read_adapter(partial, spec)}
        if different := trained.items() ^ exported.items():
            raise RunError(f"The exported adapter differs from the trained one in {min(different)[0]}.")
        prompting.write(partial)
        write_tokenizer(partial, model, tokenizer, prompting)
        card = model_card(partial, config, config_json, spec, prompting, reader, manifest)
        (partial / "README.md").write_text(card, encoding="utf-8")


def write_tokenizer(folder: Path, model: ModelConfig, tokenizer: Tokenizer | None, prompting: Prompting) -> None:
    """Write the tokenizer, its template, and the base's generation config with the tokens that end a trained turn."""
    if tokenizer is None or prompting.chat_template is None:
        return
    from transformers import GenerationConfig

    copy_tokenizer(tokenizer, model, folder, prompting.chat_template)
    try:
        generation = GenerationConfig.from_pretrained(model.path, revision=model.revision)
    except OSError:  # many models have none; transformers then reads config.json too
        generation = GenerationConfig.from_model_config(read_config(model.path, model.revision))
    generation.eos_token_id = prompting.stop_ids or None
    generation.to_json_file(folder / GENERATION_CONFIG)  # save_pretrained refuses settings that many bases have


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.contiguous().numpy().tobytes()).digest()
