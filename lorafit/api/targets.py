"""The models that an evaluation scores: its targets, their bases, and the adapters that they continued."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from lorafit.adapters.peft_config import CONFIG_FILE
from lorafit.config.data import NO_DATA
from lorafit.config.engine import NewToken
from lorafit.config.grid import as_text
from lorafit.config.paths import HUB_ID, Written, adapter_path
from lorafit.config.schema import Config
from lorafit.data.chat.renderer import Renderer
from lorafit.errors import InputError
from lorafit.models.tokenizer import load_tokenizer
from lorafit.runs.checkpoint import saved_steps
from lorafit.runs.fingerprint import model_fingerprint
from lorafit.runs.folder import RunFolder
from lorafit.runs.resume import has_lost_its_start
from lorafit.runs.sweep import read_sweep
from lorafit.runs.trained import Trained, if_base_is_wrong, open_trained

log = logging.getLogger(__name__)

BASE = "base"
OTHER_BASE = "If the base has moved, add model.path=FOLDER."


@dataclass(eq=False)
class Model:
    name: str
    trained: Trained  # a base has that of the adapter whose way of prompting it shares
    is_base: bool = False
    is_target: bool = False
    base: "Model | None" = None
    parent: "Model | None" = None  # the adapter that this one continued

    @property
    def step(self) -> int | None:
        checkpoint = None if self.is_base or self.trained.folder else self.trained.checkpoint
        return checkpoint.step if checkpoint else None

    @cached_property
    def recipe(self) -> Config | None:
        """The settings of the run that trained it, where those are known."""
        checkpoint, folder = self.trained.checkpoint, self.trained.folder
        if checkpoint:
            return None if checkpoint.config.data.train == NO_DATA else checkpoint.config
        run = RunFolder.that_wrote(folder.absolute()) if folder else None
        return Config.model_validate(run.settings()) if run and run.config.is_file() else None

    @cached_property
    def base_key(self) -> tuple[object, ...]:
        """Models with equal keys share one load of their base, wherever it was when each was trained."""
        with if_base_is_wrong(OTHER_BASE):
            model = self.trained.model
            return model_fingerprint(self.trained.base), model.quantize, model.quantize_experts

    @cached_property
    def weights_key(self) -> frozenset[bytes]:
        """It is the same for a checkpoint and for its export, whatever either calls its tensors."""
        tensors = (tensor.float().contiguous().numpy().tobytes() for _, tensor in self.trained.tensors())
        return frozenset(hashlib.sha256(content).digest() for content in tensors)


def find_models(names: Sequence[str], overrides: Sequence[str], best: bool) -> list[Model]:
    """Return the targets in their order, each after its base and its parent. `overrides` set `model` keys."""
    paths = {name: path for each in names for name, path in _points(each)}
    with if_base_is_wrong(OTHER_BASE):
        targets = [Model(name, open_trained(path, overrides, best), is_target=True) for name, path in paths.items()]
    adapters: list[Model] = []
    for target in targets:
        if parent := _parent(target, overrides):
            known = (each for each in (*targets, *adapters) if each is not target and each.base_key == parent.base_key)
            target.parent = next((each for each in known if each.weights_key == parent.weights_key), parent)
            adapters += [parent] * (target.parent is parent)
        adapters.append(target)

    models: list[Model] = []
    keys = {adapter.base_key for adapter in adapters}
    for adapter in adapters:
        if adapter.base is None:
            family = [each for each in adapters if each.base_key == adapter.base_key]
            base = Model(_base_name(adapter.trained) if len(keys) > 1 else BASE, _prompted_like(family), is_base=True)
            for each in family:
                each.base = base
            models.append(base)
        models.append(adapter)
    for number, model in enumerate(models):
        while model.name in (each.name for each in models[:number]):  # such as a run that is called `base`
            model.name = f"./{model.name}"
    return models


def _points(name: str) -> Iterator[tuple[str, Path]]:
    """A sweep stands for each of its points that has an adapter or a checkpoint."""
    path = Path(name).expanduser()
    if "/" in name and HUB_ID.fullmatch(name) and not path.parent.exists():
        try:
            path = Path(adapter_path(Written.under(Path.cwd(), name)))
        except ValueError as error:
            raise InputError(str(error)) from None
    if (sweep := read_sweep(path)) is None:
        yield name, path
        return
    runs = {point.name: RunFolder(path / point.name) for point in sweep.points if point.status != "failed"}
    found = [point for point, run in runs.items() if saved_steps(run.checkpoints) or run.adapter.is_dir()]
    if not found:
        raise InputError(f"{name}: no point of this sweep has an adapter yet")
    if left_out := [point.name for point in sweep.points if point.name not in found]:
        log.warning("%s: these points failed or have no checkpoint, and are left out: %s", name, ", ".join(left_out))
    yield from ((f"{name.rstrip('/')}/{point}", path / point) for point in found)


def _parent(target: Model, overrides: Sequence[str]) -> Model | None:
    if not (start := target.recipe and target.recipe.lora.from_adapter):
        return None
    folder, checkpoint = Path(start), target.trained.checkpoint
    if not (folder / CONFIG_FILE).is_file() or (checkpoint and has_lost_its_start(checkpoint)):
        log.warning("%s continued an adapter that is no longer in %s, so the two are not compared.", target.name, start)
        return None
    shown = run.path if (run := RunFolder.that_wrote(folder)) else folder
    name = str(shown.relative_to(Path.cwd()) if shown.is_relative_to(Path.cwd()) and shown != Path.cwd() else shown)
    # It is scored on the base that the target continued it on.
    own = target.trained.model.model_dump(include={"path", "revision", "quantize", "quantize_experts"})
    words = [f"model.{key}={as_text(value)}" for key, value in own.items()]
    return Model(name, open_trained(folder, [*words, *overrides]))


def _base_name(trained: Trained) -> str:
    model = trained.model
    rounding = [model.quantize or "", "NF4 experts" * model.quantize_experts]
    return f"{BASE} ({', '.join(filter(None, [model.path, *rounding]))})"


def _prompted_like(adapters: Sequence[Model]) -> Trained:
    """A base gets the template's variables, such as `enable_thinking`, that its adapters were trained with.

    It keeps its own template if any of them did. Otherwise it shares the first one's, as at the start of that run.
    """
    tokenizer = load_tokenizer(adapters[0].trained.model)
    own = str(tokenizer and tokenizer.chat_template)
    keeping = (each for each in adapters if str(each.trained.prompting.chat_template).endswith(own))
    trained = next(keeping, adapters[0]).trained
    if not trained.model.new_tokens:
        return trained
    # The base reads the text of a new token as it always did, unless the template is written in that token.
    template = str(trained.prompting.chat_template)
    kept = [token for token in trained.model.new_tokens if NewToken.of(token).content in template]
    model = trained.model if kept else trained.model.without_new_tokens()
    return replace(trained, model=model, renderer=Renderer.of(trained.prompting, model, load_tokenizer(model)))
