"""A plan in Megatron's terms: what our submodules are built from, process groups, and the TransformerConfig.

HybridModel takes a transformer layer in halves, attention and MLP, so its layer counts are twice ours.
"""

import dataclasses
import difflib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from lorafit.adapters.spec import AdapterSpec
from lorafit.backends.sharding import ALL, Split
from lorafit.errors import InputError
from lorafit.models.families.spec import Experts, ModelShape, Side, Stack
from lorafit.plan.layout import Layout
from lorafit.plan.plan import Plan

# Megatron recomputes these. Our own layers do the rest: its way with them compiles a C++ extension at run time.
MEGATRON_RECOMPUTES = ("mlp", "moe", "shared_experts")
# These configure TransformerEngine's layers or Megatron's own attention, MLP, norms and optimizer, which are not used.
UNUSED_PREFIXES = (
    *("fp8", "fp4", "attention_", "apply_", "bias_", "activation_func", "cuda_graph", "cpu_offloading"),
    *("tp_comm_", "gradient_accumulation", "rotary_", "softmax_", "layernorm_", "window_", "init_"),
)


class WeightSlot(NamedTuple):
    """`fill` takes the part `global_index` of the checkpoint's tensor of this name and shape."""

    name: str
    shape: tuple[int, ...]
    global_index: tuple[slice, ...]
    fill: Callable[[Tensor], object]

    @classmethod
    def whole(cls, name: str, target: Tensor) -> "WeightSlot":
        return cls(name, tuple(target.shape), (ALL,), target.copy_)


@dataclass(frozen=True)
class BuildContext:
    plan: Plan
    shape: ModelShape
    spec: AdapterSpec
    groups: ProcessGroupCollection
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.plan.dtype)

    @property
    def layers(self) -> range:
        return stage_range(self.shape, self.plan.layout, self.groups.pp.rank())

    def layer_of(self, name: str) -> int:
        """Find which of the model's layers Megatron means by a name such as `decoder.layers.5.mlp`."""
        return self.layers[int(name.split(".")[2]) // 2]

    def stack(self, layer: int, name: str) -> Stack:
        return self.shape.specs[layer].stacks(self.shape.hidden)[name]

    def recomputes(self, module: str) -> bool:
        return module in (self.plan.recompute.modules or ())

    def split(self, along: Side | None, is_expert: bool = False) -> Split:
        if is_expert:
            return Split(along, self.groups.expt_tp, (self.groups.expt_dp,))
        return Split(along, self.groups.tp, (self.groups.dp_cp,))

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


@lru_cache(maxsize=1)  # Megatron keeps one layout's groups in globals, so a process has one layout at a time
def process_groups(layout: Layout) -> ProcessGroupCollection:
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=layout.expert_tensor,
        create_gloo_process_groups=False,
    )
    # Megatron's own dropouts are all off, so it gets the tracker that keeps no generators; ours is seeded by the step.
    initialize_rng_tracker(inference_rng_tracker=True)
    return ProcessGroupCollection.use_mpu_process_groups()


def stage_range(shape: ModelShape, layout: Layout, stage: int) -> range:
    counts = layout.stage_layers(shape.layers)
    return range(sum(counts[:stage]), sum(counts[: stage + 1]))


def layer_pattern(shape: ModelShape, layout: Layout) -> str:
    stages = (stage_range(shape, layout, stage) for stage in range(layout.pipeline))
    return "|".join(
        "".join("*E" if isinstance(shape.specs[layer].feed_forward, Experts) else "*-" for layer in layers)
        for layers in stages
    )


def transformer_config(plan: Plan, shape: ModelShape) -> TransformerConfig:
    dtype, layout = getattr(torch, plan.dtype), plan.layout
    attention = shape.attention
    ours = {
        "num_layers": 2 * shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": math.lcm(attention.heads, layout.tensor),
        "num_query_groups": math.lcm(attention.kv_heads, layout.tensor),
        "kv_channels": attention.head_dim,
        "ffn_hidden_size": shape.mlp_width,
        "normalization": "RMSNorm",
        "layernorm_epsilon": shape.norm_eps,
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "add_qkv_bias": False,
        "qk_layernorm": False,
        "hidden_dropout": 0.0,
        "is_hybrid_model": True,
        "transformer_impl": "local",
        "cuda_graph_modules": [],  # its default warns that it is deprecated
        "perform_initialization": False,
        "use_cpu_initialization": False,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": False,
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
        "virtual_pipeline_model_parallel_size": None,
        "context_parallel_size": layout.context,
        "expert_model_parallel_size": layout.expert,
        "expert_tensor_parallel_size": layout.expert_tensor,
        "sequence_parallel": layout.sequence,
        "variable_seq_lengths": layout.pipeline > 1,
        "calculate_per_token_loss": True,  # the schedule then leaves the loss as our loss function scaled it
        **_recompute(plan),
        **_routing(shape.experts, layout),
    }
    overrides = plan.settings.megatron.overrides
    if problems := [problem for key in overrides if (problem := _override_problem(key, ours))]:
        raise InputError(*problems)
    config = TransformerConfig(**ours)
    try:
        return TransformerConfig(**ours, **overrides) if overrides else config
    except (AssertionError, ValueError, TypeError) as error:
        raise InputError(f"megatron.overrides: Megatron refuses {overrides}: {error}") from error


def _recompute(plan: Plan) -> dict[str, Any]:
    recompute = plan.recompute
    modules = [module for module in recompute.modules or () if module in MEGATRON_RECOMPUTES]
    return {
        "recompute_granularity": "full" if recompute.granularity == "full" else "selective" if modules else None,
        "recompute_method": recompute.method,
        "recompute_num_layers": recompute.num_layers and 2 * recompute.num_layers,
        "recompute_modules": modules,
    }


def _routing(experts: Experts | None, layout: Layout) -> dict[str, Any]:
    # All-gather dispatch sorts the tokens once, not three times, but needs packs of one size on all ranks and stages.
    is_local = layout.expert == layout.expert_tensor == layout.pipeline == 1
    fields: dict[str, Any] = {
        "num_moe_experts": experts and experts.count,
        "moe_token_dispatcher_type": "allgather" if is_local else "alltoall",
    }
    if experts is None:
        return fields
    is_grouped = experts.groups > 1
    return fields | {
        "moe_ffn_hidden_size": experts.width,
        "moe_shared_expert_intermediate_size": experts.shared_width or None,
        "moe_router_topk": experts.per_token,
        "moe_router_pre_softmax": not experts.normalize,
        "moe_router_score_function": "sigmoid" if experts.sigmoid else "softmax",
        "moe_router_enable_expert_bias": experts.sigmoid,
        "moe_router_num_groups": experts.groups if is_grouped else None,
        "moe_router_group_topk": experts.groups_per_token if is_grouped else None,
        "moe_router_topk_scaling_factor": experts.scale if experts.scale != 1 else None,
        "moe_router_load_balancing_type": "none",
        "moe_aux_loss_coeff": 0.0,
    }


def _override_problem(key: str, ours: dict[str, Any]) -> str | None:
    known = [field.name for field in dataclasses.fields(TransformerConfig)]
    if key not in known:
        hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(key, known, n=1))
        return f"megatron.overrides.{key}: the installed Megatron's TransformerConfig has no such field.{hint}"
    if key in ours:
        return f"megatron.overrides.{key}: lorafit sets this itself, from the model and the recipe. Remove it."
    if key.startswith(UNUSED_PREFIXES):
        return f"megatron.overrides.{key}: this configures a layer that lorafit replaces with its own. Remove it."
    return None
