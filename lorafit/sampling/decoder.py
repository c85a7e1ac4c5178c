"""Continuous batching on a transformers model: a request joins the running batch whenever there is room.

`generate` would read a prompt once for each of its completions, run finished sequences to the end, and apply the
model's generation_config.json. So the Decoder runs the model and its KV cache itself.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper
from transformers.cache_utils import DynamicLayer

from lorafit.backends.image_encoder import ImageEncoder
from lorafit.backends.image_inputs import prompt_images
from lorafit.data.tokens import images_in, position_shift
from lorafit.sampling.protocol import Completion, Request
from lorafit.sampling.slot_cache import SlotCache


class Job:
    """A request, with a row for each of its completions."""

    def __init__(self, request: Request, version: str, device: torch.device) -> None:
        self.request, self.version = request, version
        self.rows = [Row(self, member) for member in range(request.count)]
        self.generator = torch.Generator(device).manual_seed(request.seed)
        self.position_shift = position_shift(request.tokens)
        self.is_interrupted = False  # Any thread may set this.

    @property
    def has_ended(self) -> bool:
        return all(row.has_ended for row in self.rows)

    def completions(self) -> list[Completion]:
        """Until a completion has stopped, it counts as truncated."""
        return [
            Completion([*row.tokens], [*row.logprobs], not row.stopped, self.version, top_logprobs=[*row.top_logprobs])
            for row in self.rows
        ]


@dataclass(eq=False)
class Row:
    job: Job
    member: int  # its place in the group
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    stopped: bool = False

    @property
    def has_ended(self) -> bool:
        return self.stopped or self.job.is_interrupted or len(self.tokens) == self.job.request.max_tokens

    @property
    def length(self) -> int:
        """It counts the prompt, and the last token, which is not in the cache yet."""
        return len(self.job.request.tokens) + len(self.tokens)


@dataclass(frozen=True)
class _Read:
    """A prompt that the model has read."""

    job: Job
    logits: Tensor  # [1, vocabulary]
    cache: Any


class Decoder:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        images: ImageEncoder | None = None,
        use: Callable[[list[Job]], None] = lambda jobs: None,
    ) -> None:
        """`use` is called before each forward pass, with the job of each of its rows."""
        self.model, self.tokenizer, self.images, self._use = model, tokenizer, images, use
        self._has_slots = True  # until the model shows a kind of cache that a SlotCache cannot hold
        self.clear()

    def clear(self) -> None:
        """Drop every row, and free the cache."""
        self._rows: list[Row] = []  # One that has ended keeps its place until a new row takes it, or the next step.
        self._slots: SlotCache | None = None
        self._cache: Any = None
        self._last_read: _Read | None = None

    @property
    def running(self) -> int:
        return sum(not row.has_ended for row in self._rows)

    @property
    def admits(self) -> bool:
        return self._has_slots or not self.running

    def decode(self, requests: Sequence[Request], version: str) -> list[list[Completion]]:
        """Runs these requests alone, to their ends."""
        self.clear()
        self.admit(jobs := [Job(request, version, self.model.device) for request in requests])
        while self.running:
            self.step()
        return [job.completions() for job in jobs]

    def stream(self, request: Request) -> Iterator[Completion]:
        """Yields a request's one completion after each token."""
        self.clear()
        self.admit([job := Job(request, "", self.model.device)])
        yield job.completions()[0]
        while not job.has_ended:
            self.step()
            yield job.completions()[0]

    @torch.no_grad()
    def admit(self, jobs: Sequence[Job]) -> None:
        """Read the jobs' prompts, and draw their first tokens."""
        for job in sorted(jobs, key=lambda job: (job.version, job.request.tokens)):  # Like prompts follow each other.
            if job.is_interrupted or not self._has_slots:
                continue
            read = self._read(job)
            if SlotCache.can_hold(read.cache):
                self._draw(job.rows, read.logits.expand(len(job.rows), -1))
                self._place([row for row in job.rows if not row.has_ended], read.cache)
            else:
                self._has_slots, self._last_read = False, None
        if jobs and not self._has_slots:
            self._start_padded(jobs)

    @torch.no_grad()
    def step(self) -> None:
        """Draw one more token for each running row."""
        alive = [not row.has_ended for row in self._rows]
        if not (count := sum(alive)):
            return
        # The last rows fill the gaps, so that no other row has to move.
        last = (place for place in range(count, len(alive)) if alive[place])
        order = [place if alive[place] else next(last) for place in range(count)]
        rows = self._rows = [self._rows[place] for place in order]
        lengths = [row.length for row in rows]
        if self._slots:
            self._width = max(lengths)
            self._slots.keep(order, self._width - 1)
        else:
            self._width += 1
            if count < len(alive):
                self._cache.reorder_cache(torch.tensor(order, device=self.model.device))
        tokens = [row.tokens[-1:] for row in rows]
        logits, self._cache = self._forward([row.job for row in rows], tokens, lengths, self._width, self._cache)
        self._draw(rows, logits)

    def _read(self, job: Job) -> _Read:
        """What the prompt has in common with the last one is not read again."""
        last, tokens = self._last_read, job.request.tokens
        known, cache = 0, None
        if last and (last.job.version, images_in(last.job.request.tokens)) == (job.version, images_in(tokens)):
            if last.job.request.tokens == tokens:
                return last
            if all(type(layer) is DynamicLayer for layer in last.cache.layers):  # Other kinds cannot go back.
                common = _common(last.job.request.tokens, tokens[:-1])
                if common and all(span.stop <= common for span in images_in(tokens)):
                    known, cache = common, last.cache
                    cache.crop(known - len(last.job.request.tokens))
        logits, cache = self._forward([job], [tokens[known:]], [len(tokens)], len(tokens), cache)
        self._last_read = _Read(job, logits, cache)
        return self._last_read

    def _place(self, rows: list[Row], read: Any) -> None:
        if not rows:
            return
        if not self._slots:
            self._slots = SlotCache(read)
            self._cache = self._slots.cache
        places = [place for place, row in enumerate(self._rows) if row.has_ended][: len(rows)]
        places += range(len(self._rows), len(self._rows) + len(rows) - len(places))
        for place, row in zip(places, rows, strict=True):
            self._rows[place : place + 1] = [row]
        self._slots.write(places, read)

    def _start_padded(self, jobs: Sequence[Job]) -> None:
        """With the model's own cache, the prompts are read together, and the batch runs until its last row ends."""
        lengths = [len(job.request.tokens) for job in jobs]
        self._width = max(lengths)
        tokens = [[0] * (self._width - length) + job.request.tokens for job, length in zip(jobs, lengths, strict=True)]
        logits, self._cache = self._forward(list(jobs), tokens, lengths, self._width, None)
        sources = torch.tensor([number for number, job in enumerate(jobs) for _ in job.rows], device=logits.device)
        self._cache.reorder_cache(sources)
        self._rows = [row for job in jobs for row in job.rows]
        self._draw(self._rows, logits[sources])

    def _forward(
        self, jobs: list[Job], tokens: list[list[int]], lengths: list[int], width: int, cache: Any
    ) -> tuple[Tensor, Any]:
        """`tokens` are the new ends of sequences of these `lengths`, which are padded on the left to `width`."""
        device = self.model.device
        positions = torch.arange(-width, 0, device=device) + torch.tensor(lengths, device=device)[:, None]
        mask, positions = (positions >= 0).long(), positions[:, -len(tokens[0]) :].clamp(min=0)
        if cache is not None:  # The prompts' images have been read.
            positions = positions + torch.tensor([[job.position_shift] for job in jobs], device=device)
        inputs = {"attention_mask": mask, "position_ids": positions, self._cache_name: cache}
        prompts = [job.request.tokens for job in jobs] if cache is None else []
        self._use(jobs)
        with ExitStack() as stack:
            if self.images and prompts:
                inputs |= stack.enter_context(prompt_images(self.model, self.images, prompts))
            output = self.model(torch.tensor(tokens, device=device), **inputs, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1], output[self._cache_name]

    @cached_property
    def _cache_name(self) -> str:
        """The cache's keyword differs between models, and between versions of transformers."""
        parameters = inspect.signature(self.model.forward).parameters
        return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")

    def _draw(self, rows: list[Row], logits: Tensor) -> None:
        temperatures = torch.tensor([[row.job.request.temperature] for row in rows], device=logits.device)
        scores = logits.float() / temperatures.where(temperatures > 0, 1)
        places: dict[Job, list[int]] = {}
        for place, row in enumerate(rows):
            places.setdefault(row.job, []).append(place)
        uniform = torch.empty_like(scores)
        for job, own in places.items():
            # Each request draws its own noise, so its samples do not depend on what shares the batch, or on the ranks.
            drawn = torch.rand(len(job.rows), scores.shape[1], generator=job.generator, device=job.generator.device)
            uniform[own] = drawn[[rows[place].member for place in own]].to(uniform.device)
            if job.request.drops_tokens:
                scores[own] = _drop_unlikely(scores[own], job.request)
        logprobs = scores.log_softmax(-1)
        gumbel = uniform.log_().neg_().log_().neg_().masked_fill_(temperatures == 0, 0)
        tokens = gumbel.add_(logprobs).argmax(-1, keepdim=True)
        for row, [token], [logprob] in zip(rows, tokens.tolist(), logprobs.gather(1, tokens).tolist(), strict=True):
            row.tokens.append(token)
            row.logprobs.append(logprob)
            request = row.job.request
            row.stopped = token in (request.stop_ids or ()) or request.ends_in_stop_string(row.tokens, self.tokenizer)
        if most := max(job.request.top_logprobs for job in places):
            values, ids = (each.tolist() for each in logprobs.topk(most))
            for row, *best in zip(rows, ids, values, strict=True):
                if count := row.job.request.top_logprobs:
                    pairs = list(zip(*best, strict=True))[:count]
                    row.top_logprobs.append([(token, value) for token, value in pairs if value > -math.inf])


def _common(one: list[int], other: list[int]) -> int:
    """Returns the length of their common prefix."""
    unequal = (place for place, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(unequal, min(len(one), len(other)))


def _drop_unlikely(scores: Tensor, request: Request) -> Tensor:
    if request.top_k:
        scores = TopKLogitsWarper(request.top_k)(None, scores)
    return TopPLogitsWarper(request.top_p)(None, scores) if request.top_p < 1 else scores
