"""An engine's settings. They keep the recipe's section names, so that a message names the same key for both."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from lorafit.config.paths import AdapterPath, NewPath, PathOrHubId, existing
from lorafit.config.section import Section
from lorafit.errors import InputError

FROM_THE_ADAPTER = {"rank", "alpha", "target_modules", "rslora", "dora", "init"}

KEY_VARIABLE = "VLLM_API_KEY"

ADDRESS = re.compile(r"(?i)[a-z]+://|[\w.-]+:\d+(/|$)")  # one without its scheme matches too, so that it is refused
SAME_FAMILY = "Take a teacher of the student's own family."
TEACHER_KEYS = {
    "model.path": "distill.teacher",
    "lora.from_adapter": "distill.teacher",
    "model.revision": "distill.teacher_revision",
    "model.quantize": "distill.teacher_quantize",
    "backend": "distill.teacher_backend",
}
STUDENT_KEY = re.compile(rf"\b({'|'.join(map(re.escape, TEACHER_KEYS))})(?=[:=])")

Backend = Literal["auto", "megatron", "fsdp2"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Size = PositiveInt | Literal["auto"]
RecomputeModule = Literal["core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts"]
# The recipe's `dpo` section shares these two with the engine's `dpo` loss.
DpoLoss = Literal["sigmoid", "ipo", "sigmoid_norm"]
Smoothing = Annotated[float, Field(ge=0, lt=0.5)]

SMALLEST_TILE = 4  # tokens. A smaller size could leave a tile of one token, which is compiled separately


class NewToken(Section):
    """A token to add, with the fields of tokenizer.json's `added_tokens`."""

    content: str = Field(min_length=1)
    """Its text."""
    special: bool = False
    """Decoding may leave it out, as it does an end of turn."""
    normalized: bool = False
    """It is looked for after the text is normalised."""
    lstrip: bool = False
    """It takes in the spaces before it."""
    rstrip: bool = False
    """It takes in the spaces after it."""
    single_word: bool = False
    """It is not matched inside a word."""

    @classmethod
    def of(cls, entry: "str | NewToken") -> "NewToken":
        return cls(content=entry) if isinstance(entry, str) else entry

    def shortest(self) -> "str | NewToken":
        return self.content if self.model_dump(exclude_defaults=True).keys() == {"content"} else self


