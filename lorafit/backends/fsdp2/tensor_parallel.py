"""Tensor parallelism by the model's own plan. Layers compute on local tensors; DTensor moves what passes between."""

import re
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from transformers import PreTrainedModel

from lorafit.errors import InputError


@dataclass(frozen=True)
class SplitStyle:
    along: Literal["rows", "columns"] | None = None  # of the weight, which transformers' names see transposed
    whole: bool = False  # the model wants the split side whole: the output is gathered, or the input cut
    shared_tail: int = 0  # this many last outputs feed every rank's heads


STYLES = {
    "colwise": SplitStyle("rows"),
    "colwise_gather_output": SplitStyle("rows", whole=True),
    "rowwise": SplitStyle("columns"),
    "rowwise_split_input": SplitStyle("columns", whole=True),
    "replicated_with_grad_allreduce": SplitStyle(),  # for norms, whose frozen weights have no gradient to sum
}


def planned_styles(model: PreTrainedModel, layers: dict[str, nn.Module]) -> dict[str, SplitStyle]:
    """Find how the model's plan splits each module of its layers. Routed experts follow a rule of our own."""
    plan, styles = model.tp_plan or {}, {}
    for prefix, layer in layers.items():
        for name, part in (*layer.named_modules(prefix=prefix), *layer.named_parameters(prefix=prefix)):
            stated = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
            if stated is None or "experts" in name.split("."):
                continue
            if stated == "mla_kv_a_proj":
                styles[name] = SplitStyle(shared_tail=model.config.get_text_config().qk_rope_head_dim)
            elif stated in STYLES and (isinstance(part, nn.Linear) or STYLES[stated].along is None):
                styles[name] = STYLES[stated]
            else:
                raise InputError(f"parallel.tensor: fsdp2 cannot split {name} as {stated}. Set it to 1.")
    if not styles:
        raise InputError(f"parallel.tensor: transformers has no plan to split {model.config.model_type}. Set it to 1.")
    return styles


def copy_to_tp_region(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Each rank goes on to use `x` for its own share, so backward sums their gradients."""
    return DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def reduce_from_tp_region(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(x, mesh, [Partial()]).full_tensor()


def gather_from_tp_region(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(x, mesh, [Shard(1)]).full_tensor()


def scatter_to_tp_region(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(1)]).to_local()
