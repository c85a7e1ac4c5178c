"""Why the user's code gave no result, and how a call is retried when a service caused that.

Clients' errors are known by their names and attributes, so that no client has to be imported.
"""

import asyncio
import errno
import math
import random
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

OUR_FOLDER = Path(__file__).parents[1]
# These names mean a failed service in whichever library defines them.
SERVICE_ERRORS = {
    "ConnectionError", "ConnectError", "ConnectTimeout", "ReadTimeout", "RemoteProtocolError", "URLError", "gaierror",
    "APIConnectionError", "APITimeoutError", "RateLimitError", "InternalServerError", "ServiceUnavailableError",
    "ClientConnectionError", "ClientPayloadError", "ChunkedEncodingError", "MaxRetryError", "IncompleteRead",
}  # fmt: skip
# These mean it only where a client defines or raises them: a sandbox has its own time-outs and broken pipes.
CLIENT_ERRORS = {
    "TimeoutError", "TimeoutException", "Timeout", "NetworkError", "ProtocolError", "ProxyError", "RetryError",
    "BrokenPipeError", "BadStatusLine", "SSLError",
}  # fmt: skip
CLIENTS = {"aiohttp", "http", "httpcore", "httpcore2", "httpx", "httpx2", "requests", "socket", "ssl", "urllib3"}
UNREACHABLE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}

FIRST_WAIT = 0.5  # seconds
LONGEST_WAIT = 0.1  # This is a share of grpo.retry_timeout.
# A service that has answered other calls may fail on this input for ever, so it gets this share of the time-out.
ONCE_ANSWERED = 0.25
GROWTH = 0.5  # The limit on calls at once grows by this, each time that so many have succeeded.


@dataclass(frozen=True)
class CallFailure:
    """A call to a reward, a tool or an environment that gave no result."""

    reason: str
    # "completion" is the default, as any error may be the model's doing. "elsewhere" is known not to be.
    cause: Literal["completion", "service", "elsewhere"] = "completion"
    is_rate_limit: bool = False
    retry_after: float = 0.0  # seconds, if the service named them


def is_unavailable(result: object) -> bool:
    """Whether a call failed for want of a service, and so is worth another try."""
    return isinstance(result, CallFailure) and result.cause == "service"


def failure_from(error: Exception) -> CallFailure:
    reason = f"raised {explain(error)}"
    for each in _with_causes(error):
        status = _status(each)
        if status == HTTPStatus.TOO_MANY_REQUESTS or (status is None and type(each).__name__ == "RateLimitError"):
            return CallFailure(reason, "service", is_rate_limit=True, retry_after=_retry_after(each))
        if _is_outage(each, status):
            return CallFailure(reason, "service", retry_after=_retry_after(each))
    return CallFailure(reason)


def explain(error: Exception) -> str:
    """Describe the error, with the line of the user's own code that led to it."""
    others = (OUR_FOLDER, Path(asyncio.__file__).parent)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename[0] != "<" and not any(map(Path(frame.filename).is_relative_to, others))
    ]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return encodable(f"{type(error).__name__}: {str(error)[:500]}{place}")


def encodable(text: str) -> str:
    """Put `?` for each lone surrogate, which neither a tokenizer nor a UTF-8 file takes."""
    return text.encode(errors="replace").decode()


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and all that it wraps, outermost first."""
    found = [error]
    for each in found:
        yield each
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for inner in (each.__cause__, each.__context__, *members):
            if inner is not None and not any(inner is other for other in found):
                found.append(inner)


def _is_outage(error: BaseException, status: int | None) -> bool:
    if status is not None and status >= HTTPStatus.MULTIPLE_CHOICES:
        return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.REQUEST_TIMEOUT
    names = {kind.__name__ for kind in type(error).__mro__}
    if names & CLIENT_ERRORS and _is_from_client(error):
        return True
    if isinstance(error, BrokenPipeError):  # Python counts it as a ConnectionError, but any sandbox can raise it.
        return False
    return bool(names & SERVICE_ERRORS) or (isinstance(error, OSError) and error.errno in UNREACHABLE)


def _is_from_client(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(str(module).partition(".")[0] in CLIENTS for module in (type(error).__module__, *modules))


def _status(error: BaseException) -> int | None:
    """Find the HTTP status, which each client keeps in a place of its own."""
    values = _attributes(error, "status_code", "status", "code")
    return next((value for value in values if isinstance(value, int) and 100 <= value < 600), None)


def _retry_after(error: BaseException) -> float:
    for headers in _attributes(error, "headers"):
        with suppress(AttributeError, TypeError, ValueError):  # The header is absent, or is a date.
            return max(0.0, float(headers.get("Retry-After")))
    return 0.0


def _attributes(error: BaseException, *names: str) -> Iterator[Any]:
    """Yield the attributes of these names, from the error and from its response."""
    for name in names:
        for of_response in (False, True):
            with suppress(Exception):  # A property may raise anything if it was never set.
                yield getattr(error.response if of_response else error, name)  # type: ignore[attr-defined]


class Retries:
    """Repeats one function's calls while its service fails: later, and fewer at once. Many threads may share it."""

    def __init__(self, timeout: float, most_at_once: float = math.inf) -> None:
        """Calls are given up once `timeout` seconds have brought only failures."""
        self._timeout, self._most = timeout, most_at_once
        self._changed = threading.Condition()
        self._allowed, self._running = 1.0, 0  # repeated calls at once
        self._has_answered = False
        self._failing_since: float | None = None
        self._failing_for = 0.0
        self._jitter = random.Random()

    def settle[T, R](
        self, send: Callable[[list[T]], Sequence[R]], calls: Sequence[T], results: Sequence[R], share: float = 1.0
    ) -> list[R]:
        """Return `results`, after repeating each call whose service failed for up to `share` of the time-out."""
        results, wait = list(results), FIRST_WAIT
        self._note(results)
        while waiting := [n for n, result in enumerate(results) if self._is_worth_repeating(result, share)]:
            asked = max(failure.retry_after for failure in results if isinstance(failure, CallFailure))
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
        if not isinstance(result, CallFailure) or result.cause != "service":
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
                elif not isinstance(result, CallFailure):
                    self._allowed = min(self._allowed + GROWTH / self._allowed, self._most)
                    self._has_answered, self._failing_since, self._failing_for = True, None, 0.0
            self._changed.notify()

    @contextmanager
    def _places(self, wanted: int) -> Iterator[int]:
        """Wait until at least one more call is allowed, and yield how many are."""
        with self._changed:
            self._changed.wait_for(lambda: self._running < int(self._allowed))
            count = min(wanted, int(self._allowed) - self._running)
            self._running += count
            self._changed.notify()  # There may be room for the next thread too.
        try:
            yield count
        finally:
            with self._changed:
                self._running -= count
                self._changed.notify()
