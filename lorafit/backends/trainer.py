"""A frozen base on this rank, and any number of adapters that take turns on it.

Every rank makes the same calls with the same whole batch, and gets the same answers; the Trainer shares out the work.
This is the part that is the same on every backend: packing, switching adapters, and the guard.
"""

import math
import resource
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lorafit.adapters.spec import AdapterSpec, Projection
from lorafit.backends.adapter import AdapterState, merged_shards
from lorafit.backends.host_copy import Holders, HostCopy
from lorafit.backends.image_encoder import Features, ImageEncoder
from lorafit.backends.kernel_check import choose_kernels
from lorafit.backends.lora import DenseLoraLinear, LoraLinear
from lorafit.backends.protocol import DevicePack, LossFn, NamedTensors, StepResult, Targets
from lorafit.backends.sharding import gather_whole, layer_of
from lorafit.backends.tables import TablePlaces
from lorafit.config.engine import AdamSettings
from lorafit.data.datum import Datum
from lorafit.data.packing import Indices, computed_tokens, make_pack, plan_packs, target_offsets
from lorafit.errors import InputError, RunError
from lorafit.kernels import choice
from lorafit.kernels.compile import compiled, compiler_settings
from lorafit.kernels.logprobs import Scoring, TokenScores, softmax_parts
from lorafit.models.files import model_folder
from lorafit.models.storage import Table
from lorafit.plan.plan import Plan
from lorafit.world import World

# A Finish takes the scores of a pack's targets, and returns the loss to run backward from.
type Finish = Callable[[DevicePack, TokenScores], Tensor]


class RankInfo(NamedTuple):
    """This rank's place in the layout."""

    data_rank: int
    reports: bool  # of the ranks that compute the same log-probs, one reports them
    dropout_stream: int  # the same on tensor ranks, and different on all others
    tables: TablePlaces


