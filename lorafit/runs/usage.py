"""How an adapter must be prompted and its base loaded, as far as PEFT's files and the tokenizer's do not say."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from lorafit.config.schema import Config
from lorafit.errors import InputError
from lorafit.models.files import read_json

USAGE_FILE = "lorafit.json"
MODEL_KEYS = {"quantize", "quantize_experts", "chat_template_kwargs"}


class Usage(BaseModel):
    """It has no `trust_remote_code`: an adapter from a stranger must not decide that."""

    quantize: Literal["nf4", "fp8"] | None = None
    quantize_experts: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    stop: list[str] = []
    plain_text: bool = False  # every token was trained on, as in documents

    @classmethod
    def of(cls, config: Config, plain_text: bool = False) -> Self:
        return cls(**config.model.model_dump(include=MODEL_KEYS), stop=config.rollout.stop, plain_text=plain_text)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The defaults, for an adapter that another tool wrote."""
        file = folder / USAGE_FILE
        try:
            return cls.model_validate(read_json(file) if file.exists() else {})
        except ValidationError as error:
            raise InputError(*(f"{file}: {each['loc'][0]}: {each['msg']}" for each in error.errors())) from None

    def write(self, folder: Path) -> None:
        (folder / USAGE_FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
