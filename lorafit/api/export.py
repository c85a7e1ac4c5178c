"""Write a trained adapter in the form that its reader takes."""

import json
import logging
import shlex
from pathlib import Path
from typing import Literal

from lorafit.adapters.peft_config import Reader, one_file_serves_both
from lorafit.errors import InputError
from lorafit.models.files import read_config
from lorafit.runs.card import ONE_READER
from lorafit.runs.export import export_adapter, export_merged
from lorafit.runs.export_gguf import BASE_GGUF, export_gguf, gguf_commands
from lorafit.runs.trained import Trained, adapter_folder, if_base_is_wrong, open_trained

log = logging.getLogger(__name__)


def export(
    source: Path, output: Path, form: Reader | Literal["merged", "gguf"], best: bool, base: str | None, trust: bool
) -> list[str]:
    """Return lines that say what was written, and what to do next. `base` names the base model, if it has moved."""
    folder = adapter_folder(source, best)
    if folder and form not in ("merged", "gguf"):
        raise InputError(f"{folder} is an adapter already. Add --merge or --format gguf, or name a checkpoint.")
    with if_base_is_wrong("Name the base in --model, as it was before any merge."):
        overrides = [f"model.path={json.dumps(base, ensure_ascii=False)}"] if base else []
        trained, advice = open_trained(source, overrides + ["model.trust_remote_code=true"] * trust, best), []
        if form == "merged":
            export_merged(trained, output.resolve())
        else:
            advice = _write_gguf(trained, output) if form == "gguf" else _write_peft(trained, output, form)
    if base and not trained.checkpoint:
        log.warning("--model: only its shapes were checked, as %s does not record its base's weights.", folder)
    origin = f"step {trained.checkpoint.step}" if trained.checkpoint and not folder else folder
    return [f"Wrote the {'merged model' if form == 'merged' else 'adapter'} of {origin} to {output}", *advice]


def _write_gguf(trained: Trained, output: Path) -> list[str]:
    export_gguf(trained, output.resolve())
    serve, *for_ollama = (f"  {shlex.join(command)}" for command in gguf_commands(output, trained.prompting))
    first = f"Put a GGUF of {trained.model.path} there as {BASE_GGUF}. Then, to serve it with llama.cpp:"
    return [first, serve, "Or to merge the two, and add the result to Ollama:", *for_ollama]


def _write_peft(trained: Trained, output: Path, reader: Reader) -> list[str]:
    assert trained.checkpoint is not None
    model, spec, manifest = trained.model, trained.spec, trained.checkpoint.manifest
    config = trained.checkpoint.config.model_copy(update={"model": model})
    export_adapter(output.resolve(), config, spec, trained.tensors(), trained.prompting, reader, manifest)
    if not one_file_serves_both(spec, read_config(model.path, model.revision)):
        log.warning("%s", ONE_READER[reader])
    return ["PEFT loads it, but vLLM does not load DoRA: export with --merge to serve it."] * spec.dora
