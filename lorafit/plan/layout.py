"""How the model and the batch are spread over ranks: which layouts a model can take, and the nearest that works."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from lorafit.config.engine import EngineSettings
from lorafit.models.families.spec import Attention, DeltaNet, Latent, ModelShape

AXES = ("tensor", "pipeline", "context", "expert")


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    sequence: bool = False

    @property
    def data(self) -> int:
        return self.ranks // (self.tensor * self.pipeline * self.context)

    @property
    def expert_tensor(self) -> int:
        """How many ranks split each expert: the tensor ranks that expert parallelism does not already use."""
        return self.tensor // math.gcd(self.tensor, self.expert)

    @property
    def token_multiple(self) -> int:
        """A pack is padded to a multiple of this, so that every rank gets an equal share of it."""
        return self.context * (self.tensor if self.sequence else 1)

    def stage_layers(self, layers: int) -> list[int]:
        """The layers of each pipeline stage. The last stage has the head, so the spare layers go to the first ones."""
        each, spare = divmod(layers, self.pipeline)
        return [each + (stage < spare) for stage in range(self.pipeline)]


def stated_layout(settings: EngineSettings, ranks: int) -> Layout:
    """The layout that the `parallel` section states. Ranks that it does not use are data-parallel."""
    tensor, pipeline, context, expert = map(settings.parallel.size, AXES)
    sequence = settings.backend == "megatron" and tensor > 1 and settings.parallel.sequence is not False
    return Layout(ranks, tensor, pipeline, context, expert, sequence)


def fewest_ranks(layout: Layout) -> int:
    """Attention and the experts each tile the ranks of a pipeline stage."""
    return layout.pipeline * math.lcm(layout.tensor * layout.context, layout.expert_tensor * layout.expert)


def layout_problems(settings: EngineSettings, layout: Layout, shape: ModelShape | None) -> list[str]:
    problems = []
    if settings.backend == "fsdp2":
        problems += beyond_fsdp2(settings)
        layout = Layout(layout.ranks, layout.tensor)
    if shape:
        problems += _size_problems(layout, shape, settings.backend)
    if layout.ranks % fewest_ranks(layout):
        problems.append(_ranks_problem(layout, shape, settings.backend))
    return problems


def workable_layouts(shape: ModelShape | None, ranks: int, backend: str) -> Iterator[Layout]:
    sizes = _divisors(ranks)
    others = sizes if backend == "megatron" else [1]
    for tensor, pipeline, context, expert in product(sizes, others, others, others):
        if ranks % (tensor * pipeline * context):
            continue
        layout = Layout(ranks, tensor, pipeline, context, expert, sequence=backend == "megatron" and tensor > 1)
        if ranks % fewest_ranks(layout) == 0 and not (shape and any(_size_problems(layout, shape, backend))):
            yield layout


def by_nearness(layouts: Iterable[Layout], wanted: Layout) -> list[Layout]:
    """Sort by distance from `wanted`. In a tie, the cheaper kinds of parallelism come first."""

    def distance(layout: Layout) -> float:
        return round(sum(abs(math.log2(getattr(layout, axis) / getattr(wanted, axis))) for axis in AXES), 6)

    return sorted(layouts, key=lambda layout: (distance(layout), -layout.expert, -layout.tensor, -layout.pipeline))


def layout_overrides(old: Layout, new: Layout) -> list[str]:
    """The words of a command line that turn one layout into the other."""
    words = [f"parallel.{axis}={getattr(new, axis)}" for axis in AXES if getattr(new, axis) != getattr(old, axis)]
    if new.sequence and old.tensor > 1 and not old.sequence:
        words.append("parallel.sequence=true")
    return words


def _size_problems(layout: Layout, shape: ModelShape, backend: str) -> Iterator[str]:
    yield from _tensor_problems(layout, shape, backend)
    if backend == "fsdp2":
        return
    if layout.pipeline > shape.layers:
        yield f"parallel.pipeline: {layout.pipeline} stages for {shape.layers} layers. Use at most {shape.layers}."
    heads, spare = divmod(_shared_heads(shape), layout.tensor)
    if not spare and heads % layout.context:
        yield (
            f"parallel.context: {layout.context} does not divide the {heads} attention heads of a tensor rank, which "
            f"it shares out. The nearest that does is {_nearest(layout.context, _divisors(heads))}."
        )
    if shape.experts is None:
        if layout.expert > 1:
            yield "parallel.expert: this model is dense, so there are no experts to share out. Set it to 1."
        return
    if shape.experts.count % layout.expert:
        yield (
            f"parallel.expert: {layout.expert} does not divide the {shape.experts.count} experts. "
            f"The nearest that does is {_nearest(layout.expert, _divisors(shape.experts.count))}."
        )
    if layout.tensor > 1 and not layout.sequence:
        yield "parallel.sequence: a mixture of experts needs it when parallel.tensor is above 1. Set it to true."


def _shared_heads(shape: ModelShape) -> int:
    """The most parts into which every mixer's heads go."""
    counts = [each.heads for each in shape.kinds if isinstance(each, Attention | Latent)]
    return math.gcd(*counts, *(each.key_heads for each in shape.kinds if isinstance(each, DeltaNet)))


