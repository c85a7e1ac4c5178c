"""An adapter's README: a model card for the Hub. It is made to be published, so it has no path, address or key."""

import re
import shlex
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import jinja2
import yaml

from lorafit import __version__
from lorafit.adapters.peft_config import (
    ExportLayout,
    Reader,
    folds_rows,
    one_file_serves_both,
    serving_rank,
    why_only_merged,
)
from lorafit.adapters.spec import AdapterSpec
from lorafit.config.changes import is_on_hub, public_name
from lorafit.config.data import NO_DATA, Source
from lorafit.config.engine import EngineSettings, ModelConfig
from lorafit.config.schema import TASKS_OF_SECTION, Config
from lorafit.models.families import read_vision
from lorafit.models.prompting import Prompting
from lorafit.runs.checkpoint import Manifest
from lorafit.runs.folder import RunFolder
from lorafit.runs.score import Result
from lorafit.runs.serve import serve_command

HERE, LOCAL_BASE = "path/to/this/folder", "path/to/the/base"
HUB_CACHE = re.compile(r"models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/\w+$")
ONE_READER = {
    "peft": "The experts' adapters are in PEFT's layout, which vLLM does not read for this model. "
    "`lorafit export-adapter --for vllm` writes vLLM's.",
    "vllm": "The experts' adapters are in vLLM's layout, which PEFT does not read for this model. "
    "`lorafit export-adapter --for peft` writes PEFT's.",
}
# Only these are shown, since a key that is added later may hold something private.
SETTINGS = {
    "model": ("quantize", "quantize_experts"),
    "data": ("max_length",),
    "optimizer": ("lr", "schedule", "warmup_steps", "weight_decay"),
    "train": ("batch_size",),
    "dpo": ("loss", "beta", "label_smoothing", "sft_weight"),
    "kto": ("beta", "desirable_weight", "undesirable_weight"),
    "grpo": ("loss", "group_size", "kl_coef"),
    "rollout": ("max_new_tokens", "temperature"),
}


def model_card(
    folder: Path,
    config: Config | EngineSettings,
    config_json: Mapping[str, Any],
    spec: AdapterSpec,
    prompting: Prompting,
    reader: Reader,
    manifest: Manifest | None,
) -> str:
    """`folder` already holds the adapter's other files."""
    model, is_public = config.model, is_on_hub(config.model.path)
    recipe = config if isinstance(config, Config) and config.data.train != NO_DATA else None  # a custom loop has none
    form = ExportLayout.of(config_json, reader)
    readers = ("peft", "vllm") if one_file_serves_both(spec, config_json) else (reader,)
    only_merged, rank = why_only_merged(spec, config_json), serving_rank(spec, form)
    shown = model if is_public else model.model_copy(update={"path": LOCAL_BASE})
    task = recipe.task if recipe and not (manifest and manifest.script) else None
    method = task and ("distillation" if task == "distill" else task.upper())
    serves = "vllm" in readers and not only_merged
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["text"] = _as_text
    return environment.from_string(files(__package__).joinpath("card.md.jinja").read_text("utf-8")).render(
        front_matter=_front_matter(model, recipe, method or "custom"),
        base=public_name(model.path),
        is_public=is_public,
        task=method or "a custom loop",
        version=__version__,
        model=model,
        here=HERE,
        has_tokenizer=prompting.chat_template is not None,
        continues_text=prompting.continues_text,
        has_images=bool(config.data.images and read_vision(dict(config_json))),
        has_bos=prompting.bos_id is not None,
        auto="peft" in readers and ("AutoPeftModel" if form.wrapper else "AutoPeftModelForCausalLM"),
        trust=", trust_remote_code=True" * model.trust_remote_code,
        only_merged=only_merged,
        is_tied_lora=spec.unties or (folds_rows(spec) and any(s.table.is_tied and s.tokens for s in spec.tables)),
        serve=serves and shlex.join(serve_command(shown, "adapter", Path(HERE), rank, folder, bool(spec.tables))),
        one_reader=len(readers) == 1 and ONE_READER[reader],
        settings=_settings(config, recipe, spec, manifest),
        held_out=recipe and _rows(recipe, "eval", manifest),
        scores=_scores(manifest) if manifest else {},
        verdict=manifest and Result.of(manifest.step, manifest.step, manifest.start, manifest.evaluation).verdict,
    )


