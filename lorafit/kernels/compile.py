"""Compiling a part of the model once for packs of any size, and the operators that the compiler calls as they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lorafit import __version__


@contextmanager
def compiler_settings() -> Iterator[None]:
    """Run compiled parts within this. Torch keeps its settings by thread, and recompute compiles during backward.

    So backward stays on this thread, where for a GPU it would have its own. With one device a rank, nothing is lost.
    """
    tag = f"lorafit-{__version__}"  # the cache's key omits our operators' code
    limit = 256  # past it torch runs eagerly, and layers and adapters vary in shape
    with (
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(recompile_limit=limit),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def compiled[**P, T](function: Callable[P, T], enabled: bool = True, tokens: int = 0) -> Callable[P, T]:
    """Compile `function`, with the dimension `tokens` of each tensor argument left dynamic."""
    if not enabled:
        return function
    # `fallback_random` uses torch's generator, so dropout draws the same mask when a layer is recomputed.
    inner = torch.compile(function, options={"fallback_random": True})

    def call(*args: Any, **kwargs: Any) -> T:
        for argument in args:
            if isinstance(argument, torch.Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, tokens)
        return inner(*args, **kwargs)

    return call


def operator(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a function `torch.ops.lorafit.<name>`, for code that the compiler cannot trace or would do worse.

    It must change no input, and return none of them. `torch.library.custom_op` checks that on each call, which cost a
    small model a fifth of its step on torch 2.11.
    """

    def define(body: Callable[..., Any]) -> Any:
        torch.library.define(f"lorafit::{name}", torch.library.infer_schema(body, mutates_args=()))
        torch.library.impl(f"lorafit::{name}", "default", body)
        return getattr(torch.ops.lorafit, name).default

    return define
