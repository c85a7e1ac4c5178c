"""What can be known about a run that samples, before launch. Needs no vLLM, contacts no server and runs no reward."""

import ast
import math
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lorafit.adapters.form import Form
from lorafit.adapters.peft_config import CONFIG_FILE, EACH_EXPERT, has_two_as, serving_rank
from lorafit.adapters.spec import AdapterSpec
from lorafit.config.reward import BUILT_IN_REWARDS
from lorafit.config.rollout import RolloutConfig
from lorafit.config.schema import Config
from lorafit.config.section import Section
from lorafit.errors import InputError
from lorafit.models.families.spec import ModelShape
from lorafit.models.files import read_json

VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # what its max_lora_rank accepts
VLLM_TEMPERATURES = (0.01, 2.0)  # it raises a lower one, which the trainer would not, and refuses a higher one
STOPS_VARIABLE, VLLM_STOPS = "VLLM_MAX_STOP_STRINGS", 4
MOST_SHARE = 0.9  # of a GPU, for vLLM
SHARE_MARGIN = 0.05  # of a shared GPU, for what the idle trainer holds beyond its estimate
VLLM_KEYS = ("colocate", "server_url", "sync_dir", "gpus", "tensor", "executable", "vllm_args", "overlap")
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
class Findings:
    problems: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class ServedAdapter:
    """What vLLM must make room for, with `rollout.merge_lora: false`."""

    rank: int  # the highest that the adapter's config mentions
    expert_rank: int
    dora: bool

    @property
    def slot_rank(self) -> int:
        """Its `max_lora_rank`."""
        return next((rank for rank in VLLM_RANKS if rank >= self.rank), self.rank)

    def slot_values(self, shape: ModelShape) -> int:
        """vLLM gives every projection a slot, adapted or not."""
        experts = shape.experts.count if shape.experts else 0
        return sum(
            (each.in_features + each.out_features) * (experts * self.expert_rank if each.is_expert else self.slot_rank)
            for layer in range(shape.layers)
            for each in shape.layer_projections(layer, experts=1)
        )


def served_adapter(config: Config, spec: AdapterSpec | None) -> ServedAdapter:
    """`spec` is None for a family whose projections are known only once it is loaded."""
    lora = config.lora
    if spec:
        # Stacked, a gate and an up with an A each are one adapter of twice the rank.
        is_doubled = Form.native(spec).experts == "stacked" and has_two_as(spec)
        return ServedAdapter(serving_rank(spec), (spec.expert_rank or 1) * (1 + is_doubled), spec.dora)
    rank, expert_rank, dora = lora.rank, lora.expert_rank, lora.dora
    if lora.from_adapter:
        file = Path(lora.from_adapter, CONFIG_FILE)
        saved = read_json(file)
        rank, dora = saved.get("r", 0), bool(saved.get("use_dora"))
        expert_rank = (saved.get("rank_pattern") or {}).get(EACH_EXPERT)
        if not (isinstance(rank, int) and rank > 0):
            raise InputError(f"lora.from_adapter: {file} gives no rank in r.")
    if expert_rank in (None, rank):
        return ServedAdapter(rank, rank, dora)
    return ServedAdapter(max(rank, 2 * expert_rank), expert_rank, dora)  # PEFT stacks an expert's gate and up


def vllm_executable(rollout: RolloutConfig) -> str | None:
    if rollout.executable:
        return shutil.which(rollout.executable)
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


def engine(config: Config) -> Literal["vllm", "transformers"]:
    rollout = config.rollout
    if rollout.engine != "auto":
        return rollout.engine
    return "vllm" if _changed(rollout, VLLM_KEYS) or vllm_executable(rollout) else "transformers"


def describe_sampler(config: Config) -> str:
    """Which sampler the plan is for, and what that assumes."""
    rollout = config.rollout
    if engine(config) == "transformers":
        return "transformers" + (", as vLLM is not installed here" if rollout.engine == "auto" else "")
    if rollout.servers:
        return "vLLM at rollout.server_url, assumed to be running"
    return "vLLM" if vllm_executable(rollout) else "vLLM, assumed to be installed where the run starts: here it is not"


def vllm_memory_share(config: Config, offload_base: bool = False, taken: float | None = None) -> float:
    """The part of each of its GPUs that vLLM takes while it is awake.

    `taken` is the part that a colocated trainer is estimated to keep meanwhile, or None if there is no estimate.
    """
    stated = config.rollout.vllm_args.get("gpu_memory_utilization")
    if isinstance(stated, int | float):
        return stated
    if not config.rollout.colocate:
        return MOST_SHARE
    if taken is None:
        return 0.75 if offload_base else 0.5
    return min(max(math.floor(100 * (1 - taken - SHARE_MARGIN)), 1) / 100, MOST_SHARE)


