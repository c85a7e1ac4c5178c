"""A model of how long a step takes to train and to sample.

It counts arithmetic, passes over memory, collectives and the host's launches. The host queues kernels ahead of the
device, so a micro-batch takes the longer of their two times.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from lorafit.config.engine import EngineSettings
from lorafit.kernels.choice import PLAIN
from lorafit.models.families.spec import DeltaNet, ModelShape
from lorafit.plan.gpus import GIB, PCIE_LINK, TYPICAL_CARD
from lorafit.plan.memory import offloadable_bytes, sampling_phase
from lorafit.plan.plan import Plan
from lorafit.plan.sampler import key_bytes, most_sequences, sequence_bytes, state_bytes, weight_bytes
from lorafit.plan.teacher import placed_teacher
from lorafit.plan.weights import Layer, Product, adapter_bytes, adapter_parameters, parameter_count, stage_products

# The model's constants. To calibrate them, compare `validate-config --gpu` with `lorafit benchmark`.
# Shares of the maker's peak that kernels reach.
PRODUCT_SHARE = 0.73
ATTENTION_SHARE = 0.5
GROUPED_SHARES = {"cutlass": 1.0, "triton": 0.7, PLAIN: 0.7}  # of PRODUCT_SHARE
MEMORY_SHARE = 0.9
LINK_SHARE = 0.7
# By backend and whether it is compiled: how often norms, activations and adapters pass over the products' inputs and
# outputs, and the host's seconds to queue one layer, forward and backward.
MEMORY_PASSES = {("megatron", True): 7, ("megatron", False): 16, ("fsdp2", True): 18, ("fsdp2", False): 30}
HOST_SECONDS = {("megatron", True): 2.5e-3, ("megatron", False): 3.5e-3, ("fsdp2", True): 5e-3, ("fsdp2", False): 6e-3}
HOST_ROUTING_SECONDS = 1.0e-3  # more for a layer of experts
HOST_EXPERT_SECONDS = 160e-6  # more for each expert, where grouped products are a loop
HOST_TILE_FACTOR = 2  # a tile of a layer has more parts than a layer; not yet calibrated
HOST_STEP_SECONDS = 3e-3  # packing and the optimizer, while the device waits
LAUNCH_SECONDS = 120e-6  # of the device, between the kernels of one layer
COLLECTIVE_SECONDS = 20e-6
NETWORK = 25e9  # bytes a second between nodes, for each GPU
HOST_LINK = 20e9  # bytes a second between a GPU and pinned memory
ATTENTION_PASSES = 12  # over the queries
DELTA_PASSES = {"fla": 100, PLAIN: 500}  # over a delta net's values; not yet calibrated
FP8_PASSES = 2  # to quantise inputs and gradients
LOGIT_PASSES = 4
OPTIMIZER_PASSES = 3
FORWARD_SHARE = 0.45  # of a layer's time, which recompute spends again
NF4_TRAFFIC = 4.6  # bytes a value: read packed, written whole, and read by the product
DECODE_LAYER_SECONDS = {"vllm": 40e-6, "transformers": 800e-6}  # for each new token, beside reading the weights

ATTENTION_PRODUCTS = ("qkv", "out", "q_down", "q_up", "kv_down", "kv_up")


@dataclass(frozen=True)
class Workload:
    """One step's sequences."""

    sequences: int
    length: float  # their mean, in tokens
    span: float  # the length of the sequence that an average token is in, which attention's cost follows
    target_share: float = 1.0
    sharing: float = 1.0  # tokens for each one computed: over 1 where sequences share prefixes

    @classmethod
    def full_length(cls, plan: Plan) -> "Workload":
        return cls(plan.step_sequences, plan.settings.data.max_length, plan.settings.data.max_length)

    @property
    def tokens(self) -> float:
        return self.sequences * self.length


