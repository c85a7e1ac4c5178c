"""The Trainer on Megatron-Core."""

import warnings

with warnings.catch_warnings():
    # On import it warns, many times over, of the optional packages that we do without.
    warnings.simplefilter("ignore")
    import megatron.core.models.hybrid.hybrid_model  # noqa: F401

# Megatron imports fla-core as it builds any model, and on a CPU that warns of kernels which we do not use there.
warnings.filterwarnings("ignore", "Triton is not supported on current platform", module="fla")
