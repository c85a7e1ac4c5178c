"""Tokens that a base model never trained on. An adapter that leaves the head frozen cannot learn to write them.

Such a token's row of the head is still near zero, or has drifted together with the other unused rows. The model then
cannot tell it from them, whatever the layers below compute.
"""

from collections.abc import Collection, Sequence
from itertools import batched
from pathlib import Path

import torch

from lorafit.models.files import weight_files
from lorafit.models.weights import StoredTensor, stored_tensors

HEADS = ("lm_head.weight", "embed_out.weight")
EMBEDDINGS = ("embed_tokens.weight", "word_embeddings.weight", "wte.weight", "embeddings.weight", "embedding.weight")
# In SmolLM2-135M, the cosine of <|im_end|> with its nearest row is 0.9999. In the Instruct model it is 0.991.
SAME_DIRECTION = 0.999
NEAR_ZERO = 0.01  # of the median row's length
EDGE_ROWS = 2048  # the spare rows of a vocabulary are among its first or its last
COLUMNS = 512  # enough to tell rows apart


def untrained_ids(folder: Path, candidates: Collection[int]) -> set[int]:
    """Returns those of these token ids whose rows of the LM head are near zero, or repeat another row."""
    if (head := _head(folder)) is None:
        return set()
    ids = sorted(token for token in set(candidates) if token < head.shape[0])
    return {token for some in batched(ids, EDGE_ROWS) for token in _untrained_among(head, some)}


def _untrained_among(head: StoredTensor, ids: Sequence[int]) -> set[int]:
    count = head.shape[0]
    edges = {*range(min(EDGE_ROWS, count)), *range(max(count - EDGE_ROWS, 0), count)}
    rows = torch.cat([head[row : row + 1, :COLUMNS] for row in [*ids, *sorted(edges.difference(ids))]]).float()
    lengths = rows.norm(dim=1)
    directions = torch.nn.functional.normalize(rows, dim=1)
    nearest = (directions[: len(ids)] @ directions.T).fill_diagonal_(0).amax(dim=1)
    is_untrained = (nearest > SAME_DIRECTION) | (lengths[: len(ids)] <= NEAR_ZERO * lengths.median())
    return {token for token, flag in zip(ids, is_untrained.tolist(), strict=True) if flag}


def _head(folder: Path) -> StoredTensor | None:
    """A checkpoint with tied weights stores the head as its embedding."""
    stored = stored_tensors(weight_files(folder))
    names = (name for endings in (HEADS, EMBEDDINGS) for ending in endings for name in stored if name.endswith(ending))
    return next((stored[name] for name in names if len(stored[name].shape) == 2), None)
