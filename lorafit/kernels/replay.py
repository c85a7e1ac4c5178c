"""A pass recorded as CUDA graphs, with the calls that depend on what a pack holds left out between them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor

type Outputs = tuple[Tensor, ...]


class Recording:
    """Within `with`, kernels are recorded and not run. Their memory comes from `pool`, which recordings may share."""

    current: ClassVar["Recording | None"] = None

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._steps: list[Callable[[Tensor], object]] = []

    def __enter__(self) -> "Recording":
        Recording.current = self
        self._begin_graph()
        return self

    def __exit__(self, *_: object) -> None:
        Recording.current = None
        self._end_graph()

    def replay(self, runs: Tensor) -> None:
        """`runs` describes the pack, as for `attention`."""
        for step in self._steps:
            step(runs)

    def leave_out(self, function: Callable[..., Outputs], args: tuple[Any, ...], outputs: Outputs) -> None:
        self._end_graph()
        at = next(n for n, argument in enumerate(args) if argument.dtype == torch.int64)  # `runs`
        before, after, targets = [unowned(x) for x in args[:at]], args[at + 1 :], [unowned(x) for x in outputs]

        def call(runs: Tensor) -> None:
            for target, value in zip(targets, function(*before, runs, *after), strict=True):
                target.copy_(value)

        self._steps.append(call)
        self._begin_graph()

    def _begin_graph(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end_graph(self) -> None:
        graph = self._graph
        graph.capture_end()
        self._steps.append(lambda _runs: graph.replay())


def between_graphs[F: Callable[..., Outputs]](allocate: Callable[..., Outputs]) -> Callable[[F], F]:
    """Keep a function out of the graphs. It takes floats, then `runs`, then settings; `allocate` makes its outputs."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def call(*args: Any) -> Outputs:
            if Recording.current is None:
                return function(*args)
            outputs = allocate(*args)
            Recording.current.leave_out(function, args, outputs)
            return outputs

        return call

    return decorate


def unowned(x: Tensor) -> Tensor:
    """Alias `x` without keeping the pool from reusing its memory later in the pass, or in another recording."""
    owner = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), x.device, owner.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
