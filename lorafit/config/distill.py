"""The recipe's `distill` section."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from lorafit.config.grpo import GrpoConfig
from lorafit.config.paths import existing_or_hub_id
from lorafit.config.rollout import RolloutConfig, check_server_url, server_root
from lorafit.config.section import Section
from lorafit.errors import InputError

type TeacherKind = Literal["model", "adapter", "server"]

ADDRESS = re.compile(r"(?i)[a-z]+://|[\w.-]+:\d+(/|$)")  # without its scheme too, for the message
KEYS_OF_KIND = {"model": ("teacher_revision", "teacher_quantize", "teacher_backend"), "server": ("teacher_name",)}
REWARD_KEYS = ("loss", "resample_rounds", "overlong_tokens")  # of `grpo`: they turn rewards into advantages
SAME_FAMILY = "Take a teacher of the student's own family."
OUR_KEYS = {
    "model.path": "distill.teacher",
    "lora.from_adapter": "distill.teacher",
    "model.revision": "distill.teacher_revision",
    "model.quantize": "distill.teacher_quantize",
    "backend": "distill.teacher_backend",
}
THEIR_KEY = re.compile(rf"\b({'|'.join(map(re.escape, OUR_KEYS))})(?=[:=])")


class DistillConfig(Section):
    teacher: str | None = None
    """A model (a hub id or a folder), the folder of an adapter on `model.path`, or a vLLM server's URL."""
    teacher_revision: str | None = None
    """For a model: a branch, tag or commit on the hub."""
    teacher_quantize: Literal["nf4", "fp8"] | None = None
    """For a model: as `model.quantize`."""
    teacher_backend: Literal["auto", "megatron", "fsdp2"] = "auto"
    """For a model: `megatron` splits it by `parallel`, like the student; `fsdp2` shards it over all the ranks."""
    teacher_name: str | None = None
    """For a server: which of its models or adapters; by default its base model."""

    @field_validator("teacher", mode="before")
    @classmethod
    def _located(cls, value: Any) -> Any:
        if isinstance(value, str) and ADDRESS.match(value.strip()):
            return server_root(check_server_url(value.strip()))
        return existing_or_hub_id(value)

    @property
    def kind(self) -> TeacherKind | None:
        if self.teacher is None:
            return None
        if ADDRESS.match(self.teacher):
            return "server"
        # A run's folder counts, so that the message can point to the adapter in it.
        is_adapter = any(Path(self.teacher, inner, "adapter_config.json").is_file() for inner in (".", "adapter"))
        return "adapter" if is_adapter else "model"

    def problems_with(self, grpo: GrpoConfig, rollout: RolloutConfig) -> Iterator[str]:
        """Of a distillation run with these other sections."""
        for key in REWARD_KEYS:
            if getattr(grpo, key) != getattr(GrpoConfig(), key):
                yield f"grpo.{key}: has no effect on distillation, whose advantages come from the teacher; remove it"
        for key in ("reward_workers", "reward_timeout") if not (grpo.reward or grpo.is_interactive) else ():
            if getattr(grpo, key) != getattr(GrpoConfig(), key):
                yield f"grpo.{key}: has no effect without grpo.reward; remove it"
        if self.teacher is None:
            yield "distill.teacher: is required. Give a model, an adapter's folder or a vLLM server's URL."
            return
        for kind, keys in KEYS_OF_KIND.items():
            for key in keys if kind != self.kind else ():
                if getattr(self, key) != getattr(DistillConfig(), key):
                    yield f"distill.{key}: has no effect unless the teacher is a {kind}; remove it"
        if self.kind == "server" and rollout.temperature != 1:
            yield "rollout.temperature: a vLLM server scores given tokens only at 1. Remove it, or load the teacher."
        if self.teacher in rollout.servers and rollout.merge_lora is True:
            yield "rollout.merge_lora: the student would overwrite the teacher on their server. Set it to false."


def as_teachers(message: str) -> str:
    """A message about a model or an adapter, with the teacher's keys in place of the student's."""
    message = THEIR_KEY.sub(lambda key: OUR_KEYS[key[0]], message).replace("cannot be continued", "cannot be loaded")
    return message if message.startswith("distill.") else f"distill.teacher: {message}"


@contextmanager
def about_teacher() -> Iterator[None]:
    """The teacher is read by the code that reads the student, whose messages name the student's keys."""
    try:
        yield
    except InputError as error:
        raise InputError(*map(as_teachers, error.problems)) from error
