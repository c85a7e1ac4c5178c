"""Batches whose examples have prefixes in common."""

import numpy as np

from lorafit.data.datum import Datum


def random_forest(seed, rows=9, longest=48, vocab=101):
    """A row is new, or an earlier one copied, cut short, extended or branched. Any token may be a target."""
    random, made = np.random.default_rng(seed), []
    for _ in range(rows):
        earlier = made[random.integers(len(made))] if made and random.random() < 0.85 else np.zeros(0, np.int64)
        kept = earlier[: random.integers(2, longest)] if random.random() < 0.7 else earlier
        added = random.integers(2, longest // 2) if not len(kept) or random.random() < 0.7 else 0
        made.append(np.concatenate([kept, random.integers(vocab, size=added)])[:longest])
    return [Datum(tokens, (random.random(len(tokens)) < 0.6) | (np.arange(len(tokens)) == 1)) for tokens in made]


def distinct_tokens(batch):
    return len({tuple(example.tokens[: end + 1]) for example in batch for end in range(len(example))})
