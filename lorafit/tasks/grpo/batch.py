"""One optimizer step's groups, and what is logged about them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lorafit.engine.datum import Datum
from lorafit.sampling.protocol import Completion
from lorafit.tasks.grpo.advantages import group_advantages
from lorafit.tasks.grpo.algorithm import Algorithm
from lorafit.tasks.grpo.samples import Group


@dataclass
class Batch:
    groups: list[Group]
    metrics: dict[str, float]
    old: list[float] | None = None  # the trainer's log-probs before the rollout's first step, unless this is that step

    def sequences(self) -> list[Datum]:
        """For scoring."""
        return [as_datum(*pair) for pair in self._pairs()]

    def computed(self, algorithm: Algorithm) -> list[int]:
        """The places of the samples that need a pass. With no KL term, a zero advantage adds nothing to the gradient.

        A batch with no signal keeps its first group, so that `rollout_kl` still checks the sampler.
        """
        if algorithm.kl_coef:
            return list(range(len(self._pairs())))
        with_signal = np.flatnonzero(self._trains(algorithm) * self._advantages(algorithm)).tolist()
        return with_signal or list(range(len(self.groups[0].samples)))

    def note_old(self, algorithm: Algorithm, logprobs: Callable[[list[Datum]], Sequence[Tensor]]) -> None:
        """Set `old`. For a sample that gets no pass, the sampler's log-probs stand in."""
        places, sequences = self.computed(algorithm), self.sequences()
        old = [completion.logprobs for _, completion in self._pairs()]
        for place, values in zip(places, logprobs([sequences[place] for place in places]), strict=True):
            old[place] = values.tolist()
        self.old = [value for values in old for value in values]

    def data(self, algorithm: Algorithm, reference: Sequence[ArrayLike] | None = None) -> list[Datum]:
        """For the `policy` loss. A sample that is left out is no part of the average either."""
        pairs = self._pairs()
        lengths = np.array([len(completion.tokens) for _, completion in pairs])
        trains = self._trains(algorithm)
        divisors = {
            "sequence": trains.sum() * lengths,
            "token": (trains * lengths).sum(),
            "constant": trains.sum() * algorithm.max_new_tokens,
        }[algorithm.average]
        weights = np.ones(len(pairs)) / np.maximum(divisors, 1)
        columns: dict[str, Any] = {
            "advantage": self._advantages(algorithm),
            "sampled": [completion.logprobs for _, completion in pairs],
            "mask": trains,
            "old": np.split(np.array(self.old), lengths.cumsum()[:-1]) if self.old else None,
            "reference": reference,
        }
        return [
            as_datum(*pair, weights[n], {name: column[n] for name, column in columns.items() if column is not None})
            for n, pair in enumerate(pairs)
        ]

    def _pairs(self) -> list[tuple[list[int], Completion]]:
        return [(group.prompt_tokens, sample.completion) for group in self.groups for sample in group.samples]

    def _trains(self, algorithm: Algorithm) -> NDArray[np.bool_]:
        return np.array([algorithm.trains_on(sample) for group in self.groups for sample in group.samples])

    def _advantages(self, algorithm: Algorithm) -> list[float]:
        return [value for group in self.groups for value in group_advantages(group, algorithm)]


def as_datum(
    prompt: list[int], completion: Completion, weight: float = 1.0, inputs: dict[str, ArrayLike] | None = None
) -> Datum:
    return Datum(prompt + completion.tokens, np.repeat([0, weight], [len(prompt), len(completion.tokens)]), inputs)


def make_batches(sampled: Sequence[Group], count: int, size: int) -> list[Batch]:
    """Groups with signal go first. The metrics are of all that were sampled, so dynamic sampling does not skew them."""
    chosen = sorted(sorted(range(len(sampled)), key=lambda n: not sampled[n].has_signal)[: count * size])
    return [
        Batch(
            groups=[sampled[n] for n in chosen[place * size : (place + 1) * size]],
            metrics=summarize(sampled[len(sampled) * place // count : len(sampled) * (place + 1) // count]),
        )
        for place in range(count)
    ]


def summarize(groups: Sequence[Group]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.samples]
    scores = [sample.score for sample in samples if sample.score.reward is not None]
    metrics = {
        "completion_length": fmean(len(sample.completion.tokens) for sample in samples),
        "truncated_fraction": fmean(sample.completion.truncated for sample in samples),
        "no_signal_fraction": fmean(not group.has_signal for group in groups),
        "reward_failures": len(samples) - len(scores),
    }
    if not scores:
        return metrics
    parts = {f"reward/{name}": fmean(score.parts[name] for score in scores) for name in scores[0].parts}
    return {"reward": fmean(score.reward or 0.0 for score in scores), **(parts if len(parts) > 1 else {}), **metrics}
