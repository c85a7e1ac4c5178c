"""The lines of a step's file in `rollouts/`: one for each sample trained on."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from lorafit.rl.episode import Group
from lorafit.tasks.grpo.advantages import group_advantages
from lorafit.tasks.grpo.algorithm import Algorithm


def rollout_rows(groups: Sequence[Group], algorithm: Algorithm) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(groups):
        for sample, advantage in zip(group.samples, group_advantages(group, algorithm), strict=True):
            yield {
                "group": number,
                "prompt": group.prompt,
                "completion": sample.text,
                "reward": sample.score.reward,
                "rewards": sample.score.parts,
                "failure": sample.score.failure,
                "advantage": advantage,
                **({"teacher_kl": fmean(sample.log_ratios)} if sample.teacher else {}),
                "tokens": sum(sample.lengths),
                "truncated": sample.truncated,
                "version": sample.turns[0].completion.version if sample.turns else None,
                **sample.counts,
                **({"messages": sample.messages} if sample.messages else {}),
            }
