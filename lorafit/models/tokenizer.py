"""The base model's tokenizer, and its files."""

import json
import shutil
from pathlib import Path
from typing import Any

import webencodings
from tokenizers import AddedToken

from lorafit.config.engine import ModelConfig, NewToken
from lorafit.errors import InputError
from lorafit.models.files import read_config, read_json, settings_folder, without_library_bars

type Tokenizer = Any  # one of transformers' tokenizer classes
type Template = str | dict[str, str]  # Jinja; some models have a `default` and a `tool_use`

GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
TEMPLATE_FILE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
TOKENIZER_FILES = ("tokenizer.json", TOKENIZER_CONFIG, "tokenizer.model", "vocab.json", "tekken.json")
COPIED = ("tokenizer.json", "tokenizer.model*", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "*tokens*.json")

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
    """Loads it with `model.new_tokens`. Returns None for a folder without one, which can train only on `input_ids`."""
    tokenizer = _published_tokenizer(model)
    if tokenizer is not None and model.new_tokens:
        known = tokenizer.get_vocab()
        new = (token for token in map(NewToken.of, model.new_tokens) if token.content not in known)
        tokenizer.add_tokens([AddedToken(**token.model_dump()) for token in new])
    return tokenizer


def _published_tokenizer(model: ModelConfig) -> Tokenizer | None:
    folder = Path(model.path)
    if folder.is_dir() and not any((folder / name).exists() for name in TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer

    try:
        with without_library_bars():
            return AutoTokenizer.from_pretrained(
                model.path, revision=model.revision, trust_remote_code=model.trust_remote_code
            )
    except (OSError, ValueError, KeyError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.trust_remote_code: the tokenizer of {model.path} runs on its own code. "
                "Read that, then set this to true."
            ) from error
        raise InputError(f"model.path: the tokenizer of {model.path} does not load: {error}") from error


def adds_bos(tokenizer: Tokenizer) -> bool:
    return tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]


def copy_tokenizer(tokenizer: Tokenizer, model: ModelConfig, folder: Path, template: Template) -> None:
    """Copies the published files, with this template. Files that transformers writes may not load in older versions."""
    own = Path(tokenizer.name_or_path)
    source = own if own.is_dir() else settings_folder(model.path, model.revision)
    settings = read_json(source / TOKENIZER_CONFIG) if (source / TOKENIZER_CONFIG).is_file() else {}
    patterns = [*COPIED, *["*.py"] * ("auto_map" in settings)]
    # Beside a tekken.json, readers prefer Mistral's own tokenizer, which takes no template.
    patterns += [] if (source / "tokenizer.json").is_file() else ["tekken.json"]
    for file in {file for pattern in patterns for file in source.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, folder / file.name)
    if model.new_tokens:
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        added = tokenizer.added_tokens_decoder.items()
        settings["added_tokens_decoder"] = {number: token.__getstate__() for number, token in added}
    # transformers may have chosen the class by the model's name or config.json, and an adapter's folder has neither.
    used = type(tokenizer).__name__
    if str(settings.get("tokenizer_class")).removesuffix("Fast") != used.removesuffix("Fast"):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast" if used == "TokenizersBackend" else used
    if "chat_template" in settings:  # older readers look only here
        named = [] if isinstance(template, str) else [{"name": key, "template": text} for key, text in template.items()]
        settings["chat_template"] = named or template
    (folder / TOKENIZER_CONFIG).write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    save_template(folder, template)


def save_template(folder: Path, template: Template) -> None:
    for name, text in ({"default": template} if isinstance(template, str) else template).items():
        file = folder / TEMPLATE_FILE if name == "default" else folder / MORE_TEMPLATES / f"{Path(name).name}.jinja"
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8")


def saved_template(folder: Path) -> Template | None:
    """Returns the template that transformers would load from this folder."""
    files = {file.stem: file for file in sorted(folder.glob(f"{MORE_TEMPLATES}/*.jinja"))}
    if (folder / TEMPLATE_FILE).is_file():
        files["default"] = folder / TEMPLATE_FILE
    if templates := {name: read_template(file) for name, file in files.items()}:
        return templates["default"] if templates.keys() == {"default"} else templates
    saved = read_json(folder / TOKENIZER_CONFIG).get("chat_template") if (folder / TOKENIZER_CONFIG).is_file() else None
    return {each["name"]: each["template"] for each in saved} if isinstance(saved, list) else saved


def stated_template(model: ModelConfig) -> str | None:
    """Returns the text of `model.chat_template`, which may name a file."""
    value = model.chat_template
    return value if value is None or "{{" in value or "{%" in value else read_template(Path(value))


def read_template(file: Path) -> str:
    try:
        return webencodings.decode(file.read_bytes(), "utf-8", errors="strict")[0]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"model.chat_template: {file} cannot be read as text: {error}") from error


def generation_stop_ids(model: ModelConfig) -> list[int]:
    """Returns where `generate` stops: `eos_token_id` of generation_config.json, or else of config.json."""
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
