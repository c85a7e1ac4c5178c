"""Reinforcement learning: sample groups, score them, and move the adapter towards the better samples of each."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lorafit.backends.protocol import StepResult
from lorafit.backends.single import build_trainer
from lorafit.data.mixture import Splits
from lorafit.data.prompts import Prompt, load_prompts
from lorafit.loops.job import Job
from lorafit.loops.run import Metrics, Run
from lorafit.models.tokenizer import load_tokenizer
from lorafit.rl.algorithm import Algorithm
from lorafit.rl.batch import Batch, summarize
from lorafit.rl.losses import PolicyLoss
from lorafit.rollout.alarms import Alarms
from lorafit.rollout.build import open_sampler
from lorafit.rollout.collect import Collector, open_scoring
from lorafit.rollout.policy import Policy
from lorafit.rollout.supply import Supply
from lorafit.rollout.trial import check_sync
from lorafit.runs.rollouts import rollout_rows
from lorafit.world import new_host_group


def train(job: Job) -> None:
    plan, config, rollout = job.plan, job.plan.config, job.plan.config.rollout
    tokenizer = load_tokenizer(config.model)
    data = load_prompts(config, tokenizer)
    run = Run(job, data)

    # Rollouts have a group of their own, so that one can run beside a training step.
    world = replace(job.world, host_group=new_host_group())
    with open_scoring(world, config.grpo, data) as score, open_sampler(plan, world, tokenizer) as sampler:
        trainer = build_trainer(plan, job.world)
        run.rehearse(trainer, data.train.longest + rollout.max_new_tokens)
        reference = trainer.snapshot() if config.grpo.kl_coef else None  # before a checkpoint replaces it
        run.restore(trainer)
        policy = Policy(trainer, sampler, world, plan.offload_base)
        check_sync(policy, data.train, config)
        _take_steps(run, Collector(config, policy, score, tokenizer), data, reference)


def _take_steps(run: Run, collector: Collector, data: Splits[Prompt], reference: Tensor | None) -> None:
    config, trainer, stopwatch = run.config, collector.policy.trainer, collector.policy.stopwatch
    algorithm, temperature = Algorithm.of(config.grpo, config.rollout.max_new_tokens), config.rollout.temperature
    steps = config.train.steps or math.ceil(config.train.epochs * len(data.train) / config.train.batch_size)
    supply, alarms = Supply(collector, data.train, algorithm.resample_rounds, run.progress), Alarms(run.job.plan)

    def learn(batch: Batch) -> tuple[StepResult, int]:
        examples = batch.examples()
        anchor = None if reference is None else trainer.logprobs(examples, adapter=reference, temperature=temperature)
        loss = PolicyLoss(batch.groups, algorithm, torch.tensor(batch.old) if batch.old else None, anchor)
        trainer.forward_backward(examples, loss, temperature=temperature, entropy=True)
        return trainer.step(run.lr), sum(map(len, examples))

    def evaluate() -> Metrics:
        with collector.policy.serving():
            metrics = summarize(collector.held_out_groups(data.eval or ()))
        return {f"eval_{name}": value for name, value in metrics.items() if name != "no_signal_fraction"}

    with run.training(trainer, collector.tokenizer, steps, evaluate if data.eval else None):
        while run.continues():
            stopwatch.reset()
            batch = supply.next_batch(steps - run.step)
            with supply.sampling_ahead(steps - run.step), stopwatch.phase("train"):
                result, tokens = learn(batch)
            alarms.check(run.step + 1, result.grad_norm, batch.metrics | result.metrics)
            rollouts = rollout_rows(batch.groups, algorithm)
            run.end_step(result, tokens, supply.progress(), batch.metrics | stopwatch.metrics, rollouts)
