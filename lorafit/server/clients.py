"""Who is connected, what each has queued, and the results that wait for them. It runs on the event loop."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from fastapi.responses import JSONResponse, Response

from lorafit.errors import InputError
from lorafit.server.pool import Weights
from lorafit.server.sampling import fail, new_future
from lorafit.server.scheduler import Scheduler, Work, at_once
from lorafit.server.settings import ServerSettings
from lorafit.server.store import NotFound
from lorafit.server.training import Model, Training

log = logging.getLogger(__name__)

MAX_SESSIONS = 1024
MAX_MODELS = 256  # of one session
MAX_SAMPLERS = 4096  # of one session; the least recently used is forgotten
LEAST_BYTES = 1 << 14  # what any queued request counts as
FULL_QUEUES = 8  # all the sessions together may queue this many times what one may
GAP_SECONDS = 30  # how long a request waits for an earlier seq_id
REREAD_SECONDS = 60  # how long a result stays once it is read, in case the answer was lost
UNKNOWN = (
    "The {} {!r} is unknown here. Its session has ended, or the server has restarted. "
    "Make a new ServiceClient, and continue from a saved state."
)


class Busy(InputError):
    """The SDK waits, and sends the request again."""


@dataclass
class Sequence:
    """Puts one model's requests in the order of their seq_id."""

    model: Model
    next_id: int = 1
    early: dict[int, tuple[Work[Any], Future[Any]]] = field(default_factory=dict)


@dataclass
class SamplerSession:
    weights: Callable[[], Weights | None]  # an `inflight` sampler's change
    path: str | None = None
    clones: "count[int]" = field(default_factory=lambda: count(1))


@dataclass
class Session:
    id: str
    heard: float = field(default_factory=time.monotonic)
    queued_bytes: int = 0
    models: dict[str, Sequence] = field(default_factory=dict)
    samplers: dict[str, SamplerSession] = field(default_factory=dict)


@dataclass
class Ticket:
    future: Future[Any]
    response: asyncio.Task[Response]
    expires: float = float("inf")

    def read(self) -> Response:
        self.expires = min(self.expires, time.monotonic() + REREAD_SECONDS)
        return self.response.result()


