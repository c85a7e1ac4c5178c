"""A model as a spec for each layer. The plan, the adapter's targets and the Megatron model are all made from these.

A layer is a mixer and a feed-forward part. Each states its matrix products (`stacks`), its other weights (`tensors`)
and what the tensor ranks split (`split_sizes`). Names are the checkpoint's, within the layer.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from lorafit.models.storage import INTERLEAVED_FAMILIES, STACKED_FAMILIES, Projection, Table

type Side = Literal["rows", "columns"]
type Shapes = dict[str, tuple[int, ...]]

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


class Stack(NamedTuple):
    """Projections that read the same input, and run as one product."""

    module: str  # that holds them; empty for the layer itself
    outputs: dict[str, int]  # each one's features
    inputs: int
    along: Side | None  # the side that the tensor ranks split
    bias: bool = False
    sections: tuple[int, ...] = ()  # of the first one's rows, where each section is split by itself
    is_expert: bool = False  # each routed expert has one like it, under `module.<number>`


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention."""

    module: ClassVar = "self_attn"

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    v_norm: bool = False  # it has no weight; only fsdp2 runs it
    gated: bool = False  # q_proj follows each head with a sigmoid gate for its output
    sinks: bool = False  # each head has one more logit, which takes weight and gives no value

    def stacks(self, hidden: int) -> dict[str, Stack]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        outputs = {"q_proj": queries * (1 + self.gated), "k_proj": keys, "v_proj": keys}
        return {
            "qkv": Stack(self.module, outputs, hidden, "rows", self.qkv_bias),
            "out": Stack(self.module, {"o_proj": hidden}, queries, "columns", self.out_bias),
        }

    def tensors(self, hidden: int) -> Shapes:
        shapes: Shapes = {f"{self.module}.{x}_norm.weight": (self.head_dim,) for x in "qk" if self.qk_norm}
        return shapes | ({f"{self.module}.sinks": (self.heads,)} if self.sinks else {})

    def split_sizes(self) -> dict[str, int]:
        return {"attention heads": self.heads}

    def cache_values(self, tensor: int) -> float:
        """What a sampler keeps of each token, on one of its `tensor` ranks."""
        return 2 * max(self.kv_heads / tensor, 1) * self.head_dim


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. A query or key head is `plain_dim` values without RoPE, then `rope_dim` with."""

    module: ClassVar = "self_attn"
    window: ClassVar = None

    heads: int
    q_rank: int | None
    kv_rank: int
    plain_dim: int
    rope_dim: int
    value_dim: int
    interleaved_rope: bool
    bias: bool = False  # of the narrow projections

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def head_dim(self) -> int:
        return self.plain_dim + self.rope_dim

    def stacks(self, hidden: int) -> dict[str, Stack]:
        module, queries = self.module, self.heads * self.head_dim
        stacks = {"qkv": Stack(module, {"q_proj": queries}, hidden, "rows")}
        if self.q_rank:
            stacks = {
                "q_down": Stack(module, {"q_a_proj": self.q_rank}, hidden, None, self.bias),
                "q_up": Stack(module, {"q_b_proj": queries}, self.q_rank, "rows"),
            }
        return stacks | {
            "kv_down": Stack(module, {"kv_a_proj_with_mqa": self.kv_rank + self.rope_dim}, hidden, None, self.bias),
            "kv_up": Stack(module, {"kv_b_proj": self.heads * (self.plain_dim + self.value_dim)}, self.kv_rank, "rows"),
            "out": Stack(module, {"o_proj": hidden}, self.heads * self.value_dim, "columns"),
        }

    def tensors(self, hidden: int) -> Shapes:
        ranks = {"q": self.q_rank, "kv": self.kv_rank}
        return {f"{self.module}.{x}_a_layernorm.weight": (rank,) for x, rank in ranks.items() if rank}

    def split_sizes(self) -> dict[str, int]:
        return {"attention heads": self.heads}

    def cache_values(self, tensor: int) -> float:
        return self.kv_rank + self.rope_dim


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net: a short convolution, then linear attention whose state decays and is corrected."""

    module: ClassVar = "linear_attn"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    by_key_head: bool = False  # two projections, whose rows go key head by key head, in place of four

    @property
    def channels(self) -> tuple[int, int, int]:
        """The convolution's channels for queries, keys and values."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim

    def stacks(self, hidden: int) -> dict[str, Stack]:
        mixed, values, heads = sum(self.channels), self.channels[2], self.value_heads
        outputs = {"in_proj_qkv": mixed, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        first = Stack(self.module, outputs, hidden, "rows", sections=self.channels)
        if self.by_key_head:
            first = Stack(self.module, {"in_proj_qkvz": mixed + values, "in_proj_ba": 2 * heads}, hidden, "rows")
        return {"qkv": first, "out": Stack(self.module, {"out_proj": hidden}, values, "columns")}

    def tensors(self, hidden: int) -> Shapes:
        return {
            f"{self.module}.conv1d.weight": (sum(self.channels), 1, self.taps),
            f"{self.module}.A_log": (self.value_heads,),
            f"{self.module}.dt_bias": (self.value_heads,),
            f"{self.module}.norm.weight": (self.value_dim,),
        }

    def split_sizes(self) -> dict[str, int]:
        return {"linear-attention key heads": self.key_heads}

    def state_bytes(self, value_bytes: int) -> int:
        """What a sampler keeps of a whole sequence: the rule's state in fp32, and the convolution's last inputs."""
        return 4 * self.value_heads * self.key_dim * self.value_dim + value_bytes * (self.taps - 1) * sum(self.channels)


@dataclass(frozen=True)
class Mlp:
    width: int
    bias: bool = False
    module: str = "mlp"
    names: tuple[str, str, str] = MLP_NAMES

    def stacks(self, hidden: int) -> dict[str, Stack]:
        gate, up, down = self.names
        return {
            "gate_up": Stack(self.module, {gate: self.width, up: self.width}, hidden, "rows", self.bias),
            "down": Stack(self.module, {down: hidden}, self.width, "columns", self.bias),
        }

    def tensors(self, hidden: int) -> Shapes:
        return {}

    def split_sizes(self) -> dict[str, int]:
        return {"MLP units": self.width}


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    width: int
    normalize: bool  # the chosen experts' weights sum to one
    module: str = "mlp"
    names: tuple[str, str, str] = MLP_NAMES
    router: str = "gate"
    bias: bool = False  # of the router and the routed experts
    shared_width: int = 0
    shared_name: str = "shared_experts"
    shared_gate: bool = False  # a sigmoid of the input scales the shared expert
    sigmoid: bool = False  # sigmoid scores, chosen with a frozen bias
    groups: int = 1
    groups_per_token: int = 1
    scale: float = 1.0
    clamp: tuple[float, float] | None = None  # the slope and the limit of a clamped SwiGLU
    mxfp4: bool = False  # how the checkpoint stores them

    @property
    def shared(self) -> Mlp | None:
        return Mlp(self.shared_width, module=f"{self.module}.{self.shared_name}") if self.shared_width else None

    def chosen_share(self, tokens: float) -> float:
        """The share of the experts that so many tokens are expected to be routed to."""
        return 1 - (1 - self.per_token / self.count) ** tokens

    def stacks(self, hidden: int) -> dict[str, Stack]:
        expert = Mlp(self.width, self.bias, f"{self.module}.experts", self.names).stacks(hidden)
        routed = {f"expert_{name}": stack._replace(is_expert=True) for name, stack in expert.items()}
        return routed | (self.shared.stacks(hidden) if self.shared else {})

    def tensors(self, hidden: int) -> Shapes:
        router = f"{self.module}.{self.router}"
        shapes: Shapes = {f"{router}.weight": (self.count, hidden)}
        if self.bias:
            shapes[f"{router}.bias"] = (self.count,)
        if self.sigmoid:
            shapes[f"{router}.e_score_correction_bias"] = (self.count,)
        if self.shared_gate:
            shapes[f"{self.module}.{self.shared_name}_gate.weight"] = (1, hidden)
        return shapes

    def split_sizes(self) -> dict[str, int]:
        """The routed experts are split by ranks of their own."""
        return {"units in the shared expert": self.shared_width}


@dataclass(frozen=True)
class LayerSpec:
    mixer: Attention | Latent | DeltaNet
    feed_forward: Mlp | Experts
    more_norms: int = 0  # besides the one before each half; only fsdp2 runs such layers

    def stacks(self, hidden: int) -> dict[str, Stack]:
        return self.mixer.stacks(hidden) | self.feed_forward.stacks(hidden)

    def tensors(self, hidden: int) -> Shapes:
        norms: Shapes = {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
        return norms | self.mixer.tensors(hidden) | self.feed_forward.tensors(hidden)


class ParameterCounts(NamedTuple):
    """A model's parameters, without norms, biases and routers."""

    vocabulary: int  # the embedding and the head
    dense: int
    routed: int  # the routed experts


