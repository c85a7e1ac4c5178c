"""A mixture of experts: Megatron's router and token dispatch around our grouped products."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from lorafit.backends.compile import compiled
from lorafit.backends.megatron.layers import Branch, GatedMlp, StreamNorm, remade_if
from lorafit.backends.megatron.linear import ExpertLinear
from lorafit.backends.megatron.parts import Parts, Slot
from lorafit.backends.sharding import share
from lorafit.kernels.experts import collect, sort_by_expert, spread
from lorafit.kernels.pointwise import swiglu


class FrozenRouter(TopKRouter):
    def __init__(self, parts: Parts, module: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.module = module
        # As in transformers, sigmoid routers score in fp32.
        dtype = torch.float32 if self.score_function == "sigmoid" else parts.dtype
        self.weight: Tensor = nn.Parameter(torch.empty_like(self.weight, dtype=dtype, device=parts.device), False)

    def gating(self, hidden: Tensor) -> Tensor:
        """Megatron's own keeps its input and makes a gradient for the weight, frozen or not."""
        return F.linear(hidden.to(self.weight.dtype), self.weight)

    def _apply_expert_bias(self, *_: Any, **__: Any) -> None:
        """The bias is frozen, so the counts from which Megatron would update it are not kept."""

    def slots(self) -> Iterator[Slot]:
        yield Slot.whole(f"{self.module}.weight", self.weight)
        if self.expert_bias is not None:
            yield Slot.whole(f"{self.module}.e_score_correction_bias", self.expert_bias)


def _activate(gate_up: Tensor, probs: Tensor) -> Tensor:
    return (swiglu(gate_up) * probs[:, None]).to(gate_up.dtype)


class Experts(nn.Module):
    def __init__(self, parts: Parts, module: str, *_: Any, **__: Any) -> None:
        super().__init__()
        assert parts.shape.experts is not None
        gate, up, down = parts.shape.experts.names
        mine = range(parts.shape.experts.count)[share(parts.shape.experts.count, parts.groups.ep)]
        experts = [f"{module}.{expert}" for expert in mine]
        self.linear_fc1 = ExpertLinear(parts, experts, [gate, up], "rows")
        self.linear_fc2 = ExpertLinear(parts, experts, [down], "columns")
        self.recompute = parts.recomputes("moe_act")
        self._expand, self._activate, self._reduce = (
            compiled(function, parts.plan.compile)
            for function in (self.linear_fc1.forward, _activate, self.linear_fc2.forward)
        )

    def forward(self, x: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        ends = counts.cumsum(0, dtype=torch.int32).to(x.device, non_blocking=True)
        activate = partial(self._activate, self._expand(x, ends), probs)
        active = activate()
        with remade_if(self.recompute, active, activate):
            return self._reduce(active, ends), None

    def whole(self, x: Tensor, ends: Tensor, probs: Tensor) -> Tensor:
        return self.linear_fc2(_activate(self.linear_fc1(x, ends), probs), ends)


class SharedExperts(Branch):
    def __init__(self, parts: Parts, module: str, **_: Any) -> None:
        super().__init__(parts, None, GatedMlp(parts, module))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.run(hidden)


class Mixture(MoELayer):
    def __init__(self, parts: Parts, config: TransformerConfig, name: str, **kwargs: Any) -> None:
        assert parts.shape.experts is not None
        layer = f"model.layers.{parts.layer_of(name)}"
        block = f"{layer}.{parts.shape.experts.block}"
        submodules = MoESubmodules(
            router=partial(FrozenRouter, parts, f"{block}.gate"),
            experts=partial(Experts, parts, f"{block}.experts"),
            shared_experts=partial(SharedExperts, parts, f"{block}.{parts.shape.experts.shared_name}"),
        )
        super().__init__(config, submodules, name=name, **kwargs)
        self.norm = StreamNorm(parts, f"{layer}.post_attention_layernorm")
        self.recompute_norm = parts.recomputes("layernorm")
        keeps_all = config.moe_token_dispatcher_type == "allgather" and config.moe_expert_capacity_factor is None
        self.routes_locally = keeps_all and not self.experts.recompute
        self._through_experts = compiled(self._route, parts.plan.compile)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        x = self.norm(hidden)
        with remade_if(self.recompute_norm, x, partial(self.norm, hidden)):
            return hidden + super().forward(x)[0], None

    def routed_experts_compute(self, x: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        if not self.routes_locally:
            return super().routed_experts_compute(x, probs)
        return self._through_experts(x, probs, self.token_dispatcher.routing_map), None

    def _route(self, x: Tensor, probs: Tensor, chosen: Tensor) -> Tensor:
        """The rows' number is known here, so unlike Megatron's sort this one does not wait for the device."""
        routes = sort_by_expert(chosen, self.config.moe_router_topk)
        weights = probs[routes.tokens, routes.experts]
        return collect(self.experts.whole(spread(x, routes), routes.ends, weights), routes)