def check_rollout(
    config: Config,
    ranks: int,
    config_json: dict[str, Any],
    gpus: int | None,
    spec: AdapterSpec | None = None,
    gpu_dtype: str | None = None,
) -> Findings:
    """`ranks` are the trainer's on this node and `gpus` are all of this node's. `spec` is the adapter, where known.

    `gpu_dtype` is the model's type if the plan is for GPUs, this machine's or another's.
    """
    problems = [*_training_problems(config), *_reward_problems(config), *_placement_problems(config)]
    if config.rollout.merge_lora and config_json.get("quantization_config"):
        problems.append("rollout.merge_lora: a sampler cannot merge into a quantised checkpoint. Set it to false.")
    if engine(config) == "vllm":
        problems += _gpu_problems(config.rollout, ranks, gpus)
        problems += _vllm_problems(config.rollout, config_json.get("text_config", config_json))
        problems += _request_problems(config.rollout)
        if not config.rollout.merge_lora:
            problems += _adapter_problems(config, spec, gpu_dtype)
    else:
        problems += _transformers_problems(config.rollout, spec)
    return Findings(problems, list(_warnings(config, on_gpu=bool(gpus or gpu_dtype))))


def _changed(section: Section, keys: tuple[str, ...]) -> list[str]:
    default = type(section)()
    return [key for key in keys if getattr(section, key) != getattr(default, key)]


def _training_problems(config: Config) -> Iterator[str]:
    limit = config.rollout.max_new_tokens
    if config.lora.dropout:
        yield "lora.dropout: the policy that sampled must be the one trained, and dropout changes it. Set it to 0."
    if limit >= config.data.max_length:
        yield (
            f"rollout.max_new_tokens: {limit} leaves no room for a prompt within data.max_length="
            f"{config.data.max_length}, which bounds the two together. Raise that, or lower this."
        )
    if (config.grpo.overlong_tokens or 0) > limit:
        yield f"grpo.overlong_tokens: must be at most rollout.max_new_tokens, which is {limit}."


def _reward_problems(config: Config) -> Iterator[str]:
    if config.task == "grpo" and not config.grpo.has_rewards:
        yield f"grpo.reward: is required. Use {', '.join(BUILT_IN_REWARDS)} or file.py:function."
    grpo = config.grpo
    named = {
        "reward": [each.name for each in grpo.reward],
        "tools": grpo.tools,
        "environment": [grpo.environment or ""],
    }
    yield from (f"grpo.{key}: {problem}" for key, names in named.items() for name in names for problem in _absent(name))


def _absent(name: str) -> Iterator[str]:
    file, _, wanted = name.rpartition(":")
    if not file:
        return
    try:
        tree = ast.parse(Path(file).read_bytes(), file)
    except (OSError, SyntaxError, ValueError) as error:
        yield f"{file} cannot be read as Python: {error}"
        return
    # A def, a class, an import or an assignment; whether it is callable is seen when the job starts.
    names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "asname", "id")}
    if not names & {wanted, "*"}:
        kinds = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        defined = ", ".join(node.name for node in tree.body if isinstance(node, kinds)) or "none"
        yield f"{file} has no {'class' if wanted[0].isupper() else 'function'} {wanted}. It defines {defined}."


def _placement_problems(config: Config) -> Iterator[str]:
    rollout = config.rollout
    if rollout.servers and rollout.colocate:
        yield "rollout.colocate: the servers at rollout.server_url do not share the trainer's GPUs. Set it to false."
    if len(set(rollout.servers)) < len(rollout.servers):
        yield "rollout.server_url: names a server twice."
    if rollout.colocate and rollout.gpus:
        yield "rollout.gpus: a colocated vLLM uses all the trainer's GPUs. Remove it, or set rollout.colocate=false."
    if rollout.colocate and rollout.overlap:
        yield "rollout.overlap: a colocated vLLM sleeps during training. Remove it, or set rollout.colocate=false."
    if rollout.overlap and config.grpo.steps_per_rollout > 1:
        yield "rollout.overlap: with grpo.steps_per_rollout above 1, samples would be over a step stale. Choose one."
    if not rollout.colocate and rollout.offload_base is True:
        yield "rollout.offload_base: makes room for a colocated sampler. Remove it, or set rollout.colocate=true."


