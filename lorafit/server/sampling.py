"""Feeds every client's samples to the one sampler, which batches them. It runs on the Engine's thread."""

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorafit import Completion, InputError, Request, RunError, Sampler
from lorafit.plan.plan import Plan
from lorafit.plan.sampler import TRANSFORMERS_SEQUENCES
from lorafit.server.pool import Pool, Weights

# An engine takes its requests in order, so a client's large batch waits here, where others can pass it.
SEQUENCES_AN_ENGINE = {"transformers": TRANSFORMERS_SEQUENCES, "vllm": 512}
SEQUENCES_A_TURN = 16


def new_future() -> Future[Any]:
    """Only the Engine's thread settles it, so no waiter may cancel it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def fail(future: Future[Any], error: Exception) -> None:
    if not future.done():
        future.set_exception(error.with_traceback(None))  # the frames would keep the request's data alive


@dataclass(eq=False)
class Sample:
    """One request to sample. Its future has no value; the results are in its other fields."""

    client: str
    weights: Weights | None  # None is the base
    requests: list[Request]  # one for each sequence
    scored: int = 0  # how many of the prompt's last tokens to score
    wants_logprobs: bool = False
    top_k: int = 0
    future: Future[None] = field(default_factory=new_future)
    prompt_logprobs: NDArray[Any] = field(default_factory=lambda: np.empty(0))
    prompt_top: tuple[NDArray[Any], NDArray[Any]] | None = None  # tokens and log-probs, each [scored, top_k]
    started: int = 0
    finished: dict[int, Completion] = field(default_factory=dict)

    @property
    def prompt(self) -> list[int]:
        return self.requests[0].tokens

    @property
    def completions(self) -> list[Completion]:
        return [self.finished[number] for number in range(len(self.requests))]


@dataclass
class _Block:
    """An open `serving()` block."""

    sampler: Sampler
    stack: ExitStack
    running: int = 0


class Sampling:
    """`post` runs a function on the Engine's thread."""

    def __init__(self, plan: Plan, pool: Pool, post: Callable[[Callable[[], None]], None]) -> None:
        self._pool, self._post = pool, post
        self._slots = 1 if plan.merge_lora else plan.settings.usage.adapters_at_once
        self._window = SEQUENCES_AN_ENGINE[plan.sampler]
        self._engines = 1
        self.waiting: dict[str, deque[Sample]] = {}  # by client; the one that was served last comes last
        self.running: Counter[str] = Counter()  # each client's sequences
        self.blocks: dict[Weights | None, _Block] = {}  # the least recently used comes first

    def add(self, sample: Sample) -> None:
        self.waiting.setdefault(sample.client, deque()).append(sample)

    def admit(self) -> None:
        """Fill the sampler, always with the sequences of the client that has fewest in it."""
        while self.waiting and self.running.total() < self._window * self._engines:
            client = min(self.waiting, key=self.running.__getitem__)
            sample = self.waiting[client][0]
            try:
                if not sample.future.done() and not self._start_some(sample):
                    return  # no more start until a block is idle, so that this client gets its slot
            except (InputError, RunError) as error:
                fail(sample.future, error)
            queue = self.waiting.pop(client)
            if sample.future.done() or sample.started == len(sample.requests):
                queue.popleft()
            if queue:
                self.waiting[client] = queue

    def close(self) -> None:
        """Give the GPUs back to the trainer. Nothing may be running."""
        while self.blocks:
            self.blocks.popitem()[1].stack.close()

    def abandon(self, error: Exception) -> None:
        """Leave each block as an error would, which does not wait for its requests."""
        while self.blocks:
            self.blocks.popitem()[1].stack.__exit__(type(error), error, None)

    def _start_some(self, sample: Sample) -> bool:
        if (block := self._block(sample.weights)) is None:
            return False
        futures = block.sampler.submit_all(sample.requests[sample.started : sample.started + SEQUENCES_A_TURN])
        for number, future in enumerate(futures, sample.started):
            future.add_done_callback(partial(self._on_done, sample, number, block))
        sample.started += len(futures)
        block.running += len(futures)
        self.running[sample.client] += len(futures)
        return True

    def _block(self, weights: Weights | None) -> _Block | None:
        if weights not in self.blocks and len(self.blocks) >= self._slots:
            if not (idle := [each for each, block in self.blocks.items() if not block.running]):
                return None
            self.blocks.pop(idle[0]).stack.close()
        if (block := self.blocks.pop(weights, None)) is None:
            stack = ExitStack()
            block = _Block(stack.enter_context(self._pool.policy(weights).serving()), stack)
            self._engines = block.sampler.engines
        self.blocks[weights] = block
        return block

    def _on_done(self, sample: Sample, number: int, block: _Block, future: Future[list[Completion]]) -> None:
        self._post(partial(self._finish, sample, number, block, future))

    def _finish(self, sample: Sample, number: int, block: _Block, future: Future[list[Completion]]) -> None:
        block.running -= 1
        self.running -= Counter({sample.client: 1})
        try:
            [sample.finished[number]] = future.result()
        except (InputError, RunError) as error:
            fail(sample.future, error)
        if len(sample.finished) == len(sample.requests) and not sample.future.done():
            sample.future.set_result(None)
