"""The caller's side of the ranks, which an Engine and its handles share."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from lorafit.data.chat.renderer import Renderer
from lorafit.data.datum import Datum, Floats
from lorafit.engine.arguments import Batch, check_images
from lorafit.engine.dispatch import Block, Dispatcher
from lorafit.engine.launch.launcher import Cluster, Launcher
from lorafit.engine.sampler import Sampler
from lorafit.errors import InputError, RunError
from lorafit.models.families import read_vision
from lorafit.models.families.vision import Vision
from lorafit.models.files import model_folder, read_config
from lorafit.models.vocabulary import needed_rows
from lorafit.plan.plan import Plan

MOST_BLOCKS = 64  # Each open `serving()` block keeps a copy of its adapter.


class LossResult:
    """What `forward_backward` computed. Reading it waits for the device."""

    def __init__(self, session: "Session", call: int, done: Future[Floats | None], target_counts: list[int]) -> None:
        self._session, self.call, self._done, self._target_counts = session, call, done, target_counts
        self._answer: Future[dict[int, dict[str, float]]] | None = None

    @property
    def loss(self) -> float:
        return self._figures()["loss"]

    @property
    def metrics(self) -> dict[str, float]:
        return {name: value for name, value in self._figures().items() if name != "loss"}

    @property
    def logprobs(self) -> list[torch.Tensor]:
        """A tensor for each Datum, with the log-probs that the loss was computed from."""
        if (values := self._done.result()) is None:
            raise InputError("logprobs: call forward_backward with keep_logprobs=True to have them")
        return list(torch.from_numpy(values).split(self._target_counts))

    def wait(self) -> None:
        """Return once the device has done the work."""
        self._figures()

    def _figures(self) -> dict[str, float]:
        if self._answer is None:
            self._session.ask_for_losses()
        assert self._answer is not None
        return self._answer.result()[self.call]


class Session:
    """Sends an Engine's commands to its ranks. The base loads at the first command, or at `load`."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.has_set_renderer = False
        self.numbers = itertools.count()  # each handle and each call gets the next number
        self.samplings = itertools.count()  # counts the calls of `sample` that had no seed
        self._is_loaded = self._is_closed = False
        self._unread: WeakValueDictionary[int, LossResult] = WeakValueDictionary()
        self._dispatcher: Dispatcher | None = None
        self._renderer: Renderer | None = None

    @property
    def plan(self) -> Plan:
        return self._launcher.plan

    @property
    def ranks(self) -> Cluster:
        return self._launcher.ranks

    @property
    def is_open(self) -> bool:
        return not (self._is_closed or self.ranks.ended.done())

    @cached_property
    def model_folder(self) -> Path:
        return model_folder(self.plan.settings.model.path, self.plan.settings.model.revision)

    @property
    def renderer(self) -> Renderer:
        self._renderer = self._renderer or Renderer.new(self.plan.settings)
        return self._renderer

    @renderer.setter
    def renderer(self, renderer: Renderer) -> None:
        self._renderer, self.has_set_renderer = renderer, True

    @cached_property
    def vocabulary(self) -> int:
        if self.plan.shape:
            return self.plan.shape.vocab
        from transformers import AutoConfig  # a config.json may leave the size to its class's default

        trusted = self.plan.settings.model.trust_remote_code
        config = AutoConfig.from_pretrained(self.model_folder, trust_remote_code=trusted)
        return max(config.get_text_config(decoder=True).vocab_size, needed_rows(self.plan.settings.model))

    @cached_property
    def vision(self) -> Vision | None:
        return read_vision(read_config(self.plan.settings.model.path, self.plan.settings.model.revision))

    @cached_property
    def packing(self) -> bool:
        return self.call("packing")

    def batch(self, data: Sequence[Datum]) -> Batch:
        self.require_base()
        batch = Batch.of(data, self.plan.settings.data.max_length, self.vocabulary, self.plan.nodes)
        check_images(data, self.vision)
        groups = [group for group in batch.groups if group is not None]
        if len(set(groups)) < len(groups) and not self.packing:
            raise InputError("group: needs data.packing, and a model that can run on packs; see engine.packing")
        return batch

    @property
    def has_base(self) -> bool:
        """False while the base is on the host."""
        return not (self._dispatcher and self._dispatcher.is_awake and self.plan.offload_base)

    def require_base(self) -> None:
        if not self.has_base:
            raise InputError("rollout.offload_base: the base is on the host while sampling; leave `serving()` first")

    def load(self) -> None:
        if not self._is_loaded:
            self._launcher.load(self._load_base)
            self._is_loaded = True

    def _require_loaded(self) -> None:
        if self._is_closed:
            raise InputError("The engine is closed.")
        self.load()

    def _load_base(self) -> None:
        if self._dispatcher:  # it belongs to ranks that ran out of memory
            self._dispatcher.close()
        self.ranks.submit("prepare", self.plan)
        if self.plan.settings.samples:  # the sampler starts first, as vLLM sizes its cache by the memory that is free
            self._dispatcher = Dispatcher(self.ranks, self.numbers)
        self.ranks.submit("load_base")
        self.ranks.submit("probe_memory").result()

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Call this method of every `Rank`."""
        self._require_loaded()
        return self.ranks.submit(method, *arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return self.submit(method, *arguments).result()

    def forward_backward(self, handle: int, target_counts: list[int], *arguments: Any) -> LossResult:
        call = next(self.numbers)
        done = self.submit("forward_backward", handle, call, *arguments)
        result = self._unread[call] = LossResult(self, call, done, target_counts)
        return result

    def ask_for_losses(self) -> None:
        """Fetch the results that the caller still holds. Those that it has dropped cost no wait for the device."""
        if results := dict(self._unread):
            answer = self.submit("losses", list(results))
            self._unread.clear()
            for result in results.values():
                result._answer = answer

    @contextmanager
    def serving(self, handle: int | None, renderer: Renderer) -> Iterator[Sampler]:
        self._require_loaded()
        # The plan may have had no sampler, though one is asked for.
        dispatcher = self._dispatcher = self._dispatcher or Dispatcher(self.ranks, self.numbers)
        if len(dispatcher.blocks) >= MOST_BLOCKS:
            raise InputError(f"serving: at most {MOST_BLOCKS} blocks can be open at once; leave one first.")
        dispatcher.blocks.add(block := Block(handle, renderer.tokenizer))
        try:
            dispatcher.update(block)
            yield Sampler(dispatcher, block, self.plan, self.vocabulary, renderer)
            while block.unanswered and not block.is_paused:
                wait(block.unanswered.copy())
        finally:
            removed = dispatcher.remove(block)
        removed.result()

    def close(self) -> None:
        with suppress(InputError, RunError):  # ranks that have failed say so when a result is read
            self.ask_for_losses()
        self._is_closed = True
        if self._dispatcher:
            self._dispatcher.close()
