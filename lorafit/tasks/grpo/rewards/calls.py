"""Calls one reward on a round's attempts, so that a failure falls only on the attempt that caused it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, chain, groupby
from multiprocessing.pool import ThreadPool

from lorafit.config.grpo import GrpoConfig
from lorafit.tasks.grpo.rewards.attempt import Attempt
from lorafit.tasks.grpo.rewards.function import Keywords, call, timed_out
from lorafit.tasks.grpo.rewards.outcome import Outcome, Verdict
from lorafit.tasks.grpo.rewards.pool import RewardPool
from lorafit.tasks.grpo.rewards.styles import Style, TrainerState
from lorafit.tasks.grpo.workers.failure import Failure, is_unavailable
from lorafit.tasks.grpo.workers.process import NeverBegan, ProcessEnded, TimedOut
from lorafit.tasks.grpo.workers.retries import Retries

log = logging.getLogger(__name__)

type Result = Outcome | list[Outcome]  # a batch function has a list
type Part = tuple[int, ...]  # the places of some attempts

ASYNC_CALLS = 32  # in flight in each process
WAITING_JOBS = 256  # each has a thread while it waits to be tried again
BRIEFLY = 0.05  # of grpo.retry_timeout: a batch that its service refuses for longer is called in parts
WRONG_COUNT = Failure("did not return one reward for each completion")


class Caller:
    def __init__(self, style: Style, pool: RewardPool, grpo: GrpoConfig) -> None:
        self.style, self._pool, self._grpo = style, pool, grpo
        self._has_warned = False

    def outcomes(self, attempts: Sequence[Attempt], state: TrainerState) -> list[Outcome]:
        style, retries = self.style, Retries(self._grpo.retry_timeout)
        rows = style.rows(attempts)
        if not style.is_batch:
            results = self._run_all(self._send, list(map(style.keywords, rows)), retries)
            return [Failure("returned a list, not a number") if isinstance(each, list) else each for each in results]

        def send(parts: Sequence[Part]) -> list[Result]:
            results = self._send([style.batch_keywords([rows[n] for n in part], state) for part in parts])
            return list(map(_counted, results, parts))

        whole = tuple(range(len(attempts)))
        outcomes = self._in_parts([whole], attempts, partial(self._run_all, send, retries=retries))
        return [outcomes[place] for place in whole]

    def _in_parts(
        self, parts: list[Part], attempts: Sequence[Attempt], run: Callable[..., list[Result]]
    ) -> dict[int, Outcome]:
        """A batch that fails is called again by groups, and a group that fails by single attempts.

        Those that pass are then called together once more, since a batch function may compare them.
        """
        results = run(parts, share=1.0 if max(map(len, parts)) == 1 else BRIEFLY)
        outcomes = _by_place(parts, results)
        failed = {part: each for part, each in zip(parts, results, strict=True) if isinstance(each, Failure)}
        if not (smaller := [each for part in failed if len(part) > 1 for each in _split(part, attempts)]):
            return outcomes
        outcomes |= self._in_parts(smaller, attempts, run)

        together: list[Part] = []
        indivisible: list[Part] = []
        for part, failure in failed.items():
            passed = tuple(place for place in part if isinstance(outcomes[place], Verdict))
            if passed == part and failure == WRONG_COUNT:  # no attempt is to blame, so the function is wrong
                outcomes |= dict.fromkeys(part, failure)
            elif passed == part and failure == timed_out(self._grpo.reward_timeout):
                self._warn_of_parts(failure)
            elif len(passed) > 1:
                together.append(passed)
            elif is_unavailable(failure) and not passed and not any(is_unavailable(outcomes[n]) for n in part):
                indivisible.append(part)  # the function takes only whole groups, so this one waits for the service
        for part, result in zip(together, run(together, share=BRIEFLY), strict=True):
            if isinstance(result, Failure):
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
        jobs = list(batched(calls, ASYNC_CALLS if self.style.signature.is_async and not self.style.is_batch else 1))
        with ThreadPool(min(len(jobs), self._pool.size)) as threads:
            results = list(threads.imap(send, jobs))
        waiting = sum(any(map(is_unavailable, each)) for each in results)
        with ThreadPool(min(waiting + 1, WAITING_JOBS)) as threads:
            settled = threads.imap(lambda job: retries.settle(send, *job, share), zip(jobs, results, strict=True))
            return list(chain.from_iterable(settled))

    def _send(self, calls: Sequence[Keywords]) -> list[Result]:
        """Runs the calls together, in one process."""
        timeout = self._grpo.reward_timeout
        try:
            with self._pool.worker() as worker:
                results = worker.run(timeout, call, self.style.reward.name, calls, timeout, self.style.may_abstain)
                if timed_out(timeout) in results:  # an async call was cancelled, but what it started still runs
                    worker.close()
                return results
        except NeverBegan as ended:
            return [Failure(f"was never called: it {ended}", "elsewhere")] * len(calls)
        except ProcessEnded as ended:
            if len(calls) == 1:
                return [timed_out(timeout) if isinstance(ended, TimedOut) else Failure(str(ended))]
        # One of the calls crashed the process or blocked its event loop. Only a call by itself shows which.
        with ThreadPool(self._pool.size) as threads:
            return list(chain.from_iterable(threads.imap(self._send, batched(calls, 1))))

    def _warn_of_parts(self, failure: Failure) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = self.style.reward.name
            log.warning("grpo.reward: %s is called on parts of the batch, as on more it %s", name, failure.reason)


def _counted(result: Result, part: Part) -> Result:
    is_whole = isinstance(result, list) and len(result) == len(part)
    return result if is_whole or isinstance(result, Failure) else WRONG_COUNT


def _by_place(parts: Sequence[Part], results: Sequence[Result]) -> dict[int, Outcome]:
    outcomes: dict[int, Outcome] = {}
    for part, result in zip(parts, results, strict=True):
        outcomes.update(zip(part, result if isinstance(result, list) else [result] * len(part), strict=True))
    return outcomes


def _split(part: Part, attempts: Sequence[Attempt]) -> list[Part]:
    groups = [tuple(places) for _, places in groupby(part, lambda place: attempts[place].group)]
    return groups if len(groups) > 1 else [(place,) for place in part]