class Clients:
    def __init__(self, settings: ServerSettings, scheduler: Scheduler, training: Training) -> None:
        self._settings, self._scheduler, self._training = settings, scheduler, training
        self.sessions: dict[str, Session] = {}
        self.openai = Session("OpenAI's routes")  # their callers have no session, and share this one
        self.tickets: dict[str, Ticket] = {}  # by request id, which follows from the request, so a retry finds it
        self._queued_bytes = 0

    def new_session(self) -> Session:
        if len(self.sessions) >= MAX_SESSIONS:
            raise Busy(f"The server has {MAX_SESSIONS} sessions. Close a ServiceClient once it is done.")
        session = Session(secrets.token_hex(8))
        self.sessions[session.id] = session
        return session

    def session(self, name: str, kind: str = "session") -> Session:
        """`name` may also be a model's or a sampler's, which starts with its session's."""
        if (session := self.sessions.get(name.partition(":")[0])) is None:
            raise NotFound(UNKNOWN.format(kind, name[:200]))
        session.heard = time.monotonic()
        return session

    def sequence(self, model_id: str) -> Sequence:
        if (sequence := self.session(model_id, "model").models.get(model_id)) is None:
            raise NotFound(UNKNOWN.format("model", model_id[:200]))
        return sequence

    def sampler(self, name: str) -> SamplerSession:
        samplers = self.session(name, "sampler").samplers
        if name not in samplers:
            raise NotFound(UNKNOWN.format("sampler", name[:200]))
        samplers[name] = samplers.pop(name)
        return samplers[name]

    def add_sampler(self, name: str, sampler: SamplerSession) -> None:
        if session := self.sessions.get(name.partition(":")[0]):  # it may have ended while the weights were saved
            session.samplers.setdefault(name, sampler)
            if len(session.samplers) > MAX_SAMPLERS:
                del session.samplers[next(iter(session.samplers))]

    def require_room(self, session: Session, size: int) -> None:
        """A session with nothing queued always has room, so no other can shut it out."""
        most = self._settings.max_queued_mib << 20
        if session.queued_bytes and (session.queued_bytes + size > most or self._queued_bytes > FULL_QUEUES * most):
            raise Busy(f"Too much work is queued; server.max_queued_mib is {most >> 20}. Wait for some results.")

    async def wait[T](self, session: Session, size: int, future: Future[T]) -> T:
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._count(session, -size)

    def charge(self, session: Session, size: int) -> int:
        """Returns the size that `wait` must give back."""
        self.require_room(session, size := max(size, LEAST_BYTES))
        self._count(session, size)
        return size

    def open_ticket(
        self, request_id: str, size: int, future: Future[Any], encode: Callable[[Any], Any] = lambda value: value
    ) -> None:
        """Call it before the work is queued, as it raises Busy if there is no room. `encode` gives JSON or bytes."""
        session = self.session(request_id)
        size = self.charge(session, size)

        async def respond() -> Response:
            try:
                value = encode(await self.wait(session, size, future))
            except Exception as error:
                return failure(error)
            finally:
                self.tickets[request_id].expires = time.monotonic() + self._settings.result_seconds
            return (
                Response(value, media_type="application/x-protobuf")
                if isinstance(value, bytes)
                else JSONResponse(value)
            )

        self.tickets[request_id] = Ticket(future, asyncio.create_task(respond()))

    def add_model(self, model: Model) -> None:
        if len((session := self.session(model.id)).models) >= MAX_MODELS:
            raise InputError(f"A session may make {MAX_MODELS} models. Close this ServiceClient, and make another.")
        self.open_ticket(model.id, 0, future := new_future())
        session.models[model.id] = Sequence(model)
        self._scheduler.submit(model.id, at_once(self._training.create, model), future)

    def has_had(self, sequence: Sequence, seq_id: int) -> bool:
        return seq_id < sequence.next_id or seq_id in sequence.early

    def enqueue(self, sequence: Sequence, seq_id: int, size: int, work: Work[Any]) -> None:
        """A retry is dropped, and finds the first attempt's result."""
        if self.has_had(sequence, seq_id):
            return
        self.open_ticket(f"{sequence.model.id}:{seq_id}", size, future := new_future())
        sequence.early[seq_id] = work, future
        self._release(sequence)
        if seq_id in sequence.early:
            asyncio.get_running_loop().call_later(GAP_SECONDS, self._skip_gap, sequence, seq_id)

    def end(self, session: Session, is_abandoned: bool) -> None:
        """The training that it has queued still runs."""
        del self.sessions[session.id]
        why = "The session has ended."
        self._scheduler.cancel(lambda sample: sample.client == session.id, why)
        for sequence in session.models.values():
            close = at_once(self._training.close, sequence.model, why, is_abandoned)
            self._scheduler.submit(sequence.model.id, close).add_done_callback(partial(log_failure, sequence.model.id))

    def expire(self) -> None:
        now = time.monotonic()
        for request_id in [name for name, ticket in self.tickets.items() if ticket.expires < now]:
            del self.tickets[request_id]
        for session in list(self.sessions.values()):
            if not session.queued_bytes and now - session.heard > self._settings.session_seconds:
                self.end(session, is_abandoned=True)

    def _count(self, session: Session, size: int) -> None:
        session.queued_bytes, session.heard = session.queued_bytes + size, time.monotonic()
        self._queued_bytes += size

    def _release(self, sequence: Sequence) -> None:
        while job := sequence.early.pop(sequence.next_id, None):
            self._scheduler.submit(sequence.model.id, *job)
            sequence.next_id += 1

    def _skip_gap(self, sequence: Sequence, seq_id: int) -> None:
        """What was sent after a lost request may rely on it, so none of that runs. Later requests do."""
        if seq_id not in sequence.early:
            return
        error = InputError(f"seq_id {sequence.next_id} never arrived, so this request, which follows it, was not run.")
        sequence.next_id = max(sequence.early) + 1
        while sequence.early:
            fail(sequence.early.popitem()[1][1], error)


def sampler_name(session_or_model: str, number: int) -> str:
    return f"{session_or_model.partition(':')[0]}:sample:{number}"


def failure(error: Exception) -> Response:
    """The SDK would send any other status again, without end."""
    return JSONResponse({"error": str(error), "category": "user" if isinstance(error, InputError) else "server"})


def log_failure(subject: object, future: Future[Any]) -> None:
    """For work that no client waits for."""
    if error := future.exception():
        log.warning("%s: %s", subject, error)
