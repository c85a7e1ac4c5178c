"""The recipe's `parallel` section."""

from typing import Literal

from pydantic import PositiveInt

from lorafit.config.section import Section


class ParallelConfig(Section):
    tensor: PositiveInt = 1
    """Ranks that split each layer's weights."""
    pipeline: PositiveInt = 1
    """Stages that the layers are divided among."""
    context: PositiveInt = 1
    """Ranks that split each sequence."""
    expert: PositiveInt = 1
    """Ranks that the experts are divided among."""
    sequence: bool | Literal["auto"] = "auto"
    """Also split the activations between layers over the tensor ranks. `auto` does so when `tensor` is above 1."""
