"""GRPO."""

from contextlib import closing

from lorafit import Policy, Run, Scores
from lorafit.tasks.grpo.algorithm import Algorithm
from lorafit.tasks.grpo.collect import Collector
from lorafit.tasks.grpo.loop import held_out_scores, train_on_policy


def train(run: Run) -> None:
    train_on_policy(run, Algorithm.of(run.config.grpo, run.config.rollout.max_new_tokens), unlogged={"teacher_s"})


def evaluate(run: Run, policy: Policy) -> Scores:
    with closing(Collector(run.config, run.engine, run.held_out)) as collector:
        return held_out_scores(run, policy, collector)
