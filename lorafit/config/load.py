"""Finding and loading a recipe. The command line overrides the recipe, and the recipe overrides the defaults."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lorafit.config.explain import Place, dotted, explain, known_keys
from lorafit.config.paths import ADAPTER_CONFIG, Written, adapter_path, written_under
from lorafit.config.schema import TASKS_OF_SECTION, Config
from lorafit.config.yaml_text import MAX_DEPTH, parse_yaml, read_yaml
from lorafit.errors import InputError

type Flags = Mapping[str, str | list[str] | None]

SECTIONS = {key.partition(".")[0] for key in known_keys() if "." in key}
REQUIRED = {"model": "path", "data": "train"}

SHIPPED_FOLDER = Path(__file__).parents[1] / "recipes"  # in a checkout, a link to the top-level folder


@dataclass(frozen=True)
class Draft:
    """A config with defaults in place of its faulty keys, so that later checks can add their problems to the list."""

    config: Config
    problems: tuple[str, ...]
    faulty_keys: frozenset[str]

    def with_problems(self, problems: Iterable[str]) -> "Draft":
        """Add problems, except those that are only about a default that stands in for a faulty key."""
        new = [problem for problem in problems if not any(key in problem for key in self.faulty_keys if "." in key)]
        return Draft(self.config, tuple(dict.fromkeys([*self.problems, *new])), self.faulty_keys)

    def checked(self) -> Config:
        if self.problems:
            raise InputError(*self.problems)
        return self.config


def load_config(recipe: Path | None = None, overrides: Sequence[str] = (), flags: Flags | None = None) -> Config:
    """`overrides` are KEY=VALUE words. `flags` maps keys to text that is taken as it is; None means not given."""
    return load_draft(recipe, overrides, flags).checked()


def load_draft(
    recipe: Path | None = None,
    overrides: Sequence[str] = (),
    flags: Flags | None = None,
    stored: Mapping[str, Any] | None = None,
) -> Draft:
    """The `stored` sections of a run that is resumed take the place of the defaults."""
    tree = written_under(Path.cwd(), dict(stored or {}))
    for name, value in (_read_recipe(recipe) if recipe else {}).items():
        if isinstance(tree.get(name), dict) and isinstance(value, dict | None):
            tree[name] |= value or {}
        else:
            tree[name] = value
    problems: list[str] = []
    for word in overrides:
        try:
            _assign(tree, *_parse_override(word))
        except InputError as error:
            problems += error.problems
    for key, text in (flags or {}).items():
        if text is None:
            continue
        if key == "task" and tree.get(key) not in (text, None):
            problems.append(f"task: is {tree[key]!a}, but `lorafit {text}` needs '{text}'; change one of them")
        if any(word.startswith(f"{key}.") for word in overrides):
            problems.append(f"{key}: its flag would replace the settings under it; give {key}.path=... instead")
        _assign(tree, key, text)
    implied = next((tasks[0] for name, tasks in TASKS_OF_SECTION.items() if tree.get(name)), "sft")
    task = tree.setdefault("task", implied)
    tree.setdefault("output_dir", Written.under(Path.cwd(), f"runs/{recipe.stem if recipe else task}"))
    if base := _unstated_base(tree):
        _assign(tree, "model.path", base)
    draft = _validate(tree, problems)
    if inherited := _from_the_adapter(draft.config):
        for key, value in inherited.items():
            _assign(tree, key, value)
        draft = _validate(tree, problems)
    # Which keys have an effect depends on the task.
    return draft if "task" in draft.faulty_keys else draft.with_problems(draft.config.problems())


def _unstated_base(tree: dict[str, Any]) -> str | None:
    """The base that the adapter of `lora.from_adapter` names. Validation reports whatever keeps it from being read."""
    with suppress(AttributeError, LookupError, OSError, TypeError, ValueError):
        if not (tree.get("model") or {}).get("path"):
            config = Path(adapter_path(tree["lora"]["from_adapter"]), ADAPTER_CONFIG)
            return json.loads(config.read_bytes())["base_model_name_or_path"]
    return None


def _from_the_adapter(config: Config) -> dict[str, Any]:
    """The keys that are not stated, and that the adapter of `lora.from_adapter` was trained with."""
    if not config.lora.from_adapter or not (file := Path(config.lora.from_adapter, "lorafit.json")).is_file():
        return {}
    try:
        recorded = dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"lora.from_adapter: {file} cannot be read as a JSON object: {error}") from None
    found = {
        "model.quantize": recorded.get("quantize") == "nf4" and "nf4",  # fp8 only makes training faster
        "model.quantize_experts": recorded.get("quantize_experts"),
        "rollout.stop": config.has_sampler and recorded.get("stop"),
    }
    stated = {f"{name}.{key}" for name in ("model", "rollout") for key in getattr(config, name).model_fields_set}
    return {key: value for key, value in found.items() if value and key not in stated}


def _read_recipe(recipe: Path) -> dict[str, Any]:
    tree = read_yaml(recipe)
    if not isinstance(tree, dict | None):
        raise InputError(f"{recipe}: a recipe is YAML with `key: value` lines; a data file goes after --data")
    return written_under(recipe.absolute().parent, tree or {})


def _parse_override(word: str) -> tuple[str, Any]:
    key, equals, text = word.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")) or key.count(".") > MAX_DEPTH:
        raise InputError(f"{word}: write a setting as KEY=VALUE with no spaces, such as train.steps=100")
    return key, parse_yaml(text, key)


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    if key in SECTIONS and isinstance(value, dict):  # `train={steps: 3}` leaves the section's other keys
        for name, item in value.items():
            _assign(tree, f"{key}.{name}", item)
        return
    *parents, name = key.split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[name] = written_under(Path.cwd(), value)


def _validate(tree: dict[str, Any], problems: list[str]) -> Draft:
    """Validate, take out what failed, and validate again: a section's own checks run only once its keys are sound."""
    tree = {section: {} for section in REQUIRED} | {
        key: value for key, value in tree.items() if value is not None or key not in SECTIONS
    }
    faulty: set[str] = set()
    while True:
        try:
            return Draft(Config.model_validate(tree), tuple(problems), frozenset(faulty))
        except ValidationError as error:
            found = explain(error, tree)
        problems += [problem for place in found if dotted(place[:2]) not in faulty for problem in found[place]]
        keys = {dotted(place[:2]) for place in found}
        if keys <= faulty:
            raise InputError(*problems)
        faulty |= keys
        for place in found:
            _take_out(tree, place[:2])
        for section, name in REQUIRED.items():
            if name not in tree.setdefault(section, {}):
                tree[section][name] = "(unset)"  # this can be neither a file nor a hub id
                faulty.add(f"{section}.{name}")


def _take_out(tree: dict[str, Any], place: Place) -> None:
    if len(place) == 2 and isinstance(tree.get(place[0]), dict):
        tree[place[0]].pop(place[1], None)
    elif place:
        tree.pop(place[0], None)


def shipped() -> dict[str, Path]:
    """The recipes that ship in the package, by name."""
    return {file.stem: file for file in sorted(SHIPPED_FOLDER.glob("*.yaml"))}


def summary(recipe: Path) -> str:
    """A shipped recipe's first line is a comment that says what it is for."""
    return recipe.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def companions(recipe: Path) -> list[Path]:
    """The data and reward files that the recipe names, relative to its folder."""
    text = recipe.read_text(encoding="utf-8")
    files = (file.relative_to(SHIPPED_FOLDER) for file in sorted(SHIPPED_FOLDER.rglob("*.*")) if file.suffix != ".yaml")
    folders = set(text.split())
    return [file for file in files if file.as_posix() in text or file.parent.as_posix() in folders]