def _tensor_problems(layout: Layout, shape: ModelShape, backend: str) -> Iterator[str]:
    def undivided(tensor: int) -> list[str]:
        sizes = _split_sizes(replace(layout, tensor=tensor), shape, backend)
        return list(dict.fromkeys(f"{size} {what}" for what, size, parts in sizes if size % parts))

    if wrong := undivided(layout.tensor):
        nearest = _nearest(layout.tensor, (size for size in _divisors(_shared_heads(shape)) if not undivided(size)))
        yield (
            f"parallel.tensor: {layout.tensor} does not divide the model's {' or its '.join(wrong)}. "
            f"The nearest that works is {nearest}."
        )


def _split_sizes(layout: Layout, shape: ModelShape, backend: str) -> Iterator[tuple[str, int, int]]:
    """What tensor parallelism splits, its size, and into how many parts."""
    for each in shape.kinds:
        yield from ((what, size, layout.tensor) for what, size in each.split_sizes().items())
        if isinstance(each, Attention) and each.kv_heads != each.heads:
            # On Megatron, several ranks may each make an equal part of one key head.
            sharing, spare = divmod(layout.tensor, each.kv_heads)
            if backend != "megatron" or spare or each.head_dim % sharing:
                yield "key/value heads", each.kv_heads, layout.tensor
    if shape.experts:
        yield "units in each expert", shape.experts.width, layout.expert_tensor


def beyond_fsdp2(settings: EngineSettings) -> list[str]:
    keys = [axis for axis in AXES if axis != "tensor" and settings.parallel.size(axis) > 1]
    if settings.parallel.sequence is True:
        keys.append("sequence")
    return [
        f"parallel.{key}: fsdp2 has only data and tensor parallelism. Remove it, or set backend=megatron."
        for key in keys
    ]


def _ranks_problem(layout: Layout, shape: ModelShape | None, backend: str) -> str:
    fewest = fewest_ranks(layout)
    stated = " with ".join(f"parallel.{axis}={getattr(layout, axis)}" for axis in AXES if getattr(layout, axis) > 1)
    nearest = by_nearness(workable_layouts(shape, layout.ranks, backend), layout)[0]
    return (
        f"{stated} needs a multiple of {fewest} ranks, and the job has {layout.ranks}. Run it on "
        f"{math.ceil(layout.ranks / fewest) * fewest} (--nproc times --nnodes), "
        f"or set {' '.join(layout_overrides(layout, nearest))}."
    )


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _nearest(wanted: int, sizes: Iterable[int]) -> int:
    return min(sizes, key=lambda size: abs(size - wanted))
