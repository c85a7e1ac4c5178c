"""Checking the `rollout` section, and deciding its sampler. This needs no vLLM, and contacts no server."""

import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorafit.adapters.peft_config import (
    CONFIG_FILE,
    EACH_EXPERT,
    ExportLayout,
    has_two_as,
    serving_rank,
    why_only_merged,
)
from lorafit.adapters.spec import AdapterSpec
from lorafit.config.engine import EngineSettings, RolloutConfig
from lorafit.errors import InputError
from lorafit.models.families.spec import Attention, Experts, Mlp, ModelShape
from lorafit.models.files import context_length, read_config, read_json
from lorafit.plan.plan import Plan, SamplerBackend

VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that vLLM's max_lora_rank accepts
VLLM_TEMPERATURES = (0.01, 2.0)  # vLLM raises a lower one, as the trainer would not, and refuses a higher one
STOPS_VARIABLE, VLLM_STOPS = "VLLM_MAX_STOP_STRINGS", 4
FP8_BLOCK = 128  # vLLM's tensor ranks cannot cut a block of a block-FP8 checkpoint
VLLM_KEYS = ("server_url", "sync_dir", "gpus", "tensor", "executable", "vllm_args")
STARTING_KEYS = ("gpus", "tensor", "executable", "vllm_args")
# Options of `vllm serve` that a run depends on, and the keys that decide them.
RESERVED_ARGS = {
    "model": "model.path",
    "revision": "model.revision",
    "tensor_parallel_size": "rollout.tensor",
    "pipeline_parallel_size": "rollout.tensor",
    "data_parallel_size": "rollout.gpus",
    "enable_lora": "rollout.merge_lora",
    "weight_transfer_config": "rollout.merge_lora",
    "worker_extension_cls": "rollout.merge_lora",
    "enable_sleep_mode": "rollout.colocate",
    "logprobs_mode": "rollout.temperature",
    "uds": "rollout.gpus",
}


@dataclass(frozen=True)
class ServedAdapter:
    """What vLLM must make room for, with `rollout.merge_lora: false`."""

    rank: int  # the highest rank that adapter_config.json mentions
    expert_rank: int
    dora: bool
    slots: int = 1  # how many adapters can share a batch
    has_tables: bool = False  # whether it changes the embedding or the head

    @property
    def slot_rank(self) -> int:
        """The `max_lora_rank` that vLLM is started with."""
        return next((rank for rank in VLLM_RANKS if rank >= self.rank), self.rank)

    def slot_values(self, shape: ModelShape) -> int:
        """vLLM gives every projection a slot, adapted or not."""
        experts = shape.experts.count if shape.experts else 0
        tables = self.has_tables * 2 * (shape.vocab + shape.hidden) * self.slot_rank
        return self.slots * tables + self.slots * sum(
            (stack.inputs + outputs) * (experts * self.expert_rank if stack.is_expert else self.slot_rank)
            for spec in shape.specs
            for stack in spec.stacks(shape.hidden).values()
            for outputs in stack.outputs.values()
        )


def served_adapter(settings: EngineSettings, spec: AdapterSpec | None) -> ServedAdapter:
    """`spec` is None for a family whose projections are known only once it is loaded."""
    lora = settings.lora
    slots = settings.rollout.vllm_args.get("max_loras") or settings.usage.adapters_at_once
    expert_rank: int | None
    if spec:
        # Stacked, a gate and an up with an A each are one adapter of twice the rank.
        is_doubled = ExportLayout.native(spec).experts == "stacked" and has_two_as(spec)
        expert_rank = (spec.expert_rank or 1) * (1 + is_doubled)
        return ServedAdapter(serving_rank(spec), expert_rank, spec.dora, slots, bool(spec.tables))
    rank, expert_rank, dora = lora.rank, lora.expert_rank, lora.dora
    if lora.from_adapter:
        file = Path(lora.from_adapter, CONFIG_FILE)
        saved = read_json(file)
        rank, dora = saved.get("r", 0), bool(saved.get("use_dora"))
        expert_rank = (saved.get("rank_pattern") or {}).get(EACH_EXPERT)
        if not (isinstance(rank, int) and rank > 0):
            raise InputError(f"lora.from_adapter: {file} gives no rank in r.")
    if expert_rank in (None, rank):
        return ServedAdapter(rank, rank, dora, slots)
    return ServedAdapter(max(rank, 2 * expert_rank), expert_rank, dora, slots)  # PEFT stacks an expert's gate and up


def vllm_executable(rollout: RolloutConfig) -> str | None:
    if rollout.executable:
        return shutil.which(rollout.executable)
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


