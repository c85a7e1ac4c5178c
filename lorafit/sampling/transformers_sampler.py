"""The transformers sampler. Each rank holds a copy of the model, and decodes its share of the prompts in batches.

`generate` would read a prompt once for each of its completions, run finished sequences to the end, and apply the
model's generation_config.json. So the Decoder runs the model and its KV cache itself.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, groupby
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.models.tokenizer import load_tokenizer
from lorafit.plan.plan import Plan
from lorafit.sampling.protocol import Completion, Request
from lorafit.sampling.transformers_model import TransformersModel
from lorafit.sampling.weights import Extent, Part, broadcast_buckets
from lorafit.world import World

type Waiting = tuple[Request, Future[list[Completion]]]

SEQUENCES_AT_ONCE = 64
LINGER_S = 0.03  # episodes that were sampled together ask again at about the same time


@dataclass
class _Row:
    request: int
    member: int  # its place in the group
    max_tokens: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False


@dataclass(frozen=True)
class Decoder:
    model: Any
    tokenizer: Any

    def decode(self, requests: Sequence[Request], version: str) -> list[list[Completion]]:
        *_, groups = self._steps(requests)
        return [[Completion(r.tokens, r.logprobs, not r.stopped, version) for r in group] for group in groups]

    def stream(self, request: Request) -> Iterator[Completion]:
        """Yields a request's one completion after each token. Until it has stopped, it counts as truncated."""
        for [[row]] in self._steps([request]):
            yield Completion(row.tokens.copy(), row.logprobs.copy(), not row.stopped, "")

    @torch.no_grad()
    def _steps(self, requests: Sequence[Request]) -> Iterator[list[list[_Row]]]:
        """Yields each request's rows after every forward pass."""
        device = self.model.device
        groups = [[_Row(n, m, request.max_tokens) for m in range(request.count)] for n, request in enumerate(requests)]
        generators = [torch.Generator(device).manual_seed(request.seed) for request in requests]
        asked = [tuple(request.tokens) for request in requests]  # an environment's group is several requests
        prompts = {prompt: place for place, prompt in enumerate(dict.fromkeys(asked))}
        tokens, mask = _left_padded(list(map(list, prompts)), device)
        logits, cache = self._forward(tokens, mask, None)
        rows = [row for group in groups for row in group]
        sources = [prompts[asked[row.request]] for row in rows]  # each row's place in the last forward pass
        logits = logits[sources]
        while True:
            temperatures = torch.tensor([[requests[row.request].temperature] for row in rows], device=device)
            scores = logits.float() / temperatures.where(temperatures > 0, 1)
            logprobs = _drop_unlikely(scores, rows, requests).log_softmax(-1)
            noise = _gumbel(rows, requests, generators, logits.shape[1]).where(temperatures > 0, 0)
            tokens = (logprobs + noise).argmax(-1, keepdim=True)
            self._append(rows, requests, tokens, logprobs.gather(1, tokens))
            yield groups
            alive = [n for n, row in enumerate(rows) if not row.stopped and len(row.tokens) < row.max_tokens]
            if not alive:
                return
            rows, sources = [rows[n] for n in alive], [sources[n] for n in alive]
            if sources != list(range(len(mask))):
                cache.reorder_cache(torch.tensor(sources, device=device))
            mask = F.pad(mask[sources], (0, 1), value=1)
            logits, cache = self._forward(tokens[alive], mask, cache)
            sources = list(range(len(rows)))

    def _forward(self, tokens: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"attention_mask": mask, "position_ids": positions, self._cache_name: cache}
        output = self.model(tokens, **inputs, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1], output[self._cache_name]

    @cached_property
    def _cache_name(self) -> str:
        """The cache's keyword differs between models, and between versions of transformers."""
        parameters = inspect.signature(self.model.forward).parameters
        return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")

    def _append(self, rows: list[_Row], requests: Sequence[Request], tokens: Tensor, logprobs: Tensor) -> None:
        for row, [token], [logprob] in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            row.tokens.append(token)
            row.logprobs.append(logprob)
            request = requests[row.request]
            row.stopped = token in (request.stop_ids or ()) or any(self._ends_with(row, text) for text in request.stop)

    def _ends_with(self, row: _Row, stop: str) -> bool:
        """Searches the last tokens only. Each is at least a byte, and one more keeps a leading space in the text."""
        return stop in self.tokenizer.decode(row.tokens[-len(stop.encode()) - 1 :])


