"""Rules for what is trained on: the sources of rows, their columns, and the chat template."""

from itertools import zip_longest
from pathlib import PurePath
from typing import Any

from lorafit.config.foreign.partial_recipe import PartialRecipe

SOURCE_PARTS = ("split", "config", "weight")
# NeMo-RL's built-in data sets that are hub data sets as they are. Its code rewrites the others.
BUILT_IN = {
    "gsm8k": {"path": "openai/gsm8k", "config": "main"},
    "tulu3_sft_mixture": {"path": "allenai/tulu-3-sft-mixture"},
}
LOADERS = ("responsedataset", "openai_format")  # its names for "the rows at data_path"


def sources(recipe: PartialRecipe) -> None:
    """Their paths, splits and weights are parallel lists; ours are one list of sources."""
    mixes_equally = recipe.take("data.train:equal_weights")
    for key in ("data.train", "data.eval"):
        _built_in(recipe, key)
        paths = _listed(recipe.values.get(key))
        if not paths:
            recipe.drop(key, f"it is part of {key}, whose path is still to set")
            continue
        parts = {part: _listed(recipe.take(f"{key}:{part}")) for part in SOURCE_PARTS}
        if len(paths) == 1:
            parts["weight"] = []
        elif key == "data.train" and mixes_equally and not parts["weight"]:
            parts["weight"] = [1] * len(paths)
        for part, values in parts.items():
            if values and len(values) != len(paths):
                parts[part] = []
                recipe.drop(f"{key}:{part}", f"it has {len(values)} entries for {len(paths)} data sets")
        rows = zip_longest(paths, *parts.values())
        entries = [_source(recipe, key, dict(zip(("path", *parts), row, strict=True))) for row in rows]
        recipe.values[key] = entries[0] if len(entries) == 1 else entries
    if not recipe.values.get("data.eval_fraction"):
        recipe.take("data.eval_fraction")
    elif "data.eval" in recipe.values:
        recipe.drop("data.eval_fraction", "data.eval names the held-out rows")
    if not recipe.values.keys() & {"data.eval", "data.eval_fraction"}:
        recipe.drop("train.eval_every", "no held-out rows were carried over")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _built_in(recipe: PartialRecipe, key: str) -> None:
    name = recipe.take(f"{key}:name")
    if name is None or str(name).lower() in LOADERS:
        return
    if source := BUILT_IN.get(str(name).lower()):
        recipe.values[key] = source["path"]
        recipe.put(f"{key}:config", recipe.take(f"{key}:config") or source.get("config"))
    else:
        recipe.drop(f"{key}:name", f"NeMo-RL's own code prepares {name}; name the rows in {key}")


def _source(recipe: PartialRecipe, key: str, source: dict[str, Any]) -> Any:
    if isinstance(entry := source["path"], dict):  # NeMo-RL's list of data sets
        known = {"data_path": "path", "split": "split", "subset": "config"}
        source = BUILT_IN.get(str(entry.get("dataset_name")).lower(), {})
        source = source | {ours: entry[theirs] for theirs, ours in known.items() if entry.get(theirs)}
        columns = {"input_key": "prompt", "output_key": "completion", "chat_key": "messages"}
        source["columns"] = {ours: entry[theirs] for theirs, ours in columns.items() if entry.get(theirs)}
        if others := entry.keys() - {"dataset_name", *known, *columns}:
            recipe.notes.append(f"Not carried over from an entry of {key}: {', '.join(sorted(map(str, others)))}.")
    is_file = PurePath(str(source.get("path"))).suffix.lower() in (".json", ".jsonl", ".parquet", ".csv", ".txt")
    if is_file and (split := source.pop("split", None)) not in (None, "train"):  # which is the whole file
        recipe.notes.append(f"{key}: a file has no splits, so all of it is read, not only {split}.")
    source = {part: value for part, value in source.items() if value}
    return source["path"] if list(source) == ["path"] else source


def columns(recipe: PartialRecipe) -> None:
    values = recipe.values
    if (is_multiturn := recipe.take("data.columns:multiturn")) is not None:
        for name in ("prompt", "completion") if is_multiturn else ("messages", "tools"):
            recipe.drop(f"data.columns.{name}", f"verl does not read it with data.multiturn.enable={is_multiturn}")
    for name in ("prompt", "completion"):
        inner = _listed(recipe.take(f"data.columns.{name}:inner"))
        if (key := f"data.columns.{name}") in values:
            values[key] = ".".join(map(str, [values[key], *inner]))
    for key in [key for key, column in values.items() if key == f"data.columns.{column}"]:
        del values[key]  # it is found under that name, and mapping it would make every row need it
    if recipe.take("data.train:turns") in (True, "last_assistant_message"):
        recipe.drop("data.train:turns", "lorafit trains every reply of a conversation")


def template(recipe: PartialRecipe) -> None:
    values = recipe.values
    if recipe.take("model.chat_template:source") == "name" and "model.chat_template" in values:
        recipe.drop("model.chat_template", "it names a template inside SkyRL; give model.chat_template as a file")
    text = str(values.get("model.chat_template", "{{"))
    if text.lower() == "default":  # NeMo-RL's word for the model's own
        del values["model.chat_template"]
    elif "{" not in text and not PurePath(text).suffix:
        recipe.drop("model.chat_template", "it is neither a template nor a file; set model.chat_template")
    if str(values.get("model.chat_template_kwargs.enable_thinking")).lower() == "none":
        recipe.take("model.chat_template_kwargs.enable_thinking")
