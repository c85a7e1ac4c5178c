"""How a model is prompted, as plain data. Imports no torch.

Training makes it once (`data/chat/prompting.py`). Checkpoints and exported folders hold it, and whatever uses the
adapter afterwards reads it from there.
"""

import datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from lorafit.errors import InputError
from lorafit.models.files import read_json
from lorafit.models.tokenizer import PLAIN_TEMPLATE, Template, saved_template

PROMPTING_FILE = "lorafit.json"
UNDATED = datetime.date(2025, 1, 1)  # the day that version 0.1 gave every template


class Prompting(BaseModel):
    """How a model is prompted. It has no `trust_remote_code`, since a stranger's adapter must not decide that."""

    model_config = ConfigDict(frozen=True)

    chat_template: Template | None = None  # it has the variables as its defaults, and `date` in place of today's
    chat_template_kwargs: dict[str, Any] = {}
    date: datetime.date = UNDATED  # the day that training began
    bos_id: int | None = None  # opens a document
    stop_ids: list[int] = []
    stop: list[str] = []  # strings at which sampling stops too
    untrained: list[str] = []  # added tokens that the base cannot learn to write, so they are trained as text
    replaced: dict[str, str] = {}  # untrained ends of turn, each with the token that stands in for it
    plain_text: bool = False  # every token was trained on, as in documents
    image_kwargs: dict[str, Any] = {}  # the image processor's, with the default bound on the pixels
    quantize: Literal["nf4", "fp8"] | None = None
    quantize_experts: bool = False
    revision: str | None = None  # the base's commit on the hub

    @property
    def has_plain_template(self) -> bool:
        """Whether the model came without a template, and was given lorafit's."""
        return str(self.chat_template).endswith(PLAIN_TEMPLATE)

    @property
    def continues_text(self) -> bool:
        """Whether the adapter has never seen a conversation."""
        return self.plain_text and self.has_plain_template

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @classmethod
    def read(cls, adapter: Path) -> Self:
        """Reads an adapter's folder. One from another tool may hold only a template, or nothing."""
        file, peft = adapter / PROMPTING_FILE, adapter / "adapter_config.json"
        fields: dict[str, Any] = read_json(file) if file.exists() else {"date": datetime.date.today()}
        fields["chat_template"] = saved_template(adapter)
        fields["revision"] = read_json(peft).get("revision") if peft.exists() else None
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InputError(*(f"{file}: {each['loc'][0]}: {each['msg']}" for each in error.errors())) from None

    def write(self, adapter: Path) -> None:
        """The template and the revision are left to the files in which other tools look for them."""
        text = self.model_dump_json(indent=2, exclude={"chat_template", "revision"})
        (adapter / PROMPTING_FILE).write_text(text + "\n", encoding="utf-8")
