"""One rank's vLLM servers, as a LocalSampler."""

import resource
import uuid
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

import torch

from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.config.engine import EngineSettings
from lorafit.sampling.protocol import Answer, Completion, Request
from lorafit.sampling.vllm import completions
from lorafit.sampling.vllm.client import IN_FLIGHT, Server, ServerRefusal, in_background, post_all
from lorafit.sampling.vllm.sync import Sync
from lorafit.sampling.weights import Extent, Part, broadcast_buckets
from lorafit.world import World

ABORT_AGAIN_SECONDS = 0.2


@dataclass
class _Call:
    server: Server
    version: str
    request: Request
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    is_interrupted: bool = False


class VllmSampler:
    def __init__(self, servers: Sequence[Server], weights: Sync, world: World, settings: EngineSettings) -> None:
        """`servers` are those that this rank drives."""
        self.servers, self.weights, self.world, self.rollout = servers, weights, world, settings.rollout
        self._images = completions.ImagePrompts(settings.model)
        self.engines = len(servers)
        self._has_loaded_base = self._is_awake = False
        self._calls: dict[Answer, _Call] = {}
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        if len(servers) > 1:  # The usual soft limit is enough for one.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._threads = [ThreadPoolExecutor(min(IN_FLIGHT, most_files // (2 * len(servers)))) for _ in servers]

    @property
    def needs(self) -> Extent:
        return self.weights.needs

    @property
    def base_needs(self) -> Extent | None:
        return "blocks" if self.weights.base_transport and not self._has_loaded_base else None

    def load_base(self, projections: Sequence[Projection], weights: Iterable[Part]) -> None:
        assert self.weights.base_transport is not None
        self._wake("weights")
        self.weights.base_transport.send(broadcast_buckets(self.world, weights))
        self._has_loaded_base = True
        self._wake("kv_cache")  # as after a sync
        self.sleep()

    def sync(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        if self._is_awake and self.needs != "adapter":
            self.sleep()  # A colocated engine's cache leaves no room for the buckets.
        self._wake("weights")
        self.weights.push(spec, weights, version)
        self._wake("kv_cache")
        self._is_awake = True

    def submit(self, engine: int, version: str, requests: Sequence[Request]) -> list[Answer]:
        answers = []
        for request in requests:
            call = _Call(self.servers[engine], version, request)
            answers.append(answer := self._threads[engine].submit(self._complete, call))
            self._calls[answer] = call
            answer.add_done_callback(self._calls.pop)
        return answers

    def interrupt(self, answers: Collection[Answer]) -> None:
        """A server without the token routes cannot be interrupted, so it finishes the requests that it has."""
        calls = {answer: call for answer in answers if (call := self._calls.get(answer))}
        for call in calls.values():
            call.is_interrupted = True
        for server in {call.server for call in calls.values()}:
            in_background(
                partial(_abort, server, {each: call.id for each, call in calls.items() if call.server is server})
            )

    def keep_only(self, versions: Collection[str]) -> None:
        self.weights.keep_only(versions)

    def sleep(self) -> None:
        self._is_awake = False
        if self.rollout.colocate:
            post_all(self.servers, "/sleep", level=self.weights.sleep_level)
            self.world.barrier()  # no rank takes its GPU back before its engine has left it

    def close(self) -> None:
        for threads in self._threads:
            threads.shutdown(wait=False, cancel_futures=True)

    def _wake(self, what: str) -> None:
        if self.rollout.colocate and not self._is_awake:
            torch.cuda.empty_cache()
            self.world.barrier()  # every rank has made room
            post_all(self.servers, "/wake_up", tags=what)

    def _complete(self, call: _Call) -> list[Completion]:
        nothing = [Completion([], [], True, call.version)] * call.request.count
        if call.is_interrupted:
            return nothing
        try:
            model = self.weights.model_name(call.version)
            answer = completions.ask(call.server, model, call.request, call.id, self._images)
        except ServerRefusal as error:
            # vLLM fails a request that is aborted while it is still adding its completions. It will be sent again.
            if call.is_interrupted and error.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                return nothing
            raise
        return completions.read(call.server, self.weights, call.version, call.request, answer, call.is_interrupted)


def _abort(server: Server, ids: dict[Future[list[Completion]], str]) -> None:
    """An abort may overtake its request, so it is repeated. If the server has failed, the requests say so."""
    running = set(ids)
    while running and server.has_token_routes:
        server.abort([ids[answer] for answer in running])
        running = wait(running, ABORT_AGAIN_SECONDS).not_done
