"""A KV cache whose rows come and go one by one, where transformers' own would copy all of it for each.

The model sees a left-padded batch, which every family supports. Behind that, each layer writes into a buffer with
spare rows and columns. A new sequence is written into a free row, so that it ends at the same column as the others.
"""

from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DummyLayer,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

SPARE_COLUMNS = 128  # A buffer is laid out anew after this many tokens.
ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class SlotLayer(DynamicLayer):
    """One attention layer's keys and values, each [rows, heads, columns, width]."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        self.is_sliding, self.is_initialized, self.device = like.is_sliding, True, like.device
        self.length = 0  # of the longest sequence
        self._window = like.sliding_window if like.is_sliding else None
        self._buffers = [each[:0, :, :0] for each in (like.keys, like.values)]
        self._end = self._longest_read = 0  # the column after the last token, and the most that a prompt has filled

    def write(self, rows: list[int], read: Any) -> None:
        """Give these rows the one sequence that the layer `read` holds."""
        columns = read.keys.shape[2]
        self._longest_read = max(self._longest_read, columns)
        if max(rows) >= len(self._buffers[0]) or columns > self._end:
            self._lay_out(max(1 << max(rows).bit_length(), len(self._buffers[0])))
        for buffer, states in zip(self._buffers, (read.keys, read.values), strict=True):
            buffer[rows, :, : self._end - columns] = 0  # A mask does not hide the NaNs of a row's last owner.
            buffer[rows, :, self._end - columns : self._end] = states
        self.length = max(self.length, read.get_seq_length())

    def move(self, sources: list[int], targets: list[int]) -> None:
        for buffer in self._buffers:
            buffer[targets, :, : self._end] = buffer[sources, :, : self._end]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self._end == self._buffers[0].shape[2]:
            self._lay_out(len(self._buffers[0]))
        rows, seen = len(key_states), slice(self._end - self._held, self._end + 1)
        self.keys, self.values = (buffer[:rows, :, seen] for buffer in self._buffers)
        self.keys[:, :, -1:], self.values[:, :, -1:] = key_states, value_states
        self._end, self.length = self._end + 1, self.length + 1
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._held + query_length, self.length - self._held

    @property
    def _held(self) -> int:
        return min(self.length, self._window - 1) if self._window else self.length

    def _lay_out(self, rows: int) -> None:
        held, end = self._held, max(self._held, self._longest_read)
        for number, old in enumerate(self._buffers):
            new = old.new_zeros(rows, old.shape[1], end + SPARE_COLUMNS, old.shape[3])
            new[: len(old), :, end - held : end] = old[:, :, self._end - held : self._end]
            self._buffers[number] = new
        self._end = end


class SlotCache:
    """`cache` is what the model is given. Each method that says `read` takes the cache of one prompt."""

    def __init__(self, read: Any) -> None:
        self.cache = copy(read)
        self.cache.layers = [SlotLayer(each) if _has_keys(each) else deepcopy(each) for each in read.layers]

    @staticmethod
    def can_hold(read: Any) -> bool:
        kinds = (*ATTENTION_LAYERS, LinearAttentionLayer, DummyLayer)
        return type(read) is DynamicCache and all(type(layer) in kinds for layer in read.layers)

    def write(self, rows: list[int], read: Any) -> None:
        for ours, theirs in zip(self.cache.layers, read.layers, strict=True):
            if isinstance(ours, SlotLayer):
                ours.write(rows, theirs)
            for (states, number), (new, _) in zip(_states(ours), _states(theirs), strict=True):
                if (missing := max(rows) + 1 - len(states[number])) > 0:
                    states[number] = torch.cat([states[number], new[number].expand(missing, *new[number].shape[1:])])
                states[number][rows] = new[number]

    def keep(self, order: list[int], length: int) -> None:
        """Row n becomes the old row `order[n]`. The longest of them has this `length`."""
        targets = [row for row, source in enumerate(order) if row != source]
        sources = [order[row] for row in targets]
        for layer in self.cache.layers:
            if isinstance(layer, SlotLayer):
                layer.length = length
                if targets:
                    layer.move(sources, targets)
            for states, number in _states(layer):
                if targets:
                    states[number][targets] = states[number][sources]
                states[number] = states[number][: len(order)]


def _has_keys(layer: Any) -> bool:
    """A layer that reads another's keys has none of its own."""
    return isinstance(layer, ATTENTION_LAYERS) and layer.is_initialized


def _states(layer: Any) -> list[tuple[dict[int, Any], int]]:
    """Returns where a recurrent layer keeps each of its tensors, which have a row for each sequence."""
    if not isinstance(layer, LinearAttentionLayer):
        return []
    kinds = (layer.conv_states, layer.recurrent_states)
    return [(states, number) for states in kinds for number, tensor in states.items() if tensor is not None]
