"""Why the user's code gave no result, and whose doing that may be.

Clients' errors are known by their names and attributes, so that no client has to be imported.
"""

import errno
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal

from lorafit.tasks.grpo.workers.user_code import explain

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


@dataclass(frozen=True)
class Failure:
    reason: str
    # "completion" is the default, as any error may be the model's doing. "elsewhere" is known not to be.
    cause: Literal["completion", "service", "elsewhere"] = "completion"
    is_rate_limit: bool = False
    retry_after: float = 0.0  # seconds, if the service named them


def is_unavailable(result: object) -> bool:
    """Whether a call failed for want of a service, and so is worth another try."""
    return isinstance(result, Failure) and result.cause == "service"


def failure_from(error: Exception) -> Failure:
    reason = f"raised {explain(error)}"
    for each in _with_causes(error):
        status = _status(each)
        if status == HTTPStatus.TOO_MANY_REQUESTS or (status is None and type(each).__name__ == "RateLimitError"):
            return Failure(reason, "service", is_rate_limit=True, retry_after=_retry_after(each))
        if _is_outage(each, status):
            return Failure(reason, "service", retry_after=_retry_after(each))
    return Failure(reason)


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    """The error and all that it wraps, outermost first."""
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
    if isinstance(error, BrokenPipeError):  # Python counts it as a ConnectionError
        return False
    return bool(names & SERVICE_ERRORS) or (isinstance(error, OSError) and error.errno in UNREACHABLE)


def _is_from_client(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(str(module).partition(".")[0] in CLIENTS for module in (type(error).__module__, *modules))


def _status(error: BaseException) -> int | None:
    """The HTTP status, which each client keeps in a place of its own."""
    values = _attributes(error, "status_code", "status", "code")
    return next((value for value in values if isinstance(value, int) and 100 <= value < 600), None)


def _retry_after(error: BaseException) -> float:
    for headers in _attributes(error, "headers"):
        with suppress(AttributeError, TypeError, ValueError):  # it is absent, or is a date
            return max(0.0, float(headers.get("Retry-After")))
    return 0.0


def _attributes(error: BaseException, *names: str) -> Iterator[Any]:
    """The error's attributes of these names, and its response's."""
    for name in names:
        for of_response in (False, True):
            with suppress(Exception):  # a property may raise anything where it was never set
                yield getattr(error.response if of_response else error, name)  # type: ignore[attr-defined]
