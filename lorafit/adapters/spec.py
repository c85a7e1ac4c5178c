"""Which tensors make up an adapter. Imports no torch.

Outside a backend an adapter is a stream of whole fp32 tensors named `<module>.lora_A.weight` (rank x in),
`<module>.lora_B.weight` (out x rank) and, with DoRA, `<module>.lora_magnitude_vector` (out). `<module>` is the name
in the model's checkpoint. Each routed expert has its own, `<block>.experts.<n>.gate_proj`, even where the checkpoint
stacks them. A shared A appears once, under its owner's name.
"""

from dataclasses import dataclass

from lorafit.models.storage import Projection


@dataclass(frozen=True)
class Site:
    """One projection's adapter: it adds `scale * B @ A` to the weight."""

    projection: Projection
    rank: int
    scale: float
    a_owner: str  # the module whose A this one uses: itself, unless the form is fused

    @property
    def a_name(self) -> str:
        return f"{self.a_owner}.lora_A.weight"

    @property
    def b_name(self) -> str:
        return f"{self.projection.module}.lora_B.weight"

    @property
    def magnitude_name(self) -> str:
        return f"{self.projection.module}.lora_magnitude_vector"


@dataclass(frozen=True)
class AdapterSpec:
    sites: dict[str, Site]  # by module, in the model's order
    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False
    dora: bool = False
    everywhere: tuple[str, ...] = ()  # names such as q_proj of which every one in the model is a site

    @property
    def expert_rank(self) -> int | None:
        """The rank of the routed experts' adapters, if they have any."""
        return next((site.rank for site in self.sites.values() if site.projection.is_expert), None)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of the adapter, by name."""
        shapes: dict[str, tuple[int, ...]] = {}
        for site in self.sites.values():
            shapes[site.a_name] = (site.rank, site.projection.in_features)
            shapes[site.b_name] = (site.projection.out_features, site.rank)
            if self.dora:
                shapes[site.magnitude_name] = (site.projection.out_features,)
        return shapes
