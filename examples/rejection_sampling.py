"""Rejection sampling, a method that is not built in: sample several replies, and fine-tune on the best of each prompt.

    python examples/rejection_sampling.py grpo-quickstart optimizer.lr=5e-4 --output runs/best-of-4
    python examples/rejection_sampling.py runs/best-of-4 train.steps=40 --resume

It takes the command line of `lorafit grpo`, so its rows are prompts, and `grpo.reward` and `grpo.group_size` apply.
The Run gives it a run folder, a schedule, checkpoints, resuming, sweeps and the adapter.
"""

import lorafit
from lorafit import Datum, Run, rl


def train(run: Run) -> None:
    with rl.Rollouts(run) as rollouts:
        rl.check_sync(run)
        while run.continues():
            if run.evaluation_is_due:
                run.record_evaluation(rollouts.evaluate(run.adapter))
                continue
            groups = rollouts.sample(run.adapter, run.take_rows())
            best = [max(group.scored, key=lambda episode: episode.reward) for group in groups if group.scored]
            # A reply that earned nothing is not worth imitating, even if it is the best of its group.
            kept = [datum for episode in best if episode.reward > 0 for datum in episode.datums()]
            if kept:
                targets = sum(datum.target_count for datum in kept)
                run.adapter.forward_backward([Datum(each.tokens, each.is_target / targets) for each in kept])
            metrics = rollouts.summarize(groups) | {"kept": len(kept)}
            run.take_step(sum(map(len, kept)), metrics, rollouts.rows(groups))


if __name__ == "__main__":
    lorafit.main(train, "grpo")
