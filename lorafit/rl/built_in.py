"""The built-in rewards, and how they find a completion's answer. A number is read whole: 1/2 is never a 1 or a 2.

Each reward is from 0 to 1, and raises UnusableReference if the row gives it nothing to compare with.
`starts_in_reasoning` says that the prompt opened the reasoning: a completion that never closes it has no answer.
`truncated` says that the completion was cut off: only an answer that it had marked and finished counts.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from json import loads
from math import isclose
from string import punctuation
from typing import Any

E_NOTATION = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)e[-+]?\d{1,3}", re.I)
# Math-Verify rounds to six decimals, which leaves a smaller number than this under four digits.
SMALL, SMALL_TOLERANCE = 1e-3, 5e-4

# Models put these tags around their reasoning.
NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
OPENING = re.compile(
    rf"<{NAME}>|\[THINK\]|◁think▷|<\|(?:start_thinking|begin_of_thought)\|>|<\|channel>|<\|channel\|>analysis", re.I
)
CLOSING = re.compile(
    rf"</{NAME}>|\[/THINK\]|◁/think▷|<\|(?:end_thinking|end_of_thought)\|>|<channel\|>|<\|channel\|>final<\|message\|>",
    re.I,
)

BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
HASHES = re.compile(r"####+\s*(?P<line>.*)")
ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S | re.I)
# A line such as `#### 1. Add them up` is a Markdown heading, if more lines follow it.
HEADING = re.compile(r"\d{1,2}(?:\.\d+)*(?:[.):] +[^\W\d]|\s+[A-Z][a-z]+ +\w).*(?<![.!])")
STATES_VALUE = re.compile(
    r"(?:(?:the )?(?:final )?answer(?: is)? ?:? ?)?[*_(]?[-+]? ?(?:\.?\d|[\\√π]|\w ?[=^+*/])", re.I
)

# Each pair is a piece of typesetting and the plain text that it stands for.
PLAIN = [
    (r"\{,\}|,\\!", ","),
    (r"\\!|\\left|\\right|\\displaystyle|\\[()\[\]]|\\?[$€£¥₹]|\*\*|`", ""),
    (r"\\[,;: ]|\\q?quad|~|[^\S\n]", " "),
    (r"\^\s*\{?\\circ\}?", "°"),
    (r"\\%", "%"),
    (r"\\times|\\cdot|\N{MULTIPLICATION SIGN}|\N{MIDDLE DOT}", "*"),
    (r"\\div|÷|\N{FRACTION SLASH}", "/"),
    (r"\\approx|≈", "="),
    (r"\N{MINUS SIGN}|\N{EN DASH}", "-"),
    (r"\\(?:text\w*|math\w+|mbox|boldsymbol|bm|underline|boxed|fbox)(?![a-z])", ""),
    (r"(?<=\d) ?(?=\\[dtc]?frac)", " "),
    (r"\\[dtc]?frac *(?:\{+ *(-?[\d.,]+) *\}+|(\d)) *(?:\{+ *(-?[\d.,]+) *\}|(\d))", r"\1\2/\3\4"),
    (r"\\[dtc]?frac *\{[^{}]*\} *\{[^{}]*\}", "0/0"),  # A fraction of expressions gets no value.
    (r"[{}]", ""),
    (r"(?<![\\\w])([a-z]{2,}|m)\^[23]\b", r"\1"),  # square and cubic units
    (r" {2,}", " "),
]
DECIMAL = r"(?:\d{1,3}(?:(?:,\d\d){0,4}(?:,\d{3})+|(?: \d{3})+)(?![\d/])|\d++)(?:\.\d+)?|(?<![\w.])\.\d+"
SCALES = {"k": 10**3, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALE = rf"(?:k| ?(?:{'|'.join(list(SCALES)[1:])}))\b"
VALUE = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<whole>\d+) (?=\d+/))?(?P<number>{DECIMAL})"
    rf"(?: ?/ ?(?P<divisor>-?(?:{DECIMAL}))|\^(?P<power>-?\d{{1,3}})|(?:e| ?[*x] ?10\^)(?P<exponent>[-+]?\d{{1,3}}))?"
    rf"(?P<scale>{SCALE})?",
    re.I,
)
# This matches a number with all that binds to it, whether or not that makes a value.
EXPRESSION = re.compile(
    rf"(?:(?<![\w)])[-+])?(?:\\sqrt ?|√|[a-zπ)]\^-?)?(?:\d+ (?=\d+/))?(?:{DECIMAL})"
    rf"(?:(?: ?[+*/^x] ?-?|[:,.]|e[-+]?)(?:{DECIMAL}))*"
    rf"(?:{SCALE}| ?(?:\\pi|π|(?:\\sqrt|√) ?\d*)|\^\S+)?",
    re.I,
)
REMARK = "in|for|after|per|over|of|at|on|from|with|by|since|because|as"
# A marked number is not the whole answer if more of a formula follows (any letter but a unit's), or a range, a second
# guess, or minutes after hours.
CONTINUED = re.compile(
    r"[^\W\dcfghlmps]\b|\(| ?[+*^\\<>≤≥±]| ?/ ?[\d\\]"
    rf"|%? ?(?:(?!(?:{REMARK})\b)[a-z]+)? ?,? ?(?:and|or|to|-)? ?-?\d",
    re.I,
)
ENDED_VALUE = re.compile(r"\d(?:[.!] |[.,]? [^\W\d]{2,}[ .,!])")  # A word or a sentence follows the number.
WORDS = re.compile(r"(?:[^\W\d]|[ \n:,.'*_(])*")

FENCE = re.compile(r"```\w*[^\S\n]*\n(.*)```", re.S)
CALL_TAG = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.S)
MOST_FIELDS = 32
MISSING = object()
ARTICLES = {"a", "an", "the"}
F1_TOKEN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")  # CJK has no spaces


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


def json(
    completion: str,
    answer: object,
    tool_calls: object = None,
    calls: object = None,
    starts_in_reasoning: bool = False,
    truncated: bool = False,
) -> dict[str, float]:
    """Give 1 if both are equal as JSON, and the same for each field of the reference.

    Where the row's reply is `tool_calls`, they are compared with the completion's `calls`.
    """
    if isinstance(tool_calls, list) and tool_calls:
        expected, found = _one_or_all(tool_calls), _one_or_all(calls) if isinstance(calls, list) and calls else MISSING
    else:
        expected = parsed_json(_reference(answer)) if isinstance(answer, str) or answer is None else answer
        found = parsed_json(after_reasoning(completion, starts_in_reasoning))
    if expected is MISSING:
        raise UnusableReference(f"its answer is not JSON: {str(answer)[:80]!r}")
    found = MISSING if truncated else found
    fields = {name: float(_equal(wanted, got)) for name, wanted, got in islice(_fields(expected, found), MOST_FIELDS)}
    if "score" in fields:  # That key is the reward's own.
        fields[".score"] = fields["score"]
    return fields | {"score": float(_equal(expected, found))}


def f1(completion: str, answer: object, starts_in_reasoning: bool = False) -> float:
    """Give SQuAD's F1 of the words in common. If the answer is a list, any of its texts will do."""
    found, scores = _words(after_reasoning(completion, starts_in_reasoning)), []
    for each in answer if isinstance(answer, list) and answer else [answer]:
        expected = _words(_reference(each))
        total = expected.total() + found.total()
        scores.append(2 * (expected & found).total() / total if total else 1.0)
    return max(scores)


