"""The recipe."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, PositiveInt

from lorafit.config.data import DataConfig
from lorafit.config.engine import (
    AdamSettings,
    Backend,
    Beta,
    EngineSettings,
    LoraConfig,
    MegatronConfig,
    ModelConfig,
    ParallelConfig,
    RecomputeConfig,
    RolloutConfig,
    SequenceSettings,
    StepSettings,
    Usage,
)
from lorafit.config.paths import NewPath
from lorafit.config.section import FOLLOWS_DATA, Section
from lorafit.config.tasks import EPISODE_KEYS, DistillConfig, DpoConfig, EvalConfig, GrpoConfig, KtoConfig

SAMPLING_TASKS = ("grpo", "distill")
# The tasks that read each section. A recipe that names no task has the first one of its first section.
TASKS_OF_SECTION = {
    "distill": ("distill",),
    "grpo": SAMPLING_TASKS,
    "rollout": SAMPLING_TASKS,
    "dpo": ("dpo",),
    "kto": ("kto",),
}
ENGINE_SECTIONS = ("model", "backend", "parallel", "recompute", "megatron", "rollout", "lora")  # it takes these whole
NOTHING_TO_LEARN = (
    "distill.teacher: is the model that the student starts as, so there is nothing to learn. "
    "Name another model, or an adapter's folder."
)
PAIR_COLUMNS = {"chosen", "rejected"}
REPLY_COLUMNS = {"completion", "answer", "output", "reasoning", "text", "input_ids", "labels"}


class OptimizerConfig(Section):
    lr: float | None = Field(None, gt=0)
    """AdamW's peak learning rate; by default it follows from the task and the model."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the rate falls towards zero after the warm-up."""
    warmup_steps: int | None = Field(None, ge=0)
    """Steps over which the rate rises to its peak; by default 3% of the run."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Decay rates of Adam's two moments."""
    eps: float = Field(1e-8, gt=0)
    """Added to Adam's denominator."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay."""
    clip: float | None = Field(1.0, gt=0)
    """Largest gradient norm; null turns clipping off."""


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """Optimizer steps. When set, it decides the run's length, and `epochs` does not."""
    epochs: PositiveInt = Field(1, json_schema_extra=FOLLOWS_DATA)
    """Passes over the training rows. `auto` is 1, or [a few for a small file](sft.md#defaults-that-follow-the-data)."""
    batch_size: PositiveInt = Field(32, json_schema_extra=FOLLOWS_DATA)
    """Examples (DPO: pairs; GRPO and distillation: prompts) in one optimizer step, over all ranks. `auto` is 32, or
    fewer for a small file."""
    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    """Most tokens in one forward pass; a longer example goes alone. It changes speed and memory, not the result."""
    share_prefixes: bool = True
    """Compute a prefix that examples of a batch have in common once. It needs `data.packing`."""
    eval_every: PositiveInt | Literal["auto"] | None = "auto"
    """Steps between evaluations on the held-out rows; the start and the last step always have one. `auto` is an eighth
    of the run."""
    patience: PositiveInt | None = None
    """Early stopping: end after this many evaluations in a row with no gain. `adapter/` then holds the best step."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the adapter, the order of the rows, dropout and sampling."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the layers with torch.compile. `auto` does so on a GPU."""
    cuda_graphs: bool = True
    """Replay the layers as CUDA graphs, which spares small models the time of launching kernels one by one."""
    loggers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Where else the metrics go, beside `metrics.jsonl`. Each needs the extra of its name."""


class CheckpointConfig(Section):
    every: PositiveInt | None = 100
    """Steps between checkpoints. Even with null, one is saved at the end, on a stop or an error, and to evaluate."""
    minutes: float | None = Field(30, gt=0)
    """Most minutes between checkpoints, if a step takes less than that."""
    keep: PositiveInt = 3
    """How many of the latest to keep. The best by evaluation is kept beside them."""


class Config(Section):
    """A recipe: every setting of one training run, by section."""

    task: Literal["sft", "dpo", "kto", "grpo", "distill"] = "sft"
    """Set by the command. `validate-config` and `inspect-data` infer it from a section of the task's name."""
    backend: Backend = "auto"
    """`megatron` is tuned for speed and has every layout; `fsdp2` takes more families. `auto` prefers `megatron`."""
    output_dir: NewPath = "runs/run"
    """The run folder; by default `runs/<recipe name>`, or `runs/<task>`, under the working folder."""
    model: ModelConfig
    data: DataConfig
    lora: LoraConfig = LoraConfig()
    recompute: RecomputeConfig = RecomputeConfig()
    parallel: ParallelConfig = ParallelConfig()
    megatron: MegatronConfig = MegatronConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    dpo: DpoConfig = DpoConfig()
    kto: KtoConfig = KtoConfig()
    grpo: GrpoConfig = GrpoConfig()
    distill: DistillConfig = DistillConfig()
    rollout: RolloutConfig = RolloutConfig()

    @property
    def samples(self) -> bool:
        """Whether the task trains on what it samples."""
        return self.task in SAMPLING_TASKS

    @property
    def grades_answers(self) -> bool:
        """Whether the held-out rows are answered and scored by a reward, which then ranks the checkpoints."""
        return self.task == "grpo" or bool(self.eval.reward or (self.grpo.environment and not self.samples))

    @property
    def has_sampler(self) -> bool:
        return self.samples or self.grades_answers

    def for_answers(self) -> "Config":
        """A copy whose `grpo` and `rollout` sections say how held-out rows are answered and scored."""
        own = self.eval
        temperature = float(own.samples > 1) if own.temperature is None else own.temperature
        rollout = {"temperature": temperature, "max_new_tokens": own.max_new_tokens or self.rollout.max_new_tokens}
        return self.changed(rollout=rollout, grpo={"reward": own.reward or self.grpo.reward, "group_size": own.samples})

    def engine_settings(self) -> EngineSettings:
        """The settings of an engine that can run this recipe. Nothing below them knows the task."""
        has_pairs, has_kl = self.task == "dpo", self.grpo.kl_coef > 0
        group_size = self.grpo.group_size if self.samples else 1
        extra_passes = float(has_kl)
        if has_pairs:  # a pair's reference is scored once in a run, and without packing the policy runs twice
            extra_passes = 1 / (1 if self.train.steps else self.train.epochs) + (not self.data.packing)
        if self.task == "kto":  # the reference and the policy each score the replies and the mismatched ones
            extra_passes = 4
        usage = Usage(
            step_sequences=self.train.batch_size * (2 if has_pairs else group_size),
            unit_examples=2 if has_pairs and self.data.packing else 1,
            has_reference=self.has_reference or has_kl,
            extra_forward_passes=extra_passes,
            samples=self.has_sampler,
            samples_rarely=self.has_sampler and not self.samples,
            group_size=group_size,
            adapters_at_once=2 if self.rollout.overlap and not self.rollout.colocate else 1,  # during an update
            is_multi_turn=self.grpo.is_interactive,
        )
        sections = {name: getattr(self, name) for name in ENGINE_SECTIONS}
        if self.grades_answers and not self.samples:
            longest = min(self.for_answers().rollout.max_new_tokens, self.data.max_length - 1)
            sections["rollout"] = self.rollout.model_copy(update={"max_new_tokens": longest})
        return EngineSettings(
            **sections,
            data=SequenceSettings.taken_from(self.data),
            train=StepSettings.taken_from(self.train),
            optimizer=AdamSettings.taken_from(self.optimizer),
            teacher=self.distill.teacher_settings if self.task == "distill" else None,
            usage=usage,
            output_dir=self.output_dir,
        )

    @property
    def has_reference(self) -> bool:
        """Whether the task's loss is defined against the policy that the run started from."""
        return self.task in ("dpo", "kto")

    def longest_sequence(self, longest_row: int) -> int:
        """The most tokens that the task trains on as one sequence, given the most that the data has in one."""
        if self.samples and self.grpo.is_interactive:
            return self.data.max_length
        return min(longest_row + self.rollout.max_new_tokens * self.samples, self.data.max_length)

    def steps_for(self, examples: int) -> int:
        """The run's length."""
        return self.train.steps or math.ceil(self.train.epochs * examples / self.train.batch_size)

    def problems(self) -> Iterator[str]:
        for name, value in self:
            if isinstance(value, Section) and name not in ENGINE_SECTIONS:
                yield from value.problems()
        engine = self.engine_settings()
        yield from engine.problems()
        for name, task in self._other_sections().items():
            if (section := getattr(self, name)) != type(section)():
                yield (
                    f"{name}: has no effect on {self.task.upper()}; remove the section, "
                    f"or set `task: {task}` and use `lorafit {task}`"
                )
        if self.grades_answers and not self.samples:
            yield from self._unused_beside_answers()
        if self.eval.reward and not (self.data.eval or self.data.eval_fraction):
            yield "eval.reward: scores answers to held-out rows; set data.eval or data.eval_fraction"
        if self.train.patience and not (self.data.eval or self.data.eval_fraction):
            yield "train.patience: goes by held-out scores; set data.eval or data.eval_fraction"
        if self.train.patience and not self.train.eval_every:
            yield "train.patience: counts evaluations, and only the last step has one; set train.eval_every"
        if self.task != "sft" and self.data.split_text:
            yield "data.split_text: has an effect only on SFT; remove it"
        if self.task == "distill":
            yield from self.distill.problems_with(self.grpo, self.rollout, bool(self.eval.reward))
        if engine.teacher_is_base and not self.lora.from_adapter:
            yield NOTHING_TO_LEARN
        if self.task == "grpo" and self.grpo.group_size < 2:
            yield "grpo.group_size: a completion is judged against the others of its group, so use 2 or more"
        if self.task == "kto" and self.train.batch_size < 2:
            yield "train.batch_size: KTO's baseline pairs each prompt with another row's reply, so use 2 or more"
        if self.has_reference and self.data.split_turns:
            yield f"data.split_turns: has no effect on {self.task.upper()}; remove it"
        sources = self.data.sources("train") + self.data.sources("eval")
        mapped = {name for source in sources for name in self.data.columns_of(source)}
        for name in sorted(mapped & (REPLY_COLUMNS if self.task == "dpo" else PAIR_COLUMNS)):
            advice = "map chosen and rejected" if self.task == "dpo" else "`lorafit dpo` trains on pairs"
            yield f"data.columns.{name}: has no effect on {self.task.upper()}; {advice}"

    def warnings(self) -> Iterator[str]:
        if self.train.steps and self.train.epochs != 1:  # not refused, as train.steps=3 is how a recipe is tried out
            yield "train.epochs has no effect while train.steps is set."
        if not self.grades_answers:
            for key in self.eval.changed_from_default("samples", "temperature", "max_new_tokens"):
                yield f"eval.{key} has no effect without eval.reward."

    def as_recipe(self) -> dict[str, Any]:
        """Every setting of this task, as plain values."""
        return self.model_dump(mode="json", exclude=set(self._other_sections()))

    def _other_sections(self) -> dict[str, str]:
        used = ("grpo", "rollout") if self.has_sampler else ()
        others = {name: tasks[0] for name, tasks in TASKS_OF_SECTION.items() if self.task not in tasks}
        return {name: task for name, task in others.items() if name not in used}

    def _unused_beside_answers(self) -> Iterator[str]:
        """The keys of `grpo` and `rollout` that concern only training on samples."""
        keys = [f"grpo.{key}" for key in self.grpo.changed_from_default(*GrpoConfig.model_fields)]
        keys += [
            f"rollout.{key}" for key in self.rollout.changed_from_default("temperature", "max_new_tokens", "overlap")
        ]
        for key in keys:
            if (name := key.partition(".")[2]) not in EPISODE_KEYS:
                advice = f"use eval.{name}" if name in EvalConfig.model_fields else "remove it"
                yield f"{key}: has no effect on {self.task.upper()}; {advice}"
