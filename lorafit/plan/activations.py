"""The bytes that one micro-batch holds between forward and the end of backward, counted from kernels/ and backends/.

Every token is taken for a target.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, dropwhile, groupby

from lorafit.kernels.choice import CHUNK_TOKENS, DELTA_CHUNK, fuses_mlp, key_copies, most_call_keys
from lorafit.models.families.spec import Attention, DeltaNet, Latent, ModelShape
from lorafit.plan.plan import Plan
from lorafit.plan.recompute import head_groups
from lorafit.plan.weights import Layer, Product, working_rank

FP32 = 4
PACK_BYTES = 128  # for each token: the pack's indices, and a few numbers for each target
# Under expert parallelism, the busiest rank's tokens over an even share: in an average layer, and in the worst one.
UNEVEN_MEAN, UNEVEN_WORST = 1.15, 1.4
HOST_BLOCK = 2**24  # bytes: offloaded tensors lie in pinned blocks of this size, a power of two, so none is rounded up


def offloaded_bytes(plan: Plan, stage: int) -> float:
    """The pinned host memory in which one rank of this pipeline stage keeps its layers' inputs."""
    recompute, shape = plan.recompute, plan.sizes
    if not recompute.offload or shape is None:
        return 0
    layers, count = plan.layout.stage_layers(shape.layers)[stage], recompute.num_layers or 1
    if plan.settings.backend != "megatron":
        inputs = count if recompute.method == "block" else layers
    elif recompute.tile_tokens:
        inputs = layers
    else:  # the last norm's input goes too, and with `block` that of each half layer
        inputs = 2 * layers if recompute.method == "block" else math.ceil(layers / count)
        inputs += stage == plan.layout.pipeline - 1
    waiting = plan.layout.pipeline - stage  # micro-batches under way
    return waiting * inputs * math.ceil(Activations(plan, shape).residual / HOST_BLOCK) * HOST_BLOCK


@dataclass(frozen=True)
class Cost:
    """The bytes that a part of the model holds."""

    kept: float  # from its forward until its backward
    peak: float  # the most that it holds at once, with what it kept


def chain(costs: Iterable[Cost]) -> Cost:
    """Backward runs through a part while all the earlier ones still hold what they kept."""
    kept = peak = 0.0
    for cost in costs:
        kept, peak = kept + cost.kept, max(peak, kept + cost.peak)
    return Cost(kept, peak)


