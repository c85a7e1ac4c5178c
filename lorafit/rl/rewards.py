"""Scores episodes with the recipe's rewards."""

import logging
import math
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import batched, chain, groupby
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import LifoQueue

from lorafit.config.tasks import JUDGE_CONCURRENCY, GrpoConfig, Reward
from lorafit.errors import InputError, RunError
from lorafit.rl.episode import Episode, score_failures_as_worst
from lorafit.rl.failures import CallFailure, Retries, is_unavailable
from lorafit.rl.reward_function import Keywords, Outcome, Signature, TrainerState, Verdict, call, describe, timed_out
from lorafit.rl.reward_styles import Style, style_of
from lorafit.rl.sandbox import IMPORT_SECONDS, NO_ROOM, CodeWorker, NeverBegan, ProcessEnded, TimedOut, loading_failure

log = logging.getLogger(__name__)

type Result = Outcome | list[Outcome]  # A batch function gives a list.
type Part = tuple[int, ...]  # the places of some episodes

WARNINGS = 3  # of each kind; the metrics go on counting
REFERENCE_NAMES = {"answer", "ground_truth", "ground_truths"}
ASYNC_CALLS = 32  # A process has this many async calls in flight.
WAITING_JOBS = 256  # Each job holds a thread while it waits to be tried again.
BRIEFLY = 0.05  # A batch whose service fails for this share of grpo.retry_timeout is then called in parts.
NOT_A_NUMBER = CallFailure("returned a list, not a number")
WRONG_COUNT = CallFailure("did not return one reward for each completion")


