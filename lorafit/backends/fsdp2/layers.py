"""What replaces the model's linear layers and routed experts: this tensor rank's part of each.

Tensor parallelism follows the model's own plan. Layers compute on local tensors; DTensor moves what passes between.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from transformers import PreTrainedModel

from lorafit.adapters.spec import Projection
from lorafit.backends.frozen import Fp8Weight, PlainWeight, frozen_weight
from lorafit.backends.lora import DenseLoraLinear, GroupedLoraLinear
from lorafit.backends.sharding import Side, Split, length
from lorafit.errors import InputError
from lorafit.kernels.experts import Routes, collect, spread
from lorafit.models.sources import Sources
from lorafit.models.weights import Sliceable

META = torch.device("meta")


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


@dataclass(frozen=True)
class Meshes:
    """Each mesh is None where it has one rank."""

    device: torch.device = META
    data: DeviceMesh | None = None
    tensor: DeviceMesh | None = None

    def split(self, along: Side | None) -> Split:
        tensor = self.tensor.get_group() if self.tensor else None
        # If the model's plan leaves a layer whole, each tensor rank gets its whole gradient.
        repeats = tensor.size() if tensor and along is None else 1
        return Split(along, tensor, (self.data.get_group(),) if self.data else (), repeats)

    def check_divides(self, size: int, name: str) -> None:
        if self.tensor and size % self.tensor.size():
            raise InputError(f"parallel.tensor: {self.tensor.size()} does not divide the {size} units of {name}.")


class ShardedLinear(DenseLoraLinear):
    """`name` is the module's name in the model, and `projection.module` its name in the checkpoint."""

    def __init__(
        self, name: str, projection: Projection, old: nn.Linear, style: SplitStyle, meshes: Meshes, quantize: str | None
    ) -> None:
        if style.along:
            meshes.check_divides(old.out_features if style.along == "rows" else old.in_features, name)
        split, dtype = meshes.split(style.along), old.weight.dtype
        rows, columns = split.rows(old.out_features), split.columns(old.in_features)
        make_base = partial(frozen_weight, length(rows), columns, old.in_features, 0, quantize, dtype)
        super().__init__([projection], split, make_base(META))
        self.name, self.style, self.mesh, self.rows, self._make_base = name, style, meshes.tensor, rows, make_base
        for key, buffer in list(self.base.named_buffers()):
            # fully_shard shards parameters, not buffers, and in torch 2.11 only those of a floating type.
            as_float = meshes.data and not buffer.is_floating_point()
            setattr(self.base, key, _frozen(buffer.view(torch.bfloat16) if as_float else buffer))
        self.bias = None if old.bias is None else _frozen(old.bias[rows])

    @property
    def weight(self) -> Tensor:
        """Some families read it for its dtype or device."""
        return self.base.dense()

    def forward(self, x: Tensor) -> Tensor:
        y = self._leave(self.multiply(self._enter(x.reshape(-1, x.shape[-1]))))
        return y.view(*x.shape[:-1], -1)

    def load(self, sources: Sources, device: torch.device) -> None:
        weight = sources[f"{self.name}.weight"]
        if isinstance(self.base, PlainWeight):
            fill(self.base.stored, weight, self.rows.start, self.columns)
        else:
            # A shard of the quantised form need not be whole rows, so quantise this one matrix and keep our shard.
            whole = self._make_base(device)
            whole.load(slice(0, length(self.rows)), weight[self.rows, whole.columns])
            if isinstance(self.base, Fp8Weight) and isinstance(whole, Fp8Weight):
                self.base.kernel = whole.kernel  # chosen for the real device
            for key, values in whole.named_buffers():
                shard = self.base.get_parameter(key)
                fill(shard, values.view(shard.dtype))
        if self.bias is not None:
            fill(self.bias, sources[f"{self.name}.bias"], self.rows.start)

    def _enter(self, x: Tensor) -> Tensor:
        if self.mesh and self.style.along == "rows":
            return copy_to_tp_region(x, self.mesh)
        return scatter_to_tp_region(x, self.mesh) if self.mesh and self.style.whole else x

    def _leave(self, y: Tensor) -> Tensor:
        if self.mesh and self.style.along == "columns":
            y = reduce_from_tp_region(y, self.mesh)
        if self.bias is not None:
            y = y + self.bias
        if self.mesh and self.style.along == "rows" and self.style.whole:
            return gather_from_tp_region(y, self.mesh)
        if self.mesh and (tail := self.style.shared_tail):
            return torch.cat([y[:, :-tail], copy_to_tp_region(y[:, -tail:], self.mesh)], dim=1)
        return y


