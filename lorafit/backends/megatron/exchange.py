"""An all-to-all that can sit inside a compiled graph. Megatron's would split the graph in three."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_GROUPS: dict[str, dist.ProcessGroup] = {}


def name_of(group: dist.ProcessGroup) -> str:
    """For `all_to_all`, as an operator cannot take a group."""
    _GROUPS[group.group_name] = group
    return group.group_name


@torch.library.custom_op("lorafit::all_to_all", mutates_args=())
def all_to_all(x: Tensor, group: str) -> Tensor:
    """`x[i]` goes to rank i, and entry i of the result comes from it."""
    received = x.new_empty(x.shape)
    dist.all_to_all_single(received, x.contiguous(), group=_GROUPS[group])
    return received


@all_to_all.register_fake
def _(x: Tensor, _group: str) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group = inputs[1]


all_to_all.register_autograd(lambda ctx, grad: (all_to_all(grad, ctx.group), None), setup_context=_save)


def by_heads(x: Tensor, group: str, ranks: int) -> Tensor:
    """From this rank's tokens of all the heads, [tokens, heads, size], to all the tokens of its share of the heads."""
    return all_to_all(x.unflatten(1, (ranks, -1)).transpose(0, 1), group).flatten(0, 1)


def by_tokens(x: Tensor, group: str, ranks: int) -> Tensor:
    """The inverse of `by_heads`."""
    return all_to_all(x.unflatten(0, (ranks, -1)), group).transpose(0, 1).flatten(1, 2)
