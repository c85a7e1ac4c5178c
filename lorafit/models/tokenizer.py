"""The tokenizer with its chat template settled: what training uses, and what is saved with the adapter."""

from pathlib import Path
from typing import Any

import webencodings

from lorafit.config.model import ModelConfig
from lorafit.errors import InputError
from lorafit.models.files import read_config, read_json, without_library_bars

type Tokenizer = Any  # one of transformers' tokenizer classes

GENERATION_CONFIG, TEMPLATE_FILE = "generation_config.json", "chat_template.jinja"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "tekken.json")

# Turns end in EOS because a frozen head cannot learn to produce an end-of-turn token that it never trained on.
PLAIN_TEMPLATE = r"""
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}
""".strip()


def load_tokenizer(model: ModelConfig) -> Tokenizer | None:
    """None for a model folder without a tokenizer, which can train only on rows of `input_ids`."""
    folder = Path(model.path)
    if folder.is_dir() and not any((folder / name).exists() for name in TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer

    try:
        with without_library_bars():
            tokenizer = AutoTokenizer.from_pretrained(
                model.path, revision=model.revision, trust_remote_code=model.trust_remote_code
            )
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"model.path: the tokenizer of {model.path} does not load: {error}") from error
    if model.chat_template:
        tokenizer.chat_template = _read_template(model.chat_template)
    elif not tokenizer.chat_template:
        tokenizer.chat_template = ("{{- bos_token }}" if adds_bos(tokenizer) else "") + PLAIN_TEMPLATE
    return tokenizer


def lacked_template(tokenizer: Tokenizer | None) -> bool:
    """Whether the model came without one, and was given lorafit's."""
    return tokenizer is not None and str(tokenizer.chat_template).endswith(PLAIN_TEMPLATE)


def generation_stop_ids(model: ModelConfig) -> list[int]:
    """Where `generate` stops: `eos_token_id` of generation_config.json, or of config.json if there is no such file."""
    file = _generation_config(model)
    config = read_json(file) if file and file.is_file() else read_config(model.path, model.revision)
    ids = config.get("eos_token_id", config.get("text_config", {}).get("eos_token_id"))
    return [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int) and token >= 0]


def _generation_config(model: ModelConfig) -> Path | None:
    if Path(model.path).is_dir():
        return Path(model.path, GENERATION_CONFIG)
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if (cached := try_to_load_from_cache(model.path, GENERATION_CONFIG, revision=model.revision)) is not None:
        return Path(cached) if isinstance(cached, str) else None  # the cache also knows what a repository lacks
    try:
        with without_library_bars():
            return Path(hf_hub_download(model.path, GENERATION_CONFIG, revision=model.revision))
    except errors.EntryNotFoundError:  # the repository has none; or, offline, the cached copy has none
        return None


def _read_template(value: str) -> str:
    if "{{" in value or "{%" in value:
        return value
    try:
        return webencodings.decode(Path(value).read_bytes(), "utf-8", errors="strict")[0]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"model.chat_template: {value} cannot be read as text: {error}") from error


def adds_bos(tokenizer: Tokenizer) -> bool:
    return tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
