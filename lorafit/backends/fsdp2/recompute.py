"""The recipe's recompute keys, on transformers' layers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorafit.backends.activations import HostOffload
from lorafit.config.engine import RecomputeConfig


class Recompute:
    """The checkpoints are not re-entrant, so adapters get their gradient whether or not the input needs one."""

    def __init__(self, layers: list[nn.Module], settings: RecomputeConfig, device: torch.device) -> None:
        self.offload = HostOffload(device) if settings.offload else None
        self._entering: int | None = None
        chosen = []
        if settings.granularity == "full":
            chosen = layers[: settings.num_layers] if settings.method == "block" else layers
        elif settings.granularity == "selective":
            chosen = list({part for layer in layers for part, name in parts(layer) if name in (settings.modules or ())})
        for module in chosen:
            module.forward = self._recomputed(module.forward)

    def forward_context(self) -> AbstractContextManager[None]:
        if self.offload is None:
            return nullcontext()
        return self.offload.offload_saved(lambda saved: saved.data_ptr() == self._entering)

    def _recomputed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            hidden: Tensor = args[0] if args else kwargs["hidden_states"]
            self._entering = hidden.data_ptr()
            try:
                return checkpoint(forward, *args, use_reentrant=False, **kwargs)
            finally:
                self._entering = None

        return run


def parts(layer: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield a layer's parts under Megatron's names. If transformers has no module as small, its parent serves."""
    for child in layer.children():
        kind = type(child).__name__
        if hasattr(child, "experts"):
            yield child, "moe"
            yield child.get_submodule("experts"), "moe_act"
            shared = (part for name, part in child.named_children() if name in ("shared_expert", "shared_experts"))
            yield from ((part, "shared_experts") for part in shared)
        elif kind.endswith("Experts"):  # Gemma 4's lie in the layer itself
            yield from ((child, name) for name in ("moe", "moe_act"))
        elif kind.endswith(("Attention", "GatedDeltaNet")):
            yield child, "core_attn"
        elif kind.endswith("Norm"):
            yield child, "layernorm"
        elif kind.endswith("MLP"):
            yield child, "mlp"
