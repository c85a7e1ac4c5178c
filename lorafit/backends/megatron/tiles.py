"""Long sequences: whatever works token by token runs a tile of tokens at a time, and is run again for backward.

A layer is `project`, `across` and `finish`. Only `across`, which is attention or a delta net, sees all the tokens, and
it takes a group of heads at a time. So a layer holds its input, the queries, keys, values and attention's output, and
their gradients, but nothing of the MLP's width.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorafit.backends.lora import in_tile
from lorafit.backends.megatron.attention import AttentionBody, Mixer
from lorafit.backends.megatron.collectives import enter_tensor_region, leave_tensor_region
from lorafit.backends.megatron.config import BuildContext
from lorafit.backends.megatron.delta_net import GatedDeltaNet
from lorafit.backends.protocol import DevicePack
from lorafit.backends.sharding import length, share
from lorafit.kernels.compile import compiled
from lorafit.kernels.logprobs import TokenScores
from lorafit.plan.recompute import head_groups


class Tile(NamedTuple):
    """With sequence parallelism, each tensor rank holds a run of the residual stream, and gives a part to each tile."""

    own: slice  # of this rank's residual stream
    spans: list[slice]  # of this context rank's tokens: each tensor rank's `own`
    rows: Tensor  # the rows of all the spans


def cut_into_tiles(pack: DevicePack, build: BuildContext) -> list[Tile]:
    layout = build.plan.layout
    held, ranks = len(pack.tokens) // layout.token_multiple, layout.tensor if layout.sequence else 1
    rows = torch.arange(ranks * held, device=build.device).view(ranks, held)
    tiles = []
    for start, stop in pairwise(held * number // pack.tiles for number in range(pack.tiles + 1)):
        spans = [slice(rank * held + start, rank * held + stop) for rank in range(ranks)]
        tiles.append(Tile(slice(start, stop), spans, rows[:, start:stop].flatten().clone()))
    return tiles


@dataclass(frozen=True)
class TiledPack:
    """What each layer needs to know of a pack."""

    tiles: list[Tile]
    cos: Tensor
    sin: Tensor
    runs: Tensor
    add_gradients: Callable[[], None]  # called after each tile, so that the tiles' gradients are summed in fp32


def tiled_embedding(embedding: nn.Module, tokens: Tensor, tiles: Sequence[Tile]) -> Tensor:
    """A zero makes it require a gradient. Were it a leaf itself, autograd would keep it until backward has ended."""
    with torch.no_grad():
        hidden = torch.cat([embedding(tokens[None, tile.rows], None) for tile in tiles])
    return hidden + hidden.new_zeros((), requires_grad=True)


def tiled_scores(
    score: Callable[[Tensor, Tensor, Tensor], TokenScores],
    hidden: Tensor,
    pack: DevicePack,
    build: BuildContext,
    drops: bool,
) -> TokenScores:
    """Score this context rank's labels. `score` takes a tile's hidden states, predictors' rows and labels."""
    tiles, first = cut_into_tiles(pack, build), share(len(pack.tokens), build.groups.cp).start
    by_part: tuple[dict[int, Tensor], ...] = {}, {}, {}  # each of the scores, by the first token of each part of a tile
    for tile, stream in zip(tiles, hidden.split([length(tile.own) for tile in tiles]), strict=True):
        held = {part.start: pack.predicted_by(slice(first + part.start, first + part.stop)) for part in tile.spans}
        predictors = [pack.predictors[held[start]] - (first + start - n * len(stream)) for n, start in enumerate(held)]
        inputs = stream, torch.cat(predictors), torch.cat([pack.labels[labels] for labels in held.values()])
        if torch.is_grad_enabled():
            found = checkpoint(score, *inputs, use_reentrant=True, preserve_rng_state=drops)
        else:
            found = score(*inputs)
        sizes = [length(labels) for labels in held.values()]
        for parts, values in zip(by_part, found, strict=True):
            if values is not None:
                parts.update(zip(held, (values if parts is by_part[0] else values.detach()).split(sizes), strict=True))
    logprobs, *rest = ([parts[start] for start in sorted(parts)] for parts in by_part)
    return TokenScores(torch.cat(logprobs), *(torch.cat(parts) if parts else None for parts in rest))


