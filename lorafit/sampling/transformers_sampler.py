"""The transformers sampler: a copy of the model in the rank's own process, which decodes on a thread."""

import os
import threading
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.backends.image_encoder import ImageEncoder
from lorafit.errors import InputError
from lorafit.models.tokenizer import load_tokenizer
from lorafit.plan.plan import Plan
from lorafit.sampling.decoder import Decoder, Job
from lorafit.sampling.protocol import Answer, Request
from lorafit.sampling.transformers_model import LoadedAdapter, TransformersModel
from lorafit.sampling.weights import Extent, Part, broadcast_buckets
from lorafit.world import World

SEQUENCES_AT_ONCE = 64


class TransformersSampler:
    engines = 1

    def __init__(self, plan: Plan, world: World, folder: Path) -> None:
        self.world, self._colocate = world, plan.settings.rollout.colocate
        self.device = world.device if self._colocate else _own_device(world)
        self.needs: Extent = "modules" if plan.merge_lora else "adapter"
        self.base_needs: Extent | None = "modules" if plan.quantizes_base else None
        self._base = TransformersModel(folder, getattr(torch, plan.dtype), plan.settings.model)
        self.model = self._base.module
        images = ImageEncoder.shared(folder, getattr(torch, plan.dtype), self.device)
        self.decoder = Decoder(self.model, load_tokenizer(plan.settings.model), images, self._use)
        self._adapters: dict[str, LoadedAdapter] = {}  # by version; merged weights have an empty one
        self._waiting: deque[Job] = deque()
        self._answers: dict[Job, Answer] = {}  # of the jobs that wait or run
        self._lock, self._thread = threading.Lock(), ThreadPoolExecutor(1)

    def load_base(self, projections: Sequence[Projection], weights: Iterable[Part]) -> None:
        self._base.load_weights(projections, self._received(weights))
        self.base_needs = None

    def sync(self, spec: AdapterSpec, weights: Iterable[Part], version: str) -> None:
        if self.model.device != self.device:
            self.model.to(self.device)
        if self.needs == "adapter":
            self._adapters[version] = self._base.load_adapter(spec, self._received(weights))
        else:
            self._base.load_weights([site.projection for site in spec.sites.values()], self._received(weights))
            self._adapters = {version: LoadedAdapter()}

    def submit(self, engine: int, version: str, requests: Sequence[Request]) -> list[Answer]:
        answers: dict[Job, Answer] = {Job(request, version, self.device): Future() for request in requests}
        with self._lock:
            self._answers |= answers
            self._waiting += answers
        self._thread.submit(self._decode)
        return list(answers.values())

    def interrupt(self, answers: Collection[Answer]) -> None:
        with self._lock:
            for job, answer in self._answers.items():
                job.is_interrupted |= answer in answers

    def keep_only(self, versions: Collection[str]) -> None:
        self._adapters = {version: adapter for version, adapter in self._adapters.items() if version in versions}

    def sleep(self) -> None:
        if self._colocate:
            self._thread.submit(self._base.detach).result()  # after the decoding thread has let go of the model
            self.model.to("cpu")

    def close(self) -> None:
        self.interrupt({*self._answers.values()})
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _received(self, weights: Iterable[Part]) -> Part:
        return (item for bucket in broadcast_buckets(self.world, weights) for item in bucket.tensors().items())

    def _use(self, jobs: list[Job]) -> None:
        self._base.use([self._adapters[job.version] for job in jobs])

    def _decode(self) -> None:
        """Run until no request is left. A job is answered between two forward passes, so its version outlives them."""
        running: list[Job] = []
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # each thread has its own
            while running := running + (admitted := self._admissible(running)):
                self.decoder.admit([job for job in admitted if not job.is_interrupted])
                running = self._answer_ended(running)
                self.decoder.step()
                running = self._answer_ended(running)
        except Exception as error:
            with self._lock:
                failed, self._answers, self._waiting = self._answers, {}, deque()
            for answer in failed.values():
                answer.set_exception(error)
        self.decoder.clear()

    def _admissible(self, running: list[Job]) -> list[Job]:
        """Take the waiting jobs that fit, in the order of their arrival, and those that need no room any more."""
        room, jobs = SEQUENCES_AT_ONCE - self.decoder.running, list[Job]()
        with self._lock:
            while self._waiting and self.decoder.admits:
                job, first = self._waiting[0], next(iter(running + jobs), None)
                if first and (job.request.count > room or not self._share_batches(job, first)):
                    break
                jobs.append(self._waiting.popleft())
                room -= job.request.count
            if interrupted := dict.fromkeys(job for job in self._waiting if job.is_interrupted):
                self._waiting = deque(job for job in self._waiting if job not in interrupted)
        return [*jobs, *interrupted]

    def _share_batches(self, *jobs: Job) -> bool:
        adapters = {self._adapters[job.version] for job in jobs}
        return len(adapters) == 1 or not any(adapter.experts for adapter in adapters)

    def _answer_ended(self, jobs: list[Job]) -> list[Job]:
        """Return the others."""
        others = []
        for job in jobs:
            if job.has_ended:
                with self._lock:
                    answer = self._answers.pop(job)
                answer.set_result(job.completions())
                job.rows.clear()  # They refer to the job, and only the garbage collector would free such a cycle.
            else:
                others.append(job)
        return others


def _own_device(world: World) -> torch.device:
    """A sampler that is not colocated takes the GPU after the trainer's."""
    if world.device.type != "cuda":
        return world.device
    if (index := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) >= torch.cuda.device_count():
        raise InputError("rollout.colocate: the trainer leaves the sampler no GPU on node 0. Lower --nproc.")
    return torch.device("cuda", index)
