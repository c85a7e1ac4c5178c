"""On-policy distillation."""

from contextlib import closing
from dataclasses import replace

from lorafit import Policy, Run, Scores
from lorafit.config.grpo import GrpoConfig
from lorafit.tasks.distill.teacher import teaching
from lorafit.tasks.grpo.algorithm import Algorithm
from lorafit.tasks.grpo.collect import Collector
from lorafit.tasks.grpo.loop import held_out_scores, train_on_policy


def train(run: Run) -> None:
    algorithm = replace(Algorithm.of(run.config.grpo, run.config.rollout.max_new_tokens), average="token")
    with teaching(run.config, run.engine) as teach:
        train_on_policy(run, algorithm, teach, _unlogged(run.config.grpo))


def evaluate(run: Run, policy: Policy) -> Scores:
    with (
        teaching(run.config, run.engine) as teach,
        closing(Collector(run.config, run.engine, run.held_out)) as collector,
    ):
        return held_out_scores(run, policy, collector, teach, _unlogged(run.config.grpo))


def _unlogged(grpo: GrpoConfig) -> set[str]:
    names = {"advantage", "no_signal_fraction"}
    if grpo.has_rewards:
        return names
    return names | {"reward", "rewards", "reward_s"} | (set() if grpo.tools else {"reward_failures", "failure"})
