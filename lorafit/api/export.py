"""Write a trained adapter in the form that its reader takes."""

import json
import logging
import shlex
from pathlib import Path
from typing import Literal

from lorafit.adapters.peft_config import ExportLayout, Reader, one_file_serves_both, serving_rank, why_only_merged
from lorafit.errors import InputError
from lorafit.models.files import read_config
from lorafit.runs.card import ONE_READER
from lorafit.runs.export import export_adapter, export_merged
from lorafit.runs.export_gguf import BASE_GGUF, export_gguf, gguf_commands
from lorafit.runs.serve import serve_command
from lorafit.runs.trained import Trained, adapter_folder, if_base_is_wrong, open_trained

log = logging.getLogger(__name__)


def export(
    source: Path,
    output: Path,
    form: Reader | Literal["merged", "gguf"],
    best: bool,
    base: str | None,
    trust: bool,
    base_gguf: Path | None = None,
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
            advice = _write_gguf(trained, output, base_gguf) if form == "gguf" else _write_peft(trained, output, form)
    if base and not trained.checkpoint:
        log.warning("--model: only its shapes were checked, as %s does not record its base's weights.", folder)
    origin = f"step {trained.checkpoint.step}" if trained.checkpoint and not folder else folder
    return [f"Wrote the {'merged model' if form == 'merged' else 'adapter'} of {origin} to {output}", *advice]


def _write_gguf(trained: Trained, output: Path, base_gguf: Path | None) -> list[str]:
    export_gguf(trained, output.resolve(), base_gguf)
    serve, *for_ollama = (f"  {shlex.join(command)}" for command in gguf_commands(output, trained.prompting))
    first = f"Put a GGUF of {trained.model.path} there as {BASE_GGUF}. Then, to serve it with llama.cpp:"
    first = "To serve it with llama.cpp:" if base_gguf else first
    return [first, serve, "Or to merge the two, and add the result to Ollama:", *for_ollama]


def _write_peft(trained: Trained, output: Path, reader: Reader) -> list[str]:
    assert trained.checkpoint is not None
    model, spec, manifest = trained.model, trained.spec, trained.checkpoint.manifest
    config = trained.checkpoint.config.model_copy(update={"model": model})
    export_adapter(output.resolve(), config, spec, trained.tensors(), trained.prompting, reader, manifest)
    config_json = read_config(model.path, model.revision)
    if not one_file_serves_both(spec, config_json):
        log.warning("%s", ONE_READER[reader])
    if reason := why_only_merged(spec, config_json):
        return [f"PEFT loads it, but {reason}: export with --merge to serve it."]
    if not spec.tables:
        return []
    rank = serving_rank(spec, ExportLayout.of(config_json, reader))
    command = serve_command(model, output.name, output, rank, output, has_tables=True)
    return ["Without these flags, vLLM leaves out its part in the embedding and the head:", f"  {shlex.join(command)}"]
