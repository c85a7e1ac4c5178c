"""The recipe's `model` section."""

from typing import Any, Literal

from pydantic import Field, field_validator

from lorafit.config.paths import PathOrHubId, existing
from lorafit.config.section import Section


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
    trust_remote_code: bool = False
    """Let transformers run code that comes with the model."""

    @field_validator("chat_template", mode="before")
    @classmethod
    def _text_or_file(cls, value: Any) -> Any:
        return value if isinstance(value, str) and ("{{" in value or "{%" in value) else existing(value)
