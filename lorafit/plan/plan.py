"""An engine's settings with every `auto` decided: what a Trainer is built from."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from lorafit.adapters.spec import AdapterSpec, TableSite
from lorafit.config.engine import EngineSettings, RecomputeConfig
from lorafit.kernels.choice import CPU, candidates
from lorafit.models.families.spec import ModelShape
from lorafit.models.families.vision import Vision
from lorafit.plan.gpus import NODE_GPUS, TYPICAL_CARD, Gpu, ranks_on_a_node
from lorafit.plan.layout import Layout

type Loader = Literal["native", "bridge", "transformers"]
type SamplerBackend = Literal["vllm", "transformers"]


@dataclass(frozen=True)
class Plan:
    settings: EngineSettings  # its backend is decided; its other keys keep their `auto`, and are decided below
    shape: ModelShape | None  # None for a family outside our table
    layout: Layout
    dtype: Literal["bfloat16", "float32"]
    recompute: RecomputeConfig  # spelt out in full, with no `auto`
    micro_batch_tokens: int
    compile: bool
    sampler: SamplerBackend = "transformers"
    merge_lora: bool = True  # under `auto`, outside servers that take no adapter are sent merged weights anyway
    lora_slot_values: int = 0  # vLLM sets aside this many values for an adapter that is not merged
    rollout_tensor: int = 1
    offload_base: bool = False
    loader: Loader = "native"
    gpu: Gpu | None = None  # None on a CPU. Unequal GPUs count as the smallest and the oldest among them
    nodes: int = 1
    is_elsewhere: bool = False  # the plan is for GPUs that the user named, and not for this machine's
    host_memory: float | None = None  # GiB; None unless the job's nodes are like this one
    lookalike: ModelShape | None = None  # stands in for a missing shape, in checks and estimates only
    lookalike_excess: float = 1  # the lookalike may overstate the model by this factor
    has_recurrent_layers: bool = False  # a lookalike does not show these
    spec: AdapterSpec | None = None  # the largest adapter; None without a shape
    surveyed_spec: AdapterSpec | None = None  # the same for a model with no shape, if it could be built
    vision: Vision | None = None  # set if the run has images, so that memory is planned for the tower
    teacher: "Plan | None" = None  # a second model on the same ranks, which `placed_teacher` lays out
    teacher_spec: AdapterSpec | None = None  # a teacher that is an adapter on the same base
    reasons: tuple[str, ...] = ()  # what was chosen in place of the usual setting, and why
    warnings: tuple[str, ...] = ()

    @property
    def gpu_memory(self) -> float | None:
        """The memory of each GPU, in GiB."""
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
        """How many copies of the model sample, if lorafit starts them."""
        return max((self.settings.rollout.own_gpus or self.layout.ranks) // self.rollout_tensor, 1)

    @property
    def sizes(self) -> ModelShape | None:
        """The shape that checks and estimates go by."""
        return self.shape or self.lookalike

    @property
    def adapter(self) -> AdapterSpec | None:
        """The largest adapter, by whichever way it is known."""
        return self.spec or self.surveyed_spec

    @property
    def table_sites(self) -> tuple[TableSite, ...]:
        """What the largest adapter does to the embedding and the head."""
        return self.adapter.tables if self.adapter else ()

    @property
    def trains_embedding(self) -> bool:
        return self.adapter is not None and self.adapter.trains_embedding

    @property
    def trains_head(self) -> bool:
        return bool(self.table_sites and self.table_sites[1].shapes())

    @property
    def unties(self) -> bool:
        return self.adapter is not None and self.adapter.unties

    @property
    def expert_form(self) -> Literal["mxfp4", "nf4"] | None:
        """How the routed experts are kept, if in four bits."""
        if self.settings.backend != "megatron" or not (self.sizes and self.sizes.experts):
            return None
        return "mxfp4" if self.sizes.experts.mxfp4 else "nf4" if self.settings.model.quantize_experts else None

    @property
    def quantizes_base(self) -> bool:
        """Whether the trainer's base differs from the checkpoint's, as it is quantised while it loads."""
        return bool(self.settings.model.quantize) or self.expert_form == "nf4"

    @property
    def stage_layers(self) -> int | None:
        """How many layers the longest pipeline stage has."""
        return max(self.layout.stage_layers(self.sizes.layers)) if self.sizes else None

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def is_packed(self) -> bool:
        """Whether examples share a micro-batch. fsdp2 runs a delta net one example at a time."""
        goes_alone = self.settings.backend == "fsdp2" and self.shape and self.shape.delta_net
        return self.settings.data.packing and not goes_alone

    @property
    def largest_pack(self) -> int:
        """The most tokens in a micro-batch. An example or a pair that is longer than the budget goes alone."""
        settings = self.settings
        return max(settings.largest_unit, self.micro_batch_tokens) if self.is_packed else settings.data.max_length

    @property
    def step_sequences(self) -> int:
        return self.settings.usage.step_sequences

    @property
    def samples_beside(self) -> bool:
        """Whether a sampler shares the trainer's GPUs."""
        return self.settings.samples and self.settings.rollout.colocate and self.gpu_memory is not None

    @property
    def can_replay(self) -> bool:
        """Whether CUDA graphs can hold the layers: no collective, random number or wait for the device is in them."""
        settings, layout, shape = self.settings, self.layout, self.shape
        if not (settings.train.cuda_graphs and self.compile and settings.backend == "megatron" and self.gpu):
            return False
        is_dense = shape is not None and shape.experts is None and shape.delta_net is None
        is_plain = self.recompute.granularity == "none" and not (settings.lora.dropout or settings.model.quantize)
        is_plain &= not self.trains_embedding
        # The transformers sampler's thread may use CUDA during a recording, even on a GPU of its own.
        is_alone = not self.samples_beside and not (settings.samples and self.sampler == "transformers")
        return is_dense and is_plain and layout.data == layout.ranks and is_alone

    @property
    def runs_fla(self) -> bool:
        """Whether the delta rule is fla-core's. On a GPU transformers takes that whatever the table says."""
        if self.gpu is None or not (self.sizes and self.sizes.delta_net):
            return False
        return self.settings.backend == "fsdp2" or self.kernel("delta_rule", self.sizes.delta_net.key_dim) == "fla"

    def changed(self, **sections: dict[str, Any]) -> "Plan":
        """A copy in which these keys of the settings are replaced. What was decided is not decided again."""
        return replace(self, settings=self.settings.changed(**sections))

    def kernel(self, operation: str, size: int = 0) -> str:
        """The kernel that the run tries first for this operation."""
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
