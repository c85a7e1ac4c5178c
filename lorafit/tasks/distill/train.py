"""On-policy distillation: GRPO's loop, where a token's advantage is the teacher's log-prob less the student's."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lorafit.config.grpo import GrpoConfig
from lorafit.config.lora import LoraConfig
from lorafit.config.schema import Config
from lorafit.data.dataset import Dataset, Splits
from lorafit.data.prompts import Prompt
from lorafit.engine.engine import Engine
from lorafit.rl.environments import load_data
from lorafit.rl.episode import Sample
from lorafit.runs.comparison import Comparison, compare
from lorafit.tasks.distill.teacher import teaching
from lorafit.tasks.grpo.algorithm import Algorithm
from lorafit.tasks.grpo.loop import held_out_pairs, train_on_policy
from lorafit.tasks.grpo.train import compare_rewards
from lorafit.tasks.run import Run
from lorafit.tasks.task import Job

__all__ = ["compare_with_base", "load_data", "train"]


def train(job: Job, engine: Engine, data: Splits[Prompt]) -> None:
    config, run = job.config, Run(job, engine, data)
    algorithm = replace(Algorithm.of(config.grpo, config.rollout.max_new_tokens), average="token")
    with teaching(config, engine) as teach:
        train_on_policy(run, data, algorithm, teach, _unlogged(config.grpo))


def compare_with_base(config: Config, engine: Engine, held_out: Dataset[Prompt], start: LoraConfig) -> Comparison:
    with teaching(config, engine) as teach:
        pairs = held_out_pairs(config, engine, held_out, teach)
    base, tuned = map(_shares_of_kl, zip(*pairs, strict=True))
    more = [compare_rewards(pairs)] if config.grpo.has_rewards else []
    return compare("teacher_kl", base, tuned, [1] * len(pairs)).model_copy(update={"more": more})


def _unlogged(grpo: GrpoConfig) -> set[str]:
    names = {"advantage", "no_signal_fraction"}
    if grpo.has_rewards:
        return names
    return names | {"reward", "rewards", "reward_s"} | (set() if grpo.tools else {"reward_failures", "failure"})


def _shares_of_kl(samples: Sequence[Sample]) -> list[float]:
    """A value for each sample, with the mean and standard error of the mean over all their tokens (the delta method).

    Two models write replies of different lengths, and only in this form can they be paired by prompt.
    """
    ratios = [sample.log_ratios for sample in samples]
    mean, length = fmean(value for each in ratios for value in each), fmean(map(len, ratios))
    return [mean + (sum(each) - mean * len(each)) / length for each in ratios]
