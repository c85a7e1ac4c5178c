"""The teacher: a model or an adapter whose log-probs are scored beside the student's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from lorafit.config.paths import PathOrHubId
from lorafit.config.section import Section
from lorafit.errors import InputError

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


class TeacherSettings(Section):
    """The recipe's `distill` section describes each of these."""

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
