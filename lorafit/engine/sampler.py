"""What a task samples with."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, as_completed, wait

from lorafit.data.datum import check_vocabulary, token_ids
from lorafit.engine.arguments import check_count, check_number
from lorafit.engine.relay import Relay
from lorafit.errors import InputError
from lorafit.sampling.protocol import Completion, Request


class Sampler:
    """Serves an adapter as it was when `adapter.serving()` was entered. Any thread may submit to it."""

    def __init__(self, relay: Relay, version: str, max_length: int, vocabulary: int, has_tokenizer: bool) -> None:
        self.version = version
        self.engines = len(relay.engines)  # copies of the model; the nth request goes to engine n % engines
        self._submitted = 0
        self._running: set[Future[list[Completion]]] = set()
        self.is_open = True
        self._relay, self._max_length, self._vocabulary = relay, max_length, vocabulary
        self._has_tokenizer, self._lock = has_tokenizer, threading.Lock()

    def submit(self, request: Request) -> Future[list[Completion]]:
        """Returns at once. Requests that are under way together share the sampler's batches."""
        return self.submit_all([request])[0]

    def submit_all(self, requests: Sequence[Request]) -> list[Future[list[Completion]]]:
        """Submits several requests. They arrive together, so how they are batched does not depend on timing."""
        requests = [self._checked(request) for request in requests]
        with self._lock:
            if not self.is_open:
                raise InputError("The sampler serves only inside its `with adapter.serving()` block.")
            hands = [
                self._relay.submit((self._submitted + first) % self.engines, requests[first :: self.engines])
                for first in range(min(self.engines, len(requests)))
            ]
            futures = [hands[n % self.engines][n // self.engines] for n in range(len(requests))]
            self._submitted += len(futures)
            self._running.update(futures)
        for future in futures:
            future.add_done_callback(self._running.discard)
        return futures

    def sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Returns each request's completions, once all are ready. The first failure is raised at once."""
        futures = self.submit_all(requests)
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]

    def finish(self) -> None:
        """Take no more requests, and wait for those under way."""
        with self._lock:
            self.is_open = False
        wait(self._running.copy())

    def _checked(self, request: Request) -> Request:
        if not isinstance(request, Request):
            raise InputError(f"request: give a lorafit.Request, not a {type(request).__name__}")
        tokens = token_ids(request.tokens, "prompt")
        check_vocabulary(tokens, self._vocabulary, "prompt")
        count, limit = check_count("n", request.count), check_count("max_tokens", request.max_tokens)
        if len(tokens) + limit > self._max_length:
            raise InputError(
                f"max_tokens: {limit} after a prompt of {len(tokens)} is over the engine's max_length, "
                f"{self._max_length}"
            )
        stop = tuple(request.stop) if isinstance(request.stop, list | tuple | set) else (request.stop,)
        if not all(isinstance(text, str) and text for text in stop):
            raise InputError("stop: give strings, none of them empty")
        if stop and not self._has_tokenizer:
            raise InputError("stop: the model has no tokenizer, so its completions have no text to search")
        if (top_p := check_number("top_p", request.top_p)) > 1:
            raise InputError(f"top_p: give a number above 0 and at most 1, not {request.top_p!r}")
        return Request(
            tokens.tolist(),
            count,
            limit,
            check_count("seed", request.seed, least=0),
            check_number("temperature", request.temperature, or_zero=True),
            stop,
            top_p,
            min(check_count("top_k", request.top_k, least=0), self._vocabulary),
        )
