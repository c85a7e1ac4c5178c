"""An engine's settings. They keep the recipe's section names, so that a message names the same key for both."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from lorafit.config.lora import LoraConfig
from lorafit.config.model import ModelConfig
from lorafit.config.rollout import RolloutConfig
from lorafit.config.section import Section
from lorafit.config.teacher import TeacherSettings

Backend = Literal["auto", "megatron", "fsdp2"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Size = PositiveInt | Literal["auto"]
RecomputeModule = Literal["core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts"]

SMALLEST_TILE = 4  # tokens. A smaller size could leave a tile of one token, which is compiled separately


class ParallelConfig(Section):
    tensor: Size = "auto"
    """Ranks that split each layer's weights. While every key here is `auto`, the run chooses its own layout; once any
    is stated, the other sizes are 1."""
    pipeline: Size = "auto"
    """Stages that the layers are divided among."""
    context: Size = "auto"
    """Ranks that split each sequence."""
    expert: Size = "auto"
    """Ranks that the experts are divided among."""
    sequence: bool | Literal["auto"] = "auto"
    """Also split the activations between layers over the tensor ranks. `auto` does so when `tensor` is above 1."""

    @property
    def is_stated(self) -> bool:
        return any(value != "auto" for _, value in self)

    def size(self, axis: str) -> int:
        """The stated size of `tensor`, `pipeline`, `context` or `expert`, or 1."""
        size = getattr(self, axis)
        return 1 if size == "auto" else size


class RecomputeConfig(Section):
    granularity: Literal["auto", "none", "selective", "full"] = "auto"
    """How much of the forward pass is run again, to save memory (gradient checkpointing). `auto` takes the least that
    fits, and goes on to `offload` and then to tiles where those are left unset."""
    method: Literal["uniform", "block"] | None = None
    """With `full`. `uniform` (the default) recomputes every layer; `block`, the first `num_layers` of each stage."""
    num_layers: PositiveInt | None = None
    """With `full`: layers between kept inputs (`uniform`) or layers recomputed (`block`), within a pipeline stage."""
    modules: list[RecomputeModule] | None = Field(None, min_length=1)
    """With `selective`: the parts to recompute, by Megatron's names."""
    offload: bool | None = None
    """With `full` or `auto`: keep the layers' inputs in host memory. Unset, only `auto` does, if nothing less fits."""
    tile_tokens: NonNegativeInt | None = None
    """With `full` or `auto`, on Megatron: run everything but attention on at most this many tokens at a time, for long
    sequences. 0 is never. Unset, only `auto` does, if nothing less fits."""

    def problems(self) -> Iterator[str]:
        given = {"method": self.method, "num_layers": self.num_layers, "modules": self.modules}
        if self.granularity != "auto":  # with these, `auto` chooses among the kinds of full recompute
            given |= {"offload": self.offload, "tile_tokens": self.tile_tokens}
        for key, value in given.items():
            needed = "selective" if key == "modules" else "full"
            if value and self.granularity != needed:
                yield (
                    f"recompute.{key}: has no effect when recompute.granularity is {self.granularity}; "
                    f"remove it, or set recompute.granularity={needed}"
                )
        if self.tile_tokens and self.tile_tokens < SMALLEST_TILE:
            yield f"recompute.tile_tokens: is a number of tokens, at least {SMALLEST_TILE}; try 4096, or 0 for no tiles"
        if self.tile_tokens and (self.method == "block" or (self.num_layers or 1) > 1):
            yield (
                "recompute.tile_tokens: tiles recompute every layer by itself; "
                "remove recompute.method and recompute.num_layers"
            )


class MegatronConfig(Section):
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Fields of Megatron's `TransformerConfig`. They are checked against the installed version when the job starts."""


class SequenceSettings(Section):
    """The keys of the recipe's `data` section that concern an engine."""

    max_length: int = Field(2048, ge=2)
    packing: bool = True


class StepSettings(Section):
    """The keys of the recipe's `train` section that concern an engine."""

    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    share_prefixes: bool = True
    compile: bool | Literal["auto"] = "auto"
    cuda_graphs: bool = True
    seed: int = Field(0, ge=0, lt=2**32)


class AdamSettings(Section):
    """The keys of the recipe's `optimizer` section that concern an engine. The rate and the clip go to each step."""

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: float = Field(1e-8, gt=0)
    weight_decay: float = Field(0.0, ge=0)


class Usage(Section):
    """What the engine will be asked to do. The plan's choices follow from it, and no result does."""

    step_sequences: int = 32
    """Sequences in one optimizer step."""
    unit_examples: int = 1
    """Sequences that must share a micro-batch, such as the two of a preference pair."""
    has_reference: bool = False
    """Whether the policy that training starts from is kept, frozen, to be scored."""
    extra_forward_passes: float = 0
    """Forward passes over an average step's sequences, beyond the one that trains and the teacher's."""
    samples: bool = False
    """Whether there is a sampler, which `rollout` describes."""
    group_size: int = 1
    """Completions that are sampled from one prompt."""
    is_multi_turn: bool = False
    """Whether a sampled sequence may grow over several replies."""
    scores_while_sampling: bool = False
    """Whether the model may be scored while the sampler serves, which needs the base on the GPU."""
    probe_tokens: int = 0
    """The longest sequence that is trained on, which the engine tries as it starts. With 0 it tries none."""


class EngineSettings(Section):
    """All that an engine is planned and built from."""

    model: ModelConfig
    backend: Backend = "auto"
    parallel: ParallelConfig = ParallelConfig()
    recompute: RecomputeConfig = RecomputeConfig()
    megatron: MegatronConfig = MegatronConfig()
    rollout: RolloutConfig = RolloutConfig()
    data: SequenceSettings = SequenceSettings()
    train: StepSettings = StepSettings()
    optimizer: AdamSettings = AdamSettings()
    lora: LoraConfig = LoraConfig()
    """The largest adapter, for which memory is planned."""
    teacher: TeacherSettings | None = None
    usage: Usage = Usage()
    output_dir: str = "."
    """Where vLLM's logs go, and the weights for its servers unless `rollout.sync_dir` is set."""

    @property
    def samples(self) -> bool:
        return self.usage.samples

    @property
    def largest_unit(self) -> int:
        """The most tokens that must share a micro-batch."""
        return self.data.max_length * self.usage.unit_examples

    @property
    def teacher_is_base(self) -> bool:
        """Whether the teacher is the model itself, which then needs no second copy."""
        keys = {"path", "revision", "quantize"}
        return self.teacher is not None and self.teacher.model_dump(include=keys) == self.model.model_dump(include=keys)

    def problems(self) -> Iterator[str]:
        yield from self.lora.problems()
        yield from self.recompute.problems()
        if self.backend == "fsdp2" and self.megatron.overrides:
            yield "megatron.overrides: has no effect with backend=fsdp2; remove it"
        if self.backend == "fsdp2" and self.model.loader != "auto":
            yield "model.loader: has no effect with backend=fsdp2; remove it"
