"""How much better each completion is than the others of its group."""

import statistics

from lorafit.rl.episode import Group
from lorafit.tasks.grpo.algorithm import Algorithm

EPSILON = 1e-6


def group_advantages(group: Group, algorithm: Algorithm) -> list[float]:
    """A sample that is left out has none, and no part in the others'."""
    rewards = {
        index: sample.score.reward + overlong_penalty(max(sample.lengths), algorithm)
        for index, sample in enumerate(group.samples)
        if sample.score.reward is not None
    }
    if len(set(rewards.values())) < 2:
        return [0.0] * len(group.samples)
    mean = statistics.fmean(rewards.values())
    spread = statistics.stdev(rewards.values()) + EPSILON if algorithm.divide_by_std else 1.0
    return [(rewards.get(index, mean) - mean) / spread for index in range(len(group.samples))]


def overlong_penalty(length: int, algorithm: Algorithm) -> float:
    """DAPO's: from 0 at `overlong_tokens` before the limit down to -1 at the limit, for the longest turn."""
    buffer = algorithm.overlong_tokens
    return min(0.0, (algorithm.max_new_tokens - buffer - length) / buffer) if buffer else 0.0