class _ByHeads:
    """Tensors of [tokens, heads, size], each kept as one tensor for each group of heads, and read or written by tile.

    A group has some of the heads of each context rank, so that the ranks exchange them as they would all the heads.
    """

    def __init__(self, groups: int, context: int, tokens: int) -> None:
        self.groups: list[Sequence[Tensor]] = [() for _ in range(groups)]
        self._context, self._tokens = context if groups > 1 else 1, tokens

    def write(self, tile: Tile, tensors: Sequence[Tensor]) -> None:
        count = len(self.groups)
        if not self.groups[0]:
            shapes = [(self._tokens, x.shape[1] // count, x.shape[2]) for x in tensors]
            self.groups = [[x.new_empty(shape) for x, shape in zip(tensors, shapes, strict=True)] for _ in self.groups]
        for x, wholes in zip(tensors, zip(*self.groups, strict=True), strict=True):
            for whole, part in zip(wholes, x.unflatten(1, (self._context, count, -1)).unbind(2), strict=True):
                whole.view(self._tokens, *part.shape[1:]).index_copy_(0, tile.rows, part)

    def read(self, tile: Tile) -> list[Tensor]:
        def rows_of(wholes: Sequence[Tensor]) -> Tensor:
            pieces = [whole.index_select(0, tile.rows).unflatten(1, (self._context, -1)) for whole in wholes]
            return torch.cat(pieces, dim=2).flatten(1, 2).detach()

        return [rows_of(wholes) for wholes in zip(*self.groups, strict=True)]


class TiledLayer(nn.Module):
    """This replaces Megatron's two half layers and its recompute. Backward gets only the layer's input."""

    def __init__(self, build: BuildContext, layer: int, mixer: Mixer, feed_forward: nn.Module) -> None:
        super().__init__()
        self.build, self.mixer, self.feed_forward = build, mixer, feed_forward
        self.groups = head_groups(build.shape.specs[layer].mixer, build.plan.layout)
        assert isinstance(mixer.body, AttentionBody | GatedDeltaNet)
        self._body_project: Callable[..., Sequence[Tensor]] = compiled(mixer.body.project, build.plan.compile)
        self._body_across: Callable[..., Sequence[Tensor]] = mixer.body.across
        self._body_finish: Callable[..., Tensor] = compiled(mixer.body.finish, build.plan.compile)

    def forward(self, hidden: Tensor, pack: TiledPack) -> tuple[Tensor, None]:
        return _Recomputed.apply(hidden, self, pack), None

    def run(self, hidden: Tensor, pack: TiledPack) -> Tensor:
        mixed = self._projected(hidden, pack)
        for group in range(self.groups):
            mixed.groups[group] = self._across(mixed.groups[group], group, pack)
        output = torch.empty_like(hidden)
        for tile in self._each(pack.tiles):
            output[tile.own] = self._finish(_rows(hidden, tile), mixed.read(tile))
        return output

    def differentiate(self, hidden: Tensor, grad: Tensor, pack: TiledPack) -> None:
        """Turns `grad` from the output's gradient into the input's. The generator must be as it was for `run`."""
        start = _generator_state(hidden.device)
        projected, mixed, grads = self._projected(hidden, pack), self._by_heads(pack), self._by_heads(pack)
        with torch.enable_grad():
            for group in range(self.groups):
                mixed.groups[group] = self._across([x.requires_grad_() for x in projected.groups[group]], group, pack)

        for tile in self._each(pack.tiles):
            stream, *inputs = (x.requires_grad_() for x in (_rows(hidden, tile), *mixed.read(tile)))
            with torch.enable_grad():
                self._finish(stream, inputs).backward(grad[tile.own])
            grad[tile.own] = _gradient(stream)
            grads.write(tile, [_gradient(x) for x in inputs])
            pack.add_gradients()

        for group in range(self.groups):  # each frees its own tensors as it makes their gradients
            grads.groups[group] = torch.autograd.grad(mixed.groups[group], projected.groups[group], grads.groups[group])
            mixed.groups[group] = projected.groups[group] = ()

        _set_generator_state(start, hidden.device)
        for tile in self._each(pack.tiles):
            stream = _rows(hidden, tile).requires_grad_()
            with torch.enable_grad():
                outputs = self._project(stream, tile, pack)
            torch.autograd.backward(outputs, grads.read(tile))
            grad[tile.own] += _gradient(stream)
            pack.add_gradients()

    def _projected(self, hidden: Tensor, pack: TiledPack) -> _ByHeads:
        projected = self._by_heads(pack)
        for tile in self._each(pack.tiles):
            projected.write(tile, self._project(_rows(hidden, tile), tile, pack))
        return projected

    def _project(self, stream: Tensor, tile: Tile, pack: TiledPack) -> Sequence[Tensor]:
        x = enter_tensor_region(self.mixer.norm(stream), self.build).squeeze(1)
        return self._body_project(x, pack.cos.index_select(0, tile.rows), pack.sin.index_select(0, tile.rows))

    def _across(self, inputs: Sequence[Tensor], group: int, pack: TiledPack) -> Sequence[Tensor]:
        return self._body_across(*inputs, runs=pack.runs, group=group, groups=self.groups)

    def _finish(self, stream: Tensor, mixed: Sequence[Tensor]) -> Tensor:
        added = leave_tensor_region(self._body_finish(*mixed), self.build)
        return self.feed_forward(stream + added.unsqueeze(1))[0]

    def _by_heads(self, pack: TiledPack) -> _ByHeads:
        return _ByHeads(self.groups, self.build.plan.layout.context, len(pack.cos))

    def _each(self, tiles: Sequence[Tile]) -> Iterator[Tile]:
        """Every tile makes the draws that dropout would make for the whole pack."""
        state = _generator_state(self.build.device)
        for tile in tiles:
            _set_generator_state(state, self.build.device)
            with in_tile(tile.rows):
                yield tile


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, layer: TiledLayer, pack: TiledPack) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.layer, ctx.pack, ctx.state = layer, pack, _generator_state(hidden.device)
        return layer.run(hidden, pack)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """The layers form a chain, so nothing else reads `grad`, and it is overwritten to save a tensor of its size."""
        later = _generator_state(grad.device)
        _set_generator_state(ctx.state, grad.device)
        ctx.layer.differentiate(ctx.saved_tensors[0], grad, ctx.pack)
        _set_generator_state(later, grad.device)
        return grad, None, None


def _rows(hidden: Tensor, tile: Tile) -> Tensor:
    return hidden[tile.own].detach()


def _gradient(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad


def _generator_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _set_generator_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_rng_state(state, device)
    else:
        torch.set_rng_state(state)
