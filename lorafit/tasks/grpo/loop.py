"""The loop of GRPO and of distillation: sample from the adapter, score the samples, and step on their advantages."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from multiprocessing.pool import ThreadPool

from pydantic import BaseModel

from lorafit.engine.adapter import Policy
from lorafit.engine.sampler import Sampler
from lorafit.rl.episode import Group
from lorafit.rl.reward_styles import TrainerState
from lorafit.run import Run
from lorafit.runs.score import Scores
from lorafit.tasks.grpo.alarms import Alarms
from lorafit.tasks.grpo.algorithm import Algorithm
from lorafit.tasks.grpo.batch import Batch, make_batches, summarize
from lorafit.tasks.grpo.collect import Collector
from lorafit.tasks.grpo.sync_check import check_sync
from lorafit.tasks.grpo.transcripts import rollout_rows

log = logging.getLogger(__name__)

type Teach = Callable[[list[Group]], list[Group]]  # gives each sample the teacher's log-probs, if there is a teacher


class Progress(BaseModel):
    """A checkpoint holds it, so that a resumed run trains on what the unbroken one would have."""

    position: int = 0  # prompts sampled
    waiting: list[Batch] = []


def train_on_policy(run: Run, algorithm: Algorithm, teach: Teach = list, unlogged: Collection[str] = ()) -> None:
    """`unlogged` names the metrics, and the fields of `rollouts/`, that mean nothing in this run."""
    engine, config = run.engine, run.config
    rollout, size, temperature = config.rollout, config.train.batch_size, config.rollout.temperature
    steps = run.steps
    progress, alarms = (
        Progress.model_validate(run.state | {"position": run.position}),
        Alarms(replace(engine.plan, config=config)),
    )

    def roll_out(sampler: Sampler, batches: int) -> list[Group]:
        rounds = algorithm.resample_rounds
        return collector.training_groups(sampler, run.rows, progress.position, batches * size, rounds)

    def queue(groups: list[Group], batches: int) -> None:
        """Call it once the sampler rests, as a teacher needs the trainer's GPUs."""
        with collector.stopwatch.phase("teacher"):
            groups = teach(groups)
        progress.position += len(groups)
        progress.waiting += make_batches(groups, batches, size)

    def next_batch() -> Batch:
        if not progress.waiting:
            batches = min(config.grpo.steps_per_rollout, steps - run.step)
            with collector.serving(policy) as sampler:
                groups = roll_out(sampler, batches)
            queue(groups, batches)
            with collector.stopwatch.phase("train"):
                for later in progress.waiting[1:]:  # by their turn, the policy will have moved
                    later.note_old(algorithm, partial(policy.logprobs, temperature=temperature))
        return progress.waiting.pop(0)

    @contextmanager
    def sampling_ahead() -> Iterator[None]:
        """The next step's batch is sampled meanwhile, from the weights as they are now."""
        with collector.serving(policy) as sampler, ThreadPool(1) as thread:
            next_rollout = thread.apply_async(roll_out, [sampler, 1])
            yield
            groups = next_rollout.get()
        queue(groups, 1)

    def forward_backward(batch: Batch) -> int:
        """Returns the tokens of the batch, once the device is done with it."""
        anchor = reference.logprobs(batch.sequences(), temperature=temperature) if reference else None
        samples = batch.data(algorithm, anchor)
        computed = [samples[place] for place in batch.computed(algorithm)]
        options = algorithm.loss_options
        policy.forward_backward(computed, "policy", temperature=temperature, entropy=True, **options).wait()
        return sum(map(len, samples))

    def logged[T](fields: dict[str, T]) -> dict[str, T]:
        return {name: value for name, value in fields.items() if name not in unlogged}

    collector = Collector(
        config, engine, chain(run.rows, run.held_out), run.shares_engine, lambda: TrainerState(run.step, steps)
    )
    with closing(collector):
        policy, reference = run.adapter, run.reference if config.grpo.kl_coef else None
        check_sync(policy, run.rows, config)
        while run.continues():
            if run.evaluation_is_due:
                run.record_evaluation(held_out_scores(run, policy, collector, teach, unlogged))
                continue
            collector.stopwatch.reset()
            batch = next_batch()
            overlaps = rollout.overlap and run.step + 1 < steps and not progress.waiting
            with sampling_ahead() if overlaps else nullcontext(), collector.stopwatch.phase("train"):
                tokens = forward_backward(batch)
            metrics = batch.metrics | collector.stopwatch.metrics
            rows = [logged(row) for row in rollout_rows(batch.groups, algorithm)]
            run.position, run.state = progress.position, progress.model_dump(mode="json", exclude={"position"})
            result = run.take_step(tokens, logged(metrics), rows)
            alarms.check(run.step, result.grad_norm, batch.metrics | result.metrics)


def held_out_scores(
    run: Run, policy: Policy, collector: Collector, teach: Teach = list, unlogged: Collection[str] = ()
) -> Scores:
    groups = teach(collector.held_out_groups(policy, run.held_out))
    metrics = {
        name: value for name, value in summarize(groups).items() if name not in {*unlogged, "no_signal_fraction"}
    }
    samples = [group.samples[0] for group in groups]
    rewards = {} if "reward" in unlogged else {"reward": [each.score.reward for each in samples]}
    if run.config.task != "distill":
        return Scores(rewards, metrics=metrics)
    totals = [None if each.score.reward is None else sum(each.log_ratios) for each in samples]
    return Scores({"teacher_kl": totals} | rewards, {"teacher_kl": [len(each.log_ratios) for each in samples]}, metrics)