class ModelConfig(Section):
    path: PathOrHubId
    """The base model: a hub id or a folder. `validate-config` needs only its `config.json`."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The frozen base's type. `auto` is bfloat16 on a GPU from Ampere on, else float32. Adapters are float32."""
    loader: Literal["auto", "native", "bridge"] = "auto"
    """What maps the checkpoint onto Megatron. `auto` uses Megatron-Bridge only for a family that lorafit lacks."""
    quantize: Literal["nf4", "fp8"] | None = None
    """Quantise the base as it loads: `nf4` (QLoRA) to save memory, `fp8` for speed."""
    quantize_experts: bool = False
    """Keep the routed experts in NF4, and expand them a layer at a time. It needs the Megatron backend."""
    chat_template: str | None = None
    """A Jinja file, or the template's text, to use in place of the model's own."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking: false`."""
    image_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Settings for the image processor, such as `size`. They are exported with it."""
    new_tokens: list[Annotated[str, Field(min_length=1)] | NewToken] = Field(default_factory=list)
    """Tokens to add, each as text or as `{content: TEXT, special: true}`. Their rows in the embedding and the LM head
    are trained."""
    vocab_size: PositiveInt | None = None
    """The fewest rows of the embedding and the LM head. They grow by themselves for `new_tokens` and for the adapter
    that a run continues."""
    trust_remote_code: bool = False
    """Let transformers run code that comes with the model."""

    @field_validator("chat_template", mode="before")
    @classmethod
    def _text_or_file(cls, value: Any) -> Any:
        return value if isinstance(value, str) and ("{{" in value or "{%" in value) else existing(value)

    @field_validator("new_tokens", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else [] if value is None else value

    def without_new_tokens(self) -> "ModelConfig":
        return self.model_copy(update={"new_tokens": []})


class LoraConfig(Section):
    rank: int = Field(16, ge=1)
    """Rank of each adapter."""
    alpha: float = Field(32, gt=0)
    """The update is scaled by alpha / rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    target_modules: str | list[str] = Field("all-linear", min_length=1)
    """The projections that get an adapter: `all-linear`, or names such as `q_proj`, `linear_fc1`, `*_proj` and
    `layers.0-7.mlp`. `lm_head` and `embed_tokens` get one only if they are named."""
    exclude_modules: str | list[str] = Field(default_factory=list)
    """Projections to leave out, named in the same way."""
    train_tokens: Literal["untrained"] | list[str | NonNegativeInt] = Field(default_factory=list)
    """Tokens, as text or ids, whose rows in the embedding and the LM head are trained too. `untrained` is all that the
    data uses and the base never learnt, such as a base model's end of turn."""
    type: Literal["canonical", "fused"] = "canonical"
    """`fused` shares one A across q, k and v, and one across gate and up."""
    init: Literal["kaiming", "xavier"] = "kaiming"
    """How A starts; `kaiming` is PEFT's default. B starts at zero."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank)."""
    dora: bool = False
    """Also train each output's magnitude. vLLM serves such an adapter only once it is merged."""
    expert_rank: int | None = Field(None, ge=1)
    """Rank of the routed experts' adapters, where it should differ from `rank`."""
    from_adapter: AdapterPath | None = None
    """A PEFT adapter to continue: its folder, a finished run, or a hub id. Rank, alpha, variant and targets are then
    the adapter's, and so is `model.path` unless it is stated."""

    @field_validator("target_modules", "exclude_modules", mode="before")
    @classmethod
    def _null_is_no_modules(cls, value: Any) -> Any:
        return [] if value is None else value

    @field_validator("train_tokens", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        tokens = [value] if isinstance(value, str | int) and value != "untrained" else value
        if isinstance(tokens, list) and any(isinstance(token, bool) for token in tokens):
            raise ValueError("YAML reads yes, no, true and false as truth values; put the token in quotes")
        return [] if tokens is None else tokens

    @property
    def patterns(self) -> dict[str, list[str]]:
        """The targets and the exclusions, each as a list. One string may hold several, as in `q_proj,v_proj`."""
        keys = {"target_modules": self.target_modules, "exclude_modules": self.exclude_modules}
        texts = {key: names if isinstance(names, str) else ",".join(names) for key, names in keys.items()}
        return {key: text.replace(",", " ").split() for key, text in texts.items()}

    def problems(self) -> Iterator[str]:
        if self.from_adapter and self.init != "kaiming":
            yield "lora.init: it has no effect with lora.from_adapter. Remove one of them."

    @model_serializer(mode="wrap")
    def _leave_out_what_the_adapter_decides(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Otherwise a saved config would state the defaults, and disagree with the adapter when it is run again."""
        unstated = FROM_THE_ADAPTER - self.model_fields_set if self.from_adapter else set()
        return {key: value for key, value in serialize(self).items() if key not in unstated}


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """The sampler. `auto` is vLLM where it is installed or a key here needs it."""
    merge_lora: bool | Literal["auto"] = "auto"
    """Send the sampler merged weights; false sends the adapter alone. `auto` merges, unless vLLM holds a quantised
    checkpoint or the servers at `server_url` take adapters."""
    colocate: bool = True
    """The sampler shares the trainer's GPUs."""
    server_url: str | list[str] | None = None
    """vLLM servers that are already running. Their key is read from the variable `VLLM_API_KEY`."""
    sync_dir: NewPath | None = None
    """A folder that those servers can read under the same path, for weights sent as files; by default the run's."""
    gpus: PositiveInt | None = None
    """How many of the first node's GPUs are vLLM's when not colocated; by default `rollout.tensor`. The transformers
    sampler takes one."""
    tensor: PositiveInt | Literal["auto"] = "auto"
    """GPUs of each vLLM engine. `auto` is 1, unless more are needed to fit or make a step 1.5 times as fast."""
    executable: str | None = None
    """The `vllm` program to start, which may belong to another environment; by default this environment's."""
    vllm_args: dict[str, Any] = Field(default_factory=dict)
    """More options for `vllm serve`, such as `gpu_memory_utilization: 0.6`."""
    offload_base: bool | Literal["auto"] = "auto"
    """Keep the trainer's frozen base on the host while a colocated sampler works. `auto` does so if the sampler
    needs the room, or if the larger KV cache makes a step 1.5 times as fast."""
    overlap: bool | NonNegativeInt = False
    """[Run ahead](grpo.md#running-ahead) (async RL): a sample may be this many steps old when it is trained on. `true`
    is 1, and `false` is on-policy."""
    max_new_tokens: PositiveInt = 512
    """Most tokens in one reply. A prompt that leaves fewer within `data.max_length` is dropped."""
    temperature: float = Field(1.0, gt=0)
    """Sampling temperature; the trainer's log-probs use it too."""
    stop: list[str] = Field(default_factory=list)
    """Strings that end a completion, as its end-of-turn token does."""
    timeout: float = Field(3600.0, gt=0)
    """Seconds that vLLM may take to start, to load weights, or without any progress while it samples."""

    @property
    def servers(self) -> list[str]:
        """The root URL of each server at `server_url`."""
        urls = [self.server_url] if isinstance(self.server_url, str) else self.server_url or []
        return list(map(server_root, urls))

    @property
    def stated_tensor(self) -> int:
        """`tensor`, or 1 where it is left to the plan."""
        return 1 if self.tensor == "auto" else self.tensor

    @property
    def own_gpus(self) -> int:
        """GPUs that lorafit sets aside for vLLM, and the trainer does not get."""
        return 0 if self.colocate or self.servers else self.gpus or self.stated_tensor

    @field_validator("executable", mode="before")
    @classmethod
    def _anchored(cls, value: Any) -> Any:
        return existing(value) if isinstance(value, str) and "/" in value else value

    @field_validator("vllm_args")
    @classmethod
    def _one_spelling(cls, args: dict[str, Any]) -> dict[str, Any]:
        args = {name.lstrip("-").replace("-", "_"): value for name, value in args.items()}
        for name, variable in {"api_key": KEY_VARIABLE, "hf_token": "HF_TOKEN"}.items():
            if name in args:
                raise ValueError(f"the recipe is saved with the run, so give {name} in the variable {variable}")
        return args

    @field_validator("server_url")
    @classmethod
    def _plain_urls(cls, value: str | list[str] | None) -> str | list[str] | None:
        for url in [value] if isinstance(value, str) else value or []:
            check_server_url(url)
        return value

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _listed(cls, value: Any) -> Any:
        stops = [value] if isinstance(value, str) else value
        if isinstance(stops, list) and "" in stops:
            raise ValueError("an empty string would end every completion at once; remove it")
        return stops


def check_server_url(url: str) -> str:
    parts = urlsplit(url)
    if "@" in parts.netloc or parts.query:
        raise ValueError(f"the recipe is saved with the run, so give the key in the variable {KEY_VARIABLE}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write each server as http://HOST:PORT")
    return url


def server_root(url: str) -> str:
    """Remove the `/v1` that OpenAI clients want."""
    return url.rstrip("/").removesuffix("/v1")


class TeacherSettings(Section):
    """A model or an adapter that is scored beside the student. The recipe's `distill` section describes each key."""

    path: PathOrHubId
    revision: str | None = None
    quantize: Literal["nf4", "fp8"] | None = None
    backend: Literal["auto", "megatron", "fsdp2"] = "auto"

    @property
    def kind(self) -> Literal["model", "adapter", "server"]:
        if ADDRESS.match(self.path):
            return "server"
        # A run's folder counts as an adapter, so that the message can point to the adapter in it.
        is_adapter = any(Path(self.path, inner, "adapter_config.json").is_file() for inner in (".", "adapter"))
        return "adapter" if is_adapter else "model"


def as_teachers(message: str) -> str:
    """Rewrite a message about a model or an adapter so that it names the teacher's keys."""
    message = STUDENT_KEY.sub(lambda key: TEACHER_KEYS[key[0]], message)
    message = message.replace("cannot be continued", "cannot be loaded")
    return message if message.startswith("distill.") else f"distill.teacher: {message}"


@contextmanager
def about_teacher() -> Iterator[None]:
    """The teacher is read by the code that reads the student, whose messages name the student's keys."""
    try:
        yield
    except InputError as error:
        raise InputError(*map(as_teachers, error.problems)) from error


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
    images: bool = False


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
    adapters: int = 1
    """Adapters as large as `lora` that are in memory at once, each with its optimizer."""
    has_reference: bool = False
    """Whether the policy that training starts from is kept, frozen, to be scored."""
    extra_forward_passes: float = 0
    """Forward passes over an average step's sequences, beyond the one that trains and the teacher's."""
    samples: bool = False
    """Whether there is a sampler, which `rollout` describes."""
    samples_rarely: bool = False
    """Whether it only answers held-out rows, so that no step waits for it or trains on its samples."""
    group_size: int = 1
    """Completions that are sampled from one prompt."""
    adapters_at_once: int = 1
    """Adapters whose requests should share the sampler's batches, if they are sent unmerged."""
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
