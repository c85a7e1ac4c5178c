"""The merged model, from the base that the ranks already hold."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from lorafit.adapters.merge import merge_block
from lorafit.adapters.rounding import round_stochastically
from lorafit.adapters.spec import Site
from lorafit.backends.adapter import AdapterState
from lorafit.backends.products import Product
from lorafit.backends.sharding import Shard, Split, is_first


@torch.no_grad()
def merged_shards(products: Iterable[Product], adapter: AdapterState, everything: bool) -> Iterator[Shard]:
    """Of the adapted weights, or of all. Of the ranks that hold the same part of a weight, one gives it."""
    for product in products:
        split = product.split
        if not is_first(split.holders(split.along or "rows")):
            continue
        for projection, weight in product.weights():
            site = adapter.spec.sites.get(projection.module)
            for here, there in split.row_pieces(projection) if site or everything else ():
                part, index = weight[here], (there, product.columns)
                merged = _merged(site, part, adapter, split, here, index) if site else part
                yield Shard(f"{projection.module}.weight", index, merged)


def _merged(
    site: Site, weight: Tensor, adapter: AdapterState, split: Split, here: slice, index: tuple[slice, slice]
) -> Tensor:
    flat, (row, column) = adapter.flat, (part.start for part in index)
    a, b = flat.local(flat.values, site.a_name), flat.local(flat.values, site.b_name)[here]
    magnitude = flat.local(flat.values, site.magnitude_name)[here] if adapter.spec.dora else None
    if magnitude is None or weight.shape[1] == site.projection.in_features:
        return merge_block(site, weight, a, b, magnitude, row=row, column=column)
    # DoRA normalises whole rows, and other tensor ranks hold the rest of these.
    exact = torch.addmm(weight.float(), b, a, alpha=site.scale)
    exact *= (magnitude / split.sum_over_columns(exact.square().sum(dim=1)).sqrt())[:, None]
    return round_stochastically(exact, weight.dtype, f"{site.projection.module}.weight", row, column)
