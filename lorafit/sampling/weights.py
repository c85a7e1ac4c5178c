"""The tensors that a sync sends: the adapter, or as much of the merged model as the sampler needs.

They are packed into flat buckets, so that a sync costs one message for each bucket and not for each tensor.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from lorafit.adapters.merge import merge_table, table_site
from lorafit.adapters.spec import Projection
from lorafit.backends.adapter import AdapterState
from lorafit.backends.trainer import Trainer
from lorafit.errors import RunError
from lorafit.models.files import model_folder
from lorafit.models.weights import STACKS, Sliceable, base_tensors, expert_view, in_buckets, stack_name, with_own_tables
from lorafit.plan.plan import Plan
from lorafit.world import World

type Part = Iterable[tuple[str, Tensor]]

BUCKET_BYTES = 2**29
ALIGNMENT = 16  # in bytes, as in vLLM's packed transfers, which read a bucket as it is

# A sync sends the adapter itself, or merged weights: those of the adapted modules, of their whole blocks, or all.
type Extent = Literal["adapter", "modules", "blocks", "model"]

BLOCK = re.compile(r".*?\.\d+\.[^.]+|.*(?=\.)|.*")  # model.layers.3.self_attn; outside the layers, the module


@dataclass(frozen=True)
class Slot:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int  # in bytes

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Bucket:
    slots: list[Slot]
    data: Tensor  # uint8

    @classmethod
    def empty(cls, slots: list[Slot], device: torch.device) -> "Bucket":
        return cls(slots, torch.empty(slots[-1].end, dtype=torch.uint8, device=device))

    @classmethod
    def pack(cls, tensors: Mapping[str, Tensor], device: torch.device) -> "Bucket":
        slots: list[Slot] = []
        for name, tensor in tensors.items():
            start = math.ceil(slots[-1].end / ALIGNMENT) * ALIGNMENT if slots else 0
            slots.append(Slot(name, tuple(tensor.shape), tensor.dtype, start))
        bucket = cls.empty(slots, device)
        for name, view in bucket.tensors().items():
            view.copy_(tensors[name])
        return bucket

    def tensors(self) -> dict[str, Tensor]:
        """Returns views of `data`."""
        return {slot.name: self.data[slot.start : slot.end].view(slot.dtype).view(slot.shape) for slot in self.slots}

    def cpu(self) -> "Bucket":
        return replace(self, data=self.data.cpu())


def broadcast_buckets(world: World, parts: Iterable[Part]) -> Iterator[Bucket]:
    """Yields rank 0's tensors on every rank's device.

    Every rank must have as many `parts`, since producing the next may be a collective. Only rank 0's hold tensors.
    """
    for part in parts:
        packed = (Bucket.pack(tensors, world.device) for tensors in in_buckets(part, BUCKET_BYTES))
        while bucket := _broadcast(world, next(packed, None)):
            yield bucket


def _broadcast(world: World, bucket: Bucket | None) -> Bucket | None:
    slots = world.on_leader(lambda: bucket.slots if bucket else None)
    if slots and world.size > 1:
        bucket = bucket or Bucket.empty(slots, world.device)
        dist.broadcast(bucket.data, src=0)
    return bucket


class WeightSource:
    """Feeds one sampler. It remembers what it last merged, so that the next adapter may have other targets."""

    def __init__(self, plan: Plan, world: World) -> None:
        self.plan, self.world = plan, world
        self._last_merged: set[str] = set()
        self._kept: dict[str, Tensor] = {}
        # Whether the sampler has a tied model's head apart.
        self._is_untied = plan.unties and plan.sampler == "vllm" and plan.merge_lora

    def parts(self, trainer: Trainer, adapter: AdapterState, extent: Extent) -> Iterator[Part]:
        """Yields a sync's tensors. All ranks must exhaust it together. Only rank 0's parts hold tensors."""
        if extent == "adapter":
            yield list(adapter.tensors())
            return
        self._is_untied |= adapter.spec.unties
        self._open_checkpoint(trainer)
        adapted = {self._holder(site.projection) for site in adapter.spec.sites.values()}
        if any(site.is_changed for site in adapter.spec.tables):
            adapted |= {name for name in self._checkpoint if table_site(adapter.spec, name)}
        yield from self._merged(trainer, adapter, extent, adapted | self._last_merged)
        self._last_merged = adapted

    def base_parts(self, trainer: Trainer, zero: AdapterState, extent: Extent) -> Iterator[Part]:
        """Yields every projection of a quantised base. `zero` is an adapter that changes nothing."""
        self._open_checkpoint(trainer)
        return self._merged(trainer, zero, extent, set(map(self._holder, trainer.projections)))

    def _merged(self, trainer: Trainer, adapter: AdapterState, extent: Extent, changed: set[str]) -> Iterator[Part]:
        # A quantised base is not the checkpoint's, so even its projections with no adapter come from the ranks.
        everything = extent == "model" or self.plan.quantizes_base
        given = [each for each in trainer.projections if everything or each.module in adapter.spec.sites]
        projections = {f"{each.module}.weight": each for each in given}
        wanted = self._wanted(extent, changed) if self.world.is_leader else []
        table_tensors = adapter.table_tensors()

        def read(name: str) -> Tensor:
            """Rank 0 has the embedding and the head whole, so it merges them itself."""
            if (site := table_site(adapter.spec, name)) is None or not site.is_changed:
                return self._unadapted(name)
            return merge_table(site, self._unadapted(name).to(self.world.device, trainer.dtype), table_tensors)

        unsent = _Unsent(wanted, set(map(self._holder, given)), read)
        for layer in trainer.merged_tensors(adapter, everything):
            yield unsent.whole_blocks(self._as_stored([(projections[name], weight) for name, weight in layer.items()]))
        yield unsent.remainder()

    def _holder(self, projection: Projection) -> str:
        """Names the checkpoint's tensor that holds the projection's weight."""
        name = f"{projection.module}.weight"
        return stack_name(projection.module) if projection.stacked and name not in self._checkpoint else name

    def _as_stored(self, layer: list[tuple[Projection, Tensor]]) -> Part:
        """Stacks the experts again, if the checkpoint stacks them."""
        held = defaultdict(list)
        for projection, weight in layer:
            held[self._holder(projection)].append((projection, weight))
        for name, weights in held.items():
            whole = weights[0][1]
            if leaves := STACKS.get(name.rpartition(".")[2]):
                whole = whole.new_empty(self._checkpoint[name].shape)
                if len(weights) < len(leaves) * len(whole):  # gate or up has no adapter
                    whole.copy_(self._unadapted(name))
                for projection, weight in weights:
                    expert_view(whole, projection.module, projection.interleaved).copy_(weight)
            yield name, whole

    def _wanted(self, extent: Extent, changed: set[str]) -> Iterable[str]:
        if extent == "modules":
            return changed
        blocks = set(map(_block, changed))
        return [name for name in self._checkpoint if extent == "model" or _block(name) in blocks]

    def _unadapted(self, name: str) -> Tensor:
        """Reads the tensor from the checkpoint once, and keeps it on the host."""
        if name not in self._kept:
            self._kept[name] = self._checkpoint[name][:].clone()  # a slice only maps the file
        return self._kept[name]

    def _open_checkpoint(self, trainer: Trainer) -> None:
        """Give the checkpoint the embedding and the head that the sampler has."""
        self._checkpoint = dict(with_own_tables(self._stored.items(), trainer.tables, self._is_untied))

    @cached_property
    def _stored(self) -> dict[str, Sliceable]:
        model = self.plan.settings.model
        stored = dict(base_tensors(model_folder(model.path, model.revision)))
        is_headless = any(name.startswith("layers.") for name in stored)  # saved from the model inside the LM
        return {f"model.{name}": tensor for name, tensor in stored.items()} if is_headless else stored


class _Unsent:
    """Adds the unadapted tensors to a stream of merged ones, each beside the others of its block.

    vLLM holds the pieces of a fused layer (q, k, v and their biases; the experts) on its GPU until it has them all.
    """

    def __init__(self, wanted: Iterable[str], adapted: set[str], read: Callable[[str], Tensor]) -> None:
        self._adapted, self._read, self._current = adapted, read, ""
        self._names: defaultdict[str, set[str]] = defaultdict(set)  # by block
        for name in wanted:
            self._names[_block(name)].add(name)

    def whole_blocks(self, part: Part) -> Part:
        for name, tensor in part:
            if (block := _block(name)) != self._current:
                yield from self._rest_of(self._current)
                self._current = block
            if name in self._names[block]:
                self._names[block].remove(name)
                yield name, tensor

    def remainder(self) -> Part:
        for block in (self._current, *self._names):
            yield from self._rest_of(block)
        if missing := set().union(*self._names.values()):
            raise RunError(f"The trainer gave no merged {min(missing)}, so the sampler would serve another policy.")

    def _rest_of(self, block: str) -> Part:
        rest = self._names[block] - self._adapted
        self._names[block] -= rest
        return ((name, self._read(name)) for name in sorted(rest))


def _block(name: str) -> str:
    return BLOCK.findall(name)[0]
