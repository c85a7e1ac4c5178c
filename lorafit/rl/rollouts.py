"""From prompts to scored groups, and what a run logs about them."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import batched, chain, islice
from statistics import fmean
from typing import Any, Self

from lorafit.data.datum import Datum
from lorafit.data.prompts import Prompt, column_names
from lorafit.engine.adapter import Policy
from lorafit.engine.sampler import Sampler
from lorafit.errors import InputError, RunError
from lorafit.rl.dialogue import DIVERGED, EpisodeRunner, derived_seed
from lorafit.rl.episode import Episode, Group, score_failures_as_worst
from lorafit.rl.reward_function import TrainerState
from lorafit.rl.rewards import Rewards
from lorafit.run import Run, Scores

log = logging.getLogger(__name__)

TRAINING, HELD_OUT = range(2)  # streams of seeds
WARNINGS = 3  # of each kind; the metrics go on counting
PROBE_TOKENS = 16


class Rollouts:
    """Samples episodes and scores them, as the recipe's `rollout` and `grpo` sections say.

    Use it in a `with` block, which ends the processes of the rewards and tools. Open it before the first use of
    `run.adapter`, so that a reward that cannot work is refused before the model loads.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._config, grpo = run, run.config, run.config.grpo
        self._groups_sampled = run.position  # It numbers the seeds, so a resumed run goes on with the same ones.
        self._warnings: Counter[tuple[str, bool]] = Counter()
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
        """Return one scored episode for each held-out prompt. The seeds never change, so a change is the policy's."""
        self._require_finite(policy)
        with policy.serving() as sampler:
            groups = self._run_episodes(sampler, self._run.held_out, 1, HELD_OUT, 0)
            self._score(groups, (), "held-out ")
        return groups

    def evaluate(self, policy: Policy) -> Scores:
        """Return the policy's reward on each held-out prompt, for `run.record_evaluation`."""
        groups = self.sample_held_out(policy)
        return Scores({"reward": [episode.reward for episode in _episodes(groups)]}, metrics=self.summarize(groups))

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
        grpo, episodes = self._config.grpo, _episodes(groups)
        scored = [episode for group in groups for episode in group.scored]
        metrics: dict[str, float] = {}
        if scored and grpo.has_rewards:
            metrics["reward"] = fmean(episode.reward or 0.0 for episode in scored)
            if len(parts := _means(episode.reward_parts for episode in scored)) > 1:
                metrics |= {f"reward/{name}": value for name, value in parts.items()}
        metrics["completion_length"] = fmean(episode.length for episode in episodes)
        metrics["truncated_fraction"] = fmean(episode.truncated for episode in episodes)
        if grpo.has_rewards or grpo.tools:
            metrics["reward_failures"] = sum(episode.failure is not None for episode in episodes)
        if metrics.get("reward_failures"):
            metrics["left_out"] = len(episodes) - len(scored)
        return metrics | (_means(map(_counts, episodes)) if grpo.is_interactive else {})

    def rows(self, groups: Sequence[Group], **columns: Sequence[Any]) -> list[dict[str, Any]]:
        """Return a line of `rollouts/` for each episode. Each of `columns` has a value for every episode, or None."""
        grpo, rows = self._config.grpo, []
        numbered = [(number, group, episode) for number, group in enumerate(groups) for episode in group.episodes]
        for (number, group, episode), *values in zip(numbered, *columns.values(), strict=True):
            row: dict[str, Any] = {"group": number, "prompt": group.prompt, "completion": episode.text}
            if grpo.has_rewards:
                row |= {"reward": episode.reward, "rewards": episode.reward_parts}
            if grpo.has_rewards or grpo.tools:
                row["failure"] = episode.failure
            row |= {name: value for name, value in zip(columns, values, strict=True) if value is not None}
            version = episode.turns[0].completion.version if episode.turns else None
            row |= {"tokens": episode.length, "truncated": episode.truncated, "version": version}
            rows.append(row | _counts(episode) | {"messages": episode.messages} if grpo.is_interactive else row)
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
        state = TrainerState(self._run.step, self._run.steps)
        self._rewards.score([episode for episode in episodes if not episode.failure], state)
        if all(episode.failure for episode in whole):
            if self._config.grpo.is_interactive:
                raise RunError(f"All {len(whole)} {kind}episodes failed: {_commonest_failure(whole)}")
            raise RunError(f"grpo.reward failed for all {len(whole)} {kind}completions: {_commonest_failure(whole)}")
        score_failures_as_worst(whole)
        for is_left_out in (False, True):
            failed = [episode for episode in episodes if episode.failure and (episode.reward is None) == is_left_out]
            self._warnings[kind, is_left_out] += bool(failed)
            if failed and self._warnings[kind, is_left_out] <= WARNINGS:
                fate = "are left out" if is_left_out else f"score {failed[0].reward:g}"
                log.warning(
                    "%d of %d %scompletions failed, and %s (see reward_failures): %s",
                    *(len(failed), len(episodes), kind, fate, _commonest_failure(failed)),
                )


def _episodes(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _commonest_failure(episodes: Sequence[Episode]) -> str | None:
    return Counter(episode.failure for episode in episodes).most_common(1)[0][0]


def _counts(episode: Episode) -> dict[str, int]:
    names = ("tool_calls", "tool_errors", "observations_cut")
    return {"turns": len(episode.turns)} | {name: getattr(episode, name) for name in names}


def _means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return each name's mean over the rows that have it."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
