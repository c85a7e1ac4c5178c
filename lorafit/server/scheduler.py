"""Takes turns on the Engine. One thread runs all of this, and other threads hand it work through `post`."""

import logging
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from lorafit import Datum, Engine, InputError, RunError
from lorafit.server.pool import Pool
from lorafit.server.sampling import Sample, Sampling, fail, new_future

log = logging.getLogger(__name__)

type Work[T] = Generator[None, None, T]  # it yields wherever another client may have a turn

IDLE_SECONDS = 1.0
PHASE_SECONDS = 5.0  # the least that the trainer or a colocated sampler keeps the GPUs for, while it has work
MICRO_BATCHES_A_TURN = 8  # on each rank, so that a pipeline is mostly full


def at_once[T](function: Callable[..., T], *arguments: Any) -> Work[T]:
    """Work of a single turn."""
    yield from ()
    return function(*arguments)


class Scheduler:
    def __init__(self, engine: Engine, pool: Pool, turn_tokens: int | None) -> None:
        self._engine, self._pool, plan = engine, pool, engine.plan
        ranks = plan.layout.data * plan.layout.pipeline
        self.turn_tokens = turn_tokens or MICRO_BATCHES_A_TURN * ranks * plan.micro_batch_tokens
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._sampling = Sampling(plan, pool, self.post)
        # A lane's work runs in order. There is one for each model, and one for the prompts that a client wants scored.
        self._lanes: dict[str, deque[tuple[Work[Any], Future[Any]]]] = {}
        self._seconds: dict[str, float] = {}  # of the Engine's time; the lane that has had least goes next
        self._clock = 0.0  # the seconds of the lane that went last; no lane saves up turns by being idle
        self._samples: dict[Future[None], Sample] = {}  # all that are unfinished
        self._unscored: dict[Sample, None] = {}
        self._is_colocated = plan.settings.rollout.colocate and not plan.settings.rollout.servers
        self._phase_ends = 0.0

    def post(self, function: Callable[[], None]) -> None:
        self._inbox.put(function)

    def submit[T](self, lane: str, work: Work[T], future: Future[T] | None = None) -> Future[T]:
        """Any thread may call this, `sample` and `cancel`."""
        future = future or new_future()
        self.post(partial(self._add, lane, work, future))
        return future

    def sample(self, sample: Sample) -> None:
        self.post(partial(self._add_sample, sample))

    def cancel(self, is_unwanted: Callable[[Sample], bool], why: str) -> None:
        """Sequences that have started run to their end."""

        def cancel() -> None:
            for sample in list(filter(is_unwanted, self._samples.values())):
                fail(sample.future, InputError(why))

        self.post(cancel)

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Returns between two turns."""
        is_idle = False
        while not should_stop():
            self._read_inbox(IDLE_SECONDS * is_idle)
            is_idle = not self._take_turn()

    def abandon(self) -> None:
        """Tell the clients that wait that their work will not run."""
        error = RunError("The server has stopped, and this request did not finish.")
        self._read_inbox(0)
        for future in [*(future for jobs in self._lanes.values() for _, future in jobs), *self._samples]:
            fail(future, error)
        self._sampling.abandon(error)

    def _read_inbox(self, seconds: float) -> None:
        with suppress(Empty):
            self._inbox.get(timeout=seconds)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _take_turn(self) -> bool:
        """Returns whether there may be more to do at once. A colocated sampler and the trainer alternate."""
        sampling, now = self._sampling, time.monotonic()
        if not self._is_colocated:
            sampling.admit()
        elif sampling.blocks:
            if not self._lanes:
                self._phase_ends = now + PHASE_SECONDS
            if now < self._phase_ends:
                sampling.admit()
            if sampling.running or not self._lanes:
                return False
            sampling.close()
            self._phase_ends = time.monotonic() + PHASE_SECONDS + max(now - self._phase_ends, 0)  # as long as it waited
        elif sampling.waiting and (now >= self._phase_ends or not self._lanes):
            sampling.admit()
            self._phase_ends = time.monotonic() + PHASE_SECONDS
            return True
        if not self._lanes:
            return False
        self._run_a_lane()
        return True

    def _add(self, name: str, work: Work[Any], future: Future[Any]) -> None:
        self._lanes.setdefault(name, deque()).append((work, future))
        self._seconds[name] = max(self._seconds.get(name, 0), self._clock)

    def _run_a_lane(self) -> None:
        name = min(self._lanes, key=self._seconds.__getitem__)
        (work, future), start, self._clock = self._lanes[name][0], time.monotonic(), self._seconds[name]
        try:
            next(work)
        except StopIteration as end:
            future.set_result(end.value)
        except Exception as error:
            if not self._engine.is_open:
                raise
            if not isinstance(error, InputError | RunError):  # a fault in one request must not end the others
                log.error("A request of %s failed: %s", name, "".join(traceback.format_exception(error)))
            fail(future, error)
        self._seconds[name] += time.monotonic() - start
        if future.done():
            self._lanes[name].popleft()
        if not self._lanes[name]:
            del self._lanes[name]
            self._seconds = {lane: had for lane, had in self._seconds.items() if had >= self._clock}

    def _add_sample(self, sample: Sample) -> None:
        if (weights := sample.weights) and weights.gone:
            fail(sample.future, InputError(weights.gone))
            return
        self._samples[sample.future] = sample
        sample.future.add_done_callback(self._forget)
        if weights:
            weights.users += 1
            self._pool.touch(weights)
        if sample.scored:
            self._unscored[sample] = None
        if sample.scored or (weights and weights.adapter is None):  # scoring and loading both need the trainer
            prepared = new_future()
            prepared.add_done_callback(partial(self._on_prepared, sample))
            self._add(sample.client, at_once(self._prepare, sample), prepared)
        else:
            self._sampling.add(sample)

    def _forget(self, future: Future[None]) -> None:
        sample = self._samples.pop(future)
        self._unscored.pop(sample, None)
        if sample.weights:
            sample.weights.users -= 1

    def _on_prepared(self, sample: Sample, prepared: Future[None]) -> None:
        if isinstance(error := prepared.exception(), Exception):
            fail(sample.future, error)
        else:
            self._sampling.add(sample)

    def _prepare(self, sample: Sample) -> None:
        """Score its prompt, in one pass with the client's others that ask the same of the same weights."""
        if sample.future.done() or (sample.scored and sample not in self._unscored):
            return
        policy = self._pool.policy(sample.weights)
        if not sample.scored:
            return
        batch, tokens = [], 0
        for other in dict.fromkeys([sample, *self._unscored]):
            if tokens < self.turn_tokens and _kind(other) == _kind(sample):
                batch.append(other)
                tokens += len(other.prompt)
        data = [Datum(each.prompt, np.arange(len(each.prompt))[::-1] < each.scored) for each in batch]
        if sample.wants_logprobs:
            for each, logprobs in zip(batch, policy.logprobs(data), strict=True):
                each.prompt_logprobs = logprobs.numpy()
        if sample.top_k:
            for each, (top_tokens, logprobs) in zip(batch, policy.top_logprobs(data, sample.top_k), strict=True):
                each.prompt_top = top_tokens.numpy(), logprobs.numpy()
        for each in batch:
            del self._unscored[each]


def _kind(sample: Sample) -> tuple[Any, ...]:
    return sample.client, sample.weights, sample.wants_logprobs, sample.top_k