def _left_padded(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    width = max(map(len, prompts))
    tokens = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(tokens, device=device), torch.tensor(mask, device=device)


def _drop_unlikely(scores: Tensor, rows: list[_Row], requests: Sequence[Request]) -> Tensor:
    """Applies each request's `top_k` and `top_p` to its rows of `scores`, in place."""
    for n, members in groupby(range(len(rows)), lambda place: rows[place].request):
        if (request := requests[n]).drops_tokens:
            own = list(members)
            if request.top_k:
                scores[own] = TopKLogitsWarper(request.top_k)(None, scores[own])
            if request.top_p < 1:
                scores[own] = TopPLogitsWarper(request.top_p)(None, scores[own])
    return scores


def _gumbel(rows: list[_Row], requests: Sequence[Request], generators: list[torch.Generator], vocab: int) -> Tensor:
    """Each request draws its own noise, so its samples do not depend on what shares the batch, or on the ranks."""
    uniform = []
    for n, members in groupby(rows, lambda row: row.request):
        drawn = torch.rand(requests[n].count, vocab, generator=generators[n], device=generators[n].device)
        uniform.append(drawn[[row.member for row in members]])
    return -(-torch.cat(uniform).log()).log()


class TransformersSampler:
    def __init__(self, plan: Plan, world: World, folder: Path) -> None:
        self.world = world
        self.needs: Extent = "modules" if plan.merge_lora else "adapter"
        self.base_needs: Extent | None = "modules" if plan.quantizes_base else None
        self._base = TransformersModel(folder, getattr(torch, plan.dtype), plan.settings.model.trust_remote_code)
        self.model = self._base.module
        self.decoder = Decoder(self.model, load_tokenizer(plan.settings.model))
        self.engines, self.version = 1, ""
        self._waiting: SimpleQueue[list[Waiting]] = SimpleQueue()
        self._thread = ThreadPoolExecutor(1)

    def load_base(self, projections: Sequence[Projection], weights: Iterable[Part]) -> None:
        self._base.load_weights(projections, self._received(weights))
        self.base_needs = None

    def sync(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        self.model.to(self.world.device)
        if self.needs == "adapter":
            self._base.attach(spec, self._received(weights))
        else:
            self._base.load_weights([site.projection for site in spec.sites.values()], self._received(weights))
        self.version = version

    def submit(self, engine: int, requests: Sequence[Request]) -> list[Future[list[Completion]]]:
        waiting: list[Waiting] = [(request, Future()) for request in requests]
        self._waiting.put(waiting)
        self._thread.submit(self._sample_waiting)
        return [future for _, future in waiting]

    def sleep(self) -> None:
        self._base.detach()
        self.model.to("cpu")

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _received(self, weights: Iterable[Part]) -> Part:
        return (item for bucket in broadcast_buckets(self.world, weights) for item in bucket.tensors().items())

    def _sample_waiting(self) -> None:
        """The requests that arrived while the last batch ran make up the next."""
        waiting: list[Waiting] = []
        with suppress(Empty):
            while True:
                waiting += self._waiting.get(timeout=LINGER_S if waiting else 0)
        size = max(SEQUENCES_AT_ONCE // max((request.count for request, _ in waiting), default=1), 1)
        try:
            if self.world.device.type == "cuda":
                torch.cuda.set_device(self.world.device)  # each thread has its own
            for some in batched(waiting, size):
                groups = self.decoder.decode([request for request, _ in some], self.version)
                for (_, future), group in zip(some, groups, strict=True):
                    future.set_result(group)
        except Exception as error:
            for future in (future for _, future in waiting if not future.done()):
                future.set_exception(error)