def _front_matter(model: ModelConfig, recipe: Config | None, tag: str) -> str:
    sources = recipe.data.sources("train") if recipe else []
    fields = {
        "library_name": "peft",
        "pipeline_tag": "image-text-to-text" if recipe and recipe.data.images else "text-generation",
        "base_model": is_on_hub(model.path) and model.path,  # the Hub refuses any other
        "tags": ["lora", "lorafit", tag],
        "datasets": list(dict.fromkeys(source.path for source in sources if is_on_hub(source.path))),
    }
    return yaml.safe_dump({k: v for k, v in fields.items() if v}, default_flow_style=None, sort_keys=False)


def _settings(
    config: Config | EngineSettings, recipe: Config | None, spec: AdapterSpec, manifest: Manifest | None
) -> dict[str, Any]:
    """Return the settings that have a value. A custom loop's settings are not in its config."""
    targets = dict.fromkeys(site.projection.leaf for site in spec.sites.values())
    targets |= dict.fromkeys(site.table.leaf for site in spec.tables if site.rank)
    found: dict[str, Any] = {
        "Base revision": config.model.revision,
        "Rank": spec.rank,
        "Rank of experts": spec.expert_rank,
        "Alpha": f"{spec.alpha:g}",
        "Variant": ", ".join(["rsLoRA"] * spec.rslora + ["DoRA"] * spec.dora),
        "Dropout": spec.dropout,
        "Targets": ", ".join(targets),
        "Tokens whose rows are trained": len({token for site in spec.tables for token in site.tokens}),
        "Continued from": ", which continued ".join(_lineage(config.lora.from_adapter)),
        "Steps": manifest and manifest.step,
        "Changed on resume": manifest and ". ".join(manifest.changes),
    }
    if recipe:
        found["Data"] = _rows(recipe, "train", manifest)
        found["Rewards"] = ", ".join(public_name(reward.name) for reward in recipe.grpo.reward)
        sections = recipe.as_recipe()
        found["Held-out reward"] = ", ".join(public_name(reward.name) for reward in recipe.eval.reward)
        for section in (each for each in SETTINGS if recipe.task in TASKS_OF_SECTION.get(each, [recipe.task])):
            found |= {f"`{section}.{key}`": sections[section][key] for key in SETTINGS[section]}
        if teacher := recipe.distill.teacher:
            found["Teacher"] = public_name(teacher)
            found["Rewards"] = found["`grpo.loss`"] = None  # neither was trained on
    return {name: value for name, value in found.items() if value}


def _lineage(start: str | None) -> list[str]:
    """Name the adapter that this one continued, the one before that, and so on, as far as their runs are on disk."""
    names: dict[str, str] = {}
    while start and start not in names:
        run = RunFolder.that_wrote(Path(start))
        settings = run.settings() if run else {}
        if cached := HUB_CACHE.search(start):
            names[start] = f"{cached['owner']}/{cached['name']}"
        elif run and settings:
            names[start] = f"{run.path.name} ({str(settings.get('task')).upper()})"
        else:
            names[start] = Path(start).name
        start = settings.get("lora", {}).get("from_adapter")
    return list(names.values())


def _rows(config: Config, key: Literal["train", "eval"], manifest: Manifest | None) -> str:
    names = ", ".join(map(_source_name, config.data.sources(key))) or "rows set aside from the training data"
    count = manifest and manifest.examples.get(f"data.{key}")
    return f"{names} ({count:,} examples)" if count else names


def _source_name(source: Source) -> str:
    return " ".join(filter(None, [public_name(source.path), source.config, source.split]))


def _scores(manifest: Manifest) -> dict[str, tuple[float | None, float]]:
    """Return each metric's value at the start of the run, and for this adapter."""
    start, own = (each.metrics if each else {} for each in (manifest.start, manifest.evaluation))
    return {name: (start.get(name), value) for name, value in own.items()}


def _as_text(value: object) -> str:
    """Put the value on one line, and escape Markdown and HTML. An underscore within a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))
