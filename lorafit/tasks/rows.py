"""Reading a run's rows, and choosing the settings that follow from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lorafit.config.defaults import (
    SHORTEST_LENGTH,
    Choice,
    choose_batch_size,
    choose_epochs,
    choose_eval_every,
    choose_length,
)
from lorafit.config.schema import Config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.dataset import Dataset, Splits
from lorafit.data.pairs import load_pairs
from lorafit.data.sft import load_sft
from lorafit.errors import InputError
from lorafit.models.files import context_length, read_config
from lorafit.rl.environments import load_data
from lorafit.tasks.prompting import run_renderer

MOST_LOST = 0.05  # of the rows, to a length that the user did not choose


def load_rows(config: Config, renderer: Renderer) -> Splits[Any]:
    """As the config's task reads them."""
    return (load_data if config.samples else {"sft": load_sft, "dpo": load_pairs}[config.task])(config, renderer)


@dataclass(frozen=True)
class Rows:
    splits: Splits[Any]
    choices: list[Choice]

    def settled(self, config: Config) -> Config:
        """The config with nothing left to choose, so that a stored copy of it means the same in every release."""
        revision = self.splits.renderer.model.revision
        config = config.changed(data={"truncate": config.data.cuts_rows}, model={"revision": revision})
        for choice in self.choices:
            config = choice.applied_to(config)
        return config


class RowReader:
    """Configs that read the same rows in the same way, as a sweep's points do, share one reading."""

    def __init__(self, resume: bool = False, download: bool = False) -> None:
        """With `download`, the weights are fetched first, as they have a say in how the model is prompted."""
        self._resume, self._download = resume, download
        self._read: dict[str, Splits[Any]] = {}

    def read(self, config: Config) -> Rows:
        """Raises InputError for bad rows, by file and line."""
        if config.data.states("max_length"):
            splits = self._splits(config)
            return Rows(splits, list(_schedule(config, splits)))
        context = context_length(read_config(config.model.path, config.model.revision))
        splits = self._splits(config.changed(data={"max_length": context, "truncate": config.data.cuts_rows}))
        _refuse_great_loss(splits.train, context)
        longest = max(_longest_sequence(config, rows) for rows in (splits.train, splits.eval) if rows)
        return Rows(splits, [choose_length(config, longest, context), *_schedule(config, splits)])

    def _splits(self, config: Config) -> Splits[Any]:
        decisive: Any = {"data": True, "rollout": {"max_new_tokens"}, "grpo": {"tools", "environment"}}
        decisive["lora"] = {"from_adapter"}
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
