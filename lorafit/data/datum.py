"""A sequence of tokens to train on or to score."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lorafit.data.tokens import ImageSpan, checked_spans, images_in
from lorafit.errors import InputError

type Floats = NDArray[np.float32]

MOST_TARGETS = 256  # at one position; the kernel compares each pair of them


class Datum:
    """Token ids, and how much the prediction of each one counts.

    `weights[i]` is for predicting `tokens[i]` from those before it, and 0 means that it is no target. Nothing predicts
    the first token, so its weight is not used. By default every weight is 1.

    `targets[i]` is what is predicted there in place of `tokens[i]`. It may be a row of K tokens, and the weights a row
    of K numbers; a position counts if any of them is not 0, and its log-probs are a row too.

    `inputs` has what the loss needs beside the weights: under each name, a number for each target or one for them all.
    Data of one call that have the same `group` stay in one micro-batch, so a loss sees them together.

    `images` are those of a rendered Datum whose tokens these are. Tokens that come from a prompt bring their own. By
    default an image's tokens have weight 0.
    """

    def __init__(
        self,
        tokens: ArrayLike,
        weights: ArrayLike | None = None,
        inputs: Mapping[str, ArrayLike] | None = None,
        group: int | None = None,
        *,
        targets: ArrayLike | None = None,
        images: Sequence[ImageSpan] | None = None,
    ) -> None:
        self.tokens = token_ids(tokens, "tokens")
        self.weights = np.ones(len(self), np.float32) if weights is None else _floats(weights, "weights")
        self.targets = None if targets is None else _targets(targets, len(self))
        self.images = checked_spans(images_in(tokens) if images is None else images, len(self), "images")
        for span in self.images if weights is None else ():
            self.weights[span.start : span.stop] = 0
        if self.weights.shape not in (self.tokens.shape, self.predicted.shape):
            raise InputError(f"weights: give a list with one for each of the {len(self)} tokens")
        if self.weights.ndim < self.predicted.ndim:
            self.weights = np.broadcast_to(self.weights[:, None], self.predicted.shape)
        self.is_target = (self.weights != 0).reshape(len(self), -1).any(axis=1)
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

    @property
    def predicted(self) -> NDArray[np.int64]:
        """What is predicted at each position."""
        return self.tokens if self.targets is None else self.targets

    def _by_target(self, values: ArrayLike, name: str) -> Floats:
        array, shape = _floats(values, name), (self.target_count, *self.predicted.shape[1:])
        if array.shape not in ((), shape[:1], shape):
            raise InputError(f"{name}: give one number, or one for each of the {self.target_count} targets")
        return np.broadcast_to(array.T, shape[::-1]).T


def token_ids(values: ArrayLike, name: str) -> NDArray[np.int64]:
    array = _array(values, name)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
        raise InputError(f"{name}: give a flat list of at least one token id; engine.tokenizer makes them from text")
    return array.astype(np.int64)


def _targets(values: ArrayLike, count: int) -> NDArray[np.int64]:
    array = _array(values, "targets")
    if array.ndim not in (1, 2) or len(array) != count or not array.size or array.dtype.kind not in "iu":
        raise InputError(f"targets: give a token id, or a row of them, for each of the {count} tokens")
    if array.size > MOST_TARGETS * count:
        raise InputError(f"targets: has {array.shape[1]} for each position, and the most is {MOST_TARGETS}")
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