class Trainer(ABC):
    """A backend supplies the model and this rank's LoraLinears in it, and runs packs through it."""

    def __init__(
        self,
        plan: Plan,
        world: World,
        model: nn.Module,
        linears: Sequence[LoraLinear],
        projections: Sequence[Projection],
        tables: Sequence[Table],
        rank: RankInfo,
    ) -> None:
        self.plan, self.world, self.model, self.linears, self.rank = plan, world, model, linears, rank
        self.projections, self.tables = projections, tables  # of the whole model: all that can take an adapter
        self.packing, self.dtype = plan.settings.data.packing, getattr(torch, plan.dtype)
        self.kernels: dict[str, str] = {}  # what the check before step 1 chose
        fuses = plan.compile and "compiled" in choice.usable("logprobs", world.device, self.dtype)
        self.softmax = compiled(softmax_parts, fuses)
        self._active: Callable[[], AdapterState | None] = lambda: None
        self._host_copy: HostCopy | None = None
        self._spare_copies: list[Callable[[], object]] = []

    @cached_property
    def images(self) -> ImageEncoder:
        model = self.plan.settings.model
        return ImageEncoder.shared(model_folder(model.path, model.revision), self.dtype, self.world.device)

    def image_features(self, pack: DevicePack, own: slice | None = None) -> Features | None:
        """Fetch the features of the pack's images, or of its rows `own`. Only packs under way hold theirs."""
        if not pack.host.images:
            return None
        return self.images.features(pack.host.tokens, pack.host.images, own, self.world.rank)

    @abstractmethod
    def run_packs(self, packs: list[DevicePack], finish: Finish, scoring: Scoring) -> None:
        """Run each pack forward, call `finish` where log-probs come out and, if gradients are on, run backward."""

    @abstractmethod
    def layers(self) -> dict[str, nn.Module]:
        """This rank's layers in order, under names that a user knows."""

    def frozen_tensors(self) -> dict[Holders, list[Tensor]]:
        """Group this rank's tensors of the base by the ranks that hold the same."""
        return {(self.world.rank,): tensors_of([self.model])}

    def readable(self, linears: Sequence[LoraLinear]) -> AbstractContextManager[None]:
        """Within this context, the frozen weights of these parts of one layer can be read on the device."""
        return self._resident(linears)

    def padded_size(self, tokens: int) -> int:
        multiple = self.plan.layout.token_multiple
        return math.ceil(tokens / multiple) * multiple

    @property
    def active(self) -> AdapterState | None:
        """The adapter that the model runs with. The Trainer does not keep it alive."""
        return self._active()

    def add_adapter(self, spec: AdapterSpec, optimizer: AdamSettings | None, seed: int = 0) -> AdapterState:
        """Add an adapter of zeros for `load_adapter` to fill. With no `optimizer` it is frozen. `seed` is dropout's."""
        known = set(self.projections)
        if spec.tables and (rows := spec.tables[0].table.rows) > self.tables[0].rows:
            raise InputError(f"model.vocab_size: the adapter has {rows} tokens, and the model fewer. Set it to {rows}.")
        foreign = [module for module, site in spec.sites.items() if site.projection not in known]
        if foreign := foreign + [table.module for table in spec.table_shapes if table not in self.tables]:
            raise InputError(f"The adapter does not fit this model, at {describe(foreign)}.")
        if optimizer and self.kernels:  # Triton compiles other binaries for another LoRA rank
            self.kernels |= choose_kernels(self.plan, self.world, spec)
        return AdapterState(spec, optimizer, seed, self.linears, self.rank.tables, self.dtype, self.world)

    def load_adapter(self, adapter: AdapterState, tensors: NamedTensors) -> None:
        """Load whole tensors, which every rank supplies. They may be safetensors slices."""
        missing = adapter.fill(tensors, moments=False)
        if adapter.spec.dora and missing == {site.magnitude_name for site in adapter.spec.sites.values()}:
            self._reset_magnitudes(adapter)  # a fresh adapter takes them from the base
        elif missing:
            raise InputError(f"The adapter being loaded lacks {describe(sorted(missing))}.")

    def load_state(self, adapter: AdapterState, tensors: NamedTensors, steps: int) -> None:
        """Continue from `adapter.state()` after `steps` optimizer steps."""
        if missing := adapter.fill(tensors, moments=True):
            raise InputError(f"The checkpoint lacks {describe(sorted(missing))}.")
        adapter.steps = steps
        adapter.discard_gradient()

    def forward_backward(
        self,
        adapter: AdapterState,
        batch: Sequence[Datum],
        loss_fn: LossFn,
        *,
        temperature: float = 1.0,
        entropy: bool = False,
    ) -> dict[str, Tensor]:
        """Add this batch's gradient to the step's, and return this rank's share of its loss and metrics.

        On a GPU it returns before the work is done.
        """
        offsets = target_offsets(batch)
        sums: dict[str, Tensor] = {}

        def finish(pack: DevicePack, scores: TokenScores) -> Tensor:
            targets = Targets(
                scores.logprobs, scores.entropies, pack.sequence, pack.index, int(offsets[-1]), len(batch)
            )
            loss, metrics = loss_fn(targets)
            if self.rank.reports:
                _add_up(sums, {name: value.detach().double() for name, value in {"loss": loss, **metrics}.items()})
            return loss

        adapter.batch, adapter.passes = batch, adapter.passes + 1
        if adapter.spec.dropout:  # the masks follow from the step's number, so a checkpoint needs no generator's state
            key = [adapter.seed, adapter.steps, adapter.passes, self.rank.dropout_stream]
            torch.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))
        packs, computed = self._packs(batch, offsets)
        adapter.computed_tokens += computed
        with self._running(adapter, training=True):
            self.run_packs(packs, finish, Scoring(temperature, entropy))
        adapter.flat.add_gradients()
        _add_up(adapter.sums, sums)
        return sums

    def step(self, adapter: AdapterState, lr: float, clip: float | None) -> StepResult:
        """Check the gradient, clip it and update the adapter. A failed check raises RunError and updates nothing."""
        try:
            result = self._checked_result(adapter)
            adapter.update(lr, clip / (result.grad_norm + 1e-6) if clip and result.grad_norm > clip else 1)
        finally:
            adapter.discard_gradient()
        return result

    def logprobs(self, adapter: AdapterState | None, batch: Sequence[Datum], *, temperature: float = 1.0) -> Tensor:
        """Return the log-probs of all the batch's targets, on the CPU. With no adapter, they are the base's."""
        return self.scores(adapter, batch, Scoring(temperature)).logprobs

    def scores(self, adapter: AdapterState | None, batch: Sequence[Datum], scoring: Scoring) -> TokenScores:
        """As `logprobs`, or with `scoring.top` the likeliest tokens at each target's position."""
        found = []

        def finish(pack: DevicePack, scores: TokenScores) -> Tensor:
            if self.rank.reports:
                found.append([part for part in (pack.index, *scores) if part is not None])
            return scores.logprobs.sum()

        with self._running(adapter, training=False):
            self.run_packs(self._packs(batch, target_offsets(batch))[0], finish, scoring)
        by_rank = self.world.share([[part.cpu().numpy() for part in pack] for pack in found])
        index, logprobs, *tokens = map(np.concatenate, zip(*chain.from_iterable(by_rank), strict=True))
        order = index.argsort()
        return TokenScores(torch.from_numpy(logprobs[order]), None, *(torch.from_numpy(each[order]) for each in tokens))

    def probe_memory(self, adapter: AdapterState | None, longest: int) -> None:
        """Run the largest micro-batches, so that a lack of memory shows at once. With no adapter, only forward."""
        plan, random = self.plan, np.random.default_rng(0)
        budget = max(plan.micro_batch_tokens, longest * plan.settings.usage.unit_examples)
        lengths = [longest] * (budget // longest) + [budget % longest] if self.packing else [longest]
        # The tokens vary, so that a router spreads them, and no two examples start alike.
        batch = [
            Datum(random.integers(97, size=length), np.ones(length, bool), group=pack)
            for pack in range(plan.layout.data * plan.layout.pipeline)
            for length in lengths
            if length > 1
        ]
        if adapter is None:
            self.logprobs(None, batch)
            return
        self.forward_backward(adapter, batch, lambda targets: (targets.logprobs.mean(), {}))
        adapter.discard_gradient()

    def merged_tensors(self, adapter: AdapterState, everything: bool = False) -> Iterator[dict[str, Tensor]]:
        """Yield the merged weights of the adapted projections, or of all, on rank 0's device, a layer at a time.

        Every rank must exhaust it, and gets as many items; off rank 0 they are empty.
        """
        mine = dict(_by_layer(self.linears))
        wanted = (each for each in self.projections if everything or each.module in adapter.spec.sites)
        for layer, projections in groupby(wanted, key=lambda projection: layer_of(projection.module)):
            shapes = {f"{each.module}.weight": (each.out_features, each.in_features) for each in projections}
            with self.readable(mine[layer]) if layer in mine else nullcontext():
                shards = list(merged_shards(mine.get(layer, ()), adapter, everything))
                whole = gather_whole(shards, shapes, self.world, self.world.device)
            del shards
            yield whole

    @contextmanager
    def base_offloaded(self) -> Iterator[None]:
        """Free the frozen base's memory within this context. The first call copies it to the host."""
        self._activate(None)
        self._host_copy = self._host_copy or HostCopy(self.frozen_tensors(), self.world)
        self._host_copy.release()
        torch.cuda.empty_cache()
        try:
            yield
        finally:
            self._host_copy.restore()

    def _resident(self, modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
        if self._host_copy is None or not self._host_copy.is_released:
            return nullcontext()
        return self._host_copy.resident(tensors_of(modules))

    @contextmanager
    def _running(self, adapter: AdapterState | None, training: bool) -> Iterator[None]:
        if self._host_copy and self._host_copy.is_released:
            raise RunError("The base is on the host while the sampler has the GPUs. Leave `serving()` first.")
        self._activate(adapter)
        for lora in filter(None, [*adapter.loras.values(), adapter.head]) if adapter and adapter.spec.dropout else ():
            lora.training = training
        with torch.set_grad_enabled(training), compiler_settings():
            yield

    def _activate(self, adapter: AdapterState | None) -> None:
        """The device waits for this, so the work of attaching is skipped if the adapter is already active."""
        is_switch = adapter is None or adapter is not self.active
        if is_switch:
            copies = [linear.attach(adapter.loras.get(linear) if adapter else None) for linear in self.linears]
            self._spare_copies = [copy for copy in copies if copy]
            self._active = weakref.ref(adapter) if adapter else lambda: None
        if adapter is not None and (is_switch or not adapter.is_laid_out):
            if not adapter.is_laid_out:
                adapter.flat.lay_out()
                adapter.is_laid_out = True
            for copy in self._spare_copies:
                copy()

    def _reset_magnitudes(self, adapter: AdapterState) -> None:
        """Set DoRA's magnitudes to the rows' norms, so that they change nothing."""
        flat = adapter.flat
        flat.lay_out()
        for _, linears in _by_layer(adapter.loras):
            with self.readable(linears):
                for linear in linears:
                    assert isinstance(linear, DenseLoraLinear)
                    lora = adapter.loras[linear]
                    norms = lora.row_norms(linear.base)
                    for place in lora.factors[-1].places:
                        flat.local(flat.values, place.name).copy_(norms[place.local_index])

    def _packs(self, batch: Sequence[Datum], offsets: Indices) -> tuple[list[DevicePack], int]:
        """Return this rank's packs, and the number of tokens that all the ranks compute."""
        plan, share_prefixes = self.plan, self.plan.settings.train.share_prefixes
        shares = plan_packs(batch, plan.micro_batch_tokens, plan.layout.data, self.packing, share_prefixes)
        packs = []
        for trees in zip(*shares, strict=True):
            tree = trees[self.rank.data_rank]
            # Expert ranks exchange tokens in each tile, so they cut their packs into as many as the largest needs.
            tiles = self._tile_count(max(each.size for each in trees) if plan.layout.expert > 1 else tree.size)
            fewest = 2 * tiles * plan.layout.token_multiple  # one token on a rank would be compiled apart
            size = self.padded_size(max(tree.size, fewest))
            packs.append(DevicePack.send(make_pack(batch, tree, offsets, size), self.world.device, tiles))
        return packs, computed_tokens(shares)

    def _tile_count(self, tokens: int) -> int:
        if not (most := self.plan.recompute.tile_tokens):
            return 1
        return max(math.ceil(tokens / self.plan.layout.context / most), 1)

    def _checked_result(self, adapter: AdapterState) -> StepResult:
        """Sum and check the gradient. This is the step's only wait for the device."""
        unreached, peak = adapter.flat.unreached(), self.peak_gib()  # while the device still works
        squares, *sums = torch.stack([adapter.flat.sum_gradients(), *adapter.sums.values()]).tolist()
        report = (squares, dict(zip(adapter.sums, sums, strict=True)), unreached, peak)
        all_squares, all_sums, all_unreached, peaks = zip(*self.world.share(report), strict=True)
        step = adapter.steps + 1
        if names := _in_model_order(adapter, all_unreached):
            raise RunError(f"Step {step}: backward did not reach {describe(names)}. Nothing was updated.")
        totals: dict[str, float] = defaultdict(float)
        for name, value in (item for sums in all_sums for item in sums.items()):
            totals[name] += value
        loss, norm = totals.pop("loss"), math.sqrt(sum(all_squares))
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise RunError(
                f"Step {step}: the loss is {loss:.4g} and the gradient norm {norm:.4g}. {self._diagnose(adapter)} "
                "Nothing was updated. Try a lower optimizer.lr, or model.dtype=float32."
            )
        return StepResult(loss, norm, dict(totals), max(peaks), adapter.computed_tokens)

    def _diagnose(self, adapter: AdapterState) -> str:
        with first_bad_output(self.layers()) as found:
            self.logprobs(adapter, adapter.batch)
        if layers := [name for names in self.world.share(found) for name in names]:
            return f"The first output that is not finite is that of {layers[0]}."
        if names := _in_model_order(adapter, self.world.share(adapter.flat.not_finite())):
            return f"The gradient is not finite in {describe(names[::-1])}."
        return "Every layer's output and gradient is finite, so the loss function overflowed."

    def peak_gib(self) -> float:
        if self.world.device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 2**30
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def describe(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more tensors, up to {names[-1]}"


@contextmanager
def first_bad_output(layers: dict[str, nn.Module]) -> Iterator[list[str]]:
    """Yields a list that will hold the first layer to give an output that is not finite, if one does."""
    found: list[str] = []

    def look(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if not found and not (output[0] if isinstance(output, tuple) else output).isfinite().all():
            found.append(name)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(look, name)))
        yield found


def tensors_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """List the modules' parameters and buffers. For a tensor that fsdp2 shards, this gives the local shard."""
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def _add_up(sums: dict[str, Tensor], more: dict[str, Tensor]) -> None:
    for name, value in more.items():
        sums[name] = sums[name] + value if name in sums else value


def _by_layer(linears: Iterable[LoraLinear]) -> Iterator[tuple[int, list[LoraLinear]]]:
    for layer, some in groupby(linears, key=lambda linear: layer_of(linear.stacks[0][0].module)):
        yield layer, list(some)


def _in_model_order(adapter: AdapterState, names_by_rank: Sequence[list[str]]) -> list[str]:
    names = {name for names in names_by_rank for name in names}
    return [name for name in adapter.flat.shapes if name in names] if names else []
