"""The tools of the recipe grpo-tools. No model can know their answers."""

import zlib


def price(item: int) -> int:
    """What an item costs.

    Args:
        item: The item's number.
    """
    return 10 + zlib.crc32(f"price of {item}".encode()) % 90


def stock(item: int) -> int:
    """How many of an item are in stock.

    Args:
        item: The item's number.
    """
    return 100 + zlib.crc32(f"stock of {item}".encode()) % 900
