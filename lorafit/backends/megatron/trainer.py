"""Packs through Megatron's model and pipeline schedule."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import batched
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.mappings import reduce_from_tensor_model_parallel_region
from torch import Tensor, nn

from lorafit.backends.activations import HostOffload
from lorafit.backends.graphs import GraphError, Graphs, Layers
from lorafit.backends.host_copy import Holders
from lorafit.backends.image_inputs import with_features
from lorafit.backends.lora import LoraLinear
from lorafit.backends.megatron.attention import PackParams, Rope
from lorafit.backends.megatron.collectives import enter_tensor_region
from lorafit.backends.megatron.config import BuildContext, process_groups
from lorafit.backends.megatron.cpu import without_cuda
from lorafit.backends.megatron.model import build_model, head_weight, load_base, vocabulary_rows, vocabulary_weights
from lorafit.backends.megatron.tiles import TiledLayer, TiledPack, cut_into_tiles, tiled_embedding, tiled_scores
from lorafit.backends.protocol import DevicePack
from lorafit.backends.sharding import layer_of, length, share
from lorafit.backends.tables import TablePlaces
from lorafit.backends.trainer import Finish, RankInfo, Trainer, tensors_of
from lorafit.kernels.logprobs import Head, Scoring, TokenScores
from lorafit.models.files import model_folder
from lorafit.models.weights import Weights, base_tensors
from lorafit.plan.plan import Plan
from lorafit.plan.search import GRAPH_MULTIPLE, plan_graphs
from lorafit.world import World

log = logging.getLogger(__name__)


class MegatronTrainer(Trainer):
    model: Any  # a HybridModel

    def __init__(self, plan: Plan, world: World, weights: Weights | None = None) -> None:
        assert plan.shape is not None and plan.spec is not None
        with without_cuda(world.device):
            groups = process_groups(plan.layout)
            self.build = BuildContext(plan, plan.shape, plan.spec, groups, world.device)
            self.rope = Rope.of(self.build)
            model = build_model(self.build, self.rope.softmax_scale)
        if weights is None:
            weights = base_tensors(model_folder(plan.settings.model.path, plan.settings.model.revision))
        load_base(model, self.build, weights)
        self.offload = HostOffload(world.device) if plan.recompute.offload else None
        self._tiled = self._tiled_layers(model) if plan.recompute.tile_tokens else []
        self.graph_plan = plan_graphs(plan)
        self._graphs: Graphs | None = None
        reports = model.post_process and groups.tp.rank() == groups.cp.rank() == 0
        ends = groups.embd if plan.layout.pipeline > 1 and (model.pre_process or model.post_process) else None
        places = TablePlaces(model.pre_process, model.post_process, (groups.tp, groups.dp_cp), ends)
        rank = RankInfo(groups.dp.rank(), reports, world.rank // plan.layout.tensor, places)
        linears = [module for module in model.modules() if isinstance(module, LoraLinear)]
        super().__init__(plan, world, model, linears, list(plan.shape.projections()), plan.shape.tables(), rank)

    def run_packs(self, packs: list[DevicePack], finish: Finish, scoring: Scoring) -> None:
        frozen = self._layers_below_adapter()

        def loss(pack: DevicePack, hidden: Tensor) -> tuple[Tensor, int, None]:
            return finish(pack, self._scores(pack, hidden, scoring)), 0, None

        def forward(remaining: Iterator[DevicePack], _model: nn.Module) -> tuple[Tensor, Any]:
            pack = next(remaining)
            layers = partial(self._hidden_in_tiles if self._tiled else self._hidden, frozen=frozen)
            return self._replayed(layers, pack), partial(loss, pack)

        if not packs:
            return
        with without_cuda(self.world.device), bypassed(frozen):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(packs),
                model=self.model,
                num_microbatches=len(packs),
                seq_length=self.plan.micro_batch_tokens,
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )

    def padded_size(self, tokens: int) -> int:
        is_replayed = self.graph_plan is not None and tokens <= self.graph_plan.tokens
        return super().padded_size(tokens + -tokens % GRAPH_MULTIPLE * is_replayed)

    def peak_gib(self) -> float:
        """Torch does not count the graphs' pool as allocated."""
        return super().peak_gib() + (self._graphs.pool_bytes / 2**30 if self._graphs else 0)

    @contextmanager
    def base_offloaded(self) -> Iterator[None]:
        self._graphs = None  # the weights will come back to other addresses
        with super().base_offloaded():
            yield

    def frozen_tensors(self) -> dict[Holders, list[Tensor]]:
        """Ranks share the linear layers and the vocabulary. The rest is small, and some differs by context rank."""
        by_group: dict[dist.ProcessGroup, list[Tensor]] = defaultdict(list)
        by_group[self.build.groups.dp_cp] += [weight for weight, _ in vocabulary_weights(self.model, self.build)]
        for linear in self.linears:
            by_group[linear.split.replicas[0]] += tensors_of([linear])
        shared = {id(tensor) for tensors in by_group.values() for tensor in tensors}
        found: dict[Holders, list[Tensor]] = defaultdict(list)
        found[(self.world.rank,)] += [tensor for tensor in tensors_of([self.model]) if id(tensor) not in shared]
        for group, tensors in by_group.items():
            found[tuple(dist.get_process_group_ranks(group))] += tensors
        return found

    def layers(self) -> dict[str, nn.Module]:
        shape = self.build.shape
        embedding = {f"{shape.prefix}.embed_tokens": self.model.embedding} if self.model.pre_process else {}
        if self._tiled:
            return embedding | dict(zip(map(shape.layer_name, self.build.layers), self._tiled, strict=True))
        halves = {layer: (shape.specs[layer].mixer.module, "mlp") for layer in self.build.layers}
        names = [f"{shape.layer_name(layer)}.{half}" for layer in halves for half in halves[layer]]
        return embedding | dict(zip(names, self.model.decoder.layers, strict=True))

    def _tiled_layers(self, model: Any) -> list[nn.Module]:
        halves = zip(self.build.layers, batched(model.decoder.layers, 2), strict=True)
        return [TiledLayer(self.build, layer, first.self_attention, second.mlp) for layer, (first, second) in halves]

    def _layers_below_adapter(self) -> list[nn.Module]:
        """List this stage's layers below the lowest adapted one. They keep nothing, and backward skips them."""
        if self.active is None or not torch.is_grad_enabled() or self.active.spec.trains_embedding:
            return []
        if (lowest := next(iter(self.active.spec.sites), None)) is None:
            return self._tiled or list(self.model.decoder.layers)
        mixer = self.build.shape.specs[layer_of(lowest)].mixer.module
        below = max(2 * (layer_of(lowest) - self.build.layers.start) + (f".{mixer}." not in lowest), 0)
        return self._tiled[: below // 2] if self._tiled else list(self.model.decoder.layers)[:below]

    def _replayed(self, layers: Layers, pack: DevicePack) -> Tensor:
        """Run the layers, from CUDA graphs if the pack is small enough to gain by them."""
        plan, adapter = self.graph_plan, self.active
        if not (plan and adapter and torch.is_grad_enabled()) or len(pack.tokens) > plan.tokens:
            return layers(pack)
        # A recording holds adapted layers on a frozen embedding, with no random numbers and no place for features.
        if adapter.spec.dropout or adapter.embedding or not adapter.loras or pack.host.images:
            return layers(pack)
        self._graphs = self._graphs or Graphs(plan.pool_bytes, self.world.device)
        try:
            return self._graphs.run(layers, pack, adapter)
        except GraphError as error:
            log.warning("CUDA graphs are off for the rest of this run, as %s. It goes on without them.", error)
        self.graph_plan = self._graphs = None
        torch.cuda.empty_cache()
        return layers(pack)

    def _hidden(self, pack: DevicePack, frozen: list[nn.Module]) -> Tensor:
        """Compute this stage's output for this rank's tokens, [tokens, 1, hidden]."""
        mine = share(len(pack.tokens), self.build.groups.cp)
        params = PackParams(qkv_format="thd", inputs=(*self.rope.tables(pack.positions[..., mine]), pack.runs))
        tokens, decoder = pack.tokens[None, mine], self.model.decoder
        hidden = (
            self._embedded(self.model.embedding(tokens, None), pack) if self.model.pre_process else decoder.input_tensor
        )
        if frozen:
            hidden = _Frozen.apply(hidden, frozen, {"packed_seq_params": params})
        decoder.set_input_tensor(hidden)  # where a later pipeline stage looks for its input
        with self._offload_saved():
            hidden = decoder(hidden, None, packed_seq_params=params)
        decoder.set_input_tensor(None)
        return hidden

    def _hidden_in_tiles(self, pack: DevicePack, frozen: list[nn.Module]) -> Tensor:
        """Compute what `_hidden` does, but without the last norm, which is tiled with the head."""
        mine, tiles = share(len(pack.tokens), self.build.groups.cp), cut_into_tiles(pack, self.build)
        add_gradients = self.active.flat.add_gradients if self.active else lambda: None
        tiled = TiledPack(tiles, *self.rope.tables(pack.positions[..., mine]), pack.runs, add_gradients)
        if self.model.pre_process:
            hidden = self._embedded(tiled_embedding(self.model.embedding, pack.tokens[mine], tiles), pack)
        else:
            hidden = self.model.decoder.input_tensor
            self.model.decoder.set_input_tensor(None)
        if frozen:
            hidden = _Frozen.apply(hidden, frozen, {"pack": tiled})
        with self._offload_saved():
            for layer in self._tiled:
                hidden, _ = layer(hidden, pack=tiled)
        return hidden

    def _embedded(self, frozen: Tensor, pack: DevicePack) -> Tensor:
        """Add the adapter's part to this rank's run of the base's embeddings, and put images' features in place."""
        groups, layout = self.build.groups, self.plan.layout
        first = share(len(pack.tokens), groups.cp).start + layout.sequence * groups.tp.rank() * len(frozen)
        own, embedded = slice(first, first + len(frozen)), frozen
        if lora := self.active and self.active.embedding:
            embedded = lora.embed(pack.tokens[own, None], frozen, repeats=1 if layout.sequence else layout.tensor)
        features = self.image_features(pack, own)
        return embedded if features is None else with_features(embedded, features)

    def _offload_saved(self) -> AbstractContextManager[None]:
        if self.offload is None:
            return nullcontext()
        # What a recomputed layer keeps is its input, in the residual stream's shape.
        return self.offload.offload_saved(lambda saved: saved.shape[1:] == (1, self.build.shape.hidden))

    def _scores(self, pack: DevicePack, hidden: Tensor, scoring: Scoring) -> TokenScores:
        """Score all the pack's targets, on every tensor and context rank."""
        groups, rows, lora = self.build.groups, vocabulary_rows(self.build), self.active and self.active.head
        mine = share(len(pack.tokens), groups.cp)
        held = pack.predicted_by(mine)
        weight = lora.saved[rows] if lora and lora.saved is not None else head_weight(self.model)[: length(rows)]
        head = Head(weight, rows.start, group=groups.tp, softmax=self.softmax)

        def score(hidden: Tensor, predictors: Tensor, labels: Tensor) -> TokenScores:
            normed = self.model.decoder.final_norm(hidden) if self._tiled else hidden
            chosen = enter_tensor_region(normed, self.build).squeeze(1).index_select(0, predictors)
            return head.score(chosen, labels, scoring, lora.head_update(chosen, rows) if lora else None)

        def spread(values: Tensor) -> Tensor:
            # Every rank then computes the same loss, and backward hands each the gradient of its own tokens.
            margins = (0, 0) * (values.dim() - 1) + (held.start, len(pack.labels) - held.stop)
            return reduce_from_tensor_model_parallel_region(nn.functional.pad(values, margins), groups.cp)

        if self._tiled:
            scores = tiled_scores(score, hidden, pack, self.build, drops=bool(lora and lora.dropout))
        else:
            predictors = pack.predictors[held]
            scores = score(hidden, predictors - mine.start if mine.start else predictors, pack.labels[held])
        return pack.for_each_target(scores if self.plan.layout.context == 1 else scores.each(spread))


@contextmanager
def bypassed(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Within this context, these layers pass their input through, for Megatron's stack and for its recompute."""
    for layer in layers:
        layer.forward = lambda hidden_states, **_: (hidden_states, None)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


class _Frozen(torch.autograd.Function):
    """Runs the `bypassed` layers forward only."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, layers: Sequence[nn.Module], inputs: dict[str, Any]) -> Tensor:
        hidden = hidden.detach()
        for layer in layers:
            hidden, _ = type(layer).forward(layer, hidden, **inputs)
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None  # nothing below is trained, but a pipeline's earlier stages expect a tensor
