"""Reading a run's rows, and choosing the settings that follow from them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lorafit.adapters.peft_config import CONFIG_FILE
from lorafit.adapters.tables import require_tokenizer_of, with_tokens_of
from lorafit.api.tokens import check_new_tokens, tokens_to_train
from lorafit.config.defaults import (
    SHORTEST_LENGTH,
    Choice,
    choose_answer_length,
    choose_batch_size,
    choose_epochs,
    choose_eval_every,
    choose_kto_weights,
    choose_length,
)
from lorafit.config.engine import ModelConfig
from lorafit.config.schema import Config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.columns import Columns
from lorafit.data.dataset import Dataset, Splits
from lorafit.data.images import ImageReader, UnfitModel
from lorafit.data.preferences import count_labels, load_pairs, load_rated
from lorafit.data.prompts import Prompt
from lorafit.data.readers.sources import open_sources
from lorafit.data.row import BadRow, fold
from lorafit.data.sft import load_sft
from lorafit.data.statistics import packing_summary
from lorafit.data.unused import refuse_images
from lorafit.errors import InputError
from lorafit.models.families import read_vision, takes_no_images
from lorafit.models.files import (
    context_length,
    fetched_folder,
    has_weights,
    model_folder,
    read_config,
    read_json,
    settings_folder,
)
from lorafit.models.tokenizer import load_tokenizer
from lorafit.plan.plan import Plan
from lorafit.plan.speed import Workload
from lorafit.rl.environments import load_eval_prompts, load_rollout_prompts
from lorafit.rl.teacher_tokens import with_teacher_stops
from lorafit.runs.folder import CHECKPOINT_NAME, RunFolder, numbered

if TYPE_CHECKING:
    from lorafit.runs.checkpoint import Checkpoint

EARLY_ROWS = 10_000
MOST_LOST = 0.05  # the share of the rows that may be lost to a length that the user did not choose


def load_rows(config: Config, renderer: Renderer) -> Splits[Any]:
    """Read the rows in the shape that the config's task takes."""
    loaders = {"sft": load_sft, "dpo": load_pairs, "kto": load_rated}
    return (load_rollout_prompts if config.samples else loaders[config.task])(config, renderer)


@dataclass(frozen=True)
class Rows:
    splits: Splits[Any]
    choices: list[Choice]
    prompts: Dataset[Prompt] | None = None  # the held-out rows, for `eval.reward`

    @property
    def notes(self) -> list[str]:
        """The warnings about rows that were cut, dropped or left out."""
        sets = (self.splits.train, self.splits.eval, self.prompts)
        return list(dict.fromkeys(note for each in sets if each for note in each.notes))

    def settled(self, config: Config) -> Config:
        """Fill in every choice, so that a stored copy of the config means the same in every release."""
        revision = self.splits.renderer.model.revision
        data = {"truncate": config.data.cuts_rows, "images": self.needs_tower(config)}
        config = config.changed(data=data, model={"revision": revision})
        for choice in self.choices:
            config = choice.applied_to(config)
        return config

    def needs_tower(self, config: Config) -> bool:
        """Whether the rows have images, or else the run may meet some."""
        if any(rows.has_images for rows in (self.splits.train, self.splits.eval) if rows):
            return True
        if config.data.states("images"):
            return config.data.images
        return config.grpo.is_interactive and not self.splits.renderer.image_refusal

    def workload(self, config: Config, plan: Plan) -> Workload:
        """Describe an average step on these rows, for the estimate of speed."""
        rows = self.splits.train
        steps = config.steps_for(len(rows))
        sequences, lengths = plan.step_sequences, rows.lengths.astype(float)
        if config.samples:
            lengths += config.rollout.max_new_tokens
            target_share = config.rollout.max_new_tokens / lengths.mean()
            shares_prompts = config.data.packing and config.train.share_prefixes
            sharing = 1 / (target_share + (1 - target_share) / config.grpo.group_size) if shares_prompts else 1
        else:
            packed = packing_summary(config, rows, plan.micro_batch_tokens, plan.layout.data)
            target_share, sharing = packed.target_share, packed.sharing
            if not config.train.steps:  # the last step is short
                sequences = math.ceil(config.train.epochs * len(rows) / steps) * sequences // config.train.batch_size
            if config.task == "dpo":
                lengths /= 2
        span = (lengths**2).sum() / lengths.sum()
        return Workload(sequences, *map(float, (lengths.mean(), span, target_share, sharing)))


class RowReader:
    """Configs that read the same rows in the same way, as a sweep's points do, share one reading."""

    def __init__(self, resume: bool = False, download: bool = False) -> None:
        """With `download`, the weights are fetched first, as they have a say in how the model is prompted."""
        self._resume, self._download = resume, download
        self._read: dict[str, Splits[Any]] = {}

    def read(self, config: Config) -> Rows:
        """Raises InputError for bad rows, by file and line."""
        config = config.model_copy(update={"model": with_tokens_of(config.lora.from_adapter, config.model)})
        if config.lora.from_adapter:
            require_tokenizer_of(config.lora.from_adapter, config.model)
        is_stated, reading = config.data.states("max_length"), config
        if not is_stated:
            context = context_length(read_config(config.model.path, config.model.revision))
            reading = config.changed(data={"max_length": context, "truncate": config.data.cuts_rows})
        splits = self._splits(reading)
        check_new_tokens(config, splits)
        choices, prompts = [*_schedule(config, splits), *tokens_to_train(config, splits)], None
        longest = [_longest_sequence(config, rows) for rows in (splits.train, splits.eval) if rows and not is_stated]
        if config.samples and config.eval.reward:
            prompts = splits.eval
        elif config.grades_answers and not config.samples:
            prompts = load_eval_prompts(reading, splits.renderer, splits.eval)
            limit = choose_answer_length(max(prompt.reference_tokens for prompt in prompts))
            choices += [] if config.eval.max_new_tokens else [limit]
            replies = 2 if config.grpo.is_interactive else 1
            longest.append(prompts.longest + replies * (config.eval.max_new_tokens or int(limit.value)))
        if not is_stated:
            _refuse_great_loss(splits.train, context)
            choices.insert(0, choose_length(config, max(longest), context))
        return Rows(splits, choices, prompts)

    def _splits(self, config: Config) -> Splits[Any]:
        decisive: Any = {"data": True, "rollout": {"max_new_tokens"}, "grpo": {"tools", "environment"}}
        decisive["lora"] = {"from_adapter", "train_tokens"}
        key = config.model_dump_json(include=decisive, exclude={"data": {"shuffle"}})
        if key not in self._read:
            self._read[key] = load_rows(config, run_renderer(config, self._resume, self._download))
        return self._read[key]


