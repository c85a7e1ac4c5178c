"""Where a long text is split."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

# Best first: before a Markdown heading, and after a paragraph, a line, a sentence or a word.
BOUNDARIES = [
    re.compile(each) for each in (r"\n\n(?=#{1,6} )", r"\n[ \t]*\n", r"\n", r"[.!?](?=\s)|\u3002", r"\S(?=\s)")
]


def best_boundary(text: str, low: int, high: int) -> int:
    """The last place of the best kind within these characters, or else their end."""
    for pattern in BOUNDARIES:
        if ends := [match.end() for match in pattern.finditer(text, low, high)]:
            return ends[-1]
    return high


def split_tokens(
    text: str, tokens: NDArray[np.integer], starts: NDArray[np.integer], most: int, bos: int | None
) -> Iterator[NDArray[np.integer]]:
    """Examples of at most `most` tokens. `starts` says where in the text each token begins.

    An example's first token is never a target. So it is BOS if the text has one, and otherwise the token before.
    """
    begin = 1
    while begin < len(tokens):
        end = min(begin + most - 1, len(tokens))
        if end < len(tokens):
            limit = max(min(end, len(tokens) - 2), begin + 1)  # EOS alone is no example
            place = best_boundary(text, starts[(begin + limit) // 2], starts[limit])
            # The bytes of one character may be several tokens, which start at the same place and so stay together.
            end = found if (found := int(starts.searchsorted(place))) > begin else limit
        yield np.append(tokens[0 if tokens[0] == bos else begin - 1], tokens[begin:end])
        begin = end
