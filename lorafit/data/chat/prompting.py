"""Decides how a model is prompted. Nothing else chooses a template, a stop token or a BOS."""

import datetime
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lorafit.adapters.tables import changes_tables
from lorafit.config.engine import EngineSettings, ModelConfig, NewToken
from lorafit.config.schema import Config
from lorafit.data.chat.template import HELLO, ChatTemplate
from lorafit.models.files import fetched_folder, has_weights, pinned_revision, read_config
from lorafit.models.image_processor import image_settings
from lorafit.models.prompting import PROMPTING_FILE, Prompting
from lorafit.models.tokenizer import PLAIN_TEMPLATE, Tokenizer, adds_bos, generation_stop_ids, stated_template
from lorafit.models.vocabulary import token_ids

log = logging.getLogger(__name__)

TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
BOS = "{{- bos_token }}"


def new_prompting(config: Config | EngineSettings, tokenizer: Tokenizer | None) -> Prompting:
    """Decides for a run that begins now. What the config does not state comes from the adapter that it continues."""
    model, adapter = config.model, config.lora.from_adapter
    start = Prompting.read(Path(adapter)) if adapter else Prompting()
    is_recorded = bool(start.chat_template or (adapter and Path(adapter, PROMPTING_FILE).exists()))
    is_inherited = is_recorded and model.chat_template is None
    if not is_inherited:
        start = start.but(date=datetime.date.today())
    prompting = completed(start.but(stop=config.rollout.stop or start.stop, plain_text=False), model, tokenizer)
    if tokenizer is None:
        return prompting
    # An adapter with a part in the head may have taught it more tokens, and then says which are still untrained.
    has_taught = bool(adapter and changes_tables(Path(adapter)))
    untrained = start.untrained if has_taught else _untrained_tokens(model, tokenizer, prompting)
    prompting = prompting.but(untrained=_not_to_be_trained(untrained, config, tokenizer))
    if is_inherited:
        return prompting
    prompting = _with_trained_ends(_with_bos(prompting, model, tokenizer), tokenizer)
    return _with_stops(prompting, model, tokenizer)


def completed(stored: Prompting, model: ModelConfig, tokenizer: Tokenizer | None) -> Prompting:
    """Applies what `model` states to `stored`. The base fills any gaps, as in an adapter from another tool."""
    revision = pinned_revision(model.path, model.revision)
    prompting = stored.but(quantize=model.quantize, quantize_experts=model.quantize_experts, revision=revision)
    if tokenizer is None:
        return prompting.but(stop_ids=stored.stop_ids or generation_stop_ids(model))
    prompting = prompting.but(image_kwargs=image_settings(model, stored.image_kwargs))
    if stated := stated_template(model):
        prompting = prompting.but(chat_template=stated, stop_ids=[], replaced={})
    template = prompting.chat_template or tokenizer.chat_template or BOS * adds_bos(tokenizer) + PLAIN_TEMPLATE
    variables = stored.chat_template_kwargs | model.model_dump(mode="json")["chat_template_kwargs"]
    prompting = prompting.but(chat_template=template, chat_template_kwargs=variables)
    prompting = _edited(prompting, lambda source: _with_defaults(source, variables, stored.date))
    if stored.bos_id is None and _needs_bos(model, tokenizer):
        prompting = prompting.but(bos_id=tokenizer.bos_token_id)
    return _with_stops(prompting, model, tokenizer)


def _edited(prompting: Prompting, edit: Callable[[str], str]) -> Prompting:
    if isinstance(template := prompting.chat_template, dict):
        return prompting.but(chat_template={name: edit(source) for name, source in template.items()})
    return prompting.but(chat_template=template and edit(template))


def _with_defaults(source: str, variables: dict[str, Any], date: datetime.date) -> str:
    """Returns a template that gives the trained text wherever it is served. Doing this again changes nothing."""
    source = TODAY.sub(lambda call: repr(date.strftime(call[2])), source)
    for name, value in variables.items():
        opening = f"{{%- if {name} is not defined %}}{{%- set {name} = "
        source = re.sub(rf"{re.escape(opening)}.*\n", "", source, count=1)
        if name.isidentifier() and re.search(rf"\b{name}\b", source):
            source = f"{opening}{_jinja_literal(value)} %}}{{%- endif %}}\n{source}"
    return source