def _gpu_problems(rollout: RolloutConfig, ranks: int, gpus: int | None) -> Iterator[str]:
    tensor, own = rollout.tensor, rollout.own_gpus
    if rollout.servers:
        return
    if rollout.colocate and ranks % tensor:
        yield f"rollout.tensor: {tensor} must divide the {ranks} GPUs that vLLM shares with the trainer (--nproc)."
    if own % tensor:
        yield f"rollout.gpus: {own} must be a multiple of rollout.tensor, which is {tensor}."
    if own and gpus and ranks + own > gpus:
        yield (
            f"rollout.gpus: {own} for vLLM and {ranks} for the trainer are more than the {gpus} here. "
            "Lower one of them (--nproc is the trainer's), or set rollout.colocate=true."
        )


def _vllm_problems(rollout: RolloutConfig, config_json: dict[str, Any]) -> Iterator[str]:
    tensor, heads = rollout.tensor, config_json.get("num_attention_heads")
    if isinstance(heads, int) and not rollout.servers:
        kv_heads = config_json.get("num_key_value_heads") or heads
        sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
        if tensor not in sizes:
            yield (
                f"rollout.tensor: {tensor} does not divide the model's {heads} heads ({kv_heads} for keys and values). "
                f"Use one of {', '.join(map(str, sizes))}."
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


def _adapter_problems(config: Config, spec: AdapterSpec | None, gpu_dtype: str | None) -> Iterator[str]:
    rollout = config.rollout
    if gpu_dtype and not rollout.servers and rollout.vllm_args.get("dtype", gpu_dtype) in ("float32", "float"):
        yield "rollout.merge_lora: on a GPU, vLLM's LoRA kernels do not take float32, the model.dtype. Set it to true."
    try:
        adapter = served_adapter(config, spec)
    except InputError as error:
        yield from error.problems
        return
    if adapter.dora:
        yield "lora.dora: vLLM does not load DoRA adapters. Set rollout.merge_lora=true."
    if adapter.rank > (most := VLLM_RANKS[-1]):
        yield f"lora.rank: {adapter.rank} is above vLLM's limit of {most}. Lower it, or set rollout.merge_lora=true."


def _transformers_problems(rollout: RolloutConfig, spec: AdapterSpec | None) -> Iterator[str]:
    for key in _changed(rollout, VLLM_KEYS):
        yield f"rollout.{key}: is for vLLM, but rollout.engine is transformers. Remove one of them."
    if spec and not rollout.merge_lora and spec.dora:
        yield "rollout.merge_lora: the transformers sampler takes DoRA only merged. Set it to true."


def _warnings(config: Config, on_gpu: bool) -> Iterator[str]:
    rollout, grpo = config.rollout, config.grpo
    if engine(config) == "transformers" and rollout.engine == "auto" and on_gpu:
        yield (
            "vLLM is not installed, so this plan is for the transformers sampler, which is many times slower. "
            "Install lorafit[vllm]; rollout.engine=vllm plans for a machine that has it."
        )
    if not rollout.servers and (key := next((key for key in ("host", "port") if key in rollout.vllm_args), None)):
        yield (
            f"rollout.vllm_args.{key}: vLLM will listen on a port, and whoever reaches it can run code as you. "
            "Without this it listens on a private socket."
        )
    if rollout.servers and rollout.merge_lora:
        yield (
            "rollout.merge_lora: merged sync overwrites the base weights of the servers at rollout.server_url, for "
            "all their clients and until they restart. rollout.merge_lora=false sends an adapter instead."
        )
    if not rollout.colocate and not rollout.merge_lora:
        folder = rollout.sync_dir or config.output_dir
        yield (
            f"rollout.sync_dir: {folder} must be shared storage, which the servers read under the same path."
            if rollout.servers
            else "rollout.sync_dir must be shared storage once rollout.server_url names a server; a vLLM that "
            "lorafit starts gets the adapter through this machine's memory."
        )
    elif rollout.sync_dir and not rollout.servers:
        yield "rollout.sync_dir has no effect without rollout.server_url."
    if rollout.servers:
        yield from (f"rollout.{key} has no effect on rollout.server_url." for key in _changed(rollout, STARTING_KEYS))
    if config.task == "distill" and grpo.reward:
        yield "grpo.reward is only logged in distillation, whose advantages come from the teacher."
    if not grpo.is_interactive:
        idle = _changed(grpo, ("max_turns", "tool_timeout", "concurrent_episodes"))
        yield from (f"grpo.{key} has no effect without grpo.tools or grpo.environment." for key in idle)
    if rollout.overlap and grpo.tis_cap is None:
        yield "grpo.tis_cap: with it null, nothing corrects for the stale samples of rollout.overlap."
    if grpo.steps_per_rollout == 1 and (grpo.clip_low or grpo.clip_high):
        yield "grpo.clip_low and clip_high have no effect with grpo.steps_per_rollout=1, where every ratio is 1."
