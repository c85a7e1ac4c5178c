"""The recipe's `rollout` section."""

from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, field_validator

from lorafit.config.paths import NewPath, existing
from lorafit.config.section import Section

KEY_VARIABLE = "VLLM_API_KEY"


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
    """How many of the first node's GPUs are vLLM's when not colocated; by default `rollout.tensor`."""
    tensor: PositiveInt | Literal["auto"] = "auto"
    """GPUs of each vLLM engine. `auto` is 1, unless more are needed to fit or make a step 1.5 times as fast."""
    executable: str | None = None
    """The `vllm` program to start, which may belong to another environment; by default this environment's."""
    vllm_args: dict[str, Any] = Field(default_factory=dict)
    """More options for `vllm serve`, such as `gpu_memory_utilization: 0.6`."""
    offload_base: bool | Literal["auto"] = "auto"
    """Keep the trainer's frozen base on the host while a colocated sampler works. `auto` does so if the sampler
    needs the room, or if the larger KV cache makes a step 1.5 times as fast."""
    overlap: bool = False
    """Sample the next rollout while this one trains, so one sync behind. Needs `colocate: false`."""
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