class Activations:
    def __init__(self, plan: Plan, shape: ModelShape, tokens: float | None = None) -> None:
        """`tokens` are a context rank's: by default those of the largest pack."""
        self.plan, self.shape, self.layout = plan, shape, plan.layout
        self.modules = plan.recompute.modules or []
        self.is_megatron = plan.settings.backend == "megatron"  # fsdp2 has transformers' norms and activation
        self.tokens = tokens or plan.largest_pack / self.layout.context
        self.residual_tokens = self.tokens / (self.layout.tensor if self.layout.sequence else 1)
        self.bytes_per_feature = self.tokens * plan.value_bytes  # one value for each token
        self.residual = self.residual_tokens * shape.hidden * plan.value_bytes  # the hidden states between layers
        self.norm_factor = 1 if self.is_megatron else FP32 / plan.value_bytes  # transformers' norms keep fp32

    def peak(self, layers: Sequence[Layer], stage: int) -> float:
        """A pipeline stage starts one micro-batch for each later stage before its own first backward."""
        waiting = self.layout.pipeline - 1 - stage
        if self.plan.recompute.tile_tokens:
            return self._peak_in_tiles(layers, waiting)
        ends_early = self.plan.recompute.granularity == "none" and not self.plan.trains_embedding
        if stage == 0 and ends_early:  # backward ends at the lowest adapter
            layers = list(dropwhile(lambda layer: not any(product.rank for product in layer.products.values()), layers))
        ending = Cost(0, self.residual) if waiting else self._head()
        output = Cost(self.residual, self.residual)  # the schedule holds it until backward has ended
        whole = chain([output, *self._segments(layers), ending])
        received = self.residual * (self.layout.pipeline > 1)  # from the stage before or after
        return waiting * whole.kept + whole.peak + received

    def chunk(self) -> float:
        """The logits of one chunk of tokens. Uncompiled, the softmax works in fp32, and GRPO's entropy takes a copy."""
        tokens = min(self._tile_tokens(), CHUNK_TOKENS["cpu" if self.plan.gpu_memory is None else "cuda"])
        size = self.plan.value_bytes
        eager = FP32 * (1 + self.plan.settings.samples) + 2 * size * (size < FP32)
        eager += 2 * FP32 * self.shape.capped  # a cap's slope, as it is made
        return tokens * self.shape.vocab / self.layout.tensor * (2 * size if self.plan.compile else eager)

    def _tile_tokens(self) -> float:
        return min(self.tokens, self.plan.recompute.tile_tokens or math.inf)

    def _peak_in_tiles(self, layers: Sequence[Layer], waiting: int) -> float:
        tile, is_split = Activations(self.plan, self.shape, self._tile_tokens()), self.layout.pipeline > 1
        inputs = min(len(layers), 2) if self.plan.recompute.offload else len(layers)  # the next is on its way back
        rope = self.bytes_per_feature * self.shape.attention.head_dim
        held = inputs * self.residual + rope + self.tokens * PACK_BYTES
        # A layer holds the gradient that passes through it; a pipeline's stage also its output, and what it received.
        working = self.residual * (1 + 2 * is_split)
        working += max(self._layer_in_tiles(each, tile) for each, _ in groupby(layers))
        if not waiting:  # the last layer's output, and the tiles' gradients, which are then joined
            head = 2 * self.residual + max(self.residual, tile._head().peak)
            working = max(working, head - inputs * self.residual * bool(self.plan.recompute.offload))
        each_waiting = rope + self.residual * (1 if self.plan.recompute.offload else 1 + len(layers))
        return waiting * each_waiting + held + working

    def _layer_in_tiles(self, layer: Layer, tile: "Activations") -> float:
        """All the heads' inputs and outputs are held while a tile is finished, and while a group of heads works."""
        spec = layer.spec.mixer
        across = self._across_delta_net(spec) if isinstance(spec, DeltaNet) else self._across_attention(spec, layer)
        out = tile.bytes_per_feature * layer.products["out"].columns
        gating = 4 * out * (isinstance(spec, DeltaNet) or (isinstance(spec, Attention) and spec.gated))
        finishing = tile._feed_forward(layer).peak + 2 * tile.residual + out + gating
        finishing += max(tile._input(layer.products["out"]) - out * (not self.plan.settings.lora.dropout), 0)
        return across.kept + max(finishing, (across.peak - across.kept) / head_groups(spec, self.layout))

    def _across_attention(self, spec: Attention | Latent, layer: Layer) -> Cost:
        """Attention keeps the kernel's inputs and output, and the gradient of that output and of any gate."""
        context, tensor = self.layout.context, self.layout.tensor
        queries = self.bytes_per_feature * spec.heads * spec.head_dim / tensor
        keys = queries * max(spec.kv_heads, tensor) / spec.heads
        out = self.bytes_per_feature * layer.products["out"].columns
        values, gate = (out, 0) if isinstance(spec, Latent) else (keys, queries * spec.gated)
        copies = key_copies(spec.kv_heads // tensor or 1, context)
        kept = 2 * queries + keys + values + out + 2 * gate + self.tokens * spec.heads / tensor * FP32
        if context > 1:  # the kernel has exchanged copies
            kept += queries + 2 * copies * keys + out
        elif values != keys:  # narrower values are padded
            kept += keys
        working = queries + 2 * copies * keys + self._attention_workspace(queries, copies * keys)
        return Cost(kept, kept + working + queries * (context > 1 or out != queries))

    def _across_delta_net(self, spec: DeltaNet) -> Cost:
        """Count the projections' results, the convolution's, the rule's inputs and output, and two gradients."""
        keys, _, values = (self.bytes_per_feature * size / self.layout.tensor for size in spec.channels)
        mixed, rule = 2 * keys + values, self._delta_rule(spec)
        kept = (2 + (not self.plan.compile) + (self.layout.context > 1)) * mixed + 4 * values + rule.kept
        return Cost(kept, kept + rule.peak - rule.kept)

    def _head(self) -> Cost:
        whole = self.bytes_per_feature * self.shape.hidden
        held = self.norm_factor * self.residual + (2 + self.layout.sequence) * whole
        derivative = whole + self.tokens * self.shape.hidden * FP32
        if self.plan.trains_head:  # no derivative is kept, and the factors' gradients are made in fp32
            factors = sum(map(math.prod, self.plan.table_sites[1].shapes().values()))
            return Cost(0, max(held + self.chunk() + 2 * FP32 * factors, self._norm().peak))
        return Cost(0, max(held + max(self.chunk(), derivative), self._norm().peak))

    def _segments(self, layers: Sequence[Layer]) -> Iterator[Cost]:
        recompute = self.plan.recompute
        halves = []
        for layer, alike in groupby(layers):
            feed_forward = chain([self._feed_forward(layer), *[self._norm()] * layer.spec.more_norms])
            halves += [(self._mixer(layer), feed_forward)] * len(list(alike))
        count = recompute.num_layers or 0
        if recompute.method == "uniform":
            for group in batched(halves, count if self.is_megatron else 1):
                yield self._recomputed(chain(half for pair in group for half in pair))
            return
        for pair in halves[:count]:
            yield from map(self._recomputed, pair if self.is_megatron else [chain(pair)])
        for pair in halves[count:]:
            yield from pair

    def _recomputed(self, cost: Cost) -> Cost:
        """A recomputed part keeps only its input. Backward also holds its output, and the next offloaded input."""
        offload = bool(self.plan.recompute.offload)
        return Cost(0 if offload else self.residual, cost.peak + (1 + offload) * self.residual)

    def _norm(self) -> Cost:
        kept = self.residual * (1 if self.plan.compile else self.norm_factor)
        working = self.residual if self.plan.compile else 4 * FP32 * self.residual_tokens * self.shape.hidden
        return Cost(kept, kept + self.residual + working)

    def _input(self, product: Product, normed: bool = False) -> float:
        """Only an adapter makes a product keep anything: its input, and its narrow result."""
        if not product.rank:
            return 0
        rows = self._routed_rows() if product.experts else self.tokens
        size = self.plan.value_bytes
        kept = 0 if normed and "layernorm" in self.modules and self.is_megatron else rows * product.columns * size
        if self.plan.settings.lora.dropout:
            kept = rows * product.columns * (size + 1)  # the dropped input and its mask
        if self.plan.settings.lora.dora:
            kept += rows * product.rows * size
        return kept + rows * working_rank(self.plan, product) * size

    def _mixer(self, layer: Layer) -> Cost:
        spec, products = layer.spec.mixer, layer.products
        cost = self._delta_net(spec, products) if isinstance(spec, DeltaNet) else self._attention(spec, products)
        return chain([self._norm(), cost])

    def _delta_net(self, spec: DeltaNet, products: dict[str, Product]) -> Cost:
        keys, _, values = (self.bytes_per_feature * size / self.layout.tensor for size in spec.channels)
        mixed, is_ours = 2 * keys + values, self.is_megatron
        # Around the rule: the convolution's input or activation, and its result; the gate, and the output's factors.
        gating = values * (4 if is_ours else 1 + 3 * self.norm_factor)
        kept = 2 * mixed + gating + self._input(products["qkv"], normed=True) + self._input(products["out"])
        rule = self._delta_rule(spec)
        freed = gating * (is_ours and not self.plan.runs_fla)  # by the time that the plain rule is run again
        return Cost(kept + rule.kept, kept + rule.peak - freed + self.residual)

    def _delta_rule(self, spec: DeltaNet) -> Cost:
        """For each token of a head, the rule makes vectors, rows of a chunk's matrices, and a share of a state."""
        keys, _, values = (self.bytes_per_feature * size / self.layout.tensor for size in spec.channels)
        state = spec.key_dim * spec.value_dim / DELTA_CHUNK
        heads = self.tokens * spec.value_heads / self.layout.tensor
        if self.plan.runs_fla:
            kept = 2 * keys + values * (not self.is_megatron) + heads * DELTA_CHUNK * self.plan.value_bytes
            return Cost(kept, kept + heads * (8 * (spec.key_dim + spec.value_dim) + 2 * state) * self.plan.value_bytes)
        if not self.is_megatron:  # transformers' plain rule keeps what it makes, where ours makes it again
            vectors = 12 if self.plan.dtype == "float32" else 8  # with no cast to lay them out, products copy them
            kept = heads * (vectors * spec.key_dim + 3 * spec.value_dim + 5 * DELTA_CHUNK + state) * FP32
            return Cost(kept, kept + 4 * values * self.norm_factor)
        made = heads * (6 * spec.key_dim + 9 * spec.value_dim + 9 * DELTA_CHUNK + state) * FP32
        return Cost(2 * keys, 2 * keys + made)

    def _attention(self, spec: Attention | Latent, layer: dict[str, Product]) -> Cost:
        queries = self.bytes_per_feature * spec.heads * spec.head_dim / self.layout.tensor
        keys = queries * max(spec.kv_heads, self.layout.tensor) / spec.heads
        out = self.bytes_per_feature * layer["out"].columns
        kept = sum(self._input(layer[name], normed=True) for name in ("qkv", "q_down") if name in layer)
        kept += self._latent(layer, queries) if isinstance(spec, Latent) else self._grouped_query(spec, queries, keys)
        turned = spec.rope_dim if isinstance(spec, Latent) else spec.head_dim
        kept += 2 * self.bytes_per_feature * turned  # RoPE's sines
        # Its input is the kernel's output, which is counted, unless dropout makes a copy.
        kept += max(self._input(layer["out"]) - out * (not self.plan.settings.lora.dropout), 0)
        working = self.residual + 2 * queries + 4 * keys + self._attention_workspace(queries, keys)
        return Cost(kept, kept + working)

    def _attention_workspace(self, queries: float, keys: float) -> float:
        """On a GPU, backward holds the queries' gradient in fp32, and the keys' and values' for each query head."""
        settings, widen = self.plan.settings, FP32 / self.plan.value_bytes
        if self.plan.gpu is None:
            return 0
        if not (settings.data.packing and settings.train.share_prefixes):
            return (widen + 2) * queries
        copies = most_call_keys(self.plan.largest_pack) / self.plan.largest_pack
        return (widen + 1 + 2 * copies) * queries + (2 * widen + (4 + widen) * copies) * keys

    def _grouped_query(self, spec: Attention, queries: float, keys: float) -> float:
        """Count the kernel's queries, keys, values and output, and what the steps around it keep."""
        context, has_norms = self.layout.context, spec.qk_norm
        copies = key_copies(spec.kv_heads // self.layout.tensor or 1, context)
        kept = 2 * queries + 2 * copies * keys + 3 * queries * spec.gated  # a gate, its sigmoid and their product
        if context > 1:  # the kernel has exchanged copies, so these are kept beside its own
            kept += queries * ("core_attn" not in self.modules) + keys * has_norms
        if has_norms:
            return kept + (queries + keys + keys * spec.v_norm) * self.norm_factor
        return kept + (queries + keys) * (context == 1 and self.is_megatron)  # v is a view of the whole product

    def _latent(self, layer: dict[str, Product], queries: float) -> float:
        out = self.bytes_per_feature * layer["out"].columns
        # Narrower values are padded to the queries' size, and the output is cut back. Others are a view.
        kept = 4 * queries + (out if out != queries else self.bytes_per_feature * layer["kv_up"].rows - queries)
        for down, up in (("q_down", "q_up"), ("kv_down", "kv_up")):
            if down in layer:
                kept += self.bytes_per_feature * layer[down].rows + self._input(layer[up])
        return kept

    def _feed_forward(self, whole: Layer) -> Cost:
        layer = whole.products
        if "expert_down" in layer:
            cost, module = self._mixture(layer), "moe"
        else:
            cost, module = self._mlp(layer["gate_up"], layer["down"]), "mlp"
        if module not in self.modules:
            return chain([self._norm(), cost])
        if not self.is_megatron:
            return chain([self._norm(), Cost(self.residual, cost.peak)])
        if module == "mlp":  # its norm is recomputed with it
            return self._recomputed(chain([self._norm(), cost]))
        kept = 0 if "layernorm" in self.modules else self.residual
        return chain([self._norm(), Cost(kept, cost.peak + 2 * self.residual)])

    def _mlp(self, gate_up: Product, down: Product) -> Cost:
        units = self.bytes_per_feature * down.columns
        if self._is_fused(gate_up) and self._is_fused(down):  # backward makes the activation again
            kept = self._input(gate_up, normed=True) + units + self._input(down)
            return Cost(kept, kept + 3 * units + self.residual)
        kept = self._input(gate_up, normed=True) + (2 if self.is_megatron else 3) * units + self._input(down)
        eager = 4 if down.rank else 5  # an adapter's kept input is freed in time to make room for one
        working = (eager if self.is_megatron and not self.plan.compile else 2) * units
        if self.plan.settings.model.quantize == "nf4":
            working += gate_up.rows * gate_up.columns * self.plan.value_bytes  # dequantised for each use
        return Cost(kept, kept + working + self.residual)

    def _is_fused(self, product: Product) -> bool:
        lora, kernel = self.plan.settings.lora, self.plan.kernel("mlp", product.stacked_rank)
        quantized, biased = bool(self.plan.settings.model.quantize), bool(self.shape.mlp and self.shape.mlp.bias)
        fuses = fuses_mlp(kernel, quantized=quantized, biased=biased, dora=lora.dora, dropout=lora.dropout)
        return self.is_megatron and product.rank > 0 and fuses

    def _routed_rows(self) -> float:
        assert self.shape.experts is not None
        gathered = self.layout.expert_tensor if self.is_megatron else 1
        return self.residual_tokens * self.shape.experts.per_token * gathered

    def _mixture(self, layer: dict[str, Product]) -> Cost:
        experts = self._experts(layer["expert_gate_up"], layer["expert_down"])
        if "down" not in layer:
            return experts
        shared = self._mlp(layer["gate_up"], layer["down"])
        if self.shape.experts and self.shape.experts.shared_gate:  # which keeps what it scales
            shared = chain([shared, Cost(*[self.bytes_per_feature * self.shape.hidden] * 2)])
        return chain([self._recomputed(shared) if "shared_experts" in self.modules else shared, experts])

    def _experts(self, gate_up: Product, down: Product) -> Cost:
        assert self.shape.experts is not None
        layout, routed = self.layout, self._routed_rows() * self.plan.value_bytes
        units, spread = routed * down.columns, routed * self.shape.hidden  # a token has a row for each of its experts
        scores = self.residual_tokens * self.shape.experts.count * 2 * FP32
        kept = scores + self._input(gate_up) + 3 * units + self._input(down)
        if "moe_act" in self.modules and down.rank:
            kept -= units
        working = max(3 * spread, spread + 3 * units)  # the base's result, the adapter's, and their sum
        if not self.is_megatron:  # transformers' activation keeps the results of its own steps
            kept += units * (4 if self.shape.experts.clamp else 1)
        elif self.shape.experts.bias:
            kept += spread  # each row's bias, for the gradient of its weight
        expanded = gate_up.copies * gate_up.rows * gate_up.columns * self.plan.value_bytes
        if self.plan.expert_form:
            working = max(working, expanded + 2 * spread)
        if self.is_megatron and max(layout.expert, layout.expert_tensor, layout.pipeline) > 1:
            working += spread / layout.expert_tensor + spread * (layout.expert > 1)  # the rows as sent and as received
        mean, worst = (UNEVEN_MEAN, UNEVEN_WORST) if layout.expert > 1 else (1, 1)
        return Cost(mean * kept, worst * (kept + working) + self.residual)
