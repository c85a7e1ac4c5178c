"""A run's rows, for the commands that only look at them. Imports no torch."""

from typing import Any

from lorafit.config.schema import Config
from lorafit.data.dataset import load_sft
from lorafit.data.mixture import Splits
from lorafit.data.pairs import load_pairs
from lorafit.models.tokenizer import Tokenizer
from lorafit.tasks.grpo.data import load_data


def load_rows(config: Config, tokenizer: Tokenizer | None) -> Splits[Any]:
    """As the config's task reads them."""
    return (load_data if config.samples else {"sft": load_sft, "dpo": load_pairs}[config.task])(config, tokenizer)
