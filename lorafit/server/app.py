"""The web application: its routes, the key, the limit on a body, and what expires."""

import asyncio
import hmac
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from lorafit.errors import InputError, RunError
from lorafit.server import checkpoint_routes, openai_routes, tinker_routes
from lorafit.server.checkpoint_routes import DOWNLOAD, STORE_LANE
from lorafit.server.clients import Busy, log_failure
from lorafit.server.protocol import describe
from lorafit.server.scheduler import at_once
from lorafit.server.service import Service
from lorafit.server.store import NotFound

log = logging.getLogger(__name__)

EXPIRY_SECONDS, TTL_SECONDS = 1, 60  # how often results and sessions expire, and how often checkpoints do
STATUSES = {InputError: 400, NotFound: 404, Busy: 429, RunError: 500}


def make_app(service: Service, key: str) -> FastAPI:
    @asynccontextmanager
    async def expiring(_: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(each(service)) for each in (_expire_results, _expire_checkpoints)]
        yield
        for task in tasks:
            task.cancel()

    app = FastAPI(lifespan=expiring, openapi_url=None)
    app.state.service = service
    for routes in (tinker_routes, checkpoint_routes, openai_routes):
        app.include_router(routes.router)
    app.add_api_route("/{path:path}", _unsupported, methods=["GET", "POST", "PUT", "DELETE"])
    for kind, status in STATUSES.items():
        app.add_exception_handler(kind, partial(_refusal, status))
    app.add_exception_handler(RequestValidationError, partial(_refusal, 400))
    app.add_exception_handler(ClientDisconnect, partial(_refusal, 400))
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=service.settings.max_body_mib << 20)
    app.add_middleware(RequireKey, key=key)  # the last is the outermost, so no body is read without the key
    return app


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] != "http" or (scope["method"] == "GET" and scope["path"].startswith(DOWNLOAD))
        if is_open or self._has_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            await _error(scope, 401, "The API key is missing or wrong. The server printed it.")(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        given = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        return hmac.compare_digest(given.encode(), self._key)


async def _unsupported(path: str, request: Request) -> None:
    raise NotFound(f"lorafit's server does not support {request.method} /{path[:200]}")


async def _refusal(status: int, request: Request, error: Exception) -> Response:
    return _error(
        request.scope, status, describe(error.errors()) if isinstance(error, RequestValidationError) else str(error)
    )


def _error(scope: Scope, status: int, message: str) -> Response:
    is_openai = scope["path"].startswith(openai_routes.PREFIX)
    return JSONResponse({"error": {"message": message}} if is_openai else {"detail": message}, status)


async def _expire_results(service: Service) -> None:
    while True:
        await asyncio.sleep(EXPIRY_SECONDS)
        service.clients.expire()


async def _expire_checkpoints(service: Service) -> None:
    while True:
        try:
            for address in await asyncio.to_thread(lambda: list(service.store.expired())):
                deleted = service.scheduler.submit(STORE_LANE, at_once(service.training.delete_if_expired, address))
                deleted.add_done_callback(partial(log_failure, address))
        except (RunError, OSError) as error:
            log.warning("Checkpoints cannot expire: %s", error)
        await asyncio.sleep(TTL_SECONDS)
