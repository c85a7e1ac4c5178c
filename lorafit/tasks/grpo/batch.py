"""One optimizer step's groups, and what is logged about them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lorafit.data.datum import Datum
from lorafit.errors import RunError
from lorafit.rl.episode import Group, Sample, Trace
from lorafit.sampling.protocol import Completion
from lorafit.tasks.grpo.advantages import group_advantages
from lorafit.tasks.grpo.algorithm import Algorithm


@dataclass
class Batch:
    groups: list[Group]
    metrics: dict[str, float]
    old: list[float] | None = None  # the trainer's log-probs before the rollout's first step, unless this is that step

    def sequences(self) -> list[Datum]:
        """For scoring. A sample has one, or more where the chat template rewrites its history."""
        return [Datum(trace.tokens, trace.is_sampled) for trace in self._traces]

    def computed(self, algorithm: Algorithm) -> list[int]:
        """The places of the sequences that need a pass. With no KL term, a zero advantage adds nothing to the gradient.

        A batch with no signal keeps its first group, so that `rollout_kl` still checks the sampler.
        """
        if algorithm.kl_coef or self._is_taught:
            return list(range(len(self._traces)))
        signal = (self._trains(algorithm) * self._advantages(algorithm))[self._owners]
        group = self._owners // len(self.groups[0].samples)
        return np.flatnonzero(signal if signal.any() else group == group[0]).tolist()

    def note_old(self, algorithm: Algorithm, logprobs: Callable[[list[Datum]], Sequence[Tensor]]) -> None:
        """Set `old`. For a sequence that gets no pass, the sampler's log-probs stand in."""
        places, sequences = self.computed(algorithm), self.sequences()
        old = [trace.logprobs for trace in self._traces]
        for place, values in zip(places, logprobs([sequences[place] for place in places]), strict=True):
            old[place] = values.tolist()
        self.old = [value for values in old for value in values]

    def data(self, algorithm: Algorithm, reference: Sequence[ArrayLike] | None = None) -> list[Datum]:
        """For the `policy` loss. A sample that is left out is no part of the average either."""
        lengths = np.array([sum(sample.lengths) for sample in self._samples])
        trains, sampled = self._trains(algorithm), [trace.logprobs for trace in self._traces]
        divisors = {
            "sequence": trains.sum() * lengths,
            "token": (trains * lengths).sum(),
            "constant": trains.sum() * algorithm.max_new_tokens,
        }[algorithm.average]
        weights = (np.ones(len(lengths)) / np.maximum(divisors, 1))[self._owners]
        if self._is_taught:
            advantage: Any = self._split([-ratio for sample in self._samples for ratio in sample.log_ratios])
        else:
            advantage = self._advantages(algorithm)[self._owners]
        columns: dict[str, Any] = {
            "advantage": advantage,
            "sampled": sampled,
            "mask": trains[self._owners],
            "old": self._split(self.old) if self.old else None,
            "reference": reference,
        }
        columns = {name: column for name, column in columns.items() if column is not None}
        return [
            Datum(tokens, weights[n] * np.array(is_sampled), {name: column[n] for name, column in columns.items()})
            for n, (tokens, is_sampled, _) in enumerate(self._traces)
        ]

    @property
    def _samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group.samples]

    @property
    def _is_taught(self) -> bool:
        return any(sample.teacher for sample in self._samples)

    @cached_property
    def _traces(self) -> list[Trace]:
        if not (traces := [trace for sample in self._samples for trace in Trace.of(sample.turns)]):
            raise RunError(f"All of a step's episodes failed before their first turn: {self._samples[0].score.failure}")
        return traces

    @cached_property
    def _owners(self) -> NDArray[np.integer]:
        """For each sequence, the place of its sample."""
        return np.array([n for n, sample in enumerate(self._samples) for turn in sample.turns if not turn.continues])

    def _split(self, values: list[float]) -> list[NDArray[np.floating]]:
        """A value for each sampled token of the batch, by sequence."""
        return np.split(np.array(values), np.cumsum([len(trace.logprobs) for trace in self._traces])[:-1])

    def _trains(self, algorithm: Algorithm) -> NDArray[np.bool_]:
        return np.array([algorithm.trains_on(sample) for sample in self._samples])

    def _advantages(self, algorithm: Algorithm) -> NDArray[np.floating]:
        return np.array([value for group in self.groups for value in group_advantages(group, algorithm)])


def as_datum(prompt: list[int], completion: Completion) -> Datum:
    return Datum(prompt + completion.tokens, np.repeat([0, 1], [len(prompt), len(completion.tokens)]))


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
    ratios = [ratio for sample in samples if sample.score.reward is not None for ratio in sample.log_ratios]
    failures = sum(sample.score.failure is not None for sample in samples)
    metrics = {
        **({"teacher_kl": fmean(ratios)} if ratios else {}),
        "completion_length": fmean(sum(sample.lengths) for sample in samples),
        "truncated_fraction": fmean(sample.truncated for sample in samples),
        "no_signal_fraction": fmean(not group.has_signal for group in groups),
        "reward_failures": failures,
        **({"left_out": len(samples) - len(scores)} if failures else {}),
        **_means(sample.counts for sample in samples),
    }
    if not scores:
        return metrics
    parts = {f"reward/{name}": value for name, value in _means(score.parts for score in scores).items()}
    return {"reward": fmean(score.reward or 0.0 for score in scores), **(parts if len(parts) > 1 else {}), **metrics}


def _means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Of each name, over the rows that have it."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
