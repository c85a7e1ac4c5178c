"""The folders that transformers, PEFT and vLLM load: an adapter, or the base model with the adapter merged in."""

import hashlib
import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from torch import Tensor

from lorafit.adapters.merge import merged_tensors, table_site
from lorafit.adapters.peft import read_adapter, require_finite, write_adapter
from lorafit.adapters.peft_config import ExportLayout, Reader
from lorafit.adapters.spec import AdapterSpec
from lorafit.adapters.tables import table_overrides
from lorafit.backends.build import nf4_projections
from lorafit.config.engine import EngineSettings, ModelConfig
from lorafit.config.schema import Config
from lorafit.errors import RunError
from lorafit.kernels import nf4
from lorafit.models.files import WEIGHT_INDEX, WEIGHTS, model_folder, read_config, read_json, weight_files
from lorafit.models.image_processor import write_processor
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import GENERATION_CONFIG, Tokenizer, copy_tokenizer, load_tokenizer
from lorafit.models.weights import (
    MXFP4_BLOCKS,
    Sliceable,
    base_tensors,
    expert_view,
    is_quantized,
    save_tensors,
    stack_name,
    stored_tensors,
)
from lorafit.runs.card import model_card
from lorafit.runs.checkpoint import Manifest
from lorafit.runs.files import new_folder
from lorafit.runs.trained import Trained

log = logging.getLogger(__name__)

COPIED = ("generation_config.json", "*processor_config.json", "*.py", "LICENSE*", "NOTICE*")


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
    base = model_folder(model.path, model.revision) if spec.tables else None
    rows = {site.rows_name for site in spec.tables}  # PEFT may hold their sum with the base's, which rounds them
    trained: dict[str, bytes | Tensor] = {}

    def noting_each() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in require_finite(tensors):
            trained[name] = tensor if name in rows else _digest(tensor)
            yield name, tensor

    with new_folder(folder) as partial:
        write_adapter(
            partial, spec, noting_each(), base_model=model.path, revision=model.revision, form=form, base=base
        )
        same = {name for name, tensor in read_adapter(partial, spec, base) if _is_same(trained.get(name), tensor)}
        if different := trained.keys() - same:
            raise RunError(f"The exported adapter differs from the trained one in {min(different)}.")
        prompting.write(partial)
        write_tokenizer(partial, model, tokenizer, prompting)
        card = model_card(partial, config, config_json, spec, prompting, reader, manifest)
        (partial / "README.md").write_text(card, encoding="utf-8")


def write_tokenizer(folder: Path, model: ModelConfig, tokenizer: Tokenizer | None, prompting: Prompting) -> None:
    """Write the tokenizer, its template, any image processor, and a generation config with the trained stop tokens."""
    if tokenizer is None or prompting.chat_template is None:
        return
    from transformers import GenerationConfig

    write_processor(folder, model, prompting.image_kwargs)
    copy_tokenizer(tokenizer, model, folder, prompting.chat_template)
    try:
        generation = GenerationConfig.from_pretrained(model.path, revision=model.revision)
    except OSError:  # many models have none; transformers then reads config.json too
        generation = GenerationConfig.from_model_config(read_config(model.path, model.revision))
    generation.eos_token_id = prompting.stop_ids or None
    generation.to_json_file(folder / GENERATION_CONFIG)  # save_pretrained refuses settings that many bases have


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.float().contiguous().numpy().tobytes()).digest()


def _is_same(trained: bytes | Tensor | None, exported: Tensor) -> bool:
    return (
        exported.allclose(trained, rtol=0, atol=1e-5) if isinstance(trained, Tensor) else trained == _digest(exported)
    )


def export_merged(trained: Trained, output: Path) -> None:
    """Write the base with the adapter merged in. `output` appears whole or not at all."""
    base = trained.base
    with new_folder(output) as partial:
        _write_weights(partial, base, _merged(trained))
        _write_settings(partial, base, trained.spec)
        write_tokenizer(partial, trained.model, trained.renderer.tokenizer, trained.prompting)


def _merged(trained: Trained) -> Iterator[tuple[str, Tensor]]:
    """Each tensor keeps the type that it is stored in, but FP8 and MXFP4 become bf16."""
    model, stored = trained.model, dict(base_tensors(trained.base))
    is_nf4 = model.quantize == "nf4" or model.quantize_experts
    trained_on = _through_nf4(stored, model, trained.base) if is_nf4 else stored.items()
    for name, tensor in merged_tensors(trained_on, trained.spec, require_finite(trained.tensors())):
        # A finite update may still overflow its type.
        if name.removesuffix(".weight") in trained.spec.sites or table_site(trained.spec, name):
            [(name, tensor)] = require_finite([(name, tensor)])
        yield name, tensor.bfloat16() if name in stored and is_quantized(stored[name]) else tensor


def _through_nf4(stored: dict[str, Sliceable], model: ModelConfig, base: Path) -> Iterator[tuple[str, Sliceable]]:
    """The adapter was fitted to the quantised weights, so those are what it is added to."""
    log.info("Merging into the weights as NF4 rounds them, which is the model that was trained.")
    rounded = nf4_projections(model, base)
    quantized, stacks = {f"{each.module}.weight" for each in rounded}, defaultdict(list)
    for each in (each for each in rounded if each.is_expert):
        stacks[stack_name(each.module)].append(each)
    for name, tensor in stored.items():
        if name in quantized:
            tensor = nf4.rounded(tensor[:])
        elif name in stacks:
            tensor = stack = tensor[:].clone()
            for weight in (expert_view(stack, each.module, each.interleaved) for each in stacks[name]):
                weight.copy_(nf4.rounded(weight))
        yield name, tensor


def _write_weights(folder: Path, base: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write the same shards as the base has, with one in memory at a time."""
    names = ((name, file) for file in weight_files(base) for name in stored_tensors([file]))
    file_of = {name.removesuffix(MXFP4_BLOCKS): file.name for name, file in names}
    weight_map: dict[str, str] = {}
    size = 0
    latest = ""

    def file_for(item: tuple[str, Tensor]) -> str:
        nonlocal latest
        latest = file_of.get(item[0], latest)  # a head that was untied goes with the embedding
        return latest

    for file, items in groupby(tensors, key=file_for):
        shard = dict(items)
        # The mark changes the file's header, so even format 1's fingerprint tells a merged model from its base.
        save_tensors(shard, folder / file, {"format": "pt", "merged_by": "lorafit"})
        weight_map |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
        del shard
    if not (folder / WEIGHTS).exists():
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / WEIGHT_INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_settings(folder: Path, base: Path, spec: AdapterSpec) -> None:
    config = read_json(base / "config.json")
    for key, value in table_overrides(spec, config).items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for file in (file for pattern in COPIED for file in base.glob(pattern) if file.is_file()):
        shutil.copyfile(file, folder / file.name)
