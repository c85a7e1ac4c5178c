"""The norm, the dense MLP, and the frame that attention and MLPs share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lorafit.backends.activations import recompute_saved
from lorafit.backends.megatron.collectives import enter_tensor_region, leave_tensor_region
from lorafit.backends.megatron.config import BuildContext, WeightSlot
from lorafit.backends.megatron.linear import ParallelLinear
from lorafit.kernels.compile import compiled
from lorafit.kernels.lora import gated_mlp
from lorafit.kernels.pointwise import rms_norm, swiglu

LATENT_NORM_EPS = 1e-6  # transformers gives the norms inside latent attention this, whatever the config says


def recompute_saved_if(wanted: bool, tensor: Tensor, make: Callable[[], Tensor]) -> AbstractContextManager[None]:
    return recompute_saved(tensor, make) if wanted and torch.is_grad_enabled() else nullcontext()


class Norm(nn.Module):
    def __init__(
        self, build: BuildContext, module: str, size: int, eps: float | None = None, offset: float | None = None
    ) -> None:
        super().__init__()
        self.name, self.eps = f"{module}.weight", eps or build.shape.norm_eps
        self.offset = build.shape.norm_offset if offset is None else offset
        # Beside an offset of one, bf16 would keep little of a small weight.
        self.weight = nn.Buffer(build.empty(size).float() if self.offset else build.empty(size))

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps).to(x.dtype)

    def slots(self) -> Iterator[WeightSlot]:
        slot = WeightSlot.whole(self.name, self.weight)
        yield slot._replace(fill=lambda values: self.weight.copy_(values).add_(self.offset))


class StreamNorm(Norm):
    """A norm of the residual stream, [tokens, 1, hidden], which is compiled by itself."""

    def __init__(self, build: BuildContext, module: str, **_: Any) -> None:
        super().__init__(build, module, build.shape.hidden)
        self._run = compiled(super().forward, build.plan.compile)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)


class Branch(nn.Module):
    """A norm, Megatron's tensor-parallel collectives, and between those a body that is compiled as one graph."""

    def __init__(self, build: BuildContext, norm: str | None, body: nn.Module) -> None:
        super().__init__()
        self.build, self.body = build, body
        self.norm = StreamNorm(build, norm) if norm else nn.Identity()
        self.is_in_parts = getattr(body, "compiles_itself", False)
        self._run = compiled(body.forward, build.plan.compile and not self.is_in_parts)

    def run(self, hidden: Tensor, *inputs: Tensor) -> Tensor:
        def body_input() -> Tensor:
            return enter_tensor_region(self.norm(hidden), self.build)

        x = body_input()
        with recompute_saved_if(self.build.recomputes("layernorm") and x is not hidden, x, body_input):
            y = self._run(x.squeeze(1), *inputs)
        return leave_tensor_region(y, self.build).unsqueeze(1)


class StreamBranch(Branch):
    """Megatron's layer calls this as its attention or its MLP. It adds its result to the residual stream itself."""

    norm: StreamNorm

    def __init__(self, build: BuildContext, norm: str, body: nn.Module) -> None:
        super().__init__(build, norm, body)
        # Where no collective or hook comes between them, the norm and the addition join the body's graph.
        is_one_graph = build.plan.layout.tensor == 1 and not (build.recomputes("layernorm") or self.is_in_parts)
        self.add = compiled(self._add_whole, build.plan.compile) if is_one_graph else self._add_in_parts

    def _add_whole(self, hidden: Tensor, *inputs: Tensor) -> Tensor:
        x = rms_norm(hidden, self.norm.weight, self.norm.eps).to(hidden.dtype)
        return hidden + self.body(x.squeeze(1), *inputs).unsqueeze(1)

    def _add_in_parts(self, hidden: Tensor, *inputs: Tensor) -> Tensor:
        return hidden + self.run(hidden, *inputs)


class GatedMlp(nn.Module):
    def __init__(self, build: BuildContext, layer: int) -> None:
        super().__init__()
        self.linear_fc1, self.linear_fc2 = ParallelLinear(build, layer, "gate_up"), ParallelLinear(build, layer, "down")

    def forward(self, x: Tensor) -> Tensor:
        gate_up, out = self.linear_fc1.for_fusing(), self.linear_fc2.for_fusing()
        if gate_up is not None and out is not None:
            return gated_mlp(x, gate_up, out)
        return self.linear_fc2(swiglu(self.linear_fc1(x)))


class MlpBranch(StreamBranch):
    def __init__(self, build: BuildContext, name: str, **_: Any) -> None:
        layer = build.layer_of(name)
        super().__init__(build, f"{build.shape.layer_name(layer)}.post_attention_layernorm", GatedMlp(build, layer))

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        return self.add(hidden), None


def already_added(_training: bool, _fused: bool) -> Callable[..., Tensor]:
    """This replaces Megatron's bias, dropout and add, since our branches add to the residual stream themselves."""
    return lambda output, _residual, _dropout: output[0]