class ShardedExperts(nn.Module):
    """`stacks` has each expert's gate, up and down. Tensor ranks split every expert's width."""

    def __init__(self, name: str, old: nn.Module, stacks: list[list[Projection]], meshes: Meshes) -> None:
        super().__init__()
        width = stacks[0][0].out_features
        meshes.check_divides(width, name)
        self.stacks, self.mesh, self.units = stacks, meshes.tensor, meshes.split("rows").rows(width)
        self.activate: Callable[[Tensor], Tensor] = getattr(old, "_apply_gate")  # noqa: B009
        dtype = old.get_parameter("down_proj").dtype
        self.gate_up = GroupedLoraLinear([stack[:2] for stack in stacks], meshes.split("rows"), dtype, meshes.device)
        self.down = GroupedLoraLinear([stack[2:] for stack in stacks], meshes.split("columns"), dtype, meshes.device)
        for linear in (self.gate_up, self.down):
            linear.stored = _frozen(linear.stored)
        self.interleaved = stacks[0][0].interleaved
        self.gate_up_bias, self.down_bias = (
            _frozen(linear.stored[..., 0].clone()) if hasattr(old, "down_proj_bias") else None
            for linear in (self.gate_up, self.down)
        )

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """x: [tokens, hidden]; chosen and weights: [tokens, experts per token]."""
        if self.mesh:
            x, weights = copy_to_tp_region(x, self.mesh), copy_to_tp_region(weights, self.mesh)
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(self.stacks), device=x.device), right=True, out_int32=True)
        routes = Routes(order // chosen.shape[1], experts, order.argsort().view(chosen.shape), ends)
        inner = self.gate_up(spread(x, routes), ends)
        if self.gate_up_bias is not None:
            inner = inner + self.gate_up_bias[experts]
        if self.interleaved:  # as the family's activation takes them
            inner = torch.stack(inner.chunk(2, dim=1), dim=2).flatten(1)
        # The units are weighted, since they are narrower than the results and backward keeps what is weighted.
        units = (self.activate(inner) * weights.flatten()[order, None]).to(x.dtype)
        y = collect(self.down(units, ends), routes)
        if self.down_bias is not None and not (self.mesh and self.mesh.get_local_rank()):
            y = y + x.new_zeros(len(x), len(self.stacks)).scatter_add(1, chosen, weights.to(x.dtype)) @ self.down_bias
        return reduce_from_tp_region(y, self.mesh) if self.mesh else y

    def load(self, sources: Sources, _device: torch.device) -> None:
        (gate_up, mine), (down, _) = own_rows(self.gate_up.stored), own_rows(self.down.stored)
        for expert, stack in enumerate(self.stacks[mine]):
            gate, up, out = (sources.expert(each.module, each.out_features, each.in_features) for each in stack)
            gate_up[expert] = torch.cat([gate[self.units], up[self.units]])
            down[expert] = out[:, self.units]
            if self.gate_up_bias is not None and self.down_bias is not None:
                gate, up, out = (sources.expert(each.module, each.out_features) for each in stack)
                own_rows(self.gate_up_bias)[0][expert] = torch.cat([gate[self.units], up[self.units]])
                own_rows(self.down_bias)[0][expert] = out[:]


def own_rows(tensor: Tensor) -> tuple[Tensor, slice]:
    """Return this rank's shard of a tensor, and which rows of the whole it holds."""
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


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
