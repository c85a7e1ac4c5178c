"""The JSON requests of the Tinker SDK. Its own types forbid unknown fields, and these must take a newer SDK's."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Base64Bytes, BaseModel, ConfigDict, Field, ValidationError

from lorafit.errors import InputError

MAX_SAMPLES = 1024  # of one request
MAX_TOP_K = 128
TEN_YEARS = 10 * 365 * 24 * 3600
LOWEST_TEMPERATURE = 1e-4  # the logits are divided by it


def _is_adamw(name: str) -> str:
    if name != "adamw":
        raise ValueError(f"the optimizer {name!r} is not supported; lorafit has adamw")
    return name


def _is_usable(temperature: float) -> float:
    if 0 < temperature < LOWEST_TEMPERATURE:
        raise ValueError(f"give at least {LOWEST_TEMPERATURE}, or 0 for greedy decoding")
    return temperature


type Count = Annotated[int, Field(ge=0, lt=2**63)]
type Text = Annotated[str, Field(max_length=4096)]
type Metadata = Annotated[dict[Text, Text], Field(max_length=256)]
type Ttl = Annotated[int, Field(gt=0, le=TEN_YEARS)]
type TopK = Annotated[int, Field(ge=0, le=MAX_TOP_K)]
type Temperature = Annotated[float, Field(ge=0), AfterValidator(_is_usable)]
type Stops = Annotated[list[Annotated[str, Field(max_length=256)]] | list[int], Field(max_length=64)]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())


def parse[B: Body](kind: type[B], body: bytes) -> B:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise InputError(describe(error.errors())) from None


def describe(errors: Any) -> str:
    """Name the first wrong field, and never quote its value, which may be megabytes long."""
    place = ".".join(str(part) for part in errors[0]["loc"] if part != "body")
    return f"{place[:200] or 'The request'}: {errors[0]['msg'].removeprefix('Value error, ')[:400]}"


class InSession(Body):
    session_id: Text


class Finish(Body):
    reason: dict[str, Any] = {}


class Optimizer(Body):
    type: Annotated[Text, AfterValidator(_is_adamw)] = "adamw"


class Lora(Body):
    rank: Annotated[int, Field(ge=1)]
    seed: int | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


class NewModel(InSession):
    model_seq_id: Count
    base_model: Text | None = None
    user_metadata: Metadata | None = None
    optimizer_config: Optimizer | None = None


class CreateModel(NewModel):
    base_model: Text
    lora_config: Lora


class LoadWeights(NewModel):
    path: Text
    optimizer: bool


class OfModel(Body):
    model_id: Text


class InSequence(OfModel):
    """A request that takes its turn by `seq_id`."""

    seq_id: Annotated[int, Field(ge=1)]


class AdamParams(Body):
    learning_rate: Annotated[float, Field(ge=0)] = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: Annotated[float, Field(ge=0)] = 0.0  # 0 is no clipping


class OptimStep(Body):
    optimizer_params: Optimizer | None = None
    adam_params: AdamParams  # a request for another optimizer lacks it, and is refused for the field above


class Save(Body):
    path: Text | None = None  # a name, whatever the protocol calls it
    ttl_seconds: Ttl | None = None
    user_metadata: Metadata | None = None


class SaveWeights(Save):
    overwrite: bool = False


class SaveForSampler(Save):
    kind: Literal["snapshot", "inflight"] = "snapshot"
    sampling_session_seq_id: Count | None = None


class SaveExternal(Save):
    age_encryption_recipients: Annotated[list[Text], Field(max_length=64)] | None = None


class CreateSampler(InSession):
    sampling_session_seq_id: Count
    base_model: Text | None = None
    model_path: Text | None = None


class OfSampler(Body):
    sampling_session_id: Text


class Chunk(Body):
    type: Text = "encoded_text"
    tokens: list[int] = []
    data: Base64Bytes = b""
    expected_tokens: int | None = None


class ModelInput(Body):
    chunks: list[Chunk]


class SamplingParams(Body):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None
    stop: Annotated[str, Field(max_length=256)] | Stops | None = None
    temperature: Temperature = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = -1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1


class SampleRequest(OfSampler):
    seq_id: Count
    num_samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    prompt: ModelInput
    sampling_params: SamplingParams
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: Annotated[int, Field(ge=1)] | None = None
    topk_prompt_logprobs: TopK = 0
    topk_sample_logprobs: TopK = 0
    target_prompt_logprobs: Any = None
    prompt_alt_tokens_k: int = 0


class OfRequest(Body):
    request_id: Text


class OfCheckpoint(Body):
    tinker_path: Text


class NewTtl(Body):
    ttl_seconds: Ttl | None
