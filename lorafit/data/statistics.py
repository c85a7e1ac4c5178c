"""Figures about a data set, for people to look at."""

import math
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np

from lorafit.config.schema import Config
from lorafit.data.dataset import Dataset
from lorafit.data.packing import plan_packs
from lorafit.data.preferences import as_examples

SAMPLED_EXAMPLES = 1000


def length_histogram(rows: Dataset[Any]) -> list[tuple[int, int, int]]:
    """Returns the least and most tokens of each bin, and its count. Each bin ends at a power of two."""
    lengths = np.concatenate([store.uncut_lengths for store in rows.stores])
    powers = np.ceil(np.log2(lengths.clip(min=1))).astype(int)
    counts = np.bincount(powers)
    return [(2**power // 2 + 1, 2**power, int(counts[power])) for power in range(powers.min(), len(counts))]


@dataclass(frozen=True)
class PackingSummary:
    budget: int
    packs_per_batch: float
    fill: float  # the share of the packs' budget that is used
    padded_fill: float  # the same, if each batch were padded to its longest example
    sharing: float  # the examples' tokens for each one computed; over 1 where they share prefixes
    target_share: float  # the share of the tokens that are trained on


def packing_summary(config: Config, rows: Dataset[Any], budget: int | None = None, ranks: int = 1) -> PackingSummary:
    """Packs the run's first batches. Without a plan's `budget`, the least value of `micro_batch_tokens` stands in."""
    size, stated = config.train.batch_size, config.train.micro_batch_tokens
    budget = budget or (config.engine_settings().largest_unit if stated == "auto" else stated)
    indices = rows.order(config).indices(0, min(len(rows), size * math.ceil(SAMPLED_EXAMPLES / size)))
    packs, tokens, targets, padded = [], 0, 0, 0
    for members in batched(indices, size):
        batch = as_examples((rows[index] for index in members), config.data.packing)
        shares = plan_packs(batch, budget, ranks, config.data.packing, config.train.share_prefixes)
        packs += [tree.size for share in shares for tree in share if tree.size]
        tokens += sum(map(len, batch))
        targets += sum(example.target_count for example in batch)
        padded += max(map(len, batch)) * len(batch)
    return PackingSummary(
        budget,
        packs_per_batch=len(packs) / math.ceil(len(indices) / size),
        fill=sum(packs) / sum(max(pack, budget) for pack in packs),
        padded_fill=tokens / padded,
        sharing=tokens / sum(packs),
        target_share=targets / tokens,
    )
