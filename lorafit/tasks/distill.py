"""On-policy distillation: the student samples, and a token's advantage is the teacher's log-prob less the student's.

To change the algorithm, copy this file, edit it, and run `python my_distill.py RECIPE`. docs/rl.md describes
`lorafit.rl`. A rollout is cut into `grpo.steps_per_rollout` batches, and each batch is one optimizer step. In the
shapes below, E counts a batch's episodes, and T an episode's sampled tokens.
"""

from itertools import batched, compress
from statistics import fmean

import lorafit
from lorafit import Policy, Run, RunError, Scores, rl
from lorafit.rl import Episode, Group, Rollouts, Teacher

LOSS_KEYS = {"clip_low", "clip_high", "dual_clip", "kl_coef", "kl_cap"}  # of `grpo`; unset, the loss has its defaults


def train(run: Run) -> None:
    config, size = run.config, run.config.train.batch_size
    # These batches were sampled, and wait for their steps. Checkpoints keep them, so a resumed run trains on the same.
    waiting = [list(map(Group.from_json, batch["groups"])) for batch in run.state.get("waiting", [])]
    with Teacher(run) as teacher, Rollouts(run) as rollouts:
        rl.check_sync(run)
        alarms = rl.Alarms(run)
        while run.continues():
            if run.evaluation_is_due:
                run.record_evaluation(held_out_scores(run, rollouts, teacher, run.adapter))
                continue

            if not waiting:
                batch_count = min(config.grpo.steps_per_rollout, run.steps - run.step)
                sampled = rollouts.collect(batch_count * size)
                with rollouts.timed("teacher"):
                    teacher.score(episodes_of(sampled))
                waiting = list(map(list, batched(sampled, size)))
                with rollouts.timed("train"):
                    for later in map(episodes_of, waiting[1:]):  # The policy will have moved by their steps.
                        for episode, logprobs in zip(later, rollouts.logprobs(run.adapter, later), strict=True):
                            episode.old_logprobs = logprobs
                if config.rollout.overlap and config.grpo.tis_cap is None:  # The ratio corrects for a sample's age.
                    for episode in episodes_of(sampled):
                        episode.old_logprobs = episode.sampled_logprobs
            groups = waiting.pop(0)
            episodes = episodes_of(groups)
            forward_backward(run, rollouts, episodes)

            ratios = [ratio for episode in episodes if episode.reward is not None for ratio in log_ratios(episode)]
            metrics = ({"teacher_kl": fmean(ratios)} if ratios else {}) | rollouts.summarize(groups)
            metrics |= rollouts.take_metrics(groups)
            kl_by_episode = [fmean(log_ratios(episode)) if episode.turns else None for episode in episodes]
            run.state = {"waiting": [{"groups": list(map(Group.to_json, batch))} for batch in waiting]}
            result = run.take_step(
                tokens=sum(episode.total_length for episode in episodes),
                metrics=metrics,
                rollouts=rollouts.rows(groups, teacher_kl=kl_by_episode),
            )
            alarms.check(result, metrics)


def evaluate(run: Run, policy: Policy) -> Scores:
    with Teacher(run) as teacher, Rollouts(run) as rollouts:
        return held_out_scores(run, rollouts, teacher, policy)


def log_ratios(episode: Episode) -> list[float]:
    """Return the student's log-prob less the teacher's: [T]. Their mean estimates the reverse KL divergence."""
    assert episode.teacher_logprobs is not None
    return [ours - theirs for ours, theirs in zip(episode.sampled_logprobs, episode.teacher_logprobs, strict=True)]


def forward_backward(run: Run, rollouts: Rollouts, episodes: list[Episode]) -> None:
    """Add up the batch's gradient by GRPO's `policy` loss, averaged over the tokens that are trained."""
    grpo, temperature = run.config.grpo, run.config.rollout.temperature
    with rollouts.timed("train"):
        # An episode has no reward only if it failed and is left out. Rewards play no other part in the loss.
        is_trained = [each.reward is not None and not (grpo.mask_truncated and each.truncated) for each in episodes]
        token_count = sum(episode.length for episode in compress(episodes, is_trained))
        reference = rollouts.logprobs(run.reference, episodes) if grpo.kl_coef else None  # [E][T]
        data = []
        for index, episode in enumerate(episodes):
            data += episode.datums(
                1 / max(token_count, 1),
                advantage=[-ratio for ratio in log_ratios(episode)],  # [T]
                mask=is_trained[index],
                sampled=episode.sampled_logprobs,  # [T]
                old=episode.old_logprobs,  # [T], or None in a rollout's first step, where the ratio is 1
                reference=reference[index] if reference else None,  # [T]
            )
        if not data:
            raise RunError(f"All of a step's episodes failed before their first turn: {episodes[0].failure}")
        options = {**grpo.model_dump(include=LOSS_KEYS, exclude_none=True), "tis_cap": grpo.tis_cap}
        loss = run.adapter.forward_backward(data, "policy", temperature=temperature, entropy=True, **options)
        loss.wait()  # The device's time then counts as training.


def held_out_scores(run: Run, rollouts: Rollouts, teacher: Teacher, policy: Policy) -> Scores:
    """Score a policy by its KL divergence from the teacher, as a mean over all the tokens that it samples."""
    groups = rollouts.sample_held_out(policy)
    episodes = episodes_of(groups)
    teacher.score(episodes)
    totals = [None if episode.reward is None else sum(log_ratios(episode)) for episode in episodes]
    rewards = {"reward": [episode.reward for episode in episodes]} if run.config.grpo.has_rewards else {}
    lengths = [episode.length for episode in episodes]
    return Scores({"teacher_kl": totals, **rewards}, {"teacher_kl": lengths}, rollouts.summarize(groups))


def episodes_of(groups: list[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


if __name__ == "__main__":
    lorafit.main(train, "distill")
