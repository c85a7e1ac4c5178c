"""The pairs of a DPO run. Each side is rendered and masked as for SFT."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lorafit.config.schema import Config
from lorafit.data.columns import SIDES, Columns
from lorafit.data.example import Example
from lorafit.data.mixture import Splits, load_splits
from lorafit.data.omissions import accepted_omissions
from lorafit.data.pair_rows import are_transcripts, read_sides
from lorafit.data.record import Encoded, Record
from lorafit.data.renderer import Renderer
from lorafit.data.row import BadRow
from lorafit.data.sft import SftEncoder
from lorafit.data.template import UnfitTemplate

SAME = "dropped, as chosen and rejected are the same"


@dataclass(frozen=True)
class Pair:
    chosen: Example
    rejected: Example

    @property
    def sides(self) -> tuple[Example, Example]:
        return self.chosen, self.rejected


def load_pairs(config: Config, renderer: Renderer) -> Splits[Pair]:
    """Raises InputError for bad rows, by file and line. A set's `lengths` count both sides of each pair."""
    sft = SftEncoder(renderer, config.data)
    return load_splits(config.data, _PairEncoder(sft), renderer, ["dpo", *sft.identity()], _decode)


def as_examples(rows: Iterable[Example | Pair], packing: bool) -> list[Example]:
    """A batch as the trainer gets it: with `packing`, the sides of a pair stay together."""
    examples: list[Example] = []
    for number, row in enumerate(rows):
        group = number if packing else None
        examples += [replace(side, group=group) for side in row.sides] if isinstance(row, Pair) else [row]
    return examples


def _decode(record: Record) -> Pair:
    halves = slice(int(record.extra)), slice(int(record.extra), None)
    return Pair(*(Example(record.tokens[half], record.is_target[half]) for half in halves))


@dataclass(frozen=True)
class _PairEncoder:
    """A pair is one record: the chosen tokens, then the rejected ones. Its `extra` is the number of the first."""

    sft: SftEncoder

    def __call__(self, row: Columns) -> Encoded:
        try:
            return self._encode(read_sides(row))
        except UnfitTemplate:
            raise
        except BadRow:
            # Published transcripts have a few with an empty reply, or with a speaker's name inside a turn.
            if not are_transcripts(row):
                raise
            return Encoded(events=["dropped, as the two transcripts do not give two replies to one prompt"])

    def _encode(self, sides: list[dict[str, Any]]) -> Encoded:
        result = Encoded()
        for name, side in zip(SIDES, sides, strict=True):
            try:
                encoded = self.sft.unsplit(Columns(side, {}))
            except UnfitTemplate:
                raise
            except BadRow as error:
                raise type(error)(f"with the {name} reply, {error}") from None
            if len(encoded.records) > 1:  # the loss takes each side as one sequence
                later = ["a side's later turns, which it serves after a rewritten conversation"]
                result.events += accepted_omissions(later, self.sft.data.allow_omissions, self.sft.renderer.template)
            result.records += encoded.records[:1]
            result.lengths += encoded.lengths
            result.events += encoded.events
            result.lost_targets += encoded.lost_targets
        if len(result.records) < 2:
            return replace(result, records=[], events=[event for event in result.events if "dropped" in event])
        chosen, rejected = result.records
        if np.array_equal(chosen.tokens, rejected.tokens):
            within = f" within data.max_length={self.sft.data.max_length}" if result.lost_targets else ""
            return replace(result, records=[], events=[SAME + within])
        tokens = np.concatenate([chosen.tokens, rejected.tokens])
        is_target = np.concatenate([chosen.is_target, rejected.is_target])
        if "text" in sides[0]:
            is_target &= _past_common_start(chosen, rejected)
        return replace(result, records=[Record(tokens, is_target, b"%d" % len(chosen.tokens))])


def _past_common_start(chosen: Record, rejected: Record) -> np.ndarray:
    """Of two texts, what they start with is the prompt. Each keeps at least its last token."""
    length = min(len(chosen.tokens), len(rejected.tokens)) - 1
    common = np.append(chosen.tokens[:length] != rejected.tokens[:length], True).argmax()
    return np.concatenate([np.arange(len(side.tokens)) >= common for side in (chosen, rejected)])