class StepTime:
    """The parts of a step's time on the slowest rank, in seconds."""

    def __init__(self, plan: Plan, shape: ModelShape, workload: Workload) -> None:
        self.plan, self.shape, self.layout, self.workload = plan, shape, plan.layout, workload
        rates = (plan.gpu and plan.gpu.rates) or TYPICAL_CARD.rates
        assert rates is not None
        self.flops = 1e12 * (rates.bf16 if plan.dtype == "bfloat16" else rates.fp32)
        self.bandwidth = 1e9 * rates.memory * MEMORY_SHARE
        self.link = 1e9 * rates.link * LINK_SHARE
        self.code = (plan.settings.backend, plan.compile)

        sequences = math.ceil(workload.sequences / self.layout.data)
        computed = workload.length / workload.sharing
        in_a_pack = max(plan.micro_batch_tokens // computed, 1) if plan.settings.data.packing else 1
        self.micro_batches = math.ceil(sequences / in_a_pack)
        self.tokens = sequences * computed / self.micro_batches / self.layout.context
        self.tiles = math.ceil(self.tokens / plan.recompute.tile_tokens) if plan.recompute.tile_tokens else 1

        stages = list(stage_products(plan, shape))
        self.device = max(self._device(layers, is_last=layers is stages[-1]) for layers in stages)
        self.host = max(map(self._host, stages))
        self.update = max(map(self._update, stages))

    def seconds(self, host_slowdown: float = 1) -> float:
        rounds = self.micro_batches + self.layout.pipeline - 1  # a pipeline fills and drains once a step
        return rounds * max(self.device, host_slowdown * self.host) + self.update

    def collective(self, size: float, group: int, stride: int = 1) -> float:
        """Time gathering, scattering or exchanging `size` bytes among `group` ranks that lie `stride` apart."""
        if group == 1:
            return 0
        rate = self.link if group * stride <= self.plan.node_gpus else min(self.link, NETWORK)
        return COLLECTIVE_SECONDS + size * (group - 1) / group / rate

    def _device(self, layers: Sequence[Layer], is_last: bool) -> float:
        total = 0.0
        for (layer, repeats), alike in groupby(zip(layers, self._repeats(len(layers)), strict=True)):
            attention, feed_forward = self._attention(layer), self._feed_forward(layer)
            compute = self.tiles * LAUNCH_SECONDS + attention * repeats[0] + feed_forward * repeats[1]
            total += len(list(alike)) * max(compute, self._weight_gathers(layer), self._offload_copies())
        head = self._head() * (1.5 if self.plan.recompute.tile_tokens else 1)  # tiles make logits twice
        return total + head * is_last

    def _host(self, layers: Sequence[Layer]) -> float:
        total = 0.0
        for layer, repeats in zip(layers, self._repeats(len(layers)), strict=True):
            total += HOST_SECONDS[self.code] * sum(repeats) / 2
            if experts := layer.products.get("expert_down"):
                looped = experts.experts if self.plan.kernel("grouped", experts.columns) == PLAIN else 0
                total += (HOST_ROUTING_SECONDS + looped * HOST_EXPERT_SECONDS) * repeats[1]
        return total * self.tiles * (HOST_TILE_FACTOR if self.plan.recompute.tile_tokens else 1)

    def _repeats(self, layers: int) -> list[tuple[float, float]]:
        """For each layer, the factors by which recompute lengthens its attention and its feed-forward part."""
        recompute, again = self.plan.recompute, 1 + FORWARD_SHARE
        if recompute.granularity == "full":
            count = (recompute.num_layers or 0) if recompute.method == "block" else layers
            return [(again, again) if layer < count else (1, 1) for layer in range(layers)]
        modules = set(recompute.modules or ())
        return [(1, again if modules & {"mlp", "moe"} else 1)] * layers

    def _attention(self, layer: Layer) -> float:
        layout, mixer = self.layout, layer.spec.mixer
        if isinstance(mixer, DeltaNet):
            values = self.tokens * mixer.channels[2] / layout.tensor
            kernel = self._passes(DELTA_PASSES[self.plan.kernel("delta_rule", mixer.key_dim)] * values)
            exchanged = (values + self.tokens * sum(mixer.channels) / layout.tensor) * self.plan.value_bytes
        else:
            queries = self.tokens * mixer.heads * mixer.head_dim / layout.tensor
            span = min(self.workload.span, 2 * (mixer.window or math.inf))
            # A causal mask halves forward's two products, and backward has five more.
            kernel = 7 * queries * span / (self.flops * ATTENTION_SHARE) + self._passes(ATTENTION_PASSES * queries)
            exchanged = 2 * queries * (1 + mixer.kv_heads / mixer.heads) * self.plan.value_bytes
        products = sum(self._product(each) for name, each in layer.products.items() if name in ATTENTION_PRODUCTS)
        return products + kernel + self._tensor_sums() + 2 * self.collective(exchanged, layout.context, layout.tensor)

    def _feed_forward(self, layer: Layer) -> float:
        seconds = sum(self._product(each) for name, each in layer.products.items() if name not in ATTENTION_PRODUCTS)
        if "expert_down" in layer.products:  # to the experts and back, forward and backward
            routed = self._routed_tokens() * self.shape.hidden * self.plan.value_bytes
            seconds += 4 * self.collective(routed, self.layout.expert, self.layout.expert_tensor)
        return seconds + self._tensor_sums()

    def _product(self, product: Product) -> float:
        """Time a product's forward pass and its input's gradient, with the pointwise work around them."""
        quantize = None if product.experts else self.plan.settings.model.quantize
        tokens = self._routed_tokens() if product.experts else self.tokens
        values = product.rows * product.columns
        rate = self.flops * PRODUCT_SHARE * (2 if quantize == "fp8" else 1)
        if product.experts:
            rate *= GROUPED_SHARES[self.plan.kernel("grouped", product.columns)]
        arithmetic = 4 * tokens * values / rate
        traffic = {"fp8": 1, "nf4": NF4_TRAFFIC, None: self.plan.value_bytes}[quantize]
        if product.experts and self.plan.expert_form:
            traffic = NF4_TRAFFIC
        weights = 2 * self.tiles * product.copies * values * traffic / self.bandwidth
        passes = 2 + MEMORY_PASSES[self.code] + FP8_PASSES * (quantize == "fp8")
        return arithmetic + weights + self._passes(passes * tokens * (product.rows + product.columns))

    def _head(self) -> float:
        targets = self.tokens * min(self.workload.target_share * self.workload.sharing, 1)
        logits = targets * self.shape.vocab / self.layout.tensor
        flops, passes = (6, 3 * LOGIT_PASSES) if self.plan.trains_head else (4, LOGIT_PASSES)  # logits are made twice
        return flops * logits * self.shape.hidden / (self.flops * PRODUCT_SHARE) + self._passes(passes * logits)

    def _routed_tokens(self) -> float:
        assert self.shape.experts is not None
        return self.tokens * self.shape.experts.per_token * self.layout.expert_tensor / self.layout.tensor

    def _passes(self, values: float) -> float:
        return values * self.plan.value_bytes / self.bandwidth

    def _tensor_sums(self) -> float:
        """An all-reduce of the hidden states in forward, and one in backward. Each is a scatter and a gather."""
        return 4 * self.collective(self.tokens * self.shape.hidden * self.plan.value_bytes, self.layout.tensor)

    def _offload_copies(self) -> float:
        """A layer's input goes out during a forward pass, the shorter of the two, and that must hide the copy."""
        if not self.plan.recompute.offload:
            return 0
        tokens = self.tokens * self.layout.context / self.layout.token_multiple
        return tokens * self.shape.hidden * self.plan.value_bytes / HOST_LINK * (1 + FORWARD_SHARE) / FORWARD_SHARE

    def _weight_gathers(self, layer: Layer) -> float:
        """fsdp2 gathers a layer for forward and for backward, while the layer before it runs."""
        if self.plan.settings.backend == "megatron":
            return 0
        size = sum(p.copies * p.rows * p.columns for p in layer.products.values()) * self.plan.value_bytes
        return 2 * self.collective(size, self.layout.data, self.layout.tensor)

    def _update(self, layers: Sequence[Layer]) -> float:
        layout = self.layout
        seconds = HOST_STEP_SECONDS + OPTIMIZER_PASSES * adapter_bytes(self.plan, layers, stage=0) / self.bandwidth
        for is_expert, holders in ((False, layout.tensor), (True, layout.expert * layout.expert_tensor)):
            products = [p for layer in layers for p in layer.products.values() if bool(p.experts) == is_expert]
            replicas = layout.ranks // (layout.pipeline * holders)
            seconds += 2 * self.collective(4 * adapter_parameters(products), replicas, holders)
        return seconds


def step_time(plan: Plan, workload: Workload) -> StepTime:
    """A real card whose rates are not known is taken to have no NVLink, so that no layout is chosen that needs it."""
    shape = plan.sizes
    assert shape is not None and TYPICAL_CARD.rates is not None
    if plan.gpu and plan.gpu.capability and not plan.gpu.rates:
        plan = replace(plan, gpu=replace(plan.gpu, rates=replace(TYPICAL_CARD.rates, link=PCIE_LINK)))
    return StepTime(plan, shape, workload)


def step_seconds(settings: EngineSettings, training: float, sampling: float | None) -> float:
    runs_beside = settings.rollout.overlap and not settings.rollout.colocate
    return max(training, sampling or 0) if runs_beside else training + (sampling or 0)


def training_seconds(step: StepTime) -> float:
    return step.seconds() * (1 + FORWARD_SHARE * step.plan.settings.usage.extra_forward_passes) + _teacher_seconds(step)


def sampling_seconds(plan: Plan, step: StepTime) -> float | None:
    """This includes the time to bring an offloaded base back. It is None if no GPU of ours samples for a step.

    `step` supplies the card's rates and the workload, so its plan may have other sampler settings.
    """
    if plan.settings.usage.samples_rarely or (phase := sampling_phase(plan)) is None:
        return None
    # A merged sync reads the base from the host too.
    copied = offloadable_bytes(plan, step.shape) * (1 + plan.merge_lora) if plan.offload_base else 0
    return decoding_seconds(plan, step, phase.rows["kv_cache"] * GIB) + copied / HOST_LINK


def decoding_seconds(plan: Plan, step: StepTime, cache_bytes: float) -> float:
    """Every completion is taken to run to its limit. Each new token reads the weights, and its sequence's cache."""
    shape, length, tensor = step.shape, step.workload.length, plan.rollout_tensor
    new_tokens, sequences = plan.settings.rollout.max_new_tokens, math.ceil(step.workload.sequences / plan.engines)
    together = min(sequences, sequences_at_once(plan, cache_bytes, length))

    def tensor_sums(tokens: float) -> float:
        """A layer has two all-reduces, and each sends the hidden states twice."""
        return 2 * shape.layers * step.collective(2 * tokens * shape.hidden * plan.value_bytes, tensor)

    one_pass = weight_bytes(plan, shape, together) / step.bandwidth + tensor_sums(0)
    one_pass += shape.layers * DECODE_LAYER_SECONDS[plan.sampler]
    read_for_a_token = key_bytes(plan, shape, max(length - new_tokens / 2, 0)) + 2 * state_bytes(plan, shape)
    cache_reads = sequences * new_tokens * read_for_a_token / step.bandwidth
    arithmetic = 2 * parameter_count(shape, tokens=1) / tensor * sequences * length / (step.flops * PRODUCT_SHARE)
    return sequences / together * new_tokens * one_pass + cache_reads + arithmetic + tensor_sums(sequences * length)


def sequences_at_once(plan: Plan, cache_bytes: float, length: float) -> int:
    """How many sequences of this length an engine can decode together."""
    assert plan.sizes is not None
    most = most_sequences(plan, plan.sizes, cache_bytes)
    if plan.sampler == "transformers":
        return most
    return max(min(int(cache_bytes / sequence_bytes(plan, plan.sizes, length)), most), 1)


def _teacher_seconds(step: StepTime) -> float:
    """The teacher's forward pass. A server's takes none of our GPUs' time."""
    if teacher := placed_teacher(step.plan):
        return FORWARD_SHARE * step_time(teacher, step.workload).seconds() if teacher.sizes else 0
    stated = step.plan.settings.teacher
    return FORWARD_SHARE * step.seconds() if stated and stated.kind != "server" else 0