def _jinja_literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_jinja_literal(key)}: {_jinja_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_jinja_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _with_stops(prompting: Prompting, model: ModelConfig, tokenizer: Tokenizer) -> Prompting:
    """Adds the template's stop tokens after the base's, as `generate` may pad with the first."""
    known = [*generation_stop_ids(model), tokenizer.eos_token_id, *prompting.stop_ids]
    known = [token for token in known if token is not None]
    ends = ChatTemplate(tokenizer, prompting.but(stop_ids=known)).ends.stops
    return prompting.but(stop_ids=list(dict.fromkeys([*known, *sorted(tokenizer.convert_tokens_to_ids(list(ends)))])))


def _is_gemma(model: ModelConfig) -> bool:
    """Every Gemma needs BOS, though Gemma 4's tokenizer leaves it to the template."""
    return "gemma" in str(read_config(model.path, model.revision).get("model_type"))


def _needs_bos(model: ModelConfig, tokenizer: Tokenizer) -> bool:
    if tokenizer.bos_token_id is None:
        return False
    is_in_template = re.search(r"\{\{[^}]*\bbos_token\b", str(tokenizer.chat_template))
    return adds_bos(tokenizer) or bool(is_in_template) or _is_gemma(model)


def _with_bos(prompting: Prompting, model: ModelConfig, tokenizer: Tokenizer) -> Prompting:
    """Adds BOS to a Gemma template that lacks it. Other families' chat models may have been trained without one."""
    if not (tokenizer.bos_token and _is_gemma(model)):
        return prompting
    text = ChatTemplate(tokenizer, prompting).sample(HELLO)
    return _edited(prompting, lambda source: BOS + source) if text and tokenizer.bos_token not in text else prompting


def _untrained_tokens(model: ModelConfig, tokenizer: Tokenizer, prompting: Prompting) -> list[str]:
    """Returns the tokens that the base never learnt. It skips spare special tokens, as a model may have thousands."""
    if not has_weights(folder := fetched_folder(model.path, model.revision)):
        if not Path(model.path).is_dir():
            log.info("The weights are not downloaded yet. A run also checks them for tokens that were never trained.")
        return []
    from lorafit.models.untrained import untrained_ids  # imports torch

    template, source = ChatTemplate(tokenizer, prompting), str(prompting.chat_template)
    tokens = [
        token
        for token, is_special in template.is_special.items()
        if len(token) > 1 and (not is_special or token in source or token in template.turn_tokens)
    ]
    ids = dict(zip(tokenizer.convert_tokens_to_ids(tokens), tokens, strict=True))
    return [ids[token] for token in sorted(untrained_ids(folder, ids))]


def _not_to_be_trained(untrained: list[str], config: Config | EngineSettings, tokenizer: Tokenizer) -> list[str]:
    if config.lora.train_tokens == "untrained":
        return []
    new = [NewToken.of(token).content for token in config.model.new_tokens]
    trained = set(token_ids(config.model, [*new, *config.lora.train_tokens]))
    return [token for token in untrained if tokenizer.convert_tokens_to_ids(token) not in trained]


def _with_trained_ends(prompting: Prompting, tokenizer: Tokenizer) -> Prompting:
    """Replaces an end of turn that the base never learnt by the token that ended its documents."""
    ends = ChatTemplate(tokenizer, prompting).ends
    untrained = sorted({token for token in (ends.reply, ends.call) if token and token in prompting.untrained})
    choices = [tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(prompting.stop_ids), tokenizer.pad_token]
    eos = next((token for token in choices if token and token not in prompting.untrained), None)
    if not untrained or eos is None:
        return prompting

    def edit(source: str) -> str:
        for token in untrained:
            source = source.replace(token, eos)
        if tokenizer.eos_token in untrained:
            source = f"{{%- set eos_token = {_jinja_literal(eos)} %}}\n{source}"
        return source

    log.info("The base never learnt to write %s, so turns end in %s.", " or ".join(untrained), eos)
    stop_ids = [*prompting.stop_ids, tokenizer.convert_tokens_to_ids(eos)]
    return _edited(prompting, edit).but(replaced=dict.fromkeys(untrained, eos), stop_ids=stop_ids)
