"""The folder that PEFT and vLLM load."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from lorafit import __version__
from lorafit.adapters.form import Form, Reader, one_file_serves_both
from lorafit.adapters.peft import read_adapter, write_adapter
from lorafit.adapters.spec import AdapterSpec
from lorafit.config.data import NO_DATA
from lorafit.config.schema import Config, ModelConfig
from lorafit.data.template import stop_token_ids
from lorafit.errors import RunError
from lorafit.models.files import read_config
from lorafit.runs.checkpoint import Manifest
from lorafit.runs.files import new_folder
from lorafit.runs.usage import Usage

CARD = """\
---
library_name: peft
tags: [lora, lorafit, {tag}]
---

# LoRA adapter for {base}

Trained by {task} with lorafit {version}, at rank {spec.rank} and alpha {spec.alpha:g}.
Prompt it with the chat template in this folder, if there is one: that is the template it was trained with.
{use}"""
IN_PEFT = """
```python
from peft import {auto}
from transformers import AutoTokenizer, GenerationConfig

model = {auto}.from_pretrained("path/to/this/folder")
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
stops = GenerationConfig.from_pretrained("path/to/this/folder").eos_token_id  # pass to generate as eos_token_id
```
"""
ONE_READER = {
    "peft": "The experts' adapters are in PEFT's layout, which vLLM does not read for this model. "
    "`lorafit export-adapter --for vllm` writes vLLM's.",
    "vllm": "The experts' adapters are in vLLM's layout, which PEFT does not read for this model. "
    "`lorafit export-adapter --for peft` writes PEFT's.",
}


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
    form, use = Form.of(config_json, reader), ""
    if reader == "peft" or one_file_serves_both(spec, config_json):
        use = IN_PEFT.format(auto="AutoPeftModel" if form.wrapper else "AutoPeftModelForCausalLM")
    if not one_file_serves_both(spec, config_json):
        use += f"\n{ONE_READER[reader]}\n"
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
        tag, task = ("custom", "a custom loop") if config.data.train == NO_DATA else (config.task.upper(),) * 2
        card = CARD.format(base=model.path, tag=tag, task=task, version=__version__, spec=spec, use=use)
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
