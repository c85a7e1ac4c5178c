"""Scores completions with the recipe's rewards, concurrently. A reward that fails gives no score, never a 0."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import batched
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import LifoQueue
from typing import Any

from lorafit.config.grpo import GrpoConfig
from lorafit.config.reward import Reward
from lorafit.errors import InputError
from lorafit.tasks.grpo.rewards.attempt import Attempt
from lorafit.tasks.grpo.rewards.function import Keywords, Outcome, Signature, call, describe, timed_out
from lorafit.tasks.grpo.rewards.score import Score
from lorafit.tasks.grpo.workers.process import IMPORT_SECONDS, ProcessEnded, TimedOut, Worker, loading_failure

ASYNC_CALLS = 32  # in flight in each process


class Scorer:
    def __init__(self, grpo: GrpoConfig, columns: Collection[str], log_file: Path | None = None) -> None:
        """Imports the rewards, and checks that rows with these columns give them what they need."""
        self.grpo, self.log_file = grpo, log_file
        self.rewards = dict(zip(_labels(grpo.reward), grpo.reward, strict=True))
        self.signatures: dict[str, Signature] = {}
        self.processes: list[Worker] = []
        self.idle: LifoQueue[Worker | None] = LifoQueue()
        for _ in range(grpo.reward_workers):
            self.idle.put(None)  # a place for a process, which starts when it is needed
        try:
            if grpo.reward:
                self.idle.put(self._take())
            if problems := [p for r in grpo.reward for p in _problems(r, self.signatures[r.name], columns)]:
                raise InputError(*problems)
        except BaseException:
            self.close()
            raise

    def score(self, attempts: Sequence[Attempt]) -> list[Score]:
        rows = [_keywords(attempt) for attempt in attempts]
        outcomes = {label: self._outcomes(reward, rows) for label, reward in self.rewards.items()}
        return [self._combine({label: outcomes[label][i] for label in outcomes}) for i in range(len(rows))]

    def close(self) -> None:
        for process in self.processes:
            process.close()

    def _combine(self, outcomes: dict[str, Outcome]) -> Score:
        parts = {label: outcome for label, outcome in outcomes.items() if isinstance(outcome, float)}
        if failed := [label for label in outcomes if label not in parts]:
            return Score(None, parts, f"{failed[0]} {outcomes[failed[0]]}")
        return Score(sum(self.rewards[label].weight * value for label, value in parts.items()) + 0.0, parts)

    def _outcomes(self, reward: Reward, rows: Sequence[Keywords]) -> list[Outcome]:
        signature = self.signatures[reward.name]
        if signature.is_batch:
            [result] = self._run(reward.name, [signature.select(_by_column(rows) | reward.args)])
            if isinstance(result, list) and len(result) == len(rows):
                return result
            return [result if isinstance(result, str) else f"did not return {len(rows)} rewards"] * len(rows)
        # A null cell is no value: a built-in reward must not take it for the text "None".
        given = [{k: v for k, v in row.items() if v is not None or ":" in reward.name} for row in rows]
        jobs = batched((signature.select(row | reward.args) for row in given), ASYNC_CALLS if signature.is_async else 1)
        with ThreadPool(self.grpo.reward_workers) as threads:
            results = [result for job in threads.imap(lambda job: self._run(reward.name, job), jobs) for result in job]
        return ["returned a list, not a number" if isinstance(result, list) else result for result in results]

    def _run(self, name: str, calls: Sequence[Keywords]) -> Sequence[Outcome | list[Outcome]]:
        process, timeout = self._take(), self.grpo.reward_timeout
        try:
            return process.run(timeout, call, name, list(calls), timeout)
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


def _keywords(attempt: Attempt) -> Keywords:
    opened = {"starts_in_reasoning": True} if attempt.starts_in_reasoning else {}
    return attempt.columns | {"prompt": attempt.prompt, "completion": attempt.completion} | opened


def _by_column(rows: Sequence[Keywords]) -> dict[str, list[Any]]:
    lists = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
    return lists | {"prompts": lists["prompt"], "completions": lists["completion"]}


def _problems(reward: Reward, signature: Signature, columns: Collection[str]) -> Iterator[str]:
    own = ["prompts", "completions"] if signature.is_batch else ["prompt", "completion"]
    if missing := sorted(signature.required - {*own, *columns, *reward.args}):
        yield (
            f"grpo.reward: {reward.name} needs `{missing[0]}`, but it is called with the keywords "
            f"{', '.join([*own, *sorted(columns)])}. Give every row that column, or give a value in the reward's args."
        )
    if unused := sorted(reward.args.keys() - signature.select(reward.args).keys()):
        yield f"grpo.reward: {reward.name} has no parameter `{unused[0]}`. Remove it from the reward's args."
    if reward.name == "regex" and "pattern" in reward.args:
        try:
            re.compile(reward.args["pattern"])
        except (re.error, TypeError) as error:
            yield f"grpo.reward: the pattern of regex is not a regular expression: {error}"