def sampler_backend(plan: Plan) -> SamplerBackend:
    """`auto` takes vLLM where it is installed, and takes another machine to have it."""
    rollout = plan.settings.rollout
    if not plan.settings.samples:
        return "transformers"  # an Engine may still be asked to sample, but its plan leaves vLLM no room
    if rollout.engine != "auto":
        return rollout.engine
    if plan.is_elsewhere or _vllm_keys(rollout):
        return "vllm"
    has_experts_on_cpu = plan.gpu is None and plan.sizes and plan.sizes.experts  # vLLM cannot update those
    return "vllm" if vllm_executable(rollout) and not has_experts_on_cpu else "transformers"


def merges_lora(plan: Plan, config_json: dict[str, Any]) -> bool:
    """`auto` merges, which samples fastest, unless vLLM cannot take merged weights or is someone else's."""
    rollout = plan.settings.rollout
    if rollout.merge_lora != "auto":
        return rollout.merge_lora
    if plan.sampler == "vllm" and config_json.get("quantization_config"):
        return False
    return not rollout.servers or plan.quantizes_base or any(_adapter_problems(plan, config_json))


def can_send_unmerged(plan: Plan, config_json: dict[str, Any]) -> bool:
    """Whether the sampler is known to take this adapter apart from the base. vLLM does so only for some families."""
    if plan.sampler == "transformers":
        return True
    is_dense = plan.shape is not None and not plan.shape.experts
    return is_dense and not plan.settings.rollout.servers and not any(_adapter_problems(plan, config_json))


def describe_sampler(plan: Plan) -> str:
    """Which sampler the plan is for, and what that assumes."""
    rollout = plan.settings.rollout
    if plan.sampler == "transformers":
        is_missing = rollout.engine == "auto" and not vllm_executable(rollout)
        return "transformers" + (", as vLLM is not installed here" if is_missing else "")
    if rollout.servers:
        return "vLLM at rollout.server_url, assumed to be running"
    parts = ["vLLM"]
    if plan.gpu:
        engines, tensor = plan.engines, plan.rollout_tensor
        parts.append(f"{engines} engine{'s' * (engines > 1)} of {tensor} GPU{'s' * (tensor > 1)}")
    if plan.gpu and rollout.own_gpus:
        parts.append(f"beside the trainer's, so the job needs {plan.layout.ranks + rollout.own_gpus} GPUs")
    parts.append("sent merged weights" if plan.merge_lora else "sent the adapter")
    if not vllm_executable(rollout):
        parts.append("assumed to be installed where the run starts: here it is not")
    return ", ".join(parts)


def vllm_tensor_sizes(shape: ModelShape) -> list[int]:
    """The sizes by which vLLM can split this model. It repeats key heads that are fewer than its ranks."""

    def divides(size: int) -> bool:
        split = [count for each in shape.kinds for count in each.split_sizes().values()]
        split += [shape.experts.width] if shape.experts else []
        kv_heads = [each.kv_heads for each in shape.kinds if isinstance(each, Attention)]
        cuts_a_block = shape.block_fp8 and size > 1 and any(width % (size * FP8_BLOCK) for width in _mlp_widths(shape))
        shares_keys = all(heads % size == 0 or size % heads == 0 for heads in kv_heads)
        return all(count % size == 0 for count in split) and shares_keys and not cuts_a_block

    return [size for size in range(1, shape.attention.heads + 1) if divides(size)]


def rollout_problems(plan: Plan, config_json: dict[str, Any], gpus: int | None) -> Iterator[str]:
    """`gpus` counts all of this node's, and is None if the job is for other machines."""
    yield from _training_problems(plan.settings)
    yield from _placement_problems(plan.settings.rollout)
    yield from _gpu_problems(plan.settings.rollout, plan.node_ranks, gpus)
    if plan.sampler == "transformers":
        yield from _transformers_problems(plan)
        return
    yield from _vllm_problems(plan, config_json)
    yield from _request_problems(plan.settings.rollout)
    yield from _base_problems(plan, bool(config_json.get("quantization_config")))
    if not plan.merge_lora:
        yield from _adapter_problems(plan, config_json)
    elif plan.settings.rollout.servers and reshapes_tables(plan):
        yield (
            "rollout.server_url: merged, this adapter unties or grows the model's embedding and head, which a running "
            "server cannot follow. Remove it, so that lorafit starts vLLM."
        )


def reshapes_tables(plan: Plan) -> bool:
    """Whether a sampler that is sent merged weights needs another embedding or head than the checkpoint describes."""
    return plan.unties or any(site.table.is_grown for site in plan.table_sites)


