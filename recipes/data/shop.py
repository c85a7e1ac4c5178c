"""The tool of the recipe grpo-tools. No model can know its answers."""

import zlib


def stock(item: str) -> int:
    """How many of an item the shop has.

    Args:
        item: The item, in the plural.
    """
    return 100 + zlib.crc32(item.lower().encode()) % 900
