"""The collectives of tensor and context parallelism. Unlike Megatron's, our all-to-all splits no compiled graph."""

from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import mappings
from torch import Tensor

from lorafit.backends.megatron.config import BuildContext
from lorafit.kernels.compile import operator

_GROUPS: WeakValueDictionary[str, dist.ProcessGroup] = WeakValueDictionary()  # a group ends with its model


def enter_tensor_region(x: Tensor, build: BuildContext) -> Tensor:
    """Give every tensor rank all the tokens. Backward sums the ranks' gradients."""
    if build.plan.layout.sequence:
        return mappings.gather_from_sequence_parallel_region(x, group=build.groups.tp)
    return x if build.plan.layout.tensor == 1 else mappings.copy_to_tensor_model_parallel_region(x, build.groups.tp)


def leave_tensor_region(y: Tensor, build: BuildContext) -> Tensor:
    if build.plan.layout.sequence:
        return mappings.reduce_scatter_to_sequence_parallel_region(y, group=build.groups.tp)
    return y if build.plan.layout.tensor == 1 else mappings.reduce_from_tensor_model_parallel_region(y, build.groups.tp)


def name_of(group: dist.ProcessGroup) -> str:
    """Register a group for `all_to_all` and return its name, as an operator cannot take a group."""
    _GROUPS[group.group_name] = group
    return group.group_name


@operator("all_to_all")
def all_to_all(x: Tensor, group: str) -> Tensor:
    """`x[i]` goes to rank i, and entry i of the result comes from it."""
    received = x.new_empty(x.shape)
    dist.all_to_all_single(received, x.contiguous(), group=_GROUPS[group])
    return received


def _save(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group = inputs[1]


torch.library.register_fake(all_to_all, lambda x, _group: x.new_empty(x.shape))
torch.library.register_autograd(all_to_all, lambda ctx, grad: (all_to_all(grad, ctx.group), None), setup_context=_save)


def by_heads(x: Tensor, group: str, ranks: int) -> Tensor:
    """Trade this rank's tokens of all the heads, [tokens, heads, size], for all the tokens of a few heads."""
    return all_to_all(x.unflatten(1, (ranks, -1)).transpose(0, 1), group).flatten(0, 1)


def by_tokens(x: Tensor, group: str, ranks: int) -> Tensor:
    """Undo `by_heads`."""
    return all_to_all(x.unflatten(0, (ranks, -1)), group).transpose(0, 1).flatten(1, 2)
