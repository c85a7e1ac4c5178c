"""From prompts to scored groups."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import batched, chain

import numpy as np

from lorafit.config.schema import Config
from lorafit.data.dataset import Order
from lorafit.data.datum import Datum
from lorafit.data.prompts import Prompt, column_names
from lorafit.engine.adapter import Policy
from lorafit.engine.engine import Engine
from lorafit.engine.sampler import Sampler
from lorafit.errors import RunError
from lorafit.rl.dialogue import Codec
from lorafit.rl.environments import Environments
from lorafit.rl.episode import Group, Sample, Score, with_failures_at_worst
from lorafit.rl.reward_styles import TrainerState
from lorafit.rl.rewards import TRAINED, Scorer
from lorafit.rl.runner import DIVERGED, Episode, Player, derived_seed
from lorafit.runs.folder import RunFolder
from lorafit.tasks.grpo.stopwatch import Stopwatch

log = logging.getLogger(__name__)

TRAINING, HELD_OUT = range(2)  # streams of seeds
WARNINGS = 3  # of each kind; the metrics go on counting
PROBE_TOKENS = 16


class Collector:
    def __init__(
        self,
        config: Config,
        engine: Engine,
        prompts: Iterable[Prompt],
        shares_engine: bool = False,
        state: Callable[[], TrainerState] = lambda: TRAINED,  # how far the run is, for rewards with a schedule
    ) -> None:
        """Imports the rewards, and checks them against the columns of these prompts."""
        self.config, self.engine, self._state = config, engine, state
        self.stopwatch = Stopwatch()
        first = next(prompts := iter(prompts))
        tokens, columns = first.tokens[-PROBE_TOKENS:] + first.tokens[-1:], column_names(chain([first], prompts))
        self._probe = Datum(tokens, np.ones(len(tokens))) if shares_engine else None
        logs = RunFolder(config.output_dir).logs
        codec = Codec(config, engine.renderer, first.conversation.tools)
        self._scorer = Scorer(config.grpo, columns, logs / "rewards.log")
        environments = Environments(config.grpo, logs / "tools.log", codec.longest_text)
        self._player = Player(codec, environments, self._scorer.reads_environments)
        self._warnings: Counter[str] = Counter()

    def close(self) -> None:
        self._scorer.close()
        self._player.environments.close()

    @contextmanager
    def serving(self, policy: Policy) -> Iterator[Sampler]:
        """`policy.serving()`, with its start and its end timed."""
        with ExitStack() as stack:
            with self.stopwatch.phase("sync"):
                self._require_finite(policy)
                sampler = stack.enter_context(policy.serving())
            yield sampler
            with self.stopwatch.phase("sync"):
                stack.close()

    def training_groups(
        self, sampler: Sampler, prompts: Sequence[Prompt], position: int, wanted: int, more_rounds: int
    ) -> list[Group]:
        """Groups for the prompts from `position` on, in up to `more_rounds` more until `wanted` of them have signal."""
        order = Order(len(prompts), self.config.train.seed, self.config.data.shuffle)
        groups: list[Group] = []
        count = wanted
        for _ in range(1 + more_rounds):
            first = position + len(groups)
            chosen = [prompts[index] for index in order.indices(first, count)]
            groups += self._groups(sampler, chosen, self.config.grpo.group_size, TRAINING, first)
            self._require_a_score(groups, "")
            found = sum(group.has_signal for group in _with_failures_at_worst(groups))
            if found >= wanted:
                break
            count = min(math.ceil((wanted - found) * len(groups) / found), wanted) if found else wanted
        return self._finished(groups, "")

    def held_out_groups(self, policy: Policy, prompts: Sequence[Prompt]) -> list[Group]:
        """One completion each, with the same seeds every time, so that a difference is the policy's."""
        self._require_finite(policy)
        with policy.serving() as sampler:
            groups = self._groups(sampler, list(prompts), 1, HELD_OUT, 0)
        self._require_a_score(groups, "held-out ")
        return self._finished(groups, "held-out ")

    def _require_finite(self, policy: Policy) -> None:
        """A vLLM that has computed NaN goes on giving it with sound weights, which would fail a sweep's next point."""
        if self._probe and not policy.logprobs([self._probe])[0].isfinite().all():
            raise RunError(DIVERGED)

    def _groups(self, sampler: Sampler, prompts: Sequence[Prompt], size: int, stream: int, first: int) -> list[Group]:
        seeds = [derived_seed(self.config.train.seed, stream, first + n) for n in range(len(prompts))]
        with self.stopwatch.phase("sample"):
            episodes = self._player.play(sampler, prompts, seeds, size)
        with self.stopwatch.phase("reward"):
            scores = iter(self._scorer.score([each.attempt() for each in episodes if not each.failure], self._state()))
        leave_out = self.config.grpo.leave_out_failures
        samples = [
            self._sample(each, Score.of_failure(each.failure, {}, leave_out) if each.failure else next(scores))
            for each in episodes
        ]
        return [Group(prompt.text, list(some)) for prompt, some in zip(prompts, batched(samples, size), strict=True)]

    def _sample(self, episode: Episode, score: Score) -> Sample:
        dialogue, grpo = episode.dialogue, self.config.grpo
        if not grpo.is_interactive:
            return Sample(dialogue.turns, dialogue.text, score)
        counts = {"turns": len(dialogue.turns), **episode.counts, "observations_cut": dialogue.observations_cut}
        messages = [*dialogue.asked, *dialogue.replies]
        return Sample(dialogue.turns, dialogue.text, score, episode.is_out_of_room, messages, counts)

    def _require_a_score(self, groups: list[Group], kind: str) -> None:
        failures = Counter(sample.score.failure for group in groups for sample in group.samples)
        if None in failures:
            return
        [(reason, _)] = failures.most_common(1)
        if self.config.grpo.is_interactive:
            raise RunError(f"All {failures.total()} {kind}episodes failed: {reason}")
        raise RunError(f"grpo.reward failed for all {failures.total()} {kind}completions: {reason}")

    def _finished(self, groups: list[Group], kind: str) -> list[Group]:
        """A round's groups, with their final scores."""
        groups = _with_failures_at_worst(groups)
        scores = [sample.score for group in groups for sample in group.samples]
        for is_left_out in (False, True):
            failed = [score for score in scores if score.failure and (score.reward is None) == is_left_out]
            self._warnings[f"{kind}{is_left_out}"] += bool(failed)
            if failed and self._warnings[f"{kind}{is_left_out}"] <= WARNINGS:
                fate = "are left out" if is_left_out else f"score {failed[0].reward:g}"
                [(reason, _)] = Counter(score.failure for score in failed).most_common(1)
                log.warning(
                    "%d of %d %scompletions failed, and %s (see reward_failures): %s",
                    *(len(failed), len(scores), kind, fate, reason),
                )
        return groups


def _with_failures_at_worst(groups: list[Group]) -> list[Group]:
    scores = iter(with_failures_at_worst([sample.score for group in groups for sample in group.samples]))
    return [replace(group, samples=[replace(each, score=next(scores)) for each in group.samples]) for group in groups]
