"""The recipe's `distill` section."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import field_validator

from lorafit.config.grpo import GrpoConfig
from lorafit.config.paths import existing_or_hub_id
from lorafit.config.rollout import RolloutConfig, check_server_url, server_root
from lorafit.config.section import Section
from lorafit.config.teacher import ADDRESS, TeacherSettings

KEYS_OF_KIND = {"model": ("teacher_revision", "teacher_quantize", "teacher_backend"), "server": ("teacher_name",)}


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
    def teacher_settings(self) -> TeacherSettings | None:
        if self.teacher is None:
            return None
        return TeacherSettings(
            path=self.teacher,
            revision=self.teacher_revision,
            quantize=self.teacher_quantize,
            backend=self.teacher_backend,
        )

    @property
    def kind(self) -> str | None:
        """Whether the teacher is a `model`, an `adapter` or a `server`."""
        return teacher.kind if (teacher := self.teacher_settings) else None

    def problems_with(self, grpo: GrpoConfig, rollout: RolloutConfig) -> Iterator[str]:
        """What does not go together in a distillation run that has these other sections."""
        for key in grpo.changed_from_default("loss", "resample_rounds", "overlong_tokens"):
            yield f"grpo.{key}: has no effect on distillation, whose advantages come from the teacher; remove it"
        if not (grpo.reward or grpo.is_interactive):
            for key in grpo.changed_from_default("reward_workers", "reward_timeout"):
                yield f"grpo.{key}: has no effect without grpo.reward; remove it"
        if self.teacher is None:
            yield "distill.teacher: is required. Give a model, an adapter's folder or a vLLM server's URL."
            return
        for kind, keys in KEYS_OF_KIND.items():
            for key in self.changed_from_default(*keys) if kind != self.kind else ():
                yield f"distill.{key}: has no effect unless the teacher is a {kind}; remove it"
        if self.kind == "server" and rollout.temperature != 1:
            yield "rollout.temperature: a vLLM server scores given tokens only at 1. Remove it, or load the teacher."
        if self.teacher in rollout.servers and rollout.merge_lora is True:
            yield "rollout.merge_lora: the student would overwrite the teacher on their server. Set it to false."
