"""The command that serves an adapter with vLLM. Imports no torch."""

import json
from pathlib import Path

from lorafit.config.engine import ModelConfig
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import GENERATION_CONFIG, TEMPLATE_FILE
from lorafit.plan.rollout import VLLM_RANKS


def serve_command(
    model: ModelConfig, name: str, adapter: Path, rank: int, written: Path, has_tables: bool
) -> list[str]:
    """`adapter` is where the folder will be when the command runs, and `written` is where its files are now."""
    prompting = Prompting.read(written)
    limit = min(allowed for allowed in VLLM_RANKS if allowed >= rank)
    serve = ["vllm", "serve", model.path, "--enable-lora", "--max-lora-rank", str(limit)]
    serve += ["--lora-modules", _lora_module(name, adapter)]
    serve += ["--enable-lora-embedding-modules"] if has_tables else []  # or vLLM drops those weights
    serve += ["--tokenizer", str(adapter)] if model.new_tokens else []
    serve += ["--revision", prompting.revision] if prompting.revision else []
    serve += ["--trust-remote-code"] if model.trust_remote_code else []
    serve += ["--generation-config", str(adapter)] if (written / GENERATION_CONFIG).exists() else []
    serve += ["--chat-template", str(adapter / TEMPLATE_FILE)] if (written / TEMPLATE_FILE).exists() else []
    serve += ["--mm-processor-kwargs", json.dumps(prompting.image_kwargs)] if prompting.image_kwargs else []
    variables = prompting.chat_template_kwargs  # the template has them too, but vLLM's reasoning parsers read these
    return serve + (["--default-chat-template-kwargs", json.dumps(variables)] if variables else [])


def _lora_module(name: str, adapter: Path) -> str:
    """vLLM splits NAME=PATH at the first `=`, and reads it as JSON only if it has a comma."""
    if name and "=" not in name and not name.startswith("-") and "," not in str(adapter):
        return f"{name}={adapter}"
    return json.dumps({"name": name, "path": str(adapter)})
