"""The folder that llama.cpp and Ollama load."""

import json
import logging
from pathlib import Path

from lorafit.adapters.gguf import gguf_architecture, write_gguf
from lorafit.adapters.peft import require_finite
from lorafit.models.files import read_config
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import TEMPLATE_FILE, adds_bos
from lorafit.runs.files import new_folder
from lorafit.runs.modelfile import ADAPTER_GGUF, BASE_GGUF, MERGED_GGUF, modelfile
from lorafit.runs.trained import Trained

log = logging.getLogger(__name__)


def export_gguf(trained: Trained, output: Path) -> None:
    """`output` appears whole or not at all."""
    model, prompting, tokenizer = trained.model, trained.prompting, trained.renderer.tokenizer
    config_json = read_config(model.path, model.revision)
    architecture = gguf_architecture(trained.spec, config_json)
    template, stops, bos = None, list(prompting.stop), ""
    if tokenizer is not None and not prompting.continues_text:
        template = trained.renderer.template
        stops += filter(None, tokenizer.convert_ids_to_tokens(prompting.stop_ids))
        if adds_bos(tokenizer) or architecture == "gemma4":  # whose GGUF adds one whatever the tokenizer does
            bos = tokenizer.bos_token or ""
    with new_folder(output) as partial:
        write_gguf(partial / ADAPTER_GGUF, trained.spec, require_finite(trained.tensors.items()), config_json)
        (partial / "Modelfile").write_text(modelfile(template, stops, bos), encoding="utf-8")
        if template:
            (partial / TEMPLATE_FILE).write_text(template.source([]), encoding="utf-8")
    if model.quantize == "nf4" or model.quantize_experts:
        log.warning("The adapter was fitted to the base as NF4 rounds it, which no GGUF does. Evaluate it, or --merge.")


def gguf_commands(folder: Path, prompting: Prompting) -> list[list[str]]:
    """The command that serves it with llama.cpp, and the two that add it to Ollama, which takes no adapter."""
    both = ["--model", str(folder / BASE_GGUF), "--lora", str(folder / ADAPTER_GGUF)]
    serve, variables = ["llama-server", *both], prompting.chat_template_kwargs
    if (folder / TEMPLATE_FILE).exists():
        serve += ["--chat-template-file", str(folder / TEMPLATE_FILE)]
        # llama.cpp always sets enable_thinking itself, so the template's default would not apply.
        serve += ["--chat-template-kwargs", json.dumps(variables)] * bool(variables)
    merge = ["llama-export-lora", *both, "--output", str(folder / MERGED_GGUF)]
    return [serve, merge, ["ollama", "create", "mine", "--file", str(folder / "Modelfile")]]
