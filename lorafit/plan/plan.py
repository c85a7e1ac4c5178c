"""A recipe with every `auto` decided: what a Trainer is built from."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from lorafit.adapters.spec import AdapterSpec
from lorafit.config.recompute import RecomputeConfig
from lorafit.config.schema import Config
from lorafit.kernels.choice import CPU, candidates
from lorafit.models.families.spec import ModelShape
from lorafit.plan.gpus import NODE_GPUS, TYPICAL_CARD, Gpu, ranks_on_a_node
from lorafit.plan.layout import Layout

type Loader = Literal["native", "bridge", "transformers"]
type SamplerBackend = Literal["vllm", "transformers"]


@dataclass(frozen=True)
class Plan:
    config: Config  # its backend is never auto; the other keys keep theirs, and are decided below
    shape: ModelShape | None  # None for a family outside our table
    layout: Layout
    dtype: Literal["bfloat16", "float32"]
    recompute: RecomputeConfig  # never auto; full has its method and num_layers, selective its modules
    micro_batch_tokens: int
    compile: bool
    sampler: SamplerBackend = "transformers"
    merge_lora: bool = True  # under `auto`, outside servers that take no adapter are sent merged weights anyway
    lora_slot_values: int = 0  # that vLLM sets aside for an adapter that is not merged
    rollout_tensor: int = 1
    offload_base: bool = False
    loader: Loader = "native"
    gpu: Gpu | None = None  # None on a CPU; of unequal ones, the least memory and the oldest architecture
    nodes: int = 1
    is_elsewhere: bool = False  # for GPUs that were named, in place of this machine's
    host_memory: float | None = None  # GiB; None unless the job's nodes are like this one
    lookalike: ModelShape | None = None  # stands in for a missing shape, in checks and estimates only
    lookalike_excess: float = 1  # the factor by which that may overstate the model
    has_recurrent_layers: bool = False  # which a lookalike does not show
    spec: AdapterSpec | None = None  # of `shape`
    teacher: "Plan | None" = None  # of a second model on the same ranks, which `placed_teacher` lays out
    teacher_spec: AdapterSpec | None = None  # of a teacher that is an adapter on `shape`
    reasons: tuple[str, ...] = ()  # what was chosen in place of the usual setting, and why
    warnings: tuple[str, ...] = ()

    @property
    def gpu_memory(self) -> float | None:
        """GiB of each GPU."""
        return self.gpu.memory_gib if self.gpu else None

    @property
    def capability(self) -> int | None:
        return self.gpu.capability if self.gpu else None

    @property
    def node_gpus(self) -> int:
        """How many GPUs a node holds, or is taken to."""
        return self.layout.ranks // self.nodes if self.nodes > 1 else NODE_GPUS

    @property
    def node_ranks(self) -> int:
        """The trainer's ranks on each node. A job for other machines may be too large for one node."""
        ranks = self.layout.ranks
        return ranks // self.nodes if self.nodes > 1 or self.host_memory or not self.gpu else ranks_on_a_node(ranks)

    @property
    def engines(self) -> int:
        """The copies of the model that sample, where lorafit starts them."""
        return max((self.config.rollout.own_gpus or self.layout.ranks) // self.rollout_tensor, 1)

    @property
    def sizes(self) -> ModelShape | None:
        return self.shape or self.lookalike

    @property
    def expert_form(self) -> Literal["mxfp4", "nf4"] | None:
        """How the routed experts are kept, if in four bits."""
        if self.config.backend != "megatron" or not (self.sizes and self.sizes.experts):
            return None
        return "mxfp4" if self.sizes.experts.mxfp4 else "nf4" if self.config.model.quantize_experts else None

    @property
    def quantizes_base(self) -> bool:
        """Whether the trainer's base differs from the checkpoint's, as it is quantised while it loads."""
        return bool(self.config.model.quantize) or self.expert_form == "nf4"

    @property
    def stage_layers(self) -> int | None:
        """Layers on the longest pipeline stage."""
        return max(self.layout.stage_layers(self.sizes.layers)) if self.sizes else None

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def is_packed(self) -> bool:
        """fsdp2 runs a delta net one example at a time."""
        return self.config.data.packing and not (self.config.backend == "fsdp2" and self.shape and self.shape.delta_net)

    @property
    def largest_pack(self) -> int:
        """In tokens. An example or a pair that is longer than the budget goes alone."""
        return max(self.config.largest_unit, self.micro_batch_tokens) if self.is_packed else self.config.data.max_length

    @property
    def step_sequences(self) -> int:
        config = self.config
        return config.train.batch_size * (config.grpo.group_size if config.samples else 1 + (config.task == "dpo"))

    @property
    def samples_beside(self) -> bool:
        """Whether a sampler shares the trainer's GPUs."""
        return self.config.samples and self.config.rollout.colocate and self.gpu_memory is not None

    @property
    def can_replay(self) -> bool:
        """Whether CUDA graphs can hold the layers: no collective, random number or wait for the device is in them."""
        config, layout, shape = self.config, self.layout, self.shape
        is_tuned = config.train.cuda_graphs and self.compile and config.backend == "megatron" and self.gpu is not None
        is_dense = shape is not None and shape.experts is None and shape.delta_net is None
        is_plain = self.recompute.granularity == "none" and not (config.lora.dropout or config.model.quantize)
        return is_tuned and is_dense and is_plain and layout.data == layout.ranks and not self.samples_beside

    @property
    def runs_fla(self) -> bool:
        """Whether the delta rule is fla-core's. On a GPU transformers takes that whatever the table says."""
        if self.gpu is None or not (self.sizes and self.sizes.delta_net):
            return False
        return self.config.backend == "fsdp2" or self.kernel("delta_rule", self.sizes.delta_net.key_dim) == "fla"

    def changed(self, **sections: dict[str, Any]) -> "Plan":
        """With these keys of the recipe's sections replaced. What was decided is not decided again."""
        return replace(self, config=self.config.changed(**sections))

    def kernel(self, operation: str, size: int = 0) -> str:
        """The one that the run tries first."""
        capability = self.gpu and (self.gpu.capability or TYPICAL_CARD.capability)
        return candidates(operation, capability or CPU, self.dtype, size)[0]

    def choices(self) -> str:
        """The settings that trade speed for memory, in a line."""
        recompute = self.recompute
        details: list[str] = [*(recompute.modules or ())]
        if recompute.granularity == "full":
            details = [f"{recompute.method}, num_layers {recompute.num_layers}"]
            details += ["offloaded"] if recompute.offload else []
            details += [f"tiles of {recompute.tile_tokens:,} tokens"] if recompute.tile_tokens else []
        line = f"recompute {recompute.granularity}" + (f" ({', '.join(details)})" if details else "")
        line += f", micro-batches of {self.micro_batch_tokens:,} tokens"
        return line + (", base on the host while sampling" if self.offload_base else "")
