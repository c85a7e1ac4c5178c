"""The Trainer on Megatron-Core."""

import warnings

from lorafit.noise import hide_library_noise

hide_library_noise()
with warnings.catch_warnings():
    # On import it warns, many times over, of the optional packages that we do without.
    warnings.simplefilter("ignore")
    import megatron.core.models.hybrid.hybrid_model  # noqa: F401
