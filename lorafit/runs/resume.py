"""Which checkpoint a run continues, and what may differ between the two."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from lorafit import __version__
from lorafit.config.changes import changed_keys
from lorafit.config.schema import Config
from lorafit.data.dataset import Splits
from lorafit.errors import InputError
from lorafit.models.files import model_folder
from lorafit.runs.checkpoint import Checkpoint, Manifest, latest_checkpoint
from lorafit.runs.fingerprint import adapter_fingerprint, model_fingerprint
from lorafit.runs.folder import RunFolder
from lorafit.runs.formats import is_same_adapter, is_same_model

log = logging.getLogger(__name__)

# A resume may not change FIXED keys or sections. FREE ones do not affect the result. Other changes give a warning.
FIXED = ("task", "lora.", "model.quantize", "model.new_tokens", "model.vocab_size")
FREE = (
    "output_dir", "model.revision", "backend", "parallel.", "recompute.", "checkpoint.", "train.micro_batch_tokens",
    "data.packing", "data.images", "rollout.tensor", "rollout.offload_base",
)  # fmt: skip
ON_THE_CARD = (
    "optimizer.", "train.batch_size", "dpo.", "kto.", "grpo.loss", "grpo.group_size", "grpo.kl_coef", "grpo.reward",
)  # fmt: skip
TOKENS_DEPEND_ON = ("data.", "model.chat", "model.image_kwargs")
REFERENCE = "lora.from_adapter"
SOURCES = {"data.train", "data.eval"}
READING_LIBRARIES = ("transformers", "tokenizers")


@dataclass(frozen=True)
class Inputs:
    """What a run trains on, as its checkpoints record it. See `Manifest`."""

    fingerprints: dict[str, str]
    sources: dict[str, str]
    versions: dict[str, str]
    plain_text: bool = False
    examples: dict[str, int] = field(default_factory=dict)
    script: str | None = None

    @classmethod
    def of(cls, config: Config, data: Splits[Any], script: str | None = None) -> "Inputs":
        sets = {"data.train": data.train} | ({"data.eval": data.eval} if data.eval else {})
        model = model_fingerprint(model_folder(config.model.path, config.model.revision))
        weights = {"model.path": model}
        start = config.lora.from_adapter
        if start and (reference := adapter_fingerprint(Path(start))):
            weights[REFERENCE] = reference
        return cls(
            fingerprints=weights | {key: rows.fingerprint for key, rows in sets.items()},
            sources={key: rows.source_fingerprint for key, rows in sets.items()},
            versions={"lorafit": __version__} | {name: metadata.version(name) for name in READING_LIBRARIES},
            plain_text=all(store.targets == (store.lengths - 1).sum() for store in data.train.stores),
            examples={key: len(rows) for key, rows in sets.items()},
            script=script,
        )


def checkpoint_to_resume(config: Config, inputs: Inputs) -> Checkpoint | None:
    """Return the run's last whole checkpoint, if it has one. It is refused if the config is of another run."""
    folder = RunFolder(config.output_dir)
    checkpoint = latest_checkpoint(folder.checkpoints)
    if checkpoint is None:
        if folder.adapter.exists():
            raise InputError(f"{folder.path} has an adapter but no checkpoint; continue it by lora.from_adapter")
        log.info("There is no checkpoint to resume yet; starting from step 1.")
        return None
    check_resume(checkpoint, config, inputs)
    if (config.train.steps or checkpoint.step) < checkpoint.step:
        raise InputError(f"train.steps: the run has already taken {checkpoint.step}; set at least that")
    log.info("Resuming after step %d.", checkpoint.step)
    return checkpoint


