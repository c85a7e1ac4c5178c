"""A linear layer of the base model, which an adapter can be put on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Projection:
    module: str
    in_features: int
    out_features: int
    is_expert: bool = False  # a routed expert; shared experts are ordinary projections
    stacked: bool = False  # a routed expert whose family has one tensor for a layer's gate and up projections

    @property
    def leaf(self) -> str:
        return self.module.rpartition(".")[2]