def table_problem(plan: Plan, spec: AdapterSpec) -> str | None:
    """Say why the vLLM of this plan would serve this adapter without its part in the embedding or the head."""
    if plan.sampler != "vllm" or not spec.tables:
        return None
    if not plan.table_sites or (plan.merge_lora and spec.unties and not plan.unties):
        return "adapts_vocabulary: vLLM must be started for an adapter on the embedding or the head. Set it to True."
    model = plan.settings.model
    reason = None if plan.merge_lora else why_only_merged(spec, read_config(model.path, model.revision))
    return reason and f"rollout.merge_lora: {reason}. Set it to true."


def _mlp_widths(shape: ModelShape) -> list[int]:
    widths = [each.width for each in shape.kinds if isinstance(each, Mlp | Experts)]
    return widths + ([shape.experts.shared_width] if shape.experts else [])


def _vllm_keys(rollout: RolloutConfig) -> list[str]:
    """The stated keys that only vLLM has. `tensor: 1` is not one, as it is true of the transformers sampler too."""
    return [key for key in rollout.changed_from_default(*VLLM_KEYS) if key != "tensor" or rollout.stated_tensor > 1]


def _training_problems(settings: EngineSettings) -> Iterator[str]:
    limit = settings.rollout.max_new_tokens
    if settings.lora.dropout and not settings.usage.samples_rarely:
        yield "lora.dropout: the policy that sampled must be the one trained, and dropout changes it. Set it to 0."
    if limit >= settings.data.max_length:
        yield (
            f"rollout.max_new_tokens: {limit} leaves no room for a prompt within data.max_length="
            f"{settings.data.max_length}, which bounds the two together. Raise that, or lower this."
        )


def _placement_problems(rollout: RolloutConfig) -> Iterator[str]:
    if rollout.servers and rollout.colocate:
        yield "rollout.colocate: the servers at rollout.server_url do not share the trainer's GPUs. Set it to false."
    if len(set(rollout.servers)) < len(rollout.servers):
        yield "rollout.server_url: names a server twice."
    if rollout.colocate and rollout.gpus:
        yield "rollout.gpus: a colocated vLLM uses all the trainer's GPUs. Remove it, or set rollout.colocate=false."
    if not rollout.colocate and rollout.offload_base is True:
        yield "rollout.offload_base: makes room for a colocated sampler. Remove it, or set rollout.colocate=true."


def _gpu_problems(rollout: RolloutConfig, ranks: int, gpus: int | None) -> Iterator[str]:
    tensor, own = rollout.stated_tensor, rollout.own_gpus
    if rollout.servers:
        return
    if rollout.colocate and ranks % tensor:
        yield f"rollout.tensor: {tensor} must divide the {ranks} GPUs that vLLM shares with the trainer (--nproc)."
    if own % tensor:
        yield f"rollout.gpus: {own} must be a multiple of rollout.tensor, which is {tensor}."
    if own and gpus and ranks + own > gpus:
        yield (
            f"rollout.gpus: {own} for the sampler and {ranks} for the trainer are more than the {gpus} here. "
            "Lower one of them (--nproc is the trainer's), or set rollout.colocate=true."
        )


def _vllm_problems(plan: Plan, config_json: dict[str, Any]) -> Iterator[str]:
    rollout, shape, length = plan.settings.rollout, plan.sizes, plan.settings.data.max_length
    if shape and not rollout.servers and rollout.stated_tensor not in (sizes := vllm_tensor_sizes(shape)):
        heads = f"{shape.attention.heads} heads ({shape.attention.kv_heads} for keys and values)"
        yield (
            f"rollout.tensor: {rollout.tensor} does not divide the model's {heads}, or its other sizes. "
            f"Use one of {', '.join(map(str, sizes))}."
        )
    positions = context_length(config_json)
    if length > positions and not (rollout.servers or "max_model_len" in rollout.vllm_args):
        yield (
            f"data.max_length: vLLM samples only within the {positions} positions that the model knows, so a longer "
            f"prompt and completion would stop the run. Set it to at most {positions}."
        )
    for name in sorted(RESERVED_ARGS.keys() & rollout.vllm_args.keys()):
        yield f"rollout.vllm_args.{name}: lorafit sets this to suit {RESERVED_ARGS[name]}. Remove it."


