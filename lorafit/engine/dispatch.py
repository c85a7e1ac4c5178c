"""Decides when each request goes to the ranks, and to which engine, for all the open `serving()` blocks.

One mechanism serves updates, pauses and closing. The ranks interrupt the requests of a version that is retired, and
answer with the tokens so far. Once the block has new weights, what is left goes out as a request whose prompt ends in
those tokens. So every token is drawn from one version's own distribution, and never through another's KV cache.
"""

import secrets
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

import numpy as np

from lorafit.engine.launch.launcher import Cluster
from lorafit.engine.relay import Relay
from lorafit.errors import InputError, RunError
from lorafit.models.tokenizer import Tokenizer
from lorafit.sampling.protocol import Answer, Completion, Request


@dataclass(eq=False)
class _Call:
    """A caller's request, and what has been sampled for it so far."""

    request: Request
    completions: list[Completion]
    arrival: int = field(default_factory=count().__next__)
    answer: Answer = field(default_factory=Future)


@dataclass(eq=False)
class _Part:
    """Some of a call's completions, which go to the ranks as one request: all of them, or one that was interrupted."""

    call: _Call
    members: Sequence[int]
    request: Request
    version: str | None = None  # It was last sent for this one.


@dataclass(eq=False)
class Block:
    """What the Dispatcher knows of one `serving()` block."""

    handle: int | None
    tokenizer: Tokenizer
    version: str = ""
    is_paused: bool = False
    snapshot: int | None = None  # a frozen copy of the version, from which merged weights can be sent again
    held: list[_Part] = field(default_factory=list)
    unanswered: set[Answer] = field(default_factory=set)
    loads: Counter[int] = field(default_factory=Counter)  # the sequences under way on each engine that has any
    engine_seconds: float = 0.0  # the time for which engines have had some, up to `counted_at`
    counted_at: float = 0.0


class Dispatcher:
    """Adapters that are sent unmerged are all served at once. Merged ones take turns, and each turn is a sync."""

    def __init__(self, ranks: Cluster, numbers: Iterator[int]) -> None:
        self._ranks, self._numbers, self._relay = ranks, numbers, Relay(ranks)
        self.engines, self.merges = len(self._relay.engines), self._relay.merges
        self.blocks: set[Block] = set()
        self._active: list[Block] = []  # those that are not paused; the one that had its turn last is at the end
        self._turn: Block | None = None  # The sampler has its merged weights.
        self._is_switching = False
        self._error: Exception | None = None
        # `_syncing` is held while the ranks change what they serve. `_lock` guards the state, and is never held long.
        self._syncing, self._lock = threading.Lock(), threading.RLock()
        name = f"lorafit-{secrets.token_hex(4)}"  # servers outlive runs, so each run's names must differ
        self._versions = (f"{name}-{number}" for number in count(1))
        ranks.ended.add_done_callback(lambda ended: self.close(ended.result()))

    @property
    def is_awake(self) -> bool:
        return bool(self._active)

    def submit(self, block: Block, requests: Sequence[Request]) -> list[Answer]:
        calls = [_Call(request, [Completion([], [], True, "")] * request.count) for request in requests]
        with self._lock:
            if self._error:
                raise self._error
            if block not in self.blocks:
                raise InputError("The sampler serves only inside its `with adapter.serving()` block.")
            for call in calls:
                call.answer.set_running_or_notify_cancel()  # what has been sent cannot be called back
                call.answer.add_done_callback(block.unanswered.discard)
                block.unanswered.add(call.answer)
                block.held.append(_Part(call, range(call.request.count), call.request))
            self._advance()
        return [call.answer for call in calls]

    def update(self, block: Block) -> None:
        """Serve the block's adapter as it is now."""
        with self._syncing:
            version, block.is_paused = next(self._versions), False
            if not self.merges:
                others = [each.version for each in self._active if each is not block]
                self._ranks.submit("serve", block.handle, version, others).result()
            elif block.handle is not None:
                self._ranks.submit("add_copy", snapshot := next(self._numbers), block.handle, 0.0).result()
                self._drop_snapshot(block)
                block.snapshot = snapshot
            with self._lock:
                block.version = version
                self._active += [block] * (block not in self._active)
                if takes_turn := self.merges and self._turn in (None, block):
                    self._turn = None
            if takes_turn:
                self._give_turn(block)
            with self._lock:
                self._advance()

    def pause(self, block: Block) -> Future[None]:
        """Hold the block's requests. The future is done once the ranks have stopped serving it."""
        with self._syncing:
            stopped: Future[None] = Future()
            with self._lock:
                if block.is_paused or self._error:
                    stopped.set_result(None)
                    return stopped
                block.is_paused, self._active = True, [each for each in self._active if each is not block]
                self._turn = None if self._turn is block else self._turn
                others = [each.version for each in self._active]
            self._drop_snapshot(block)
            stopped = self._ranks.submit("serve_only", others) if others else self._ranks.submit("sleep")
            with self._lock:
                self._advance()
            return stopped

    def remove(self, block: Block) -> Future[None]:
        """Fail the requests that the block still has, and pause it for good."""
        with self._lock:
            self.blocks.discard(block)
        _fail(block, RunError("The `serving()` block ended before this request did."))
        return self.pause(block)

    def busy_seconds(self, block: Block) -> float:
        with self._lock:
            _count_time(block)
            return block.engine_seconds / self.engines

    def close(self, error: Exception | None = None) -> None:
        with self._lock:
            self._error = error = self._error or error or InputError("The engine is closed.")
            self._active, blocks = [], list(self.blocks)
        self._relay.close(error)
        for block in blocks:
            _fail(block, error)

    def _drop_snapshot(self, block: Block) -> None:
        if block.snapshot is not None:
            self._ranks.submit("remove_adapter", block.snapshot)
            block.snapshot = None

    def _advance(self) -> None:
        """Send what can be sent. Once another block waits for its turn, the one that has it starts nothing new."""
        waiting = [block for block in self._active if block.held]
        if not self.merges or waiting == [self._turn]:
            for block in waiting:
                self._send(block)
        elif self._next_turn() and not self._is_switching:
            self._is_switching = True
            threading.Thread(target=self._switch, daemon=True).start()

    def _next_turn(self) -> Block | None:
        if self._turn and self._turn.loads:
            return None
        return next((block for block in self._active if block.held and block is not self._turn), None)

    def _switch(self) -> None:
        try:
            with self._syncing:
                with self._lock:
                    if block := self._next_turn():
                        self._turn = None
                if block:
                    self._give_turn(block)
                with self._lock:
                    self._is_switching = False
                    self._advance()
        except Exception as error:  # It belongs to those who wait for an answer.
            self.close(error)

    def _give_turn(self, block: Block) -> None:
        self._ranks.submit("serve", block.snapshot, block.version, []).result()
        with self._lock:
            self._turn = block
            self._active.sort(key=lambda each: each is block)
            self._send(block)

    def _send(self, block: Block) -> None:
        """A part that was interrupted waits for the block's next version. The oldest calls go first."""
        parts = [part for part in block.held if part.version != block.version]
        parts.sort(key=lambda part: part.call.arrival)
        block.held = [part for part in block.held if part.version == block.version]
        if not parts or self._error:
            return
        _count_time(block)
        loads = sum((each.loads for each in self._active), Counter[int]())
        by_engine = defaultdict(list)
        for part in parts:
            if (engine := part.request.engine) is None:
                engine = min(range(self.engines), key=loads.__getitem__)
            part.request, part.version = replace(part.request, engine=engine), block.version
            loads[engine] += len(part.members)
            block.loads[engine] += len(part.members)
            by_engine[engine].append(part)
        for engine, own in by_engine.items():
            answers = self._relay.submit(engine, block.version, [part.request for part in own])
            for part, answer in zip(own, answers, strict=True):
                answer.add_done_callback(partial(self._answered, block, part, engine))

    def _answered(self, block: Block, part: _Part, engine: int, answer: Answer) -> None:
        call, error = part.call, answer.exception()
        with self._lock:
            _count_time(block)
            block.loads -= Counter({engine: len(part.members)})
            if not (error or call.answer.done()):
                block.held += _left_over(part, answer.result(), block.tokenizer)
            is_whole = all(_has_ended(each, call.request) for each in call.completions)
            self._advance()
        with suppress(InvalidStateError):  # Another part has failed, or the block has ended.
            if error:
                call.answer.set_exception(error)
            elif is_whole:
                call.answer.set_result(call.completions)


