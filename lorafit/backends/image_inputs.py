"""Shows images to a transformers model by their recorded spans. The model itself would go by the tokens' ids."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorafit.backends.image_encoder import Features, ImageEncoder
from lorafit.data.tokens import grid_positions, images_in
from lorafit.models.families.vision import Vision


def with_features(hidden: Tensor, features: Features) -> Tensor:
    """Returns the embeddings, [..., hidden], with the features in the rows that they name."""
    rows, values = features.rows.to(hidden.device), features.values[:, 0].to(hidden)
    return hidden.flatten(0, -2).index_copy(0, rows, values).view(hidden.shape)


@contextmanager
def features_in(model: Any, features: Features) -> Iterator[None]:
    """A forward pass in this context gets these features. Their rows count through the whole batch."""

    def add(depth: int, _layer: Any, _inputs: Any, hidden: Tensor) -> Tensor:
        rows, values = features.rows.to(hidden.device), features.values[:, depth].to(hidden)
        return hidden.flatten(0, -2).index_add(0, rows, values).view(hidden.shape)

    with ExitStack() as hooks:
        embedding = model.get_input_embeddings()
        hooks.enter_context(embedding.register_forward_hook(lambda _, __, hidden: with_features(hidden, features)))
        for depth in range(1, features.values.shape[1]):
            hooks.enter_context(model.get_decoder().layers[depth - 1].register_forward_hook(partial(add, depth)))
        yield


def token_types(vision: Vision, tokens: Tensor, features: Features) -> dict[str, Tensor]:
    """Returns the keyword from which transformers' own attention makes Gemma's mask. Other families need none."""
    if not (vision.bidirectional and vision.token_types):
        return {}
    types = tokens.new_zeros(tokens.numel()).index_fill_(0, features.rows.to(tokens.device), 1)
    return {vision.token_types: types.view(tokens.shape)}


@contextmanager
def prompt_images(model: Any, encoder: ImageEncoder, prompts: Sequence[list[int]]) -> Iterator[dict[str, Tensor]]:
    """In this context, the model reads these prompts, padded on the left, with their images.

    It yields keywords for that forward pass, whose `position_ids`, if it has them, replace the plain ones. Each token
    after a prompt has its plain position plus the prompt's `position_shift`.
    """
    width = max(map(len, prompts))
    tokens, spans = np.zeros((len(prompts), width), np.int64), []
    for number, prompt in enumerate(prompts):
        tokens[number, width - len(prompt) :] = prompt
        spans += [span.moved((number + 1) * width - len(prompt)) for span in images_in(prompt)]
    if (features := encoder.features(tokens.flatten(), spans)) is None:
        yield {}
        return
    inputs = token_types(encoder.vision, torch.from_numpy(tokens).to(model.device), features)
    if encoder.vision.has_grid:
        own = [np.pad(grid_positions(len(each), images_in(each)), ((0, 0), (width - len(each), 0))) for each in prompts]
        inputs["position_ids"] = torch.from_numpy(np.stack(own, axis=1)).to(model.device)
    with features_in(model, features):
        yield inputs
