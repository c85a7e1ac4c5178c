"""A linear layer of the base model, which an adapter can be put on."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Projection:
    module: str
    in_features: int
    out_features: int
    is_expert: bool = False  # a routed expert; shared experts are ordinary projections
    # Older checkpoints lack these two, and their adapters still fit.
    stacked: bool = field(default=False, compare=False)  # the family publishes a layer's experts in two tensors
    interleaved: bool = field(default=False, compare=False)  # as gpt-oss's: [in, out], and gate and up alternate

    @property
    def leaf(self) -> str:
        return self.module.rpartition(".")[2]
