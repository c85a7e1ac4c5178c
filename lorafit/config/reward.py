"""One entry of `grpo.reward`."""

import difflib
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lorafit.config.paths import python_object
from lorafit.config.section import Section

BUILT_IN_REWARDS = ("gsm8k", "math", "exact_match", "regex")


class Reward(Section):
    name: str
    """A built-in reward (`gsm8k`, `math`, `exact_match`, `regex`) or `file.py:function`."""
    weight: float = 1.0
    """Its factor in the sum."""
    args: dict[str, Any] = Field(default_factory=dict)
    """More keywords for every call, such as the `pattern` of `regex`."""
    style: Literal["trl", "verl"] | None = None
    """Call the function as that tool does. A verl function is also known by its parameter `solution_str`."""

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_REWARDS

    @model_validator(mode="after")
    def _styled(self) -> Self:
        if self.style and self.is_built_in:
            raise ValueError(f"{self.name} is built in, so it takes no style")
        return self

    @field_validator("name", mode="before")
    @classmethod
    def _known(cls, name: Any) -> Any:
        if not isinstance(name, str) or name in BUILT_IN_REWARDS:
            return name
        file, _, function = name.rpartition(":")
        if file.endswith(".py") and function.isidentifier():
            return python_object(name)
        nearest = difflib.get_close_matches(name.lower()[:100], BUILT_IN_REWARDS, n=1)
        advice = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(BUILT_IN_REWARDS)} or file.py:function"
        raise ValueError(f"{name} is not a reward; {advice}")