def _count_time(block: Block) -> None:
    now = time.perf_counter()
    block.engine_seconds += len(block.loads) * (now - block.counted_at)
    block.counted_at = now


def _fail(block: Block, error: Exception) -> None:
    for answer in block.unanswered.copy():
        with suppress(InvalidStateError):  # It has just been answered.
            answer.set_exception(error)


def _has_ended(completion: Completion, request: Request) -> bool:
    return not completion.truncated or len(completion.tokens) == request.max_tokens


def _left_over(part: _Part, sampled: list[Completion], tokenizer: Tokenizer) -> list[_Part]:
    """Add what the part has sampled to its call, and return the parts that must go on."""
    if not any(completion.tokens for completion in sampled):
        return [part]
    call, request, parts = part.call, part.call.request, []
    for member, more in zip(part.members, sampled, strict=True):
        whole = call.completions[member] = _joined(call.completions[member], more, request, tokenizer)
        if not _has_ended(whole, request):
            length = len(whole.tokens)
            seed = int(np.random.SeedSequence([request.seed, member, length]).generate_state(1)[0])
            tokens, limit = request.tokens + whole.tokens, request.max_tokens - length
            rest = replace(part.request, tokens=tokens, count=1, max_tokens=limit, seed=seed)
            parts.append(_Part(call, [member], rest, part.version))
    return parts


def _joined(first: Completion, second: Completion, request: Request, tokenizer: Tokenizer) -> Completion:
    """The sampler saw `first` as a prompt, so it missed any stop string that begins there and ends in `second`."""
    if not (first.tokens and second.tokens):
        return first if first.tokens else second
    start, tokens = len(first.tokens), first.tokens + second.tokens
    reach = min(start + max((len(text.encode()) for text in request.stop), default=0), len(tokens))
    end = next((n for n in range(start + 1, reach + 1) if request.ends_in_stop_string(tokens[:n], tokenizer)), None)
    return Completion(
        tokens[:end],
        (first.logprobs + second.logprobs)[:end],
        second.truncated and end is None,
        first.version,
        [*first.updates, (start, second.version)],
        (first.top_logprobs + second.top_logprobs)[:end],
    )
