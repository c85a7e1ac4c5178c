"""GRPO, DAPO, Dr. GRPO, GSPO and CISPO: sample a group of episodes for each prompt, and move towards its better ones.

To change the algorithm, copy this file, edit it, and run `python my_grpo.py RECIPE`. docs/rl.md describes `lorafit.rl`.

A rollout is the groups that are collected at once. It is cut into `grpo.steps_per_rollout` batches, and each batch is
one optimizer step. With `rollout.overlap`, the groups of later steps are under way meanwhile, and a group may be that
many steps old. In the shapes below, E counts a batch's episodes, and T an episode's sampled tokens.
"""

import math
from dataclasses import dataclass, replace
from itertools import compress
from statistics import fmean, stdev
from typing import Any, Literal

import lorafit
from lorafit import Config, Datum, Policy, Run, RunError, Scores, rl
from lorafit.rl import Episode, Group, Rollouts

type Batch = tuple[list[Group], dict[str, float]]  # a step's groups, and the metrics of sampling them

EPSILON = 1e-6  # keeps an advantage finite when a group's rewards barely differ


@dataclass(frozen=True)
class Algorithm:
    """The choices in which the published algorithms differ."""

    # The token losses are averaged over each "sequence" and then the batch, over the batch's "token"s, or by a
    # "constant": the number of tokens that the batch would have if every reply ran to the limit.
    average: Literal["sequence", "token", "constant"]
    # The ratio to the old policy is each "token"'s or the whole "sequence"'s, or is a token's constant "weight".
    ratio: Literal["token", "sequence", "weight"] = "token"
    clip_low: float = 0.2
    clip_high: float = 0.2
    divide_by_std: bool = True
    resample_rounds: int = 0
    overlong_tokens: int = 0


