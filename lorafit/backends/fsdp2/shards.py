"""A rank's rows of a sharded tensor."""

from torch import Tensor
from torch.distributed.tensor import DTensor

from lorafit.models.weights import Sliceable


def own_rows(tensor: Tensor) -> tuple[Tensor, slice]:
    """This rank's shard of a tensor, and the rows of the whole that it is."""
    if not isinstance(tensor, DTensor):
        return tensor, slice(0, len(tensor))
    mesh, local = tensor.device_mesh, tensor.to_local()
    start = min(mesh.get_local_rank() * -(-len(tensor) // mesh.size()), len(tensor))
    return local, slice(start, start + len(local))


def fill(tensor: Tensor, source: Sliceable, first_row: int = 0, *other_axes: slice) -> None:
    """Read into this rank's shard of `tensor`, which starts at `first_row` of the source."""
    if tensor.ndim == 0:
        tensor.copy_(source[...])
        return
    local, rows = own_rows(tensor)
    if len(local):
        index = slice(first_row + rows.start, first_row + rows.stop)
        local.copy_(source[(index, *other_axes) if other_axes else index])
