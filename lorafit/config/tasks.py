"""The recipe's sections for each task, `dpo`, `kto`, `grpo` and `distill`, and `eval`, which shares GRPO's rewards."""

import difflib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from lorafit.config.engine import (
    ADDRESS,
    DpoLoss,
    RolloutConfig,
    Smoothing,
    TeacherSettings,
    check_server_url,
    server_root,
)
from lorafit.config.paths import PythonObject, existing_or_hub_id, python_object
from lorafit.config.section import FOLLOWS_DATA, Section

type LossName = Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"]

BUILT_IN_REWARDS = ("gsm8k", "math", "exact_match", "regex", "json", "f1", "judge")
JUDGE_KEY_VARIABLE, JUDGE_CONCURRENCY = "JUDGE_API_KEY", 16
# These keys of the `grpo` section say how an episode is played and scored, so `eval.reward` uses them in any task.
EPISODE_KEYS = (
    "reward_timeout", "reward_workers", "retry_timeout", "leave_out_failures", "tools", "environment", "max_turns",
    "tool_timeout", "concurrent_episodes",
)  # fmt: skip

KEYS_OF_KIND = {"model": ("teacher_revision", "teacher_quantize", "teacher_backend"), "server": ("teacher_name",)}


class DpoConfig(Section):
    beta: float = Field(0.1, gt=0)
    """Scales the log-ratios to the reference. A higher one keeps the adapter nearer to it."""
    loss: DpoLoss = "sigmoid"
    """`sigmoid` is DPO's own. `ipo` and `sigmoid_norm` divide each side's log-ratio by its length."""
    label_smoothing: Smoothing = 0.0
    """With `sigmoid`: the share of pairs that are taken to be the wrong way round, as in TRL's `robust`."""
    sft_weight: float = Field(0.0, ge=0)
    """Add this many times the SFT loss of the chosen replies."""

    def problems(self) -> Iterator[str]:
        if self.label_smoothing and self.loss != "sigmoid":
            yield f"dpo.label_smoothing: has no effect with dpo.loss={self.loss}; remove it, or set dpo.loss=sigmoid"


class KtoConfig(Section):
    beta: float = Field(0.1, gt=0)
    """Scales the log-ratios to the reference. A higher one keeps the adapter nearer to it."""
    desirable_weight: float = Field(1.0, gt=0, json_schema_extra=FOLLOWS_DATA)
    """Multiplies the loss of a desirable reply. `auto` [balances the two labels](kto.md#unequal-labels)."""
    undesirable_weight: float = Field(1.0, gt=0, json_schema_extra=FOLLOWS_DATA)
    """Multiplies the loss of an undesirable reply. `auto` balances the two labels."""


class Reward(Section):
    name: str
    """A built-in reward (`gsm8k`, `math`, `exact_match`, `regex`, `json`, `f1`, `judge`) or `file.py:function`."""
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
        if self.name == "judge":
            _check_judge(self.args)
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


def _check_judge(args: dict[str, Any]) -> None:
    if not all(isinstance(args.get(name), str) and args[name].strip() for name in ("url", "model", "rubric")):
        raise ValueError("write judge as {name: judge, args: {url: http://HOST:PORT/v1, model: NAME, rubric: TEXT}}")
    url = urlsplit(args["url"])
    if args.keys() & {"key", "api_key"} or "@" in url.netloc or url.query:
        raise ValueError(f"the recipe is saved with the run, so give the key in the variable {JUDGE_KEY_VARIABLE}")
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("write the judge's url as http://HOST:PORT/v1")
    if type(concurrency := args.get("concurrency", JUDGE_CONCURRENCY)) is not int or concurrency < 1:
        raise ValueError("the judge's concurrency is a number of calls at once, at least 1")


def _as_entries(value: Any) -> Any:
    entries = value if isinstance(value, list) else [] if value is None else [value]
    return [{"name": entry} if isinstance(entry, str) else entry for entry in entries]


RewardList = Annotated[list[Reward], BeforeValidator(_as_entries, str | Reward | list[str | Reward])]


class EvalConfig(Section):
    rows: PositiveInt | None = 512
    """Most held-out rows that are scored during training; of more, a fixed sample. null scores them all."""
    reward: RewardList = Field(default_factory=list)
    """Answer the held-out rows and [score the answers](eval.md#during-training), by rewards as in `grpo.reward`. That
    score then chooses the best checkpoint. In GRPO it is `grpo.reward` by default."""
    samples: PositiveInt = 1
    """Answers to each row. More than one also gives pass@k."""
    temperature: float | None = Field(None, ge=0)
    """The answers' sampling temperature. By default one answer is greedy, and several are sampled at 1."""
    max_new_tokens: PositiveInt | None = None
    """Most tokens in an answer. By default the run's `rollout.max_new_tokens`; without one, 512 or twice the longest
    reference."""

    def problems(self) -> Iterator[str]:
        if self.samples > 1 and self.temperature == 0:
            yield "eval.samples: greedy answers are all the same; remove it, or raise eval.temperature"
        if self.reward and not any(reward.weight for reward in self.reward):
            yield "eval.reward: every weight is 0, so every answer would score the same"


class GrpoConfig(Section):
    group_size: PositiveInt = 8
    """Completions sampled for each prompt. GRPO needs at least 2."""
    reward: RewardList = Field(default_factory=list)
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
    concurrent_episodes: PositiveInt | None = None
    """Most episodes under way at once; by default 256 for each of the sampler's engines. Each has a process for its
    tools and environment."""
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

    def problems(self) -> Iterator[str]:
        if self.reward and not self.environment and not any(reward.weight for reward in self.reward):
            yield "grpo.reward: every weight is 0, so there is nothing to learn"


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

    def problems_with(self, grpo: GrpoConfig, rollout: RolloutConfig, has_eval_reward: bool) -> Iterator[str]:
        """What does not go together in a distillation run that has these other sections."""
        for key in grpo.changed_from_default("loss", "resample_rounds", "overlong_tokens"):
            yield f"grpo.{key}: has no effect on distillation, whose advantages come from the teacher; remove it"
        if not (grpo.reward or grpo.is_interactive or has_eval_reward):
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