def _request_problems(rollout: RolloutConfig) -> Iterator[str]:
    lowest, highest = VLLM_TEMPERATURES
    if not lowest <= rollout.temperature <= highest:
        yield f"rollout.temperature: vLLM samples only from {lowest:g} to {highest:g}, not at {rollout.temperature:g}."
    raised = os.environ.get(STOPS_VARIABLE, "")
    if len(rollout.stop) > (most := int(raised) if raised.isdecimal() else VLLM_STOPS):
        where = "here and for the servers" if rollout.servers else "in the environment"
        yield (
            f"rollout.stop: vLLM takes {most} stop strings, and there are {len(rollout.stop)}. "
            f"Remove some, or set {STOPS_VARIABLE}={len(rollout.stop)} {where}."
        )


def _base_problems(plan: Plan, is_quantized_checkpoint: bool) -> Iterator[str]:
    """The sampler must have the base that is trained, or its samples are of another policy."""
    rollout = plan.settings.rollout
    key = "model.quantize" if plan.settings.model.quantize else "model.quantize_experts"
    if is_quantized_checkpoint and plan.merge_lora:
        yield "rollout.merge_lora: vLLM cannot merge into a quantised checkpoint. Remove it, or set it to false."
    if is_quantized_checkpoint and plan.quantizes_base:
        yield (
            f"{key}: vLLM keeps this checkpoint's own quantisation, so it cannot be given the base that is trained. "
            "Remove it, or set rollout.engine=transformers."
        )
    elif rollout.servers and plan.quantizes_base and not plan.merge_lora:
        yield (
            f"{key}: with the adapter alone, the servers at rollout.server_url would sample the unquantised base. "
            "Remove it, or set rollout.merge_lora=true, which gives them the trained base until the run ends."
        )


def _adapter_problems(plan: Plan, config_json: dict[str, Any]) -> Iterator[str]:
    """Why vLLM could not take this adapter unmerged."""
    rollout = plan.settings.rollout
    if plan.gpu and not rollout.servers and rollout.vllm_args.get("dtype", plan.dtype) in ("float32", "float"):
        yield "rollout.merge_lora: on a GPU, vLLM's LoRA kernels do not take float32, the model.dtype. Set it to true."
    try:
        adapter = served_adapter(plan.settings, plan.spec)
    except InputError as error:
        yield from error.problems
        return
    if adapter.dora:
        yield "lora.dora: vLLM does not load DoRA adapters. Set rollout.merge_lora=true."
    elif plan.adapter and plan.table_sites and (reason := why_only_merged(plan.adapter, config_json)):
        is_quantized = config_json.get("quantization_config")
        yield f"rollout.merge_lora: {reason}. Set {'rollout.engine=transformers' if is_quantized else 'it to true'}."
    if adapter.rank > (most := VLLM_RANKS[-1]):
        yield f"lora.rank: {adapter.rank} is above vLLM's limit of {most}. Lower it, or set rollout.merge_lora=true."


def _transformers_problems(plan: Plan) -> Iterator[str]:
    for key in _vllm_keys(plan.settings.rollout):
        yield f"rollout.{key}: is for vLLM, but rollout.engine is transformers. Remove one of them."
    if plan.spec and not plan.merge_lora and plan.spec.dora:
        yield "rollout.merge_lora: the transformers sampler takes DoRA only merged. Set it to true."


def rollout_warnings(plan: Plan) -> Iterator[str]:
    rollout = plan.settings.rollout
    if plan.sampler == "transformers" and rollout.engine == "auto" and plan.gpu:
        yield "vLLM is not installed, so transformers samples, which is many times slower. Install lorafit[vllm]."
    if not rollout.servers and (key := next((key for key in ("host", "port") if key in rollout.vllm_args), None)):
        yield (
            f"rollout.vllm_args.{key}: vLLM will listen on a port, and whoever reaches it can run code as you. "
            "Without this it listens on a private socket."
        )
    if rollout.servers and plan.merge_lora:
        yield (
            "rollout.merge_lora: merged sync overwrites the base weights of the servers at rollout.server_url, for "
            "all their clients, until the run ends and puts them back."
        )
    if plan.sampler == "vllm" and not rollout.colocate and not plan.merge_lora:
        folder = rollout.sync_dir or plan.settings.output_dir
        yield (
            f"rollout.sync_dir: {folder} must be shared storage, which the servers read under the same path."
            if rollout.servers
            else "rollout.sync_dir must be shared storage once rollout.server_url names a server; a vLLM that "
            "lorafit starts gets the adapter through this machine's memory."
        )
    elif rollout.sync_dir and not rollout.servers:
        yield "rollout.sync_dir has no effect without rollout.server_url."
    for idle in rollout.changed_from_default(*STARTING_KEYS) if rollout.servers else ():
        yield f"rollout.{idle} has no effect on rollout.server_url."