@dataclass(frozen=True)
class ModelShape:
    family: str  # model_type
    hidden: int
    vocab: int
    norm_eps: float
    tied: bool
    specs: tuple[LayerSpec, ...]
    prefix: str = "model"  # of the decoder's names
    norm_offset: float = 0  # added to the weights of the norms, but for a delta net's
    capped: bool = False  # its logits go through a tanh; only fsdp2 runs such a head
    block_fp8: bool = False  # the checkpoint stores its projections in FP8
    added_rows: int = 0  # of `vocab`, those that the checkpoint lacks

    def with_rows(self, needed: int) -> "ModelShape":
        """Grow the embedding and the head, if they have fewer rows than this."""
        return replace(self, vocab=needed, added_rows=needed - self.vocab) if needed > self.vocab else self

    def tables(self) -> tuple[Table, ...]:
        sizes = self.vocab, self.vocab - self.added_rows, self.hidden
        return Table(f"{self.prefix}.embed_tokens", *sizes, False, self.tied), Table("lm_head", *sizes, True, self.tied)

    @property
    def layers(self) -> int:
        return len(self.specs)

    @cached_property
    def kinds(self) -> list[Attention | Latent | DeltaNet | Mlp | Experts]:
        """The distinct halves of its layers."""
        return list(dict.fromkeys(half for spec in self.specs for half in (spec.mixer, spec.feed_forward)))

    @cached_property
    def mixer_counts(self) -> Counter[Attention | Latent | DeltaNet]:
        """How many layers have each mixer."""
        return Counter(spec.mixer for spec in self.specs)

    @cached_property
    def parameter_counts(self) -> ParameterCounts:
        stacks = [stack for spec in self.specs for stack in spec.stacks(self.hidden).values()]
        dense = sum(stack.inputs * sum(stack.outputs.values()) for stack in stacks if not stack.is_expert)
        one_expert = sum(stack.inputs * sum(stack.outputs.values()) for stack in stacks if stack.is_expert)
        routed = one_expert * self.experts.count if self.experts else 0
        return ParameterCounts((2 - self.tied) * self.vocab * self.hidden, dense, routed)

    @cached_property
    def attention(self) -> Attention | Latent:
        """The first attention layer's spec. A model with none gets the smallest, which constrains nothing."""
        return next((each for each in self.kinds if isinstance(each, Attention | Latent)), Attention(1, 1, 8))

    @cached_property
    def delta_net(self) -> DeltaNet | None:
        return next((each for each in self.kinds if isinstance(each, DeltaNet)), None)

    @cached_property
    def mlp(self) -> Mlp | None:
        return next((each for each in self.kinds if isinstance(each, Mlp)), None)

    @cached_property
    def experts(self) -> Experts | None:
        return next((each for each in self.kinds if isinstance(each, Experts)), None)

    @property
    def mlp_width(self) -> int:
        """The width of the first feed-forward part, or of each of its experts."""
        return self.specs[0].feed_forward.width

    def layer_name(self, layer: int) -> str:
        return f"{self.prefix}.layers.{layer}"

    def projections(self) -> Iterator[Projection]:
        """Every linear layer that can take an adapter, under its name in the checkpoint."""
        for layer in range(self.layers):
            yield from self._layer_projections(layer)

    def _layer_projections(self, layer: int) -> Iterator[Projection]:
        spec = self.specs[layer]
        for stack in spec.mixer.stacks(self.hidden).values():
            yield from self.stack_projections(layer, stack)
        stacks = spec.feed_forward.stacks(self.hidden).values()
        for expert in range(spec.feed_forward.count) if isinstance(spec.feed_forward, Experts) else ():
            yield from (p for stack in stacks if stack.is_expert for p in self.stack_projections(layer, stack, expert))
        yield from (p for stack in stacks if not stack.is_expert for p in self.stack_projections(layer, stack))

    def stack_projections(self, layer: int, stack: Stack, expert: int = 0) -> list[Projection]:
        module = f"{self.layer_name(layer)}.{stack.module}".removesuffix(".") + f".{expert}" * stack.is_expert
        storage = [stack.is_expert and self.family in each for each in (STACKED_FAMILIES, INTERLEAVED_FAMILIES)]
        return [
            Projection(f"{module}.{name}", stack.inputs, outputs, stack.is_expert, *storage)
            for name, outputs in stack.outputs.items()
        ]

    def weights(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The name and shape of each weight of the text model, with the routed experts one by one."""
        yield f"{self.prefix}.embed_tokens.weight", (self.vocab, self.hidden)
        yield f"{self.prefix}.norm.weight", (self.hidden,)
        if not self.tied:
            yield "lm_head.weight", (self.vocab, self.hidden)
        for layer, spec in enumerate(self.specs):
            yield from ((f"{self.layer_name(layer)}.{name}", size) for name, size in spec.tensors(self.hidden).items())
            experts = spec.feed_forward.count if isinstance(spec.feed_forward, Experts) else 0
            for stack in spec.stacks(self.hidden).values():
                copies = range(experts if stack.is_expert else 1)
                for each in (p for expert in copies for p in self.stack_projections(layer, stack, expert)):
                    yield f"{each.module}.weight", (each.out_features, each.in_features)
                    if stack.bias:
                        yield f"{each.module}.bias", (each.out_features,)
