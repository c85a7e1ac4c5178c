"""From prompts to scored groups, and what a run logs about them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import batched, chain, islice
from typing import Any, Self

from lorafit.data.datum import Datum
from lorafit.data.prompts import Prompt, column_names
from lorafit.engine.adapter import Policy
from lorafit.engine.sampler import Sampler
from lorafit.errors import InputError, RunError
from lorafit.rl.dialogue import DIVERGED, EpisodeRunner, derived_seed
from lorafit.rl.episode import Episode, Group
from lorafit.rl.grading import HELD_OUT, KIND, Grader, as_line, summarize
from lorafit.rl.reward_function import TrainerState
from lorafit.rl.rewards import Rewards
from lorafit.run import Run, Scores

TRAINING = 0  # a stream of seeds
PROBE_TOKENS = 16


class Rollouts:
    """Samples episodes and scores them, as the recipe's `rollout` and `grpo` sections say.

    Use it in a `with` block, which ends the processes of the rewards and tools. Open it before the first use of
    `run.adapter`, so that a reward that cannot work is refused before the model loads.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._config, grpo = run, run.config, run.config.grpo
        self._groups_sampled = run.position  # It numbers the seeds, so a resumed run goes on with the same ones.
        phases = ["sync", "sample", *["reward"] * grpo.has_rewards, *["teacher"] * bool(run.config.distill.teacher)]
        self._seconds = {f"{phase}_s": 0.0 for phase in phases}

        first = next(chain(run.rows, run.held_out))
        self._probe = Datum(first.tokens[-PROBE_TOKENS:] + first.tokens[-1:])
        with ExitStack() as stack:
            self._rewards = Rewards(grpo, column_names(chain(run.rows, run.held_out)), run.folder.logs / "rewards.log")
            stack.callback(self._rewards.close)
            tools, log_file = first.conversation.tools, run.folder.logs / "tools.log"
            keeps_attributes = self._rewards.reads_environments
            self._runner = EpisodeRunner(run.config, run.engine.renderer, tools, log_file, keeps_attributes)
            stack.pop_all()

    def sample(
        self, policy: Policy | Sampler, prompts: Sequence[Prompt], *, earlier: Sequence[Group] = ()
    ) -> list[Group]:
        """Return a scored group of `grpo.group_size` episodes for each prompt.

        Give a policy, or the sampler of a `serving` block. To add to a rollout, give its groups as `earlier`: they
        come first in the result, and a failed episode then scores the worst reward of the whole.
        """
        if isinstance(policy, Policy):
            with self.serving(policy) as sampler:
                return self.sample(sampler, prompts, earlier=earlier)
        first, self._groups_sampled = self._groups_sampled, self._groups_sampled + len(prompts)
        with self.timed("sample"):
            groups = self._run_episodes(policy, prompts, self._config.grpo.group_size, TRAINING, first)
        with self.timed("reward") if self._config.grpo.has_rewards else nullcontext():
            self._score(groups, earlier, "")
        return [*earlier, *groups]

    def sample_held_out(self, policy: Policy) -> list[Group]:
        """Return one scored episode for each held-out prompt, sampled as in training. The seeds never change."""
        self._require_finite(policy)
        with policy.serving() as sampler:
            groups = self._run_episodes(sampler, self._run.held_out, 1, HELD_OUT, 0)
            self._score(groups, (), KIND)
        return groups

    def evaluate(self, policy: Policy) -> Scores:
        """Return the policy's reward on each held-out prompt, as the `eval` section says: by default greedily."""
        self._require_finite(policy)
        if self._run.grade:
            return self._run.grade(policy)
        grader = Grader(self._config, self._rewards, self._run.folder.logs)
        state = TrainerState(self._run.step, self._run.steps)
        return grader.scores(policy, self._run.held_out, state, may_all_fail=not self._run.step)

    @contextmanager
    def serving(self, policy: Policy) -> Iterator[Sampler]:
        """Open `policy.serving()`, and count the time of its start and its end as `sync_s`."""
        with ExitStack() as stack:
            with self.timed("sync"):
                self._require_finite(policy)
                sampler = stack.enter_context(policy.serving())
            yield sampler
            with self.timed("sync"):
                stack.close()

    def logprobs(self, policy: Policy, episodes: Sequence[Episode]) -> list[list[float]]:
        """Return the policy's log-prob of each episode's sampled tokens, at the sampling temperature."""
        data = [datum for episode in episodes for datum in episode.datums()]
        by_datum = policy.logprobs(data, temperature=self._config.rollout.temperature) if data else []
        values = chain.from_iterable(each.tolist() for each in by_datum)
        return [list(islice(values, episode.length)) for episode in episodes]

    def summarize(self, groups: Sequence[Group]) -> dict[str, float]:
        """Return the metrics of these groups: their mean reward, length, failures and so on."""
        return summarize(self._config.grpo, _episodes(groups))

    def rows(self, groups: Sequence[Group], **columns: Sequence[Any]) -> list[dict[str, Any]]:
        """Return a line of `rollouts/` for each episode. Each of `columns` has a value for every episode, or None."""
        grpo, rows = self._config.grpo, []
        numbered = [(number, group, episode) for number, group in enumerate(groups) for episode in group.episodes]
        for (number, group, episode), *values in zip(numbered, *columns.values(), strict=True):
            version = episode.turns[0].completion.version if episode.turns else None
            added = {name: value for name, value in zip(columns, values, strict=True) if value is not None}
            rows.append({"group": number} | as_line(episode, group.prompt, grpo) | added | {"version": version})
        return rows

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the block's seconds to the metric `PHASE_s`."""
        start = time.perf_counter()
        yield
        self._seconds[f"{phase}_s"] = self._seconds.get(f"{phase}_s", 0.0) + time.perf_counter() - start

    def take_times(self) -> dict[str, float]:
        """Return the seconds of each phase since the last call, as metrics."""
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds

    def close(self) -> None:
        self._rewards.close()
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_finite(self, policy: Policy) -> None:
        """Keep a diverged policy from a shared vLLM, which would go on giving NaN to a sweep's next point."""
        if self._run.shares_engine and not policy.logprobs([self._probe])[0].isfinite().all():
            raise RunError(DIVERGED)

    def _run_episodes(
        self, sampler: Sampler, prompts: Sequence[Prompt], size: int, stream: int, first: int
    ) -> list[Group]:
        prompts = list(prompts)
        if not prompts or not all(isinstance(prompt, Prompt) for prompt in prompts):
            raise InputError("prompts: give at least one row of a grpo or distill run, as run.take_rows() returns them")
        seeds = [derived_seed(self._config.train.seed, stream, first + number) for number in range(len(prompts))]
        episodes = batched(self._runner.run(sampler, prompts, seeds, size), size)
        return [Group(prompt.text, list(some)) for prompt, some in zip(prompts, episodes, strict=True)]

    def _score(self, groups: Sequence[Group], earlier: Sequence[Group], kind: str) -> None:
        """`kind` is the word for these episodes in a message."""
        episodes, whole = _episodes(groups), _episodes([*earlier, *groups])
        self._rewards.score_round(episodes, TrainerState(self._run.step, self._run.steps), whole, kind)
        if all(episode.failure for episode in whole):
            raise self._rewards.all_failed([episode.failure for episode in whole], kind)


def _episodes(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]