def _schedule(config: Config, splits: Splits[Any]) -> Iterator[Choice]:
    """Each choice bears on the next."""
    rules = [choose_batch_size] * (not config.train.states("batch_size"))
    rules += [choose_epochs] * (not config.train.states("epochs") and not config.train.steps)
    rules += [choose_eval_every] * (config.train.eval_every == "auto" and splits.eval is not None)
    for rule in rules:
        choice = rule(config, len(splits.train))
        config = choice.applied_to(config)
        yield choice
    if config.task == "kto":
        yield from choose_kto_weights(config, *count_labels(splits.train))


def _longest_sequence(config: Config, rows: Dataset[Any]) -> int:
    if config.task != "dpo":
        return rows.longest
    # A pair's length is that of both its sides, so only the long pairs need reading.
    long_pairs = {int(rows.lengths.argmax()), *np.flatnonzero(rows.lengths > SHORTEST_LENGTH).tolist()}
    return max(len(side) for index in long_pairs for side in rows[index].sides)


def _refuse_great_loss(rows: Dataset[Any], context: int) -> None:
    for store in rows.stores:
        if (lost := store.lost_rows / store.row_count) > MOST_LOST:
            raise InputError(
                f"data.train: {lost:.0%} of the rows' content lies beyond the model's context of {context:,} tokens. "
                f"Shorten the rows, or take a model with a longer context. To train on what fits, set "
                f"data.max_length={context} data.truncate=false.",
                *rows.notes,
            )


def run_renderer(config: Config, resume: bool, download: bool) -> Renderer:
    """Make a new Renderer, or the one that a resumed run began with.

    Its `model` names a commit where the branch on the hub has moved on from the adapter's base.
    """
    model, adapter = config.model, config.lora.from_adapter
    if checkpoint := resume and _resumed(config):
        from lorafit.runs.trained import stored_prompting

        stored, began = stored_prompting(checkpoint), checkpoint.config.model
        if (model.path, model.revision) == (began.path, began.revision):
            model = _at_commit(model, stored.revision)
        if model.chat_template == began.chat_template:  # its file may have changed since
            model = model.model_copy(update={"chat_template": None})
        return Renderer.of(stored, model, load_tokenizer(model))
    peft = read_json(file) if adapter and (file := Path(adapter, CONFIG_FILE)).is_file() else {}
    if model.revision is None and model.path == peft.get("base_model_name_or_path"):
        model = _at_commit(model, peft.get("revision"))
    if download:
        if not has_weights(fetched_folder(model.path, model.revision)):
            _refuse_images_early(config, read_config(model.path, model.revision))
        model_folder(model.path, model.revision)
    renderer = Renderer.new(config.model_copy(update={"model": model}))
    return with_teacher_stops(renderer, config) if config.task == "distill" else renderer


def _refuse_images_early(config: Config, config_json: dict[str, Any]) -> None:
    """Look through the first rows for images that this model cannot take, before its weights are downloaded."""
    if read_vision(config_json):
        return
    data, reader = config.data, ImageReader(refusal=takes_no_images(config_json))
    ignored = set(map(fold, data.ignore_columns))
    for table in (*open_sources(data, "train"), *open_sources(data, "eval")):
        for row in islice(table.rows(data, []), EARLY_ROWS):
            try:
                columns = Columns(row.fields, data.columns_of(table.source), ignored, reader)
                refuse_images(columns, strict=not (data.allow_unused_columns or config.grpo.environment))
            except UnfitModel as error:
                raise InputError(f"{row.where}: {error}") from None
            except BadRow:  # reading the rows reports it
                continue


def _resumed(config: Config) -> "Checkpoint | None":
    """Any checkpoint of the run will do. So will one of a sweep's, whose points all began together."""
    from lorafit.runs.checkpoint import Checkpoint, DamagedCheckpoint  # imports torch

    folder = RunFolder(config.output_dir)
    for checkpoints in (folder.checkpoints, *sorted(folder.path.glob(f"*/{folder.checkpoints.name}"))):
        for path in reversed(numbered(checkpoints, CHECKPOINT_NAME).values()):
            with suppress(DamagedCheckpoint):  # resuming reports it
                checkpoint = Checkpoint.open(path)
                if checkpoints == folder.checkpoints or checkpoint.config.lora.from_adapter == config.lora.from_adapter:
                    return checkpoint
    return None


def _at_commit(model: ModelConfig, commit: str | None) -> ModelConfig:
    if not commit or Path(model.path).is_dir() or settings_folder(model.path, model.revision).name == commit:
        return model
    return model.model_copy(update={"revision": commit})
