"""What a sampler holds on each of its GPUs: its weights, and the cache of the sequences that it decodes together."""

import math

from lorafit.models.families.spec import DeltaNet, Experts, ModelShape
from lorafit.plan.plan import Plan
from lorafit.plan.weights import EXPERT_BYTES

TRANSFORMERS_SEQUENCES = 64  # the transformers sampler decodes this many together
VLLM_SEQUENCES, VLLM_SEQUENCES_ON_LARGE_GPUS, LARGE_GPU_GIB = 256, 1024, 70  # vLLM's default max_num_seqs
MXFP4_HIDDEN_MULTIPLE, MXFP4_WIDTH_MULTIPLE = 256, 128  # vLLM pads an expert's sides to these for its kernels
# vLLM keeps a delta net's state in up to two blocks, as it also caches the state at the end of a prefix.
VLLM_STATE_COPIES = 2
# It starts only if it can also hold a checkpoint within a prompt, a spare block, and keys rounded up to a block.
VLLM_SPARE_STATES = 2
# An allowance for a recurrent layer of a family outside our table: two channels of 256 fp32 values a hidden unit.
UNKNOWN_STATE_BYTES = 2 * 256 * 4


def weight_bytes(plan: Plan, shape: ModelShape, tokens: float = math.inf) -> float:
    """The bytes of the whole model, or of it with only the experts that so many tokens choose.

    vLLM keeps a quantised checkpoint as it is stored, where the transformers sampler expands it.
    """
    is_vllm, tensor = plan.sampler == "vllm", plan.rollout_tensor
    value_bytes = 1 if is_vllm and shape.block_fp8 else plan.value_bytes
    vocabulary, dense, routed = shape.parameter_counts
    vocabulary *= 1 + (plan.unties and plan.merge_lora)
    total = (vocabulary * plan.value_bytes + dense * value_bytes) / tensor
    if not (experts := shape.experts):
        return total
    if is_vllm and experts.mxfp4:
        value_bytes_of_experts = EXPERT_BYTES["mxfp4"] * _mxfp4_padding(shape.hidden, experts, tensor)
    else:
        value_bytes_of_experts = value_bytes
    return total + experts.chosen_share(tokens) * routed * value_bytes_of_experts / tensor


def held_bytes(plan: Plan, shape: ModelShape) -> float:
    """The weights, with vLLM's slots for an adapter. A tensor rank has one whole factor of a pair, so count both."""
    return weight_bytes(plan, shape) + plan.lora_slot_values * plan.value_bytes


def key_bytes(plan: Plan, shape: ModelShape, length: float) -> float:
    """The keys and values that a sequence of this length attends to. A sliding window bounds them."""
    values = sum(
        count * mixer.cache_values(plan.rollout_tensor) * min(length, mixer.window or length)
        for mixer, count in shape.mixer_counts.items()
        if not isinstance(mixer, DeltaNet)
    )
    return values * plan.value_bytes


def state_bytes(plan: Plan, shape: ModelShape) -> float:
    """What recurrent layers keep for one sequence, whatever its length."""
    if plan.shape is None and plan.has_recurrent_layers:
        return shape.layers * shape.hidden * UNKNOWN_STATE_BYTES / plan.rollout_tensor
    states = (count * mixer.state_bytes(plan.value_bytes) for mixer, count in _delta_nets(shape).items())
    return sum(states) / plan.rollout_tensor


def sequence_bytes(plan: Plan, shape: ModelShape, length: float) -> float:
    """The cache of a sequence that is being decoded. On vLLM, the completions of a group share their prompt's."""
    settings = plan.settings
    if plan.sampler == "transformers":
        return length * key_bytes(plan, shape, 1) + state_bytes(plan, shape)
    prompt = 0 if settings.usage.is_multi_turn else max(length - settings.rollout.max_new_tokens, 0)
    shared = key_bytes(plan, shape, prompt) * (1 - 1 / settings.usage.group_size)
    return key_bytes(plan, shape, length) - shared + VLLM_STATE_COPIES * state_bytes(plan, shape)


def least_cache_bytes(plan: Plan, shape: ModelShape) -> float:
    """vLLM does not start with less. While it reads a prompt, a windowed layer holds more than its window."""
    states = (VLLM_STATE_COPIES + VLLM_SPARE_STATES) * state_bytes(plan, shape)
    return plan.settings.data.max_length * key_bytes(plan, shape, 1) + states


def most_sequences(plan: Plan, shape: ModelShape, cache_bytes: float) -> int:
    """The `max_num_seqs` that a run passes to vLLM for a recurrent model, and otherwise vLLM's own.

    vLLM raises, after it has loaded the model, if that is above the number of states that its cache holds.
    """
    if plan.sampler == "transformers":
        return TRANSFORMERS_SEQUENCES
    default = VLLM_SEQUENCES_ON_LARGE_GPUS if (plan.gpu_memory or 0) >= LARGE_GPU_GIB else VLLM_SEQUENCES
    if not (state := state_bytes(plan, shape)):
        return default
    return max(min(int(cache_bytes / (VLLM_STATE_COPIES * state)), default), 1)


def state_blocks(plan: Plan, shape: ModelShape, cache_bytes: float) -> int | None:
    """The blocks that vLLM makes of this cache, or None without delta nets.

    It deals the layers into groups as large as the rarer kind, and a block holds one group's states.
    """
    if not (recurrent := sum(_delta_nets(shape).values())):
        return None
    group = min(recurrent, shape.layers - recurrent) or recurrent
    return int(cache_bytes / (state_bytes(plan, shape) * group / recurrent))


def _delta_nets(shape: ModelShape) -> dict[DeltaNet, int]:
    return {mixer: count for mixer, count in shape.mixer_counts.items() if isinstance(mixer, DeltaNet)}


def _mxfp4_padding(hidden: int, experts: Experts, tensor: int) -> float:
    """The factor by which padding enlarges an expert."""
    width = experts.width / tensor
    padded_hidden = math.ceil(hidden / MXFP4_HIDDEN_MULTIPLE) * MXFP4_HIDDEN_MULTIPLE
    padded_width = math.ceil(width / MXFP4_WIDTH_MULTIPLE) * MXFP4_WIDTH_MULTIPLE
    return padded_hidden * padded_width / (hidden * width)
