"""The built-in rewards. Each is 1 or 0, and raises UnusableReference if the row gives it nothing to compare with.

`starts_in_reasoning` says that the prompt opened the reasoning: a completion that never closes it has no answer.
`truncated` says that the completion was cut off: only an answer that it had marked and finished counts.
"""

import json
import re
from contextlib import suppress
from decimal import Decimal
from math import isclose
from typing import Any

from lorafit.rl.answers import (
    after_hashes,
    after_reasoning,
    final_number,
    finished_answer,
    in_answer_tags,
    last_box,
    marked_number,
)

E_NOTATION = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)e[-+]?\d{1,3}", re.I)
# Math-Verify rounds to six decimals, which leaves a smaller number than this under four digits.
SMALL, SMALL_TOLERANCE = 1e-3, 5e-4


class UnusableReference(ValueError):
    """The row's reference cannot be used, so the completion is not to blame."""


def gsm8k(completion: str, answer: object, starts_in_reasoning: bool = False, truncated: bool = False) -> float:
    """Give 1 if the final numbers are equal."""
    expected = final_number(_reference(answer))
    if expected is None:
        raise UnusableReference(f"its answer is not one number: {str(answer)[-80:]!r}")
    text = after_reasoning(completion, starts_in_reasoning)
    return float(final_number(finished_answer(text) if truncated else text) == expected)


def math(completion: str, answer: object, starts_in_reasoning: bool = False, truncated: bool = False) -> float:
    """Give 1 if the final expressions are mathematically equal."""
    from math_verify import parse, verify

    reference = _in_digits(_reference(answer).rpartition("####")[2].strip())
    is_marked = re.search(r"(?<!\\)\$|\\boxed|\\[\[(]", reference)
    expected = parse(reference if is_marked else rf"\boxed{{{reference}}}")
    if not reference or not expected:
        raise UnusableReference(f"its answer has no expression: {reference[:80]!r}")
    text = after_reasoning(completion, starts_in_reasoning)
    if truncated:
        text = finished_answer(text)
    box = last_box(text)
    if box is None and (line := after_hashes(text)):  # Math-Verify does not know this mark.
        number = None if "%" in line else marked_number(line)
        box = line.replace("$", "") if number is None else str(number)
        text = rf"\boxed{{{box}}}"
    elif box is None and (tagged := in_answer_tags(text)) is not None:  # Nor does it know this one.
        has_words = re.search(r"(?<![\\a-z])[a-z]{2,}|\$|\\[\[(]", tagged, re.I)
        text, box = (tagged, None) if has_words else (rf"\boxed{{{tagged.strip()}}}", tagged.strip())
    if box and E_NOTATION.fullmatch(box):
        text = rf"\boxed{{{_in_digits(box)}}}"
    # Left to itself, it turns to other numbers in the text if it cannot read the box.
    found = parse(text, extraction_mode="first_match" if box else "any_match")
    return float(box != "" and verify(expected, found) and not _differ_though_small(expected[0], found[0]))


def exact_match(completion: str, answer: object, starts_in_reasoning: bool = False, truncated: bool = False) -> float:
    """Give 1 if the texts are equal, apart from white space at the ends and any reasoning that comes first."""
    reference, text = _reference(answer).strip(), after_reasoning(completion, starts_in_reasoning).strip()
    return float(not truncated and (text == reference or _spells(text, answer)))


def regex(completion: str, pattern: str) -> float:
    """Give 1 if the pattern is found anywhere, even in the reasoning. `.` also matches a line break."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except (re.error, TypeError) as error:
        raise UnusableReference(f"its pattern is not a regular expression: {error}") from None
    return float(compiled.search(completion) is not None)


def _reference(answer: object) -> str:
    if answer is None or answer != answer:
        raise UnusableReference("it has no answer")
    return after_reasoning(str(answer))


def _in_digits(text: str) -> str:
    """Python writes 0.00001 as 1e-05, which Math-Verify reads as Euler's number less 5."""
    return format(Decimal(text), "f") if E_NOTATION.fullmatch(text) else text


def _differ_though_small(expected: Any, found: Any) -> bool:
    with suppress(TypeError, ValueError, OverflowError):  # One of them is not a real number.
        return 0 < abs(float(expected)) < SMALL and not isclose(float(expected), float(found), rel_tol=SMALL_TOLERANCE)
    return False


def _spells(text: str, answer: object) -> bool:
    """Whether the text is this value in JSON. The data's own spelling of 1.50, `true` or a list is lost on reading."""
    if isinstance(answer, bool | float | list | dict):
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            return value == answer and isinstance(value, bool) == isinstance(answer, bool)
    return False
