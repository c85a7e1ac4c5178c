"""The rows of a KTO run: one reply each, labelled as desirable or not."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lorafit.config.schema import Config
from lorafit.data.chat.renderer import Renderer
from lorafit.data.columns import Columns
from lorafit.data.dataset import Dataset, Splits, load_splits
from lorafit.data.datum import Datum
from lorafit.data.labels import read_label
from lorafit.data.sft import SftEncoder, as_datum
from lorafit.data.store import Encoded, TokenRecord


@dataclass(frozen=True)
class Rated:
    """A prompt and its reply, with weight 1 on the reply's tokens, and whether that reply is a good one."""

    datum: Datum
    desirable: bool

    @property
    def prompt_length(self) -> int:
        """How many tokens come before the reply."""
        return int(self.datum.is_target.argmax())

    def with_reply_of(self, other: "Rated", max_length: int) -> Datum:
        """Returns this row's prompt followed by the other row's reply, cut at `max_length`, for KTO's KL term."""
        prompt, reply = slice(self.prompt_length), slice(other.prompt_length, None)
        tokens = np.concatenate([self.datum.tokens[prompt], other.datum.tokens[reply]])
        weights = np.concatenate([self.datum.weights[prompt], other.datum.weights[reply]])
        return Datum(tokens[:max_length], weights[:max_length])


def load_rated(config: Config, renderer: Renderer) -> Splits[Rated]:
    """Raises InputError for bad rows, by file and line."""
    sft = SftEncoder(renderer, config.data)
    return load_splits(config.data, partial(_encode, sft), renderer, ["kto", *sft.identity()], _decode)


def count_labels(rows: Dataset[Rated]) -> tuple[int, int]:
    """Returns how many rows are desirable and how many are not, without reading their tokens."""
    desirable = int(np.concatenate([store.extras for store in rows.stores])[rows.records].sum())
    return desirable, len(rows) - desirable


def _encode(sft: SftEncoder, row: Columns) -> Encoded:
    """Each record's `extra` is one byte, which is 1 for a desirable reply."""
    label, encoded = bytes([read_label(row)]), sft.judged(row)
    return replace(encoded, records=[record._replace(extra=label) for record in encoded.records])


def _decode(record: TokenRecord) -> Rated:
    return Rated(as_datum(record), bool(record.extra[0]))