class Rewards:
    """The recipe's rewards, ready to score episodes. Close it to end their processes."""

    def __init__(
        self, grpo: GrpoConfig, columns: Collection[str], log_file: Path | None = None, key: str = "grpo.reward"
    ) -> None:
        """Import the rewards, and check that rows with these columns give them what they need.

        `key` is the setting that names them, for messages.
        """
        self._grpo = grpo
        self._passed: dict[str, Episode] = {}  # for each kind, a recent one on which no reward failed
        self._warnings: Counter[tuple[str, bool]] = Counter()
        self._pool = RewardPool([reward.name for reward in grpo.reward], grpo.reward_workers, log_file, key)
        try:
            signatures = self._pool.signatures() if grpo.reward else {}
            styles = [style_of(reward, signatures[reward.name], columns) for reward in grpo.reward]
            _check(styles, columns, bool(grpo.environment), key)
        except BaseException:
            self._pool.close()
            raise
        callers = [Caller(style, self._pool, grpo) for style in styles]
        self._callers = dict(zip(_labels(grpo.reward), callers, strict=True))
        self.reads_environments = any(style.reads_environments for style in styles)
        self.takes_batches = any(style.is_batch for style in styles)
        self._ended: list[tuple[list[Episode], Future[list[Episode]]]] = []  # groups that wait to be scored
        self._lock, self._threads = threading.Lock(), ThreadPool(grpo.reward_workers)

    def score(self, episodes: Sequence[Episode], state: TrainerState) -> None:
        """Set each episode's `reward`, `reward_parts` and `failure`."""
        for label, caller in self._callers.items():
            waiting = [episode for episode in episodes if label not in episode.outcomes]
            for episode, outcome in zip(waiting, caller.outcomes(waiting, state), strict=True):
                episode.outcomes[label] = outcome
        for episode in episodes:
            self._combine(episode)

    def score_when_ended(self, played: Future[list[Episode]]) -> Future[list[Episode]]:
        """Call the rewards that take single episodes, as soon as this group has ended. `score_round` does the rest."""
        scored: Future[list[Episode]] = Future()

        def queue(ended: Future[list[Episode]]) -> None:
            if error := ended.exception():
                scored.set_exception(error)
                return
            with self._lock, suppress(ValueError):  # The rewards have been closed meanwhile.
                self._ended.append((ended.result(), scored))
                self._threads.apply_async(self._score_ended)

        played.add_done_callback(queue)
        return scored

    def score_round(
        self, episodes: Sequence[Episode], state: TrainerState, whole: Sequence[Episode], kind: str
    ) -> None:
        """Score those that have no reward or failure yet. A failure gets the worst reward in `whole`, which has these.

        `kind` is the word for these episodes in a warning.
        """
        self.score([episode for episode in episodes if episode.reward is None and not episode.failure], state)
        for caller in self._callers.values():
            caller.forget_failures()
        if passed := next((episode for episode in episodes if not episode.failure), None):
            self._passed[kind] = passed
        score_failures_as_worst(whole)
        for is_left_out in (False, True):
            failed = [episode for episode in episodes if episode.failure and (episode.reward is None) == is_left_out]
            self._warnings[kind, is_left_out] += bool(failed)
            if failed and self._warnings[kind, is_left_out] <= WARNINGS:
                fate = "are left out" if is_left_out else f"score {failed[0].reward:g}"
                log.warning(
                    "%d of %d %scompletions failed, and %s (see reward_failures): %s",
                    *(len(failed), len(episodes), kind, fate, _commonest([each.failure for each in failed])),
                )

    def still_work(self, state: TrainerState, kind: str) -> bool:
        """Score again an episode that passed before. This tells a broken reward from answers that it cannot read."""
        if not self._passed:
            return False
        self.score([again := replace(self._passed.get(kind) or next(iter(self._passed.values())), outcomes={})], state)
        return again.failure is None

    def all_failed(self, failures: Sequence[str | None], kind: str) -> RunError:
        """The error for a round in which every episode failed, for these reasons."""
        if self._grpo.is_interactive:
            return RunError(f"All {len(failures)} {kind}episodes failed: {_commonest(failures)}")
        key = self._pool.key
        return RunError(f"{key} failed for all {len(failures)} {kind}completions: {_commonest(failures)}")

    def close(self) -> None:
        self._pool.close()
        self._threads.terminate()

    def _score_ended(self) -> None:
        """An async reward gets every group that waits, so that a process has as many calls in flight as it can."""
        with self._lock:
            count = len(self._ended) if any(each.style.signature.is_async for each in self._callers.values()) else 1
            groups, self._ended = self._ended[:count], self._ended[count:]
        episodes = [episode for group, _ in groups for episode in group if not episode.failure]
        try:
            for label, caller in self._callers.items():
                if not caller.style.is_batch:
                    for episode, outcome in zip(episodes, caller.single_outcomes(episodes), strict=True):
                        episode.outcomes[label] = outcome
            for episode in () if self.takes_batches else episodes:
                self._combine(episode)
        except Exception as error:
            for _, scored in groups:
                scored.set_exception(error)
        else:
            for group, scored in groups:
                scored.set_result(group)

    def _combine(self, episode: Episode) -> None:
        outcomes: dict[str, Outcome] = {label: episode.outcomes.pop(label) for label in self._callers}
        verdicts = {label: outcome for label, outcome in outcomes.items() if isinstance(outcome, Verdict)}
        values = {label: verdict.value for label, verdict in verdicts.items() if verdict.value is not None}
        logged = {f"{label}/{name}": n for label in verdicts for name, n in verdicts[label].logged.items()}
        episode.reward_parts = values | logged
        episode.reward_notes = {f"{label}/{name}": t for label in verdicts for name, t in verdicts[label].notes.items()}
        if episode.environment_reward is not None:
            episode.reward_parts["environment"] = episode.environment_reward
        failures = [self._explained(label, each) for label, each in outcomes.items() if isinstance(each, CallFailure)]
        if failures:
            # Another reward's outage does not excuse a failure that the completion may have caused.
            episode.fail(min(failures, key=lambda each: each.cause != "completion"), self._grpo.leave_out_failures)
        elif outcomes and not values and episode.environment_reward is None:
            episode.fail(CallFailure(f"no reward applies: {', '.join(outcomes)} returned None", "elsewhere"), True)
        else:
            weighted = sum(self._callers[label].style.reward.weight * value for label, value in values.items())
            episode.reward = weighted + (episode.environment_reward or 0.0)

    def _explained(self, label: str, failure: CallFailure) -> CallFailure:
        advice = self._callers[label].style.advice(failure.reason)
        return replace(failure, reason=f"{label} {failure.reason}" + (f". {advice}" if advice else ""))


def reads_reference(grpo: GrpoConfig) -> bool:
    """Whether a reward may need each row's `answer`. To know that of the user's own, a worker imports them."""
    if own := [reward.name for reward in grpo.reward if not reward.is_built_in]:
        with closing(RewardPool(own, 1, Path(os.devnull), "eval.reward")) as pool:
            if any(each.takes_any or each.named & REFERENCE_NAMES for each in pool.signatures().values()):
                return True
    return any(reward.is_built_in and reward.name not in ("regex", "judge") for reward in grpo.reward)


def _commonest(failures: Sequence[str | None]) -> str | None:
    return Counter(failures).most_common(1)[0][0]


