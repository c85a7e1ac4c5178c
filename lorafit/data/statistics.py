"""Figures about a data set, for people to look at."""

import math
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np

from lorafit.config.schema import Config
from lorafit.data.dataset import Dataset
from lorafit.data.packing.packs import plan_packs
from lorafit.data.pairs import as_examples

SAMPLED_BATCHES = 50


def length_histogram(rows: Dataset[Any]) -> list[tuple[int, int, int]]:
    """Returns the least and most tokens of each bin, and its count.

    Bins end at powers of two, as `max_length` tends to.
    """
    lengths = np.concatenate([store.uncut_lengths for store in rows.stores])
    powers = np.ceil(np.log2(lengths.clip(min=1))).astype(int)
    counts = np.bincount(powers)
    return [(2**power // 2 + 1, 2**power, int(counts[power])) for power in range(powers.min(), len(counts))]


@dataclass(frozen=True)
class PackingSummary:
    budget: int
    packs_per_batch: float
    fill: float  # of the packs' budget
    padded_fill: float  # of batches padded to their longest example
    sharing: float  # the examples' tokens for each one computed; over 1 where they share prefixes


def packing_summary(config: Config, rows: Dataset[Any]) -> PackingSummary:
    """Packs the run's first batches. `micro_batch_tokens: auto` depends on the GPU, so its least value stands in."""
    size, stated = config.train.batch_size, config.train.micro_batch_tokens
    budget = config.engine_settings().largest_unit if stated == "auto" else stated
    order = rows.order(config)
    indices = order.indices(0, min(len(rows), size * SAMPLED_BATCHES))
    packs, tokens, padded = [], 0, 0
    for members in batched(indices, size):
        batch = as_examples((rows[index] for index in members), config.data.packing)
        [share] = plan_packs(batch, budget, packing=config.data.packing, share_prefixes=config.train.share_prefixes)
        packs += [tree.size for tree in share if tree.size]
        tokens += sum(map(len, batch))
        padded += max(map(len, batch)) * len(batch)
    return PackingSummary(
        budget,
        packs_per_batch=len(packs) / math.ceil(len(indices) / size),
        fill=sum(packs) / sum(max(pack, budget) for pack in packs),
        padded_fill=tokens / padded,
        sharing=tokens / sum(packs),
    )
