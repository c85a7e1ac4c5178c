"""Calling again when a service has failed: later, and fewer at once."""

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lorafit.tasks.grpo.workers.failure import Failure, is_unavailable

FIRST_WAIT = 0.5  # seconds
LONGEST_WAIT = 0.1  # of the time-out
# A service that has answered other calls may fail on this input for ever, so it gets this share of the time-out.
ONCE_ANSWERED = 0.25
GROWTH = 0.5  # more calls at once, each time that as many as were allowed have succeeded


class Retries:
    """The calls to one function in one round. They may come from many threads."""

    def __init__(self, timeout: float) -> None:
        """Calls are given up once `timeout` seconds have brought only failures."""
        self._timeout = timeout
        self._changed = threading.Condition()
        self._allowed, self._running = 1.0, 0  # repeated calls at once
        self._has_answered = False
        self._failing_since: float | None = None
        self._failing_for = 0.0
        self._jitter = random.Random()

    def settle[T, R](
        self, send: Callable[[list[T]], Sequence[R]], calls: Sequence[T], results: Sequence[R], share: float = 1.0
    ) -> list[R]:
        """`results`, once each call whose service failed has been sent again for up to `share` of the time-out."""
        results, wait = list(results), FIRST_WAIT
        self._note(results)
        while waiting := [n for n, result in enumerate(results) if self._is_worth_repeating(result, share)]:
            asked = max(failure.retry_after for failure in results if isinstance(failure, Failure))
            backoff = min(wait, LONGEST_WAIT * self._timeout) * self._jitter.uniform(0.5, 1.0)
            time.sleep(min(max(backoff, asked), self._timeout))
            wait *= 2
            while waiting:
                with self._places(len(waiting)) as count:
                    some = [n for n in waiting[:count] if self._is_worth_repeating(results[n], share)]
                    answers = send([calls[n] for n in some]) if some else []
                    self._note(answers)
                for n, answer in zip(some, answers, strict=True):
                    results[n] = answer
                del waiting[:count]
        return results

    def _is_worth_repeating(self, result: object, share: float) -> bool:
        if not isinstance(result, Failure) or result.cause != "service":
            return False
        if self._has_answered and not result.is_rate_limit:
            share = min(share, ONCE_ANSWERED)
        return self._failing_for < share * self._timeout

    def _note(self, results: Sequence[object]) -> None:
        with self._changed:
            for result in results:
                if is_unavailable(result):
                    self._allowed = max(1.0, self._allowed - 1)
                    self._failing_since = self._failing_since or time.monotonic()
                    self._failing_for = time.monotonic() - self._failing_since
                elif not isinstance(result, Failure):
                    self._allowed += GROWTH / self._allowed
                    self._has_answered, self._failing_since, self._failing_for = True, None, 0.0
            self._changed.notify()

    @contextmanager
    def _places(self, wanted: int) -> Iterator[int]:
        """Waits until at least one more call is allowed, and gives how many are."""
        with self._changed:
            self._changed.wait_for(lambda: self._running < int(self._allowed))
            count = min(wanted, int(self._allowed) - self._running)
            self._running += count
            self._changed.notify()  # there may be room for the next thread too
        try:
            yield count
        finally:
            with self._changed:
                self._running -= count
                self._changed.notify()
