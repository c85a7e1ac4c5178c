"""Scores completions with the recipe's rewards, concurrently. A reward that fails gives no score, never a 0."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import batched
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import LifoQueue

from lorafit.config.grpo import GrpoConfig
from lorafit.config.reward import Reward
from lorafit.errors import InputError
from lorafit.tasks.grpo.rewards.attempt import Attempt
from lorafit.tasks.grpo.rewards.function import Keywords, Signature, call, describe, timed_out
from lorafit.tasks.grpo.rewards.outcome import Outcome, Verdict
from lorafit.tasks.grpo.rewards.score import Score
from lorafit.tasks.grpo.rewards.styles import Style, TrainerState, style_of
from lorafit.tasks.grpo.workers.process import IMPORT_SECONDS, ProcessEnded, TimedOut, Worker, loading_failure

log = logging.getLogger(__name__)

ASYNC_CALLS = 32  # in flight in each process
TRAINED = TrainerState(global_step=1, max_steps=1)


class Scorer:
    def __init__(self, grpo: GrpoConfig, columns: Collection[str], log_file: Path | None = None) -> None:
        """Imports the rewards, and checks that rows with these columns give them what they need."""
        self.grpo, self.log_file = grpo, log_file
        self.signatures: dict[str, Signature] = {}
        self.processes: list[Worker] = []
        self.idle: LifoQueue[Worker | None] = LifoQueue()
        for _ in range(grpo.reward_workers):
            self.idle.put(None)  # a place for a process, which starts when it is needed
        try:
            if grpo.reward:
                self.idle.put(self._take())
            styles = [style_of(reward, self.signatures[reward.name], columns) for reward in grpo.reward]
            _check(styles, columns, bool(grpo.environment))
        except BaseException:
            self.close()
            raise
        self.styles = dict(zip(_labels(grpo.reward), styles, strict=True))
        self.reads_environments = any(style.reads_environments for style in styles)

    def score(self, attempts: Sequence[Attempt], state: TrainerState = TRAINED) -> list[Score]:
        if not attempts:
            return []
        outcomes = {label: self._outcomes(style, attempts, state) for label, style in self.styles.items()}
        return [
            self._combine({label: outcomes[label][place] for label in outcomes}, attempt.environment_reward)
            for place, attempt in enumerate(attempts)
        ]

    def close(self) -> None:
        for process in self.processes:
            process.close()

    def _combine(self, outcomes: dict[str, Outcome], of_environment: float | None) -> Score:
        verdicts = {label: outcome for label, outcome in outcomes.items() if isinstance(outcome, Verdict)}
        values = {label: verdict.value for label, verdict in verdicts.items() if verdict.value is not None}
        parts = values | {f"{label}/{name}": n for label in verdicts for name, n in verdicts[label].logged.items()}
        for label, outcome in outcomes.items():
            if isinstance(outcome, str):
                advice = self.styles[label].advice(outcome)
                return Score(None, parts, f"{label} {outcome}. {advice}" if advice else f"{label} {outcome}")
        if of_environment is not None:
            parts["environment"] = of_environment
        elif outcomes and not values:
            return Score(None, parts, f"no reward applies: {', '.join(outcomes)} returned None")
        weighted = sum(self.styles[label].reward.weight * value for label, value in values.items())
        return Score(weighted + (of_environment or 0.0), parts)

    def _outcomes(self, style: Style, attempts: Sequence[Attempt], state: TrainerState) -> list[Outcome]:
        calls, count = style.calls(attempts, state), len(attempts)
        if style.is_batch:
            [result] = self._run(style, calls)
            if isinstance(result, list) and len(result) == count:
                return result
            return [result if isinstance(result, str) else f"did not return {count} rewards"] * count
        jobs = batched(calls, ASYNC_CALLS if style.signature.is_async else 1)
        with ThreadPool(self.grpo.reward_workers) as threads:
            results = [result for job in threads.imap(lambda job: self._run(style, job), jobs) for result in job]
        return ["returned a list, not a number" if isinstance(result, list) else result for result in results]

    def _run(self, style: Style, calls: Sequence[Keywords]) -> Sequence[Outcome | list[Outcome]]:
        process, timeout = self._take(), self.grpo.reward_timeout
        try:
            return process.run(timeout, call, style.reward.name, list(calls), timeout, style.may_abstain)
        except ProcessEnded as ended:
            return [timed_out(timeout) if isinstance(ended, TimedOut) else str(ended)] * len(calls)
        finally:
            self.idle.put(process)

    def _take(self) -> Worker:
        process = self.idle.get()
        if process and process.alive:
            return process
        if process:
            self.processes.remove(process)
        process = Worker.start(self.log_file)
        self.processes.append(process)
        for reward in self.grpo.reward:
            try:
                signature = process.run(IMPORT_SECONDS, describe, reward.name)
            except ProcessEnded as ended:
                signature = loading_failure(ended)
            if isinstance(signature, str):
                raise InputError(f"grpo.reward: {reward.name} {signature}")
            self.signatures[reward.name] = signature
        return process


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
