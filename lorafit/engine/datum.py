"""A sequence to train on or to score, and the flat form in which many of them go to the ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lorafit.data.example import Example
from lorafit.errors import InputError

type Floats = NDArray[np.float32]


class Datum:
    """Token ids, and how much the prediction of each one counts.

    `weights[i]` is for predicting `tokens[i]` from those before it, and 0 means that it is no target. Nothing predicts
    the first token, so its weight is not used. By default every weight is 1.

    `inputs` has what the loss needs beside the weights: under each name, a number for each target or one for them all.
    Data of one call that have the same `group` stay in one micro-batch, so a loss sees them together.
    """

    def __init__(
        self,
        tokens: ArrayLike,
        weights: ArrayLike | None = None,
        inputs: Mapping[str, ArrayLike] | None = None,
        group: int | None = None,
    ) -> None:
        self.tokens = token_ids(tokens, "tokens")
        self.weights = np.ones(len(self), np.float32) if weights is None else _floats(weights, "weights")
        if self.weights.shape != self.tokens.shape:
            raise InputError(f"weights: give a list with one for each of the {len(self)} tokens")
        self.is_target = self.weights != 0
        self.is_target[0] = False
        self.target_count = int(np.count_nonzero(self.is_target))
        if not isinstance(inputs, Mapping | None) or "weights" in (inputs or {}):
            raise InputError("inputs: give a dict of what the loss needs beside the weights")
        self.inputs = {name: self._by_target(values, f"inputs.{name}") for name, values in (inputs or {}).items()}
        if not isinstance(group, int | np.integer | None):
            raise InputError(f"group: give a whole number, not {group!r}")
        self.group = group

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"<Datum of {len(self)} tokens and {self.target_count} targets>"

    def _by_target(self, values: ArrayLike, name: str) -> Floats:
        array = _floats(values, name)
        if array.shape not in ((), (self.target_count,)):
            raise InputError(f"{name}: give one number, or one for each of the {self.target_count} targets")
        return np.broadcast_to(array, self.target_count)


@dataclass(frozen=True)
class Batch:
    """Data end to end. A few long arrays are much quicker to send than many short ones."""

    tokens: NDArray[np.int32]
    is_target: NDArray[np.bool_]
    lengths: list[int]
    groups: list[int | None]
    inputs: dict[str, Floats]  # an entry for each target; the weights are among them

    @classmethod
    def of(cls, data: Sequence[Datum], max_length: int, vocabulary: int) -> "Batch":
        if not isinstance(data, Sequence) or not data or not all(isinstance(datum, Datum) for datum in data):
            raise InputError("data: give a list of at least one lorafit.Datum")
        for number, datum in enumerate(data):
            if len(datum) > max_length:
                raise InputError(
                    f"data[{number}]: has {len(datum)} tokens, and the engine's max_length is {max_length}"
                )
            if different := datum.inputs.keys() ^ data[0].inputs.keys():
                raise InputError(f"data[{number}]: give the input `{min(different)}` to every Datum, or to none")
        tokens = np.concatenate([datum.tokens for datum in data])
        if tokens.min() < 0 or tokens.max() >= vocabulary:
            for number, datum in enumerate(data):
                check_vocabulary(datum.tokens, vocabulary, f"data[{number}]")
        is_target = np.concatenate([datum.is_target for datum in data])
        inputs = {name: np.concatenate([datum.inputs[name] for datum in data]) for name in data[0].inputs}
        inputs["weights"] = np.concatenate([datum.weights for datum in data])[is_target]
        return cls(tokens.astype(np.int32), is_target, list(map(len, data)), [datum.group for datum in data], inputs)

    def examples(self) -> list[Example]:
        ends = np.cumsum(self.lengths).tolist()
        places = [slice(end - length, end) for end, length in zip(ends, self.lengths, strict=True)]
        return [
            Example(self.tokens[at], self.is_target[at], group) for at, group in zip(places, self.groups, strict=True)
        ]


def token_ids(values: ArrayLike, name: str) -> NDArray[np.int64]:
    array = _array(values, name)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
        raise InputError(f"{name}: give a flat list of at least one token id; engine.tokenizer makes them from text")
    return array.astype(np.int64)


def check_vocabulary(tokens: NDArray[np.int64], vocabulary: int, name: str) -> None:
    if len(unknown := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise InputError(f"{name}: has the token {unknown[0]}, and the model's are 0 to {vocabulary - 1}")


def _floats(values: ArrayLike, name: str) -> Floats:
    array = _array(values, name)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InputError(f"{name}: must be finite numbers")
    return array.astype(np.float32)


def _array(values: Any, name: str) -> NDArray[Any]:
    try:
        return np.asarray(values.tolist() if hasattr(values, "detach") else values)  # a tensor may be on a GPU
    except ValueError:
        raise InputError(f"{name}: give a flat list of numbers") from None
