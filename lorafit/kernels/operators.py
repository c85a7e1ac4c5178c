"""Functions that the compiler calls as they are, since it cannot trace them or would do them worse."""

from collections.abc import Callable
from typing import Any

import torch


def operator(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function `torch.ops.lorafit.<name>`. It must change no input, and return none of them.

    `torch.library.custom_op` checks that on each call, which cost a small model a fifth of its step on torch 2.11.
    """

    def define(body: Callable[..., Any]) -> Any:
        torch.library.define(f"lorafit::{name}", torch.library.infer_schema(body, mutates_args=()))
        torch.library.impl(f"lorafit::{name}", "default", body)
        return getattr(torch.ops.lorafit, name).default

    return define
