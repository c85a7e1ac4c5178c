"""The Trainer on Megatron-Core. Importing this imports Megatron, without what would only slow a rank's start."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch

from lorafit.noise import hide_library_noise


@contextmanager
def _as_if_absent(*packages: str) -> Iterator[None]:
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # importing a None raises ImportError
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


hide_library_noise()
with (
    warnings.catch_warnings(action="ignore"),  # it warns of every optional package that is missing
    _as_if_absent("wandb", "torch.utils.tensorboard", "fla"),  # only its timers and its delta net use these
    # Megatron marks small functions for compiling as it is imported. On a CPU that costs more than it gains.
    patch.dict(os.environ, {} if torch.cuda.is_available() else {"TORCHDYNAMO_DISABLE": "1"}),
):
    import megatron.core.models.gpt.experimental_attention_variant_module_specs  # or its config would, with fla
    import megatron.core.models.hybrid.hybrid_model  # noqa: F401
