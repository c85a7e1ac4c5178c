"""A recipe in the making, which remembers where each value came from."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class PartialRecipe:
    values: dict[str, Any] = field(default_factory=dict)  # by our keys
    origins: dict[str, list[str]] = field(default_factory=dict)  # their keys; none for one of their defaults
    left_out: dict[str, str] = field(default_factory=dict)  # their keys, and why
    notes: list[str] = field(default_factory=list)

    def stated(self, key: str) -> bool:
        return key in self.origins

    def take(self, key: str, default: Any = None) -> Any:
        return self.values.pop(key, default)

    def number(self, key: str) -> Any:
        """A positive number. The other tools write -1, 0 or null for a setting that is off."""
        value = self.take(key)
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | float)):
            self.drop(key, "it is not a number")
            return None
        return value if value and value > 0 else None

    def put(self, key: str, value: Any) -> None:
        if value is not None:
            self.values[key] = value

    def drop(self, key: str, reason: str) -> None:
        """Also every key under this one, or that only serves to work it out."""
        for name in [*self.values, *self.origins]:
            if name == key or name.startswith((f"{key}.", f"{key}:")):
                self.values.pop(name, None)
                self.left_out |= dict.fromkeys(self.origins.pop(name, []), reason)


def nested(values: dict[str, Any]) -> dict[str, Any]:
    """The tree that these dotted keys spell."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree
