"""Telling a completion's reasoning from its answer, by the tags that models put around it."""

import re

NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
OPENING = re.compile(
    rf"<{NAME}>|\[THINK\]|◁think▷|<\|(?:start_thinking|begin_of_thought)\|>|<\|channel>|<\|channel\|>analysis", re.I
)
CLOSING = re.compile(
    rf"</{NAME}>|\[/THINK\]|◁/think▷|<\|(?:end_thinking|end_of_thought)\|>|<channel\|>|<\|channel\|>final<\|message\|>",
    re.I,
)


def after_reasoning(completion: str, starts_inside: bool = False) -> str:
    """What follows the last reasoning. Reasoning that never ends gives no answer."""
    *reasoning, rest = CLOSING.split(completion)
    return "" if starts_inside and not reasoning else OPENING.split(rest)[0]


def opens_reasoning(prompt: str) -> bool:
    """Whether a rendered prompt, or its end, leaves the model inside its reasoning."""
    *before, rest = OPENING.split(prompt)
    return bool(before) and not rest.strip()