def _labels(rewards: Sequence[Reward]) -> list[str]:
    """Return the functions' names, numbered where they repeat."""
    names = [reward.name.rpartition(":")[2] for reward in rewards]
    return [f"{name}_{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def _check(styles: Sequence[Style], columns: Collection[str], has_environment: bool, key: str) -> None:
    problems = [problem for style in styles for problem in (*style.problems(columns), *_pattern_problems(style.reward))]
    for style in styles:
        if style.reads_environments and "environments" in style.signature.required and not has_environment:
            problems.append(f"{style.reward.name} needs `environments`. Set grpo.environment to their class.")
    if problems:
        raise InputError(*(f"{key}: {problem}" for problem in problems))
    for style in styles:
        for name in style.shadowed(columns):
            fix = "For what was sampled, add it to data.ignore_columns."
            log.warning("%s: %s gets the data's column `%s`. %s", key, style.reward.name, name, fix)


def _pattern_problems(reward: Reward) -> Iterator[str]:
    if reward.name == "regex" and "pattern" in reward.args:
        try:
            re.compile(reward.args["pattern"])
        except (re.error, TypeError) as error:
            yield f"the pattern of regex is not a regular expression: {error}"


class RewardPool:
    """The processes in which rewards run. Each has imported them all, and takes one job at a time."""

    def __init__(self, names: Sequence[str], size: int, log_file: Path | None, key: str) -> None:
        self.size, self.key = size, key
        self._signatures: dict[str, Signature] = {}
        self._names, self._log_file = names, log_file
        self._workers: list[CodeWorker] = []
        self._is_closed = False
        self._idle: LifoQueue[CodeWorker | None] = LifoQueue()
        for _ in range(size):
            self._idle.put(None)  # None keeps a place for a process, which starts when it is needed.

    def signatures(self) -> dict[str, Signature]:
        """Load the rewards if no process has yet. Raise InputError for a reward that cannot be loaded."""
        with self.worker():
            return self._signatures

    @contextmanager
    def worker(self) -> Iterator[CodeWorker]:
        """Lend an idle worker, waiting for one if need be."""
        while True:
            worker = self._idle.get()
            try:
                worker = worker if worker and worker.alive else self._replace(worker)
                break
            except OSError as error:
                if self._workers:
                    continue  # The machine has no room for more processes, so this place is given up.
                self._idle.put(None)
                raise RunError(NO_ROOM.format(key=self.key, error=error)) from error
            except BaseException:
                self._idle.put(None)
                raise
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._is_closed = True
        for worker in list(self._workers):
            worker.close()

    def _replace(self, ended: CodeWorker | None) -> CodeWorker:
        if self._is_closed:
            raise RunError("The run has ended.")
        if ended:
            ended.close()
            self._workers.remove(ended)
        worker = CodeWorker.start(self._log_file)
        self._workers.append(worker)
        for name in self._names:
            try:
                signature = worker.run(IMPORT_SECONDS, describe, name)
            except ProcessEnded as error:
                signature = loading_failure(error)
            if isinstance(signature, str):
                raise InputError(f"{self.key}: {name} {signature}")
            self._signatures[name] = signature
        return worker


class Caller:
    """Calls one reward on many episodes, so that a failure falls only on the episode that caused it."""

    def __init__(self, style: Style, pool: RewardPool, grpo: GrpoConfig) -> None:
        self.style, self._pool, self._grpo = style, pool, grpo
        self._has_warned = False
        # A job is the calls that one process runs together.
        is_concurrent = style.signature.is_async and not style.is_batch
        self._processes, self._job_size, self._most = pool.size, ASYNC_CALLS if is_concurrent else 1, math.inf
        if style.reward.name == "judge":
            self._most = most = style.reward.args.get("concurrency", JUDGE_CONCURRENCY)
            self._processes = min(pool.size, most)
            self._job_size = most // self._processes
        self._places = threading.Semaphore(self._processes)  # Several threads may score at once.
        self.forget_failures()

    def forget_failures(self) -> None:
        """The calls of a round share what they learn about a service that fails. The next round starts afresh."""
        self._retries = Retries(self._grpo.retry_timeout, self._most)

    def single_outcomes(self, episodes: Sequence[Episode]) -> list[Outcome]:
        results = self._run_all(self._send, list(map(self.style.keywords, self.style.rows(episodes))), self._retries)
        return [NOT_A_NUMBER if isinstance(each, list) else each for each in results]

    def outcomes(self, episodes: Sequence[Episode], state: TrainerState) -> list[Outcome]:
        if not (episodes and self.style.is_batch):
            return self.single_outcomes(episodes)
        style, rows, retries = self.style, self.style.rows(episodes), self._retries

        def send(parts: Sequence[Part]) -> list[Result]:
            results = self._send([style.batch_keywords([rows[n] for n in part], state) for part in parts])
            return list(map(_counted, results, parts))

        whole = tuple(range(len(episodes)))
        outcomes = self._in_parts([whole], episodes, partial(self._run_all, send, retries=retries))
        return [outcomes[place] for place in whole]

    def _in_parts(
        self, parts: list[Part], episodes: Sequence[Episode], run: Callable[..., list[Result]]
    ) -> dict[int, Outcome]:
        """A batch that fails is called again by groups, and a group that fails by single episodes.

        Those that pass are then called together once more, since a batch function may compare them.
        """
        results = run(parts, share=1.0 if max(map(len, parts)) == 1 else BRIEFLY)
        outcomes = _by_place(parts, results)
        failed = {part: each for part, each in zip(parts, results, strict=True) if isinstance(each, CallFailure)}
        if not (smaller := [each for part in failed if len(part) > 1 for each in _split(part, episodes)]):
            return outcomes
        outcomes |= self._in_parts(smaller, episodes, run)

        together: list[Part] = []
        indivisible: list[Part] = []
        for part, failure in failed.items():
            passed = tuple(place for place in part if isinstance(outcomes[place], Verdict))
            if passed == part and failure == WRONG_COUNT:  # No episode is to blame, so the function is wrong.
                outcomes |= dict.fromkeys(part, failure)
            elif passed == part and failure == timed_out(self._grpo.reward_timeout):
                self._warn_of_parts(failure)
            elif len(passed) > 1:
                together.append(passed)
            elif is_unavailable(failure) and not passed and not any(is_unavailable(outcomes[n]) for n in part):
                indivisible.append(part)  # The function takes only whole groups, so this one waits for the service.
        for part, result in zip(together, run(together, share=BRIEFLY), strict=True):
            if isinstance(result, CallFailure):
                self._warn_of_parts(result)
            else:
                outcomes |= _by_place([part], [result])
        return outcomes | _by_place(indivisible, run(indivisible))

    def _run_all[T](
        self, send: Callable[[Sequence[T]], list[Result]], calls: list[T], retries: Retries, share: float = 1.0
    ) -> list[Result]:
        """Every call has its first try before any has a second."""
        if not calls:
            return []
        jobs = list(batched(calls, self._job_size))
        with ThreadPool(min(len(jobs), self._processes)) as threads:
            results = list(threads.imap(send, jobs))
        waiting = sum(any(map(is_unavailable, each)) for each in results)
        with ThreadPool(min(waiting + 1, WAITING_JOBS)) as threads:
            settled = threads.imap(lambda job: retries.settle(send, *job, share), zip(jobs, results, strict=True))
            return list(chain.from_iterable(settled))

    def _send(self, calls: Sequence[Keywords]) -> list[Result]:
        """Run the calls together, in one process."""
        timeout = self._grpo.reward_timeout
        try:
            with self._places, self._pool.worker() as worker:
                results = worker.run(timeout, call, self.style.reward.name, calls, timeout, self.style.may_abstain)
                if timed_out(timeout) in results:  # An async call was cancelled, but what it started still runs.
                    worker.close()
                return results
        except NeverBegan as ended:
            return [CallFailure(f"was never called: it {ended}", "elsewhere")] * len(calls)
        except ProcessEnded as ended:
            if len(calls) == 1:
                return [timed_out(timeout) if isinstance(ended, TimedOut) else CallFailure(str(ended))]
        # One of the calls crashed the process or blocked its event loop. Only a call by itself shows which.
        with ThreadPool(self._pool.size) as threads:
            return list(chain.from_iterable(threads.imap(self._send, batched(calls, 1))))

    def _warn_of_parts(self, failure: CallFailure) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = self.style.reward.name
            log.warning(
                "%s: %s is called on parts of the batch, as on more it %s", self._pool.key, name, failure.reason
            )


def _counted(result: Result, part: Part) -> Result:
    is_whole = isinstance(result, list) and len(result) == len(part)
    return result if is_whole or isinstance(result, CallFailure) else WRONG_COUNT


def _by_place(parts: Sequence[Part], results: Sequence[Result]) -> dict[int, Outcome]:
    outcomes: dict[int, Outcome] = {}
    for part, result in zip(parts, results, strict=True):
        outcomes.update(zip(part, result if isinstance(result, list) else [result] * len(part), strict=True))
    return outcomes


def _split(part: Part, episodes: Sequence[Episode]) -> list[Part]:
    groups = [tuple(places) for _, places in groupby(part, lambda place: episodes[place].seed)]
    return groups if len(groups) > 1 else [(place,) for place in part]
