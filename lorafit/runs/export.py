"""The folder that PEFT and vLLM load."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from lorafit.adapters.form import Form, Reader
from lorafit.adapters.peft import read_adapter, write_adapter
from lorafit.adapters.spec import AdapterSpec
from lorafit.config.model import ModelConfig
from lorafit.config.schema import Config
from lorafit.data.template import stop_token_ids
from lorafit.errors import RunError
from lorafit.models.files import read_config
from lorafit.runs.card import model_card
from lorafit.runs.checkpoint import Manifest
from lorafit.runs.files import new_folder
from lorafit.runs.usage import Usage


def export_adapter(
    folder: Path,
    config: Config,
    spec: AdapterSpec,
    tensors: Iterable[tuple[str, Tensor]],
    tokenizer: Any,
    reader: Reader = "peft",
    manifest: Manifest | None = None,
) -> None:
    """The folder appears only once its tensors, read back, have proved equal to these.

    `manifest` is that of the checkpoint which they come from, if any.
    """
    model = config.model
    config_json = read_config(model.path, model.revision)
    form = Form.of(config_json, reader)
    trained: dict[str, bytes] = {}

    def noting_each() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            trained[name] = _digest(tensor)
            yield name, tensor

    with new_folder(folder) as partial:
        write_adapter(partial, spec, noting_each(), base_model=model.path, revision=model.revision, form=form)
        exported = {name: _digest(tensor) for name, tensor in read_adapter(partial, spec)}
        if different := trained.items() ^ exported.items():
            raise RunError(f"The exported adapter differs from the trained one in {min(different)[0]}.")
        Usage.of(config, bool(manifest and manifest.plain_text)).write(partial)
        if tokenizer is not None:
            write_prompting(partial, model, tokenizer)
        card = model_card(partial, config, config_json, spec, tokenizer, reader, manifest)
        (partial / "README.md").write_text(card, encoding="utf-8")


def write_prompting(folder: Path, model: ModelConfig, tokenizer: Any) -> None:
    """The tokenizer and its template, and the base's generation config with the tokens that end a trained turn."""
    from transformers import GenerationConfig

    tokenizer.save_pretrained(folder)
    try:
        generation = GenerationConfig.from_pretrained(model.path, revision=model.revision)
    except OSError:  # many models have none; transformers then reads config.json too
        generation = GenerationConfig.from_model_config(read_config(model.path, model.revision))
    own = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    # The base's stay first: `generate` pads with the first if there is no pad token.
    stops = sorted(stop_token_ids(tokenizer, model), key=lambda token: own.index(token) if token in own else len(own))
    generation.eos_token_id = stops or None
    generation.to_json_file(folder / "generation_config.json")  # save_pretrained refuses settings that many bases have


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.contiguous().numpy().tobytes()).digest()