def algorithm_of(config: Config) -> Algorithm:
    """Return the algorithm that `grpo.loss` names, with the keys that the recipe states in place of its defaults."""
    limit = config.rollout.max_new_tokens
    published = {
        "grpo": Algorithm("sequence"),
        "dapo": Algorithm("token", clip_high=0.28, resample_rounds=3, overlong_tokens=limit // 5),
        "dr_grpo": Algorithm("constant", divide_by_std=False),
        "gspo": Algorithm("sequence", ratio="sequence", clip_low=3e-4, clip_high=4e-4),
        "cispo": Algorithm("token", ratio="weight", clip_low=1.0, clip_high=4.0),
    }
    keys = {"clip_low", "clip_high", "resample_rounds", "overlong_tokens"}
    return replace(published[config.grpo.loss], **config.grpo.model_dump(include=keys, exclude_none=True))


def train(run: Run) -> None:
    config = run.config
    # These batches were sampled, and wait for their steps. Checkpoints keep them, so a resumed run trains on the same.
    waiting: list[Batch] = [
        (list(map(Group.from_json, batch["groups"])), batch["metrics"]) for batch in run.state.get("waiting", [])
    ]
    with Rollouts(run) as rollouts:
        rl.check_sync(run)
        alarms = rl.Alarms(run)
        while run.continues():
            if run.evaluation_is_due:
                run.record_evaluation(rollouts.evaluate(run.adapter))
                continue

            if not waiting:
                waiting = roll_out(run, rollouts)
            groups, metrics = waiting.pop(0)
            forward_backward(run, rollouts, groups)

            metrics |= rollouts.take_metrics(groups)
            run.state = {
                "waiting": [{"groups": list(map(Group.to_json, later)), "metrics": its} for later, its in waiting]
            }
            result = run.take_step(
                tokens=sum(episode.total_length for episode in episodes_of(groups)),
                metrics=metrics,
                rollouts=rollouts.rows(groups, advantage=advantages_of(groups, config)),
            )
            alarms.check(result, metrics)


def evaluate(run: Run, policy: Policy) -> Scores:
    with Rollouts(run) as rollouts:
        return rollouts.evaluate(policy)


def roll_out(run: Run, rollouts: Rollouts) -> list[Batch]:
    """Sample and score the groups of the next `grpo.steps_per_rollout` steps."""
    config, size = run.config, run.config.train.batch_size
    batch_count = min(config.grpo.steps_per_rollout, run.steps - run.step)
    wanted = batch_count * size
    groups = rollouts.collect(lambda so_far: groups_needed(so_far, wanted, config))

    # Groups without signal only fill the places that are left. The chosen ones stay in the order of sampling.
    best_first = sorted(range(len(groups)), key=lambda index: not groups[index].has_signal)
    chosen = [groups[index] for index in sorted(best_first[:wanted])]

    batches = []
    for number in range(batch_count):
        # The metrics cover the groups that were replaced too, or dynamic sampling would skew them.
        sampled = groups[len(groups) * number // batch_count : len(groups) * (number + 1) // batch_count]
        metrics = rollouts.summarize(sampled) | {"no_signal_fraction": fmean(not each.has_signal for each in sampled)}
        batches.append((chosen[number * size : (number + 1) * size], metrics))

    with rollouts.timed("train"):
        for later_groups, _ in batches[1:]:  # The policy will have moved by their steps.
            keep_old_logprobs(run, rollouts, later_groups)
    if config.rollout.overlap and config.grpo.tis_cap is None:  # The ratio itself then corrects for a sample's age.
        for episode in episodes_of(chosen):
            episode.old_logprobs = episode.sampled_logprobs
    return batches


def groups_needed(groups: list[Group | None], wanted: int, config: Config) -> int:
    """Return how many groups the rollout is sure to need. None is a group whose rewards are not known yet.

    This is DAPO's dynamic sampling: a group whose rewards are all equal teaches nothing, so further prompts replace it.
    """
    rounds = algorithm_of(config).resample_rounds
    signal = [group and group.has_signal for group in groups]
    if config.rollout.overlap:  # Spare groups would be the slowest, and none may be dropped for that.
        return min(wanted + signal.count(False), (1 + rounds) * wanted)

    at_least = by_rounds = wanted
    for _ in range(rounds):
        at_least = wanted + signal[:at_least].count(False)  # A replacement need not wait for the end of its round.
        found = signal[:by_rounds].count(True)
        if found < wanted and found + signal[:by_rounds].count(False) == by_rounds:  # The round has ended.
            enough = math.ceil((wanted - found) * by_rounds / found) if found else wanted  # at the rate so far
            by_rounds += min(enough, wanted)
    return max(at_least, by_rounds)


def advantages_of(groups: list[Group], config: Config) -> list[float]:
    """Return how much better each episode is than its group: [E]. One with no reward has 0, and moves no mean."""
    algorithm, limit = algorithm_of(config), config.rollout.max_new_tokens
    advantages = []
    for group in groups:
        rewards = {
            index: episode.reward + overlong_penalty(episode, limit, algorithm.overlong_tokens)
            for index, episode in enumerate(group.episodes)
            if episode.reward is not None
        }
        if len(set(rewards.values())) < 2:
            advantages += [0.0] * len(group.episodes)
            continue
        baseline = fmean(rewards.values())
        scale = stdev(rewards.values()) + EPSILON if algorithm.divide_by_std else 1.0
        advantages += [(rewards.get(index, baseline) - baseline) / scale for index in range(len(group.episodes))]
    return advantages


def overlong_penalty(episode: Episode, limit: int, span: int) -> float:
    """Return DAPO's penalty for the longest reply. It falls from 0 to -1 over the `span` tokens before the limit."""
    longest = max(len(turn.completion.tokens) for turn in episode.turns)
    return min(0.0, (limit - span - longest) / span) if span else 0.0


def is_trained(episode: Episode, config: Config) -> bool:
    return episode.reward is not None and not (config.grpo.mask_truncated and episode.truncated)


def token_weights(episodes: list[Episode], config: Config) -> list[float]:
    """Return the share of the loss that each token of an episode has: [E]. Only trained episodes count in a mean."""
    trained = [episode for episode in episodes if is_trained(episode, config)]
    match algorithm_of(config).average:
        case "sequence":
            divisors = [len(trained) * episode.length for episode in episodes]
        case "token":
            divisors = [sum(episode.length for episode in trained)] * len(episodes)
        case "constant":
            divisors = [len(trained) * config.rollout.max_new_tokens] * len(episodes)
    return [1 / max(divisor, 1) for divisor in divisors]


def needs_pass(groups: list[Group], config: Config) -> list[bool]:
    """Return whether each episode goes through the model: [E]. With no KL term, a zero advantage has no gradient."""
    episodes = episodes_of(groups)
    if config.grpo.kl_coef:
        return [True] * len(episodes)
    advantages = advantages_of(groups, config)
    has_gradient = [
        each != 0 and is_trained(episode, config) for episode, each in zip(episodes, advantages, strict=True)
    ]
    if any(has_gradient):
        return has_gradient
    # One group still goes through, so that `rollout_kl` checks the sampler.
    first = next((group for group in groups if any(episode.turns for episode in group.episodes)), None)
    return [group is first for group in groups for _ in group.episodes]


def keep_old_logprobs(run: Run, rollouts: Rollouts, groups: list[Group]) -> None:
    """Note the trainer's log-probs under the weights that sampled, which the ratio of a later step divides by."""
    episodes = episodes_of(groups)
    for episode in episodes:
        episode.old_logprobs = episode.sampled_logprobs  # These stand in where an episode needs no pass.
    passed = list(compress(episodes, needs_pass(groups, run.config)))
    for episode, logprobs in zip(passed, rollouts.logprobs(run.adapter, passed), strict=True):
        episode.old_logprobs = logprobs


def make_data(groups: list[Group], config: Config, reference: list[list[float]] | None) -> list[Datum]:
    """Return the batch as the `policy` loss takes it. `reference` has the reference policy's log-probs: [E][T]."""
    episodes = episodes_of(groups)
    advantages, weights = advantages_of(groups, config), token_weights(episodes, config)
    data = []
    for index in compress(range(len(episodes)), needs_pass(groups, config)):
        episode = episodes[index]
        data += episode.datums(
            weights[index],
            advantage=advantages[index],  # one number; a list of T would credit each token on its own
            mask=is_trained(episode, config),
            sampled=episode.sampled_logprobs,  # [T]
            old=episode.old_logprobs,  # [T], or None in a rollout's first step, where the ratio is 1
            reference=reference[index] if reference else None,  # [T]
        )
    if not data:
        raise RunError(f"All of a step's episodes failed before their first turn: {episodes[0].failure}")
    return data


def loss_options(config: Config) -> dict[str, Any]:
    algorithm, grpo = algorithm_of(config), config.grpo
    return {
        "ratio": algorithm.ratio,
        "clip_low": algorithm.clip_low,
        "clip_high": algorithm.clip_high,
        "dual_clip": grpo.dual_clip,
        "kl_coef": grpo.kl_coef,
        "kl_cap": grpo.kl_cap,
        "tis_cap": grpo.tis_cap,
    }


def forward_backward(run: Run, rollouts: Rollouts, groups: list[Group]) -> None:
    """Add up the batch's gradient. The `policy` loss is the sum, over the sampled tokens, of

        weight * mask * (-clipped(p / old) * advantage * min(old / sampled, tis_cap) + kl_coef * KL(p, reference))

    where p is the token's probability now. For another loss, pass a function in place of the name and its options.
    """
    config = run.config
    with rollouts.timed("train"):
        reference = rollouts.logprobs(run.reference, episodes_of(groups)) if config.grpo.kl_coef else None
        data = make_data(groups, config, reference)
        options = loss_options(config)
        loss = run.adapter.forward_backward(
            data, "policy", temperature=config.rollout.temperature, entropy=True, **options
        )
        loss.wait()  # The device's time then counts as training.


def episodes_of(groups: list[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


if __name__ == "__main__":
    lorafit.main(train, "grpo")
