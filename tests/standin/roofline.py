"""A model of an H200's time for a step's launches. The floor is the base's products and attention."""

from collections import Counter

FLOPS, BYTES, LAUNCH = 790e12, 4.3e12, 1.5e-6  # a second, a second, and seconds
ATTENTION = 1.02e-3 / (32 * 128 * 4096**2)  # cuDNN's seconds forward and backward, by query width and tokens squared
ADAPTER_WIDTH = 192  # a product with a side this narrow is an adapter's
FLOOR = ("base products", "attention")
# Tokens/s of the floor on an H200, at one sequence of 4,096 tokens. Real products fall short of the peak rate.
MEASURED_FLOORS = {"Qwen3-8B": 18392, "Qwen3-0.6B": 127772}


def cost(launch):
    """Its kind and its seconds."""
    if launch.name.startswith("_") and "attention" in launch.name:
        share = 0.7 if "backward" in launch.name else 0.3
        if len(launch.shapes[0]) == 4:
            _, heads, tokens, size = launch.shapes[0]
            return "attention", share * ATTENTION * heads * size * tokens**2
        kind = "attention"  # packed sequences, whose lengths are on the device: only the bytes are known
    elif launch.flops:
        narrowest = min(size for shape in launch.shapes for size in shape[-2:])
        kind = "adapter products" if narrowest <= ADAPTER_WIDTH else "base products"
    else:
        kind = "compiled pointwise" if launch.name.startswith("triton_") else "other launches"
    return kind, max(launch.flops / FLOPS, launch.bytes / BYTES) + LAUNCH


def seconds_by_kind(outcome, layers):
    """Of the last step, for a model this deep."""
    seconds, more = Counter(), layers - outcome.case.layers
    for step, weight in ((outcome.steps[-1], 1 - more), (outcome.deeper, more)):
        for kind, time in map(cost, step.launches):
            seconds[kind] += weight * time
    return seconds


def share_of_floor(outcome, layers):
    seconds, case = seconds_by_kind(outcome, layers), outcome.case
    floor = sum(seconds[kind] for kind in FLOOR)
    above = seconds.total() - floor
    if case.model in MEASURED_FLOORS and case.batches[-1] == "4096":
        floor = 4096 / MEASURED_FLOORS[case.model]
    return floor / (floor + above)
