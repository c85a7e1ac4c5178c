"""The folder that llama.cpp and Ollama load, with a Modelfile that has the chat template in Go's syntax."""

import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from lorafit.adapters.gguf import MERGE_INSTEAD, gguf_architecture, write_base_gguf, write_gguf
from lorafit.adapters.peft import require_finite
from lorafit.config.engine import NewToken
from lorafit.data.chat.template import ChatTemplate
from lorafit.errors import InputError
from lorafit.models.files import read_config
from lorafit.models.prompting import Prompting
from lorafit.models.tokenizer import TEMPLATE_FILE, adds_bos
from lorafit.models.vocabulary import token_ids
from lorafit.runs.files import new_folder
from lorafit.runs.trained import Trained

log = logging.getLogger(__name__)

BASE_GGUF, ADAPTER_GGUF, MERGED_GGUF = "base.gguf", "adapter.gguf", "merged.gguf"
SAMPLE = re.compile(r"Zq7\d")  # the content of a sample's message


def export_gguf(trained: Trained, output: Path, base_gguf: Path | None = None) -> None:
    """`output` appears whole or not at all. It gets a copy of `base_gguf` that suits the adapter."""
    model, prompting, tokenizer = trained.model, trained.prompting, trained.renderer.tokenizer
    config_json = read_config(model.path, model.revision)
    architecture = gguf_architecture(trained.spec, config_json)
    new = sorted(set(token_ids(model, [NewToken.of(token).content for token in model.new_tokens])))
    added = tokenizer.added_tokens_decoder if tokenizer else {}
    new_tokens = {number: added[number] for number in new if number in added}
    is_tied = any(table.is_tied for table in trained.spec.table_shapes)
    if (new_tokens or is_tied) and not base_gguf:
        lacks = "the new tokens' text" if new_tokens else "an LM head apart from the embedding"
        raise InputError(
            f"--base-gguf: the base's own GGUF lacks {lacks}, which llama.cpp needs for this adapter. Name that file, "
            f"and a copy that has it is written too. Or: {MERGE_INSTEAD}"
        )
    template, stops, bos = None, list(prompting.stop), ""
    if tokenizer is not None and not prompting.continues_text:
        template = trained.renderer.template
        stops += filter(None, tokenizer.convert_ids_to_tokens(prompting.stop_ids))
        if adds_bos(tokenizer) or architecture == "gemma4":  # Gemma 4's GGUF always adds BOS
            bos = tokenizer.bos_token or ""
    with new_folder(output) as partial:
        write_gguf(partial / ADAPTER_GGUF, trained.spec, require_finite(trained.tensors()), config_json)
        if base_gguf:
            write_base_gguf(base_gguf, partial / BASE_GGUF, trained.spec, new_tokens)
        (partial / "Modelfile").write_text(modelfile(template, stops, bos), encoding="utf-8")
        if template:
            (partial / TEMPLATE_FILE).write_text(template.source([]), encoding="utf-8")
    if model.quantize == "nf4" or model.quantize_experts:
        log.warning("The adapter was fitted to the base as NF4 rounds it, which no GGUF does. Evaluate it, or --merge.")


def gguf_commands(folder: Path, prompting: Prompting) -> list[list[str]]:
    """Return the command that serves it with llama.cpp, and the two that merge it for Ollama."""
    both = ["--model", str(folder / BASE_GGUF), "--lora", str(folder / ADAPTER_GGUF)]
    serve, variables = ["llama-server", *both], prompting.chat_template_kwargs
    if (folder / TEMPLATE_FILE).exists():
        serve += ["--chat-template-file", str(folder / TEMPLATE_FILE)]
        # llama.cpp always sets enable_thinking itself, so the template's default would not apply.
        serve += ["--chat-template-kwargs", json.dumps(variables)] * bool(variables)
    merge = ["llama-export-lora", *both, "--output", str(folder / MERGED_GGUF)]
    return [serve, merge, ["ollama", "create", "mine", "--file", str(folder / "Modelfile")]]


class ChatFormat(NamedTuple):
    """What a template writes around the contents of a plain conversation."""

    opening: str  # before the first question, if there is no system message
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    closing: str  # after the last question


def modelfile(template: ChatTemplate | None, stops: Iterable[str], added_bos: str = "") -> str:
    """Without a template, the model continues the prompt. Ollama itself puts `added_bos` before every prompt."""
    lines = [
        f"# Make it with: llama-export-lora --model {BASE_GGUF} --lora {ADAPTER_GGUF} --output {MERGED_GGUF}",
        f"FROM ./{MERGED_GGUF}",
    ]
    if template is None:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif chat := _chat_format(template, added_bos):
        lines.append(f'TEMPLATE """{_go_template(chat)}"""')
    for stop in dict.fromkeys(stops):
        # A Modelfile has no escapes, and its parser drops what it cannot print.
        if '"""' in stop or not re.sub(r"[\t\n\r]", "", stop).isprintable():
            log.warning("A Modelfile cannot hold the stop string %a, so Ollama will not stop there.", stop)
        else:
            lines.append(f'PARAMETER stop """{stop}"""')
    return "\n".join(lines) + "\n"


def _chat_format(template: ChatTemplate, added_bos: str) -> ChatFormat | None:
    def around(*roles: str) -> list[str]:
        """Return the text around the contents, or nothing if the template refuses, drops or reorders any."""
        messages = [{"role": role, "content": f"Zq7{number}"} for number, role in enumerate(roles)]
        text = template.sample(*messages, as_prompt=True).removeprefix(added_bos)
        return SAMPLE.split(text) if SAMPLE.findall(text) == [each["content"] for each in messages] else []

    if not (single := around("user")):
        log.warning("The chat template does not show a plain question, so the Modelfile has no TEMPLATE. Write one.")
        return None
    opening, closing = single
    turns = around("user", "assistant", "user")[1:3] or [closing, opening]
    system = around("system", "user")[:2] or [opening, "\n\n"]  # templates without the role commonly do this
    longer = around("user", "assistant", "user", "assistant", "user")
    if longer != [opening, *turns, *turns, closing] or around("system", "user") != [*system, closing]:
        log.warning(
            "The Modelfile's TEMPLATE gives a single question as it was trained, but differs from the chat template "
            "with a system message or earlier turns. llama-server reads the template itself."
        )
    return ChatFormat(opening, system[0], system[1], turns[0], turns[1], closing)


def _go_template(chat: ChatFormat) -> str:
    text = ChatFormat(*map(_go_text, chat))
    return "\n".join(
        [
            "{{- if .System }}" + text.before_system + "{{ .System }}" + text.after_system,
            "{{- else }}" + text.opening + "{{ end }}",
            "{{- range .Messages }}",
            '{{- if eq .Role "user" }}{{ .Content }}',
            '{{- else if eq .Role "assistant" }}' + text.before_reply + "{{ .Content }}" + text.after_reply,
            "{{- end }}",
            "{{- end }}" + text.closing,
        ]
    )


def _go_text(text: str) -> str:
    """Escape the text's bytes, so that neither Go nor the Modelfile's parser finds syntax in it."""
    escaped = text.encode().decode("latin-1").encode("unicode_escape").decode().replace('"', r"\x22")
    return '{{ "' + escaped + '" }}'
