"""The built-in rewards. Each is 1 or 0, and raises if the row's reference is unusable.

`starts_in_reasoning` says that the prompt opened the reasoning: a completion that never closes it has no answer.
"""

import re

from lorafit.tasks.grpo.rewards.numbers import after_hashes, final_number, last_box, marked_number
from lorafit.tasks.grpo.rewards.reasoning import after_reasoning


def gsm8k(completion: str, answer: object, starts_in_reasoning: bool = False) -> float:
    """The final numbers are equal."""
    expected = final_number(after_reasoning(str(answer)))
    if expected is None:
        raise ValueError(f"the row's answer is not one number: {str(answer)[-80:]!r}")
    return float(final_number(after_reasoning(completion, starts_in_reasoning)) == expected)


def math(completion: str, answer: object, starts_in_reasoning: bool = False) -> float:
    """The final expressions are mathematically equal."""
    from math_verify import parse, verify

    reference = after_reasoning(str(answer)).rpartition("####")[2].strip()
    is_marked = re.search(r"(?<!\\)\$|\\boxed|\\[\[(]", reference)
    expected = parse(reference if is_marked else rf"\boxed{{{reference}}}")
    if not reference or not expected:
        raise ValueError(f"the row's answer has no expression: {reference[:80]!r}")
    text = after_reasoning(completion, starts_in_reasoning)
    box = last_box(text)
    if box is None and (line := after_hashes(text)):  # a mark that Math-Verify does not know
        number = None if "%" in line else marked_number(line)
        box = line.replace("$", "") if number is None else str(number)
        text = rf"\boxed{{{box}}}"
    # Left to itself, it turns to other numbers in the text if it cannot read the box.
    return float(box != "" and verify(expected, parse(text, extraction_mode="first_match" if box else "any_match")))


def exact_match(completion: str, answer: object, starts_in_reasoning: bool = False) -> float:
    """Equal but for white space at the ends, and for any reasoning that comes first."""
    return float(after_reasoning(completion, starts_in_reasoning).strip() == after_reasoning(str(answer)).strip())


def regex(completion: str, pattern: str) -> float:
    """The pattern is found somewhere, in the reasoning too; `.` also matches a line break."""
    return float(re.search(pattern, completion, re.DOTALL) is not None)
