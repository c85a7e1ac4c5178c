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

from lorafit.backends.lora import row_numbers
from lorafit.backends.megatron.config import BuildContext, WeightSlot
from lorafit.backends.megatron.layers import Branch, GatedMlp, StreamNorm, recompute_saved_if
from lorafit.backends.megatron.linear import ExpertLinear
from lorafit.kernels.compile import compiled
from lorafit.kernels.experts import collect, sort_by_expert, spread
from lorafit.kernels.pointwise import clamped_swiglu, swiglu


class FrozenRouter(TopKRouter):
    def __init__(self, build: BuildContext, module: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.module = module
        # As in transformers, sigmoid routers score in fp32.
        dtype = torch.float32 if self.score_function == "sigmoid" else build.dtype
        self.weight: Tensor = nn.Parameter(torch.empty_like(self.weight, dtype=dtype, device=build.device), False)
        has_bias = build.shape.experts and build.shape.experts.bias
        self.logit_bias = nn.Buffer(torch.empty_like(self.weight[:, 0])) if has_bias else None

    def gating(self, hidden: Tensor) -> Tensor:
        """Megatron's gating keeps its input and makes a gradient for the weight, frozen or not."""
        return F.linear(hidden.to(self.weight.dtype), self.weight, self.logit_bias)

    def _apply_expert_bias(self, *_: Any, **__: Any) -> None:
        """The bias is frozen, so the counts from which Megatron would update it are not kept."""

    def slots(self) -> Iterator[WeightSlot]:
        yield WeightSlot.whole(f"{self.module}.weight", self.weight)
        if self.logit_bias is not None:
            yield WeightSlot.whole(f"{self.module}.bias", self.logit_bias)
        if self.expert_bias is not None:
            yield WeightSlot.whole(f"{self.module}.e_score_correction_bias", self.expert_bias)


class RoutedExperts(nn.Module):
    tokens: Tensor | None = None  # under dropout, the number of each row's token: Megatron has no argument for it

    def __init__(self, build: BuildContext, layer: int, *_: Any, **__: Any) -> None:
        super().__init__()
        assert build.shape.experts is not None
        self.clamp = build.shape.experts.clamp
        self.linear_fc1 = ExpertLinear(build, layer, "expert_gate_up")
        self.linear_fc2 = ExpertLinear(build, layer, "expert_down")
        self.recompute = build.recomputes("moe_act")
        self._expand, self._activate, self._reduce = (
            compiled(function, build.plan.compile)
            for function in (self.linear_fc1.forward, self._units, self.linear_fc2.forward)
        )

    def forward(self, x: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        ends = counts.cumsum(0, dtype=torch.int32).to(x.device, non_blocking=True)
        activate = partial(self._activate, self._expand(x, ends, self.tokens), probs)
        active = activate()
        with recompute_saved_if(self.recompute, active, activate):
            return self._reduce(active, ends, self.tokens, probs), None

    @property
    def drops(self) -> bool:
        return any(linear.lora is not None and linear.lora.drops for linear in (self.linear_fc1, self.linear_fc2))

    def whole(self, x: Tensor, ends: Tensor, tokens: Tensor | None, probs: Tensor) -> Tensor:
        return self.linear_fc2(self._units(self.linear_fc1(x, ends, tokens), probs), ends, tokens, probs)

    def _units(self, gate_up: Tensor, probs: Tensor) -> Tensor:
        units = clamped_swiglu(gate_up, *self.clamp) if self.clamp else swiglu(gate_up)
        return (units * probs[:, None]).to(gate_up.dtype)


class ScaledMlp(GatedMlp):
    """A sigmoid of the input scales the output, and so each tensor rank's share of it."""

    def __init__(self, build: BuildContext, layer: int, gate: str) -> None:
        super().__init__(build, layer)
        self.name, self.gate = f"{gate}.weight", nn.Buffer(build.empty(1, build.shape.hidden))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * F.linear(x, self.gate).sigmoid()

    def slots(self) -> Iterator[WeightSlot]:
        yield WeightSlot.whole(self.name, self.gate)


class SharedExperts(Branch):
    def __init__(self, build: BuildContext, layer: int, scaled_by: str | None, **_: Any) -> None:
        super().__init__(build, None, ScaledMlp(build, layer, scaled_by) if scaled_by else GatedMlp(build, layer))

    def forward(self, hidden: Tensor) -> Tensor:
        return self.run(hidden)


class Mixture(MoELayer):
    def __init__(self, build: BuildContext, config: TransformerConfig, name: str, **kwargs: Any) -> None:
        assert build.shape.experts is not None
        layer, spec = build.layer_of(name), build.shape.experts
        block = f"{build.shape.layer_name(layer)}.{spec.module}"
        gate = f"{block}.{spec.shared_name}_gate" if spec.shared_gate else None
        submodules = MoESubmodules(
            router=partial(FrozenRouter, build, f"{block}.{spec.router}"),
            experts=partial(RoutedExperts, build, layer),
            shared_experts=partial(SharedExperts, build, layer, gate),
        )
        super().__init__(config, submodules, name=name, **kwargs)
        self.build = build
        self.norm = StreamNorm(build, f"{build.shape.layer_name(layer)}.post_attention_layernorm")
        self.recompute_norm = build.recomputes("layernorm")
        keeps_all = config.moe_token_dispatcher_type == "allgather" and config.moe_expert_capacity_factor is None
        self.routes_locally = keeps_all and not self.experts.recompute
        self._through_experts = compiled(self._route, build.plan.compile)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        x = self.norm(hidden)
        with recompute_saved_if(self.recompute_norm, x, partial(self.norm, hidden)):
            return hidden + super().forward(x)[0], None

    def preprocess(self, x: Tensor, probs: Tensor, chosen: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.routes_locally:
            self.experts.tokens = self._dispatched_tokens(probs, chosen) if self.experts.drops else None
        return super().preprocess(x, probs, chosen, *args, **kwargs)

    def routed_experts_compute(self, x: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        if not self.routes_locally:
            return super().routed_experts_compute(x, probs)
        tokens = self._token_numbers(len(x)) if self.experts.drops else None
        return self._through_experts(x, probs, self.token_dispatcher.routing_map, tokens), None

    def _route(self, x: Tensor, probs: Tensor, chosen: Tensor, tokens: Tensor | None) -> Tensor:
        """The number of rows is known here, so unlike Megatron's sort this one does not wait for the device."""
        routes = sort_by_expert(chosen, self.config.moe_router_topk)
        weights, tokens = probs[routes.tokens, routes.experts], None if tokens is None else tokens[routes.tokens]
        return collect(self.experts.whole(spread(x, routes), routes.ends, tokens, weights), routes)

    def _token_numbers(self, count: int) -> Tensor:
        """Number this rank's tokens for dropout, apart from other ranks' tokens that may reach the same expert."""
        tensor = self.build.groups.tp
        own = row_numbers(count * tensor.size(), self.build.device).view(tensor.size(), count)[tensor.rank()]
        return own * self.build.plan.layout.ranks + torch.distributed.get_rank()

    @torch.no_grad()
    def _dispatched_tokens(self, probs: Tensor, chosen: Tensor) -> Tensor:
        """The tokens' numbers are sent as the tokens will be, so that each lands in its token's row."""
        dispatcher, numbers = self.token_dispatcher, self._token_numbers(len(probs))
        sent = dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(numbers[:, None, None], chosen, probs))
        return dispatcher.dispatch_postprocess(*sent)[0][:, 0]