def parsed_json(text: str) -> Any:
    """Return the value that the whole text spells, perhaps in a code fence or as `<tool_call>`s, or else MISSING."""
    text = text.strip()
    text = fenced[1] if (fenced := FENCE.fullmatch(text)) else text
    pieces = CALL_TAG.findall(text) if text.startswith("<tool_call>") else []
    try:
        return _one_or_all(list(map(loads, pieces or [text])))
    except (ValueError, RecursionError):
        return MISSING


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _equal(one: Any, other: Any) -> bool:
    """Python takes `True` for 1, and JSON does not."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_equal(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_equal, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _fields(expected: Any, found: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield each field of an object by its dotted name, with both values."""
    for key, wanted in expected.items() if isinstance(expected, dict) else ():
        got = found.get(key, MISSING) if isinstance(found, dict) else MISSING
        if isinstance(wanted, dict) and wanted:
            yield from _fields(wanted, got, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", wanted, got


def _words(text: str) -> Counter[str]:
    kept = (each for each in text.lower() if each not in punctuation and unicodedata.category(each)[0] != "P")
    return Counter(word for word in F1_TOKEN.findall("".join(kept)) if word not in ARTICLES)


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
            value = loads(text)
            return value == answer and isinstance(value, bool) == isinstance(answer, bool)
    return False


def after_reasoning(completion: str, starts_inside: bool = False) -> str:
    """Return what follows the last reasoning. Reasoning that never ends gives no answer."""
    *reasoning, rest = CLOSING.split(completion)
    return "" if starts_inside and not reasoning else OPENING.split(rest)[0]


def opens_reasoning(prompt: str) -> bool:
    """Whether a rendered prompt, or its end, leaves the model inside its reasoning."""
    *before, rest = OPENING.split(prompt)
    return bool(before) and not rest.strip()


def final_number(text: str) -> Fraction | None:
    """Return the number after `####`, else in `\\boxed{}`, else in `<answer>` tags, else the text's last, or None."""
    for find in (after_hashes, last_box):
        if (marked := find(text)) is not None:
            return marked_number(marked)
    tagged = in_answer_tags(text)
    expressions = EXPRESSION.findall(_plain(text if tagged is None else tagged))
    return _value(expressions[-1]) if expressions else None


def finished_answer(text: str) -> str:
    """Return a text that was cut off only if it has a marked answer that the cut cannot have changed."""
    line = after_hashes(text)
    if line is not None and text.endswith(line):  # `#### 1` may have been going to be `#### 18`
        return text if ENDED_VALUE.search(_plain(line)) or last_box(line) else ""
    is_marked = any(find(text) is not None for find in (after_hashes, last_box, in_answer_tags))
    return text if is_marked else ""


def in_answer_tags(text: str) -> str | None:
    return next(reversed(ANSWER_TAG.findall(text)), None)


def after_hashes(text: str) -> str | None:
    """Return the rest of the last `####` line that gives a value."""
    for match in reversed(list(HASHES.finditer(text))):
        line = _plain(match["line"]).strip()
        is_heading = HEADING.fullmatch(line) and text[match.end() :].strip()
        if not is_heading and STATES_VALUE.match(line):
            return match["line"]
    return None


def last_box(text: str) -> str | None:
    """Return the content of the last box that has any. One that is cut off gives an empty text."""
    for box in reversed(list(BOX.finditer(text))):
        depth = 1
        for brace in re.compile(r"\\[{}]|[{}]").finditer(text, box.end()):
            if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
                break
        if depth:
            return ""
        if content := text[box.end() : brace.start()].strip():
            return content
    return None


def marked_number(text: str) -> Fraction | None:
    """Return the one number that a marked answer states. Working may come before it, and units or a remark after."""
    sentence = re.split(r"[.!;] |(?<=[^-+*/= ]) \((?![^()]*\) ?=)", _plain(text).strip())[0]
    result = re.sub(r"^- ", "-", sentence.rpartition("=")[2].strip())
    if not (first := EXPRESSION.search(result)):
        return None
    before, after = result[: first.start()], result[first.end() :]
    is_alone = WORDS.fullmatch(before) and not CONTINUED.match(after.rstrip("*_"))
    return _value(first[0]) if is_alone and not (len(before.split()) > 1 and EXPRESSION.search(after)) else None


def _plain(text: str) -> str:
    text = re.sub(r"⁻?[⁰¹²³⁴-⁹]+", r"^\g<0>", re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text))
    text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in PLAIN:
        text = re.sub(pattern, replacement, text)
    return text


def _value(expression: str) -> Fraction | None:
    if not (parts := VALUE.fullmatch(expression)):
        return None
    number, divisor, whole = (
        Fraction(Decimal(re.sub("[, ]", "", parts[name] or default)))
        for name, default in (("number", "0"), ("divisor", "1"), ("whole", "0"))
    )
    try:
        value = whole + number ** int(parts["power"] or 1) / divisor * Fraction(10) ** int(parts["exponent"] or 0)
    except ZeroDivisionError:
        return None
    return value * SCALES.get((parts["scale"] or "").strip().lower(), 1) * (-1 if parts["sign"] == "-" else 1)