def check_resume(checkpoint: Checkpoint, config: Config, inputs: Inputs) -> None:
    changes = changed_keys(checkpoint.config, config)
    problems = [
        f"{key}: {change}; --resume cannot change it"
        for key, change in changes.items()
        if key.startswith(FIXED) and key != "lora.dropout"
    ]
    warnings = [f"{key}: {change}" for key, change in changes.items() if not key.startswith(FREE)]
    if not is_base_of(checkpoint, model_folder(config.model.path, config.model.revision)):
        causes = _causes(changes, "model.")
        problems.append(f"model.path: the model's weights or config.json are not those of the checkpoint{causes}")
    problems += reference_problems(checkpoint)
    if (script := checkpoint.manifest.script) and not inputs.script:
        raise InputError(f"--resume: the run was trained by a method of your own; resume it with {script}")
    if script != inputs.script:
        warnings.append(f"The run began with {script or f'lorafit {config.task}'}, and goes on with {inputs.script}.")
    for text, is_refused in _data_differences(checkpoint.manifest, inputs, changes):
        (problems if is_refused else warnings).append(text)
    if problems:
        raise InputError(*problems, "to train with these settings, start a new run in another folder")
    for warning in warnings:
        log.warning("%s", warning)


def lasting_changes(checkpoint: Checkpoint, config: Config) -> list[str]:
    """List what this resume and earlier ones changed of the settings that the model card shows."""
    changes = changed_keys(checkpoint.config, config).items()
    lasting = (f"{key} {change}" for key, change in changes if key.startswith(ON_THE_CARD))
    return [*checkpoint.manifest.changes, *(f"After step {checkpoint.step}, {change}" for change in lasting)]


def is_base_of(checkpoint: Checkpoint, folder: Path) -> bool:
    """Whether `folder` holds the model that the checkpoint was trained on."""
    manifest, original = checkpoint.manifest, Path(checkpoint.config.model.path)
    return is_same_model(manifest.format_version, manifest.fingerprints["model.path"], original, folder)


def require_base_of(checkpoint: Checkpoint, name: str, folder: Path) -> None:
    """`name` is the model's `model.path`."""
    if not is_base_of(checkpoint, folder):
        raise InputError(f"model.path: {name} is not the model that {checkpoint.path} was trained on.")


def reference_problems(checkpoint: Checkpoint) -> Iterator[str]:
    """DPO's and KTO's losses depend on the adapter that the run started from, which no checkpoint holds."""
    if checkpoint.config.has_reference and has_lost_its_start(checkpoint):
        start = checkpoint.config.lora.from_adapter
        yield f"{REFERENCE}: {start} no longer holds the adapter that is the run's reference; put that back"


def has_lost_its_start(checkpoint: Checkpoint) -> bool:
    """Whether the folder of `lora.from_adapter` is known not to hold the adapter that the run started from."""
    expected, start = checkpoint.manifest.fingerprints.get(REFERENCE), checkpoint.config.lora.from_adapter
    return bool(expected and start and not is_same_adapter(checkpoint.manifest.format_version, expected, Path(start)))


def _data_differences(saved: Manifest, now: Inputs, changes: dict[str, str]) -> Iterator[tuple[str, bool]]:
    """Yield each difference, and whether it is refused. Equal tokens are equal data, whatever file holds them."""
    causes = _causes(changes, *TOKENS_DEPEND_ON)
    upgrades = [
        f"{name} {old} is now {new}" for name, old in saved.versions.items() if (new := now.versions.get(name)) != old
    ]
    for key, source in now.sources.items():
        if saved.fingerprints.get(key, now.fingerprints[key]) == now.fingerprints[key]:
            continue
        differ = f"{key}: the rows, or the tokens made from them, are not those of the checkpoint{causes}"
        if not saved.sources:
            why = "Its format cannot tell a changed file from rows that lorafit now reads differently"
            yield f"{differ}. {why}; continuing", False
        elif saved.sources.get(key) == source and upgrades and not _reading_was_changed(changes):
            yield f"{key}: the same rows give other tokens than before ({'; '.join(upgrades)}); continuing", False
        else:
            yield differ, True


def _reading_was_changed(changes: dict[str, str]) -> bool:
    """`data.train` and `data.eval` say where the files are, and those may move."""
    return any(key.startswith(TOKENS_DEPEND_ON) and not key.startswith(FREE) for key in changes.keys() - SOURCES)


def _causes(changes: dict[str, str], *prefixes: str) -> str:
    causes = "; ".join(f"{key} {change}" for key, change in changes.items() if key.startswith(prefixes))
    return f" ({causes})" if causes else ""
