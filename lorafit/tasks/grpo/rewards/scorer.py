"""Scores attempts with the recipe's rewards."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lorafit.config.grpo import GrpoConfig
from lorafit.config.reward import Reward
from lorafit.errors import InputError
from lorafit.tasks.grpo.rewards.attempt import Attempt
from lorafit.tasks.grpo.rewards.calls import Caller
from lorafit.tasks.grpo.rewards.outcome import Outcome, Verdict
from lorafit.tasks.grpo.rewards.pool import RewardPool
from lorafit.tasks.grpo.rewards.score import Score
from lorafit.tasks.grpo.rewards.styles import Style, TrainerState, style_of
from lorafit.tasks.grpo.workers.failure import Failure

log = logging.getLogger(__name__)

TRAINED = TrainerState(global_step=1, max_steps=1)


class Scorer:
    def __init__(self, grpo: GrpoConfig, columns: Collection[str], log_file: Path | None = None) -> None:
        """Imports the rewards, and checks that rows with these columns give them what they need."""
        self._grpo = grpo
        self._pool = RewardPool([reward.name for reward in grpo.reward], grpo.reward_workers, log_file)
        try:
            signatures = self._pool.signatures() if grpo.reward else {}
            styles = [style_of(reward, signatures[reward.name], columns) for reward in grpo.reward]
            _check(styles, columns, bool(grpo.environment))
        except BaseException:
            self.close()
            raise
        callers = [Caller(style, self._pool, grpo) for style in styles]
        self._callers = dict(zip(_labels(grpo.reward), callers, strict=True))
        self.reads_environments = any(style.reads_environments for style in styles)

    def score(self, attempts: Sequence[Attempt], state: TrainerState = TRAINED) -> list[Score]:
        """Once the round is whole, pass its scores through `with_failures_at_worst`."""
        if not attempts:
            return []
        outcomes = {label: caller.outcomes(attempts, state) for label, caller in self._callers.items()}
        return [
            self._combine({label: outcomes[label][place] for label in outcomes}, attempt.environment_reward)
            for place, attempt in enumerate(attempts)
        ]

    def close(self) -> None:
        self._pool.close()

    def _combine(self, outcomes: dict[str, Outcome], of_environment: float | None) -> Score:
        verdicts = {label: outcome for label, outcome in outcomes.items() if isinstance(outcome, Verdict)}
        values = {label: verdict.value for label, verdict in verdicts.items() if verdict.value is not None}
        parts = values | {f"{label}/{name}": n for label in verdicts for name, n in verdicts[label].logged.items()}
        if of_environment is not None:
            parts["environment"] = of_environment
        if failures := [self._explained(label, each) for label, each in outcomes.items() if isinstance(each, Failure)]:
            # Another reward's outage does not excuse a failure that the completion may have caused.
            failure = min(failures, key=lambda each: each.cause != "completion")
            return Score.of_failure(failure, parts, self._grpo.leave_out_failures)
        if outcomes and not values and of_environment is None:
            return Score(None, parts, f"no reward applies: {', '.join(outcomes)} returned None")
        weighted = sum(self._callers[label].style.reward.weight * value for label, value in values.items())
        return Score(weighted + (of_environment or 0.0), parts)

    def _explained(self, label: str, failure: Failure) -> Failure:
        advice = self._callers[label].style.advice(failure.reason)
        return replace(failure, reason=f"{label} {failure.reason}" + (f". {advice}" if advice else ""))


def _labels(rewards: Sequence[Reward]) -> list[str]:
    """The functions' names, numbered where they repeat."""
    names = [reward.name.rpartition(":")[2] for reward in rewards]
    return [f"{name}_{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def _check(styles: Sequence[Style], columns: Collection[str], has_environment: bool) -> None:
    problems = [problem for style in styles for problem in (*style.problems(columns), *_pattern_problems(style.reward))]
    for style in styles:
        if style.reads_environments and "environments" in style.signature.required and not has_environment:
            problems.append(f"{style.reward.name} needs `environments`. Set grpo.environment to their class.")
    if problems:
        raise InputError(*(f"grpo.reward: {problem}" for problem in problems))
    for style in styles:
        for name in style.shadowed(columns):
            log.warning(
                "grpo.reward: %s gets the data's column `%s`. For what was sampled, add it to data.ignore_columns.",
                style.reward.name,
                name,
            )


def _pattern_problems(reward: Reward) -> Iterator[str]:
    if reward.name == "regex" and "pattern" in reward.args:
        try:
            re.compile(reward.args["pattern"])
        except (re.error, TypeError) as error:
            yield f"the pattern of regex is not a regular expression: {error}"
