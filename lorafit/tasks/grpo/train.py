"""Reinforcement learning: sample groups, score them, and move the adapter towards the better samples of each."""

from collections.abc import Sequence

from lorafit.config.lora import LoraConfig
from lorafit.config.schema import Config
from lorafit.data.dataset import Dataset, Splits
from lorafit.data.prompts import Prompt
from lorafit.engine.engine import Engine
from lorafit.rl.environments import load_data
from lorafit.rl.episode import Sample
from lorafit.runs.comparison import Comparison, compare
from lorafit.tasks.grpo.algorithm import Algorithm
from lorafit.tasks.grpo.loop import held_out_pairs, train_on_policy
from lorafit.tasks.run import Run
from lorafit.tasks.task import Job

__all__ = ["compare_with_base", "load_data", "train"]


def train(job: Job, engine: Engine, data: Splits[Prompt]) -> None:
    algorithm = Algorithm.of(job.config.grpo, job.config.rollout.max_new_tokens)
    train_on_policy(Run(job, engine, data), data, algorithm, unlogged={"teacher_s"})


def compare_with_base(config: Config, engine: Engine, held_out: Dataset[Prompt], start: LoraConfig) -> Comparison:
    return compare_rewards(held_out_pairs(config, engine, held_out))


def compare_rewards(pairs: Sequence[tuple[Sample, Sample]]) -> Comparison:
    base, tuned = ([sample.score.reward or 0.0 for sample in side] for side in zip(*pairs, strict=True))
    return compare("reward", base, tuned, [1] * len(pairs))
