"""The recipe's `parallel` section."""

from typing import Literal

from pydantic import PositiveInt

from lorafit.config.section import Section

Size = PositiveInt | Literal["auto"]


class ParallelConfig(Section):
    tensor: Size = "auto"
    """Ranks that split each layer's weights. While every key here is `auto`, the run chooses its own layout; once any
    is stated, the other sizes are 1."""
    pipeline: Size = "auto"
    """Stages that the layers are divided among."""
    context: Size = "auto"
    """Ranks that split each sequence."""
    expert: Size = "auto"
    """Ranks that the experts are divided among."""
    sequence: bool | Literal["auto"] = "auto"
    """Also split the activations between layers over the tensor ranks. `auto` does so when `tensor` is above 1."""

    @property
    def is_stated(self) -> bool:
        return any(value != "auto" for _, value in self)

    def size(self, axis: str) -> int:
        """The stated size of `tensor`, `pipeline`, `context` or `expert`, or 1."""
        size = getattr(self, axis)
        return 1 if size == "auto" else size
