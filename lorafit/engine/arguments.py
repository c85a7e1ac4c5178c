"""Checks of a verb's arguments. They run in the caller's process: on the ranks, a wrong one would end the engine."""

import math
from numbers import Integral, Real
from typing import Any

from lorafit.errors import InputError


def check_number(name: str, value: Any, or_zero: bool = False) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf or not (value or or_zero):
        raise InputError(f"{name}: give a number {'from' if or_zero else 'above'} 0, not {value!r}")
    return float(value)


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise InputError(f"{name}: give a whole number from {least}, not {value!r}")
    return int(value)
