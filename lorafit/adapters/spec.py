"""Which tensors make up an adapter. Imports no torch.

Outside a backend an adapter is a stream of whole fp32 tensors named `<module>.lora_A.weight` (rank x in),
`<module>.lora_B.weight` (out x rank) and, with DoRA, `<module>.lora_magnitude_vector` (out). `<module>` is the name
in the model's checkpoint. Each routed expert has its own, `<block>.experts.<n>.gate_proj`, even where the checkpoint
stacks them. A shared A appears once, under its owner's name.

The embedding and the LM head count as weights of tokens x hidden. Either may also have `<module>.token_rows`, which is
added to some tokens' rows, and a frozen `<module>.weight` in place of the base's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorafit.models.storage import Projection, Table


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
class TableSite:
    """What an adapter does to the embedding or to the LM head."""

    table: Table
    rank: int = 0  # 0 without LoRA
    scale: float = 1.0
    tokens: tuple[int, ...] = ()  # whose rows are trained
    new_tokens: tuple[int, ...] = ()  # those of them that start from the mean of their old pieces
    rows_owner: str | None = None  # a tied head has the embedding's trained rows
    is_saved: bool = False  # the adapter has a whole matrix of its own

    @property
    def is_changed(self) -> bool:
        return bool(self.rank or self.tokens or self.is_saved)

    @property
    def a_name(self) -> str:
        return f"{self.table.module}.lora_A.weight"

    @property
    def b_name(self) -> str:
        return f"{self.table.module}.lora_B.weight"

    @property
    def rows_name(self) -> str:
        return f"{self.rows_owner or self.table.module}.token_rows"

    @property
    def saved_name(self) -> str:
        return f"{self.table.module}.weight"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        rows, hidden = self.table.rows, self.table.hidden
        shapes = {self.a_name: (self.rank, hidden), self.b_name: (rows, self.rank)}
        shapes[self.rows_name] = (len(self.tokens), hidden)
        return {name: shape for name, shape in shapes.items() if all(shape)}


@dataclass(frozen=True)
class AdapterSpec:
    sites: dict[str, Site]  # by module, in the model's order
    rank: int
    alpha: float
    dropout: float = 0.0
    rslora: bool = False
    dora: bool = False
    everywhere: tuple[str, ...] = ()  # names such as q_proj of which every one in the model is a site
    tables: tuple[TableSite, ...] = ()  # the embedding's and the head's; empty if the base's serve as they are

    @property
    def table_shapes(self) -> tuple[Table, ...]:
        return tuple(site.table for site in self.tables)

    @property
    def trains_embedding(self) -> bool:
        return bool(self.tables and self.tables[0].shapes())

    @property
    def unties(self) -> bool:
        """Whether it makes a tied model's head differ from its embedding."""
        if not (self.tables and self.tables[1].table.is_tied):
            return False
        has_own_rows = self.tables[0].tokens != self.tables[1].tokens
        return has_own_rows or any(site.rank or site.is_saved for site in self.tables)

    @property
    def largest_rank(self) -> int:
        return max([self.rank, *(site.rank for site in self.sites.values()), *(site.rank for site in self.tables)])

    @property
    def expert_rank(self) -> int | None:
        """The rank of the routed experts' adapters, if they have any."""
        return next((site.rank for site in self.sites.values() if site.projection.is_expert), None)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every trained tensor of the adapter, by name."""
        shapes: dict[str, tuple[int, ...]] = {}
        for site in self.sites.values():
            shapes[site.a_name] = (site.rank, site.projection.in_features)
            shapes[site.b_name] = (site.projection.out_features, site.rank)
            if self.dora:
                shapes[site.magnitude_name] = (site.projection.out_features,)
        return shapes | {name: shape for site in self.tables for name, shape in site.shapes().items()}

    def saved_shapes(self) -> dict[str, tuple[int, ...]]:
        """The frozen matrices that are part of it, by name."""
        return {site.saved_name: (site.table.rows, site.table.hidden) for site in self.tables if site.is_saved}

    def on_tables(self, tables: Sequence[Table]) -> "AdapterSpec":
        """The same adapter on a model that may have been given more rows since."""
        if not self.tables or any(new.rows < old.rows for old, new in zip(self.table_shapes, tables, strict=True)):
            return self
        grown = (replace(s, table=replace(s.table, rows=t.rows)) for s, t in zip(self.tables, tables, strict=True))
        return replace(self, tables=tuple(grown))
