"""The base model and an adapter on the same held-out examples."""

import math
from collections.abc import Sequence

from pydantic import BaseModel


class Figure(BaseModel):
    mean: float
    standard_error: float | None  # None with a single example

    @property
    def is_beyond_noise(self) -> bool:
        """Whether the mean is more than two standard errors from zero."""
        return self.standard_error is not None and abs(self.mean) > 2 * self.standard_error


class Comparison(BaseModel):
    metric: str
    examples: int
    base: Figure
    adapter: Figure
    difference: Figure  # paired, so it is surer than the other two suggest
    more: list["Comparison"] = []  # by other metrics


def compare(metric: str, base: Sequence[float], adapter: Sequence[float], weights: Sequence[int]) -> Comparison:
    """Each example has a total under each model, and a weight: its target tokens for SFT's loss, and otherwise 1."""
    differences = [after - before for before, after in zip(base, adapter, strict=True)]
    return Comparison(
        metric=metric,
        examples=len(weights),
        base=weighted_mean(base, weights),
        adapter=weighted_mean(adapter, weights),
        difference=weighted_mean(differences, weights),
    )


def weighted_mean(totals: Sequence[float], weights: Sequence[int]) -> Figure:
    """The error is over examples, not tokens: those of one example are not independent."""
    count, mean = len(totals), math.fsum(totals) / sum(weights)
    squares = math.fsum((total - mean * weight) ** 2 for total, weight in zip(totals, weights, strict=True))
    error = math.sqrt(squares * count / (count - 1)) / sum(weights) if count > 1 else None
    return Figure(mean=mean, standard_error=error)
