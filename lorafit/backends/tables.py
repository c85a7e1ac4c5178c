"""One adapter's part of the embedding or the LM head, in either backend.

The factors are small, so each rank with a part of a table holds them whole, and computes a share of their gradient.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lorafit.adapters.spec import AdapterSpec, TableSite
from lorafit.backends.flat import Factor, Place, WorkingBlock
from lorafit.backends.sharding import ALL
from lorafit.kernels.logprobs import HeadUpdate


class TablePlaces(NamedTuple):
    """Which tables this rank has, and which other ranks have them."""

    has_embedding: bool = True
    has_head: bool = True
    holders: tuple[ProcessGroup | None, ...] = ()
    ends: ProcessGroup | None = None  # the first and the last pipeline stage, which share a tied model's trained rows


class TableLora(nn.Module):
    """The parameters are fp32 working copies, to which a FlatBuffer gives memory and values."""

    def __init__(
        self,
        site: TableSite,
        places: TablePlaces,
        is_shared: bool,
        made: dict[str, Factor],
        dropout: float,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`made` collects the factors of both tables by name, as a tied model's rows are one factor."""
        super().__init__()
        self.site, self.dropout = site, dropout

        def factor(name: str, shape: tuple[int, ...], scale: float, ends: ProcessGroup | None = None) -> nn.Parameter:
            holders = tuple(group for group in (*places.holders, ends) if group is not None and group.size() > 1)
            working = nn.Parameter(torch.empty((), device=device).expand(shape))
            blocks = (WorkingBlock((...,), (...,), scale),)
            return made.setdefault(name, Factor(shape, [Place(name, (ALL,), ())], working, blocks, holders, 1)).working

        shapes = site.shapes()
        if site.rank:
            self.lora_A = factor(site.a_name, shapes[site.a_name], site.scale)
            self.lora_B = factor(site.b_name, shapes[site.b_name], 1.0)
        if site.tokens:
            self.rows = factor(site.rows_name, shapes[site.rows_name], 1.0, places.ends if is_shared else None)
        size = site.table.rows, site.table.hidden
        self.saved = torch.zeros(size, dtype=dtype, device=device) if site.is_saved else None  # in place of the base's
        self.tokens = torch.tensor(site.tokens, dtype=torch.int64, device=device)
        # Each token's place among the trained rows. All other tokens point past them, at a row of zeros.
        self.place = torch.full((site.table.rows,), len(site.tokens), device=device)
        self.place[self.tokens] = torch.arange(len(site.tokens), device=device)

    def embed(self, tokens: Tensor, frozen: Tensor, scale: float | Tensor = 1.0, repeats: int = 1) -> Tensor:
        """Turn the base's embeddings of these tokens into the adapter's.

        `scale` is what the model multiplies its embeddings by. `repeats` tensor ranks compute the same gradient.
        """
        site, dtype, changes = self.site, frozen.dtype, []
        if self.saved is not None:
            frozen = frozen * 0 + F.embedding(tokens, self.saved) * scale  # a pipeline's schedule needs its gradient
        if site.rank:
            changes.append(F.embedding(tokens, self.lora_B).to(dtype) @ self.lora_A.to(dtype))
        if site.tokens:
            rows = F.pad(self.rows, (0, 0, 0, 1)).to(dtype)
            changes.append(F.embedding(self.place[tokens], rows, padding_idx=len(site.tokens)))
        for change in changes:
            if repeats > 1 and change.requires_grad:
                change.register_hook(lambda gradient: gradient / repeats)
            frozen = frozen.add(change, alpha=scale) if isinstance(scale, float) else frozen.addcmul(change, scale)
        return frozen

    def head_update(self, hidden: Tensor, rows: slice) -> HeadUpdate | None:
        """Compute what the adapter adds to this rank's `rows` of the logits, without making any logits."""
        site, dtype, nothing = self.site, hidden.dtype, hidden.new_empty(len(hidden), 0)
        if not (site.rank or site.tokens):
            return None
        low, lora_B, extra = nothing, hidden.new_empty(rows.stop - rows.start, 0), nothing
        if site.rank:
            low, lora_B = F.dropout(hidden, self.dropout, self.training) @ self.lora_A.to(dtype).T, self.lora_B[rows]
        columns = self.tokens.clamp(rows.start, rows.stop - 1)
        if site.tokens:
            extra = (hidden @ self.rows.to(dtype).T) * (columns == self.tokens)
        return HeadUpdate(low, lora_B, extra, columns - rows.start)


def embedding_scale(embedding: nn.Module) -> float | Tensor:
    """Gemma's embedding multiplies its rows, and so an adapter's change to them, by a constant."""
    scale = getattr(embedding, "embed_scale", 1.0)
    return scale.to(embedding.get_parameter("weight").dtype) if isinstance(scale, Tensor) else float(scale)


def table_loras(
    spec: AdapterSpec, places: TablePlaces, dtype: torch.dtype, device: torch.device
) -> tuple[TableLora | None, TableLora | None, list[Factor]]:
    """Make this rank's part of the adapter's embedding and of its head, and list their factors."""
    made: dict[str, Factor] = {}
    is_shared = any(site.rows_owner for site in spec.tables)
    loras = [
        TableLora(site, places, is_shared, made, spec.dropout, dtype, device) if is_here and site.is_changed else None
        for site, is_here in zip(spec.tables, (places.has_embedding, places.has_head), strict=False)
    ]
    embedding, head = loras or (None, None)
    return embedding, head, list(made.values())
