"""What libraries log that asks nothing of a lorafit user. Each message is named, so that any other still shows."""

import logging
import warnings

NOISE = {
    # This comes on import, about a fused CPU product. lorafit only quantises and dequantises.
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm_4bit_forward",
    # This comes on import where there is nvcc but no GPU. The plan says which device a run uses.
    "torch.utils.cpp_extension": "No CUDA runtime is found",
    # This comes for each of the delta net's operations, though on a CPU nothing else can run them.
    "transformers.integrations.hub_kernels": "is falling back to its reference PyTorch implementation",
    # This comes with any download of a public model. A limit that is reached has a message of its own.
    "huggingface_hub.utils._http": "You are sending unauthenticated requests",
}


def hide_library_noise() -> None:
    """Call this before the libraries are imported. It imports none of them."""
    for name in NOISE:
        logging.getLogger(name).addFilter(_is_news)
    # Megatron and transformers import fla-core, which on a CPU warns of kernels that we do not use there.
    warnings.filterwarnings("ignore", "Triton is not supported on current platform", module="fla")


def _is_news(record: logging.LogRecord) -> bool:
    return NOISE[record.name] not in record.getMessage()
