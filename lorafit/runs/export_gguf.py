"""The folder that llama.cpp and Ollama load."""

import json
import logging
from pathlib import Path

from lorafit.adapters.gguf import gguf_architecture, write_gguf
from lorafit.config.model import ModelConfig
from lorafit.data.template import ChatTemplate, stop_token_ids
from lorafit.models.files import read_config
from lorafit.models.tokenizer import TEMPLATE_FILE, adds_bos, lacked_template
from lorafit.runs.files import new_folder
from lorafit.runs.modelfile import ADAPTER_GGUF, BASE_GGUF, modelfile
from lorafit.runs.trained import Trained

log = logging.getLogger(__name__)

OLDER_OLLAMA = ("llama", "qwen2")  # before 0.30 it ran the other architectures on an engine that takes no adapter


def export_gguf(trained: Trained, output: Path) -> None:
    """`output` appears whole or not at all."""
    model, tokenizer = trained.model, trained.tokenizer
    config_json = read_config(model.path, model.revision)
    architecture = gguf_architecture(trained.spec, config_json)
    template, stops, bos = None, list(trained.usage.stop), ""
    if tokenizer is not None and not (trained.usage.plain_text and lacked_template(tokenizer)):
        template = ChatTemplate(tokenizer, model.chat_template_kwargs)
        stops += filter(None, tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer, model)))
        if adds_bos(tokenizer) or architecture == "gemma4":  # whose GGUF adds one whatever the tokenizer does
            bos = tokenizer.bos_token or ""
    with new_folder(output) as partial:
        write_gguf(partial / ADAPTER_GGUF, trained.spec, trained.tensors.items(), config_json)
        (partial / "Modelfile").write_text(modelfile(template, stops, bos), encoding="utf-8")
        if template:
            (partial / TEMPLATE_FILE).write_text(template.source([]), encoding="utf-8")
    if model.quantize == "nf4" or model.quantize_experts:
        log.warning("The adapter was fitted to the base as NF4 rounds it, which no GGUF does. Evaluate it, or --merge.")
    if architecture not in OLDER_OLLAMA:
        log.warning("Ollama before 0.30 loads no adapter for %s; there, use a model from --merge.", architecture)


def gguf_commands(folder: Path, model: ModelConfig) -> list[list[str]]:
    """The commands that serve it with llama.cpp, and that add it to Ollama."""
    serve = ["llama-server", "--model", str(folder / BASE_GGUF), "--lora", str(folder / ADAPTER_GGUF)]
    if (folder / TEMPLATE_FILE).exists():
        serve += ["--chat-template-file", str(folder / TEMPLATE_FILE)]
        serve += ["--chat-template-kwargs", json.dumps(model.chat_template_kwargs)] * bool(model.chat_template_kwargs)
    return [serve, ["ollama", "create", "mine", "--file", str(folder / "Modelfile")]]
