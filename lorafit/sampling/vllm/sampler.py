"""One rank's vLLM servers, as a LocalSampler."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.config.engine import RolloutConfig
from lorafit.errors import RunError
from lorafit.sampling.protocol import Completion, Request
from lorafit.sampling.vllm.client import IN_FLIGHT, Server, post_all
from lorafit.sampling.vllm.sync import Sync
from lorafit.sampling.weights import Extent, Part, broadcast_buckets
from lorafit.world import World

# A server fills in what a request leaves out from the model's generation_config.json.
PLAIN_SAMPLING = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass
class VllmSampler:
    servers: Sequence[Server]  # those that this rank drives
    weights: Sync
    world: World
    rollout: RolloutConfig
    threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(IN_FLIGHT))
    has_loaded_base: bool = False

    @property
    def engines(self) -> int:
        return len(self.servers)

    @property
    def needs(self) -> Extent:
        return self.weights.needs

    @property
    def base_needs(self) -> Extent | None:
        return "blocks" if self.weights.base_transport and not self.has_loaded_base else None

    def load_base(self, projections: Sequence[Projection], weights: Iterable[Part]) -> None:
        assert self.weights.base_transport is not None
        self._wake("weights")
        self.weights.base_transport.send(broadcast_buckets(self.world, weights))
        self.has_loaded_base = True
        self._wake("kv_cache")  # as after a sync
        self.sleep()

    def sync(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        self._wake("weights")  # the cache comes after, which leaves room for the buckets
        self.weights.push(spec, weights, version)
        self._wake("kv_cache")

    def submit(self, engine: int, requests: Sequence[Request]) -> list[Future[list[Completion]]]:
        return [self.threads.submit(self._complete, self.servers[engine], request) for request in requests]

    def sleep(self) -> None:
        if self.rollout.colocate:
            post_all(self.servers, "/sleep", level=self.weights.sleep_level)
            self.world.barrier()  # no rank takes its GPU back before its engine has left it

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)

    def _wake(self, what: str) -> None:
        if self.rollout.colocate:
            torch.cuda.empty_cache()
            self.world.barrier()  # every rank has made room
            post_all(self.servers, "/wake_up", tags=what)

    def _complete(self, server: Server, request: Request) -> list[Completion]:
        if (request.drops_tokens or request.temperature not in (0, 1)) and not server.has_processed_logprobs:
            raise RunError(
                f"The log-probs of vLLM at {server.url} ignore temperature, top_p and top_k. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        copies = 1 if request.temperature else request.count  # vLLM makes only one greedy completion of a prompt
        body = {
            "prompt": request.tokens,
            "n": request.count // copies,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k,
            "stop": request.stop,
            "skip_special_tokens": False,  # in the text that is searched for stop strings
            "spaces_between_special_tokens": False,
            "stop_token_ids": request.stop_ids,
            "logprobs": 0,
            "return_token_ids": True,
        }
        answer = server.complete(body | PLAIN_SAMPLING | self.weights.request_fields())
        choices = sorted(answer["choices"], key=lambda choice: choice["index"]) * copies
        return [self._read(server, answer, choice) for choice in choices]

    def _read(self, server: Server, answer: dict[str, Any], choice: dict[str, Any]) -> Completion:
        reason = choice["finish_reason"]
        if reason not in ("stop", "length"):
            raise RunError(f"vLLM at {server.url} ended a completion with {reason!r}. Is another client pausing it?")
        tokens, logprobs = list(choice["token_ids"]), list(choice["logprobs"]["token_logprobs"])
        return Completion(tokens, logprobs, reason == "length", self.weights.version_of(answer, choice))
