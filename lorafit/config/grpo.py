"""The recipe's `grpo` section, with its rewards."""

import difflib
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from lorafit.config.paths import PythonObject, python_object
from lorafit.config.section import Section

type LossName = Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"]

BUILT_IN_REWARDS = ("gsm8k", "math", "exact_match", "regex")


class Reward(Section):
    name: str
    """A built-in reward (`gsm8k`, `math`, `exact_match`, `regex`) or `file.py:function`."""
    weight: float = 1.0
    """Its factor in the sum."""
    args: dict[str, Any] = Field(default_factory=dict)
    """More keywords for every call, such as the `pattern` of `regex`."""
    style: Literal["trl", "verl"] | None = None
    """Call the function as that tool does. A verl function is also known by its parameter `solution_str`."""

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_REWARDS

    @model_validator(mode="after")
    def _styled(self) -> Self:
        if self.style and self.is_built_in:
            raise ValueError(f"{self.name} is built in, so it takes no style")
        return self

    @field_validator("name", mode="before")
    @classmethod
    def _known(cls, name: Any) -> Any:
        if not isinstance(name, str) or name in BUILT_IN_REWARDS:
            return name
        file, _, function = name.rpartition(":")
        if file.endswith(".py") and function.isidentifier():
            return python_object(name)
        nearest = difflib.get_close_matches(name.lower()[:100], BUILT_IN_REWARDS, n=1)
        advice = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(BUILT_IN_REWARDS)} or file.py:function"
        raise ValueError(f"{name} is not a reward; {advice}")


class GrpoConfig(Section):
    group_size: PositiveInt = 8
    """Completions sampled for each prompt. GRPO needs at least 2."""
    reward: list[Reward] = Field(default_factory=list)
    """A built-in reward, `file.py:function`, or a list of them, each alone or as `{name, weight, args, style}`."""
    reward_timeout: float = Field(60.0, gt=0)
    """Seconds that one call of a reward may take."""
    reward_workers: PositiveInt = 4
    """Processes that compute rewards."""
    retry_timeout: float = Field(90.0, ge=0, le=86_400)
    """Seconds for which a reward, tool or environment is tried again while a service that it calls only fails."""
    leave_out_failures: bool = False
    """Leave a sample out when its reward or episode raises, crashes or times out. By default it scores 0 or less."""
    tools: list[PythonObject] = Field(default_factory=list)
    """Functions that the model may call, each as `file.py:function`, with type hints and a docstring."""
    environment: PythonObject | None = None
    """A class, as `file.py:Class`, of which each episode gets an instance."""
    max_turns: PositiveInt = 8
    """Most replies of the model in an episode with tools or an environment."""
    tool_timeout: float | None = Field(None, gt=0)
    """Seconds that a turn's tool calls, or a method of the environment, may take; by default `grpo.reward_timeout`."""
    concurrent_episodes: PositiveInt = 256
    """Most episodes under way at once. Each has a process for its tools and environment."""
    loss: LossName = "grpo"
    """The algorithm. It also sets the defaults of the clip range, dynamic sampling and the overlong penalty."""
    clip_low: float | None = Field(None, gt=0, le=1)
    """The ratio to the sampled policy is clipped at 1 - this."""
    clip_high: float | None = Field(None, gt=0)
    """The ratio to the sampled policy is clipped at 1 + this."""
    dual_clip: float | None = Field(None, gt=1)
    """Where the advantage is negative, the ratio is also clipped at this. verl's `clip_ratio_c`, which is 3."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight of the KL divergence from the policy that the run started with."""
    kl_cap: float | None = Field(None, gt=0)
    """Cap on each token's KL term. verl's is 10."""
    tis_cap: float | None = Field(2.0, ge=1)
    """Cap on the importance weight that corrects for the sampler's mismatch; null turns the correction off."""
    steps_per_rollout: PositiveInt = 1
    """Optimizer steps between syncs. A rollout samples this many batches of `train.batch_size` prompts."""
    resample_rounds: int | None = Field(None, ge=0)
    """Dynamic sampling: most extra rounds that replace groups with equal rewards. 3 for `dapo`, otherwise 0."""
    overlong_tokens: int | None = Field(None, ge=0)
    """The reward falls by up to 1 over this many tokens before the limit. A fifth of it for `dapo`, otherwise 0."""
    mask_truncated: bool = False
    """Do not train on completions that were cut off at `rollout.max_new_tokens` or `data.max_length`."""

    @property
    def is_interactive(self) -> bool:
        """Whether an episode may have more than one turn."""
        return bool(self.tools or self.environment)

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward or self.environment)

    @field_validator("tools", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else [] if value is None else value

    @field_validator("reward", mode="before", json_schema_input_type=str | Reward | list[str | Reward])
    @classmethod
    def _spell_out(cls, value: Any) -> Any:
        entries = value if isinstance(value, list) else [] if value is None else [value]
        return [{"name": entry} if isinstance(entry, str) else entry for entry in entries]

    def problems(self) -> Iterator[str]:
        if self.reward and not self.environment and not any(reward.weight for reward in self.reward):
            yield "grpo.reward: every weight is 0, so there is nothing to learn"
