"""The transformers sampler. Each rank holds a copy of the model and samples its share of the prompts."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path
from queue import Empty, SimpleQueue

import torch

from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.models.tokenizer import load_tokenizer
from lorafit.plan.plan import Plan
from lorafit.sampling.buckets import Part, broadcast_buckets
from lorafit.sampling.decoding import Decoder
from lorafit.sampling.protocol import Completion, Request
from lorafit.sampling.transformers_model import TransformersModel
from lorafit.sampling.weights import Extent
from lorafit.world import World

type Waiting = tuple[Request, Future[list[Completion]]]

SEQUENCES_AT_ONCE = 64
LINGER_S = 0.03  # episodes that were sampled together ask again at about the same time


class TransformersSampler:
    def __init__(self, plan: Plan, world: World, folder: Path, stop_ids: list[int]) -> None:
        self.world = world
        self.needs: Extent = "modules" if plan.merge_lora else "adapter"
        self.base_needs: Extent | None = "modules" if plan.quantizes_base else None
        self._base = TransformersModel(folder, getattr(torch, plan.dtype), plan.settings.model.trust_remote_code)
        self.model = self._base.module
        self.decoder = Decoder(self.model, load_tokenizer(plan.settings.model), set(stop_ids))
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
