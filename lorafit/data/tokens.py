"""Token ids with the images among them. An image is known by its recorded span, never by the ids in that span."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from lorafit.errors import InputError
from lorafit.models.families.vision import Vision
from lorafit.models.image import Image
from lorafit.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class ImageSpan:
    """An image, and the run of tokens that the processor wrote for it. Rendering makes these."""

    image: Image
    start: int
    length: int
    settings: str = "{}"  # the processor's, as JSON; the tower must get the image at the size that the tokens are for
    grid: tuple[int, int] | None = None  # the rows and columns of its tokens, under M-RoPE

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def key(self) -> tuple[str, str]:
        """Spans with the same key have the same features."""
        return self.image.digest, self.settings

    def moved(self, by: int) -> "ImageSpan":
        return replace(self, start=self.start + by)


class Tokens(list[int]):
    """A list of token ids that knows its images. `+`, `+=` and slices keep them, and `list()` loses them.

    A slice keeps only the images that it holds whole.
    """

    def __init__(self, ids: Iterable[int] = (), images: Iterable[ImageSpan] | None = None) -> None:
        super().__init__(ids.tolist() if isinstance(ids, np.ndarray) else ids)
        self.images = images_in(ids) if images is None else tuple(images)

    def __add__(self, other: list[int]) -> "Tokens":  # type: ignore[override]
        return Tokens(self).__iadd__(other)

    def __radd__(self, other: list[int]) -> "Tokens":
        return Tokens(other).__iadd__(self)

    def __iadd__(self, other: Iterable[int]) -> Self:  # type: ignore[override]
        self.extend(other)
        return self

    def extend(self, other: Iterable[int]) -> None:
        self.images += tuple(span.moved(len(self)) for span in images_in(other))
        super().extend(other)

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        start, stop, step = index.indices(len(self))
        whole = (span.moved(-start) for span in self.images if step == 1 and start <= span.start <= stop - span.length)
        return Tokens(super().__getitem__(index), whole)

    def __eq__(self, other: object) -> bool:
        """Beside a plain list, only the ids count."""
        same_images = not isinstance(other, Tokens) or self.images == other.images
        return isinstance(other, list) and list.__eq__(self, other) and same_images

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (list(self), self.images)

    def copy(self) -> "Tokens":
        return Tokens(self)


def images_in(tokens: object) -> tuple[ImageSpan, ...]:
    """A plain list of ids has none."""
    return tokens.images if isinstance(tokens, Tokens) else ()


def checked_spans(images: Any, length: int, name: str) -> tuple[ImageSpan, ...]:
    if not isinstance(images, Sequence) or not all(isinstance(span, ImageSpan) for span in images):
        raise InputError(f"{name}: give the `images` of a rendered Datum or of a prompt")
    end = 0
    for span in images:
        if not end <= span.start < span.stop <= length:
            raise InputError(f"{name}: each must lie whole within the {length} tokens, and after the one before it")
        end = span.stop
    return tuple(images)


def clear_of_images(end: int, images: Iterable[ImageSpan]) -> int:
    """Moves a cut that would fall inside an image to that image's start."""
    return next((span.start for span in images if span.start < end < span.stop), end)


def feature_runs(tokens: NDArray[np.int64], span: ImageSpan, token_id: int) -> list[slice]:
    """Returns each run of a span's tokens that take features. There is one for each tile or crop of the image."""
    takes = np.pad(tokens[span.start : span.stop] == token_id, 1)
    return [slice(*edges) for edges in (span.start + np.flatnonzero(np.diff(takes))).reshape(-1, 2).tolist()]


def grid_positions(length: int, images: Iterable[ImageSpan]) -> NDArray[np.int64]:
    """Returns M-RoPE's [3, length] positions. Text has one on all axes, and resumes after an image's longer side."""
    positions = np.tile(np.arange(length), (3, 1))
    for span in images:
        if span.grid:
            first = positions[0, span.start]
            positions[:, span.start : span.stop] = first + np.indices((1, *span.grid)).reshape(3, -1)
            positions[:, span.stop :] += max(span.grid) - span.length
    return positions


def position_shift(tokens: list[int]) -> int:
    """Returns what M-RoPE adds to the plain position of a token that follows these."""
    return sum(max(span.grid) - span.length for span in images_in(tokens) if span.grid)


def with_placeholders(tokens: Tokens, vision: Vision, tokenizer: Tokenizer) -> list[int]:
    """Returns the ids as the chat template wrote them, with a placeholder for each image, for vLLM to expand."""
    encode = partial(tokenizer.encode, add_special_tokens=False)

    def reach(run: list[int]) -> int:
        """Counts the first tokens that hold a margin."""
        return next((n for n in range(len(run) + 1) if len(tokenizer.decode(run[:n])) >= len(vision.margin)), 0)

    def without_margin(run: list[int], is_after_image: bool, is_before_image: bool) -> list[int]:
        """A margin's line breaks may share a token with the text's own."""
        if is_after_image and (count := reach(run)):
            run[:count] = encode(tokenizer.decode(run[:count]).removeprefix(vision.margin))
        if is_before_image and (count := reach(run[::-1])):
            run[-count:] = encode(tokenizer.decode(run[-count:]).removesuffix(vision.margin))
        return run

    plain, ids, end = list(tokens), [], 0
    for span in tokens.images:
        ids += [*without_margin(plain[end : span.start], end > 0, True), vision.placeholder_id]
        end = span.stop
    return ids + without_margin(plain[end:], end > 0, False)
