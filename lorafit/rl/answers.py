"""Finds a completion's answer, after any reasoning. A number is read whole: 1/2 is a half, never a 1 or a 2."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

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
