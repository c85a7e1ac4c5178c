"""The base of every part of the recipe."""

from collections.abc import Iterator
from typing import Any, Self, cast

from pydantic import BaseModel, ConfigDict, ValidatorFunctionWrapHandler, field_validator, model_validator


def _or_auto(schema: dict[str, Any]) -> None:
    number = {name: schema.pop(name) for name in ("type", "minimum", "exclusiveMinimum") if name in schema}
    schema |= {"anyOf": [number, {"const": "auto"}], "default": "auto"}


# This marks a key that is chosen from the rows unless it is stated. Until they are read, it has its field's default.
FOLLOWS_DATA = _or_auto


class Section(BaseModel):
    """Unknown keys fail, and a field's docstring is its entry in the config reference."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _keep_booleans_from_becoming_numbers(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        result = validate(value)
        if isinstance(value, bool) and not isinstance(result, bool):
            raise ValueError(f"should be a number, not {str(value).lower()}")
        return result

    @model_validator(mode="before")
    @classmethod
    def _auto_is_unstated(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        chosen = {name for name, field in cls.model_fields.items() if field.json_schema_extra is FOLLOWS_DATA}
        return {name: value for name, value in keys.items() if not (name in chosen and value == "auto")}

    def states(self, key: str) -> bool:
        """Whether the user gave this key."""
        return key in self.model_fields_set

    def assuming(self, **keys: Any) -> Self:
        """A copy with these values, which still count as unstated."""
        copy = self.model_copy(update=keys)
        copy.model_fields_set.intersection_update(self.model_fields_set)
        return copy

    def changed(self, **sections: dict[str, Any]) -> Self:
        """A copy in which these keys of these sections are replaced. The values are not checked."""
        update = {name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()}
        return self.model_copy(update=update)

    @classmethod
    def taken_from(cls, wider: "Section") -> Self:
        """This section's keys, copied from one that has more. Those that were unstated stay so."""
        stated = wider.model_fields_set & cls.model_fields.keys()
        return cast(Self, cls.model_construct(stated, **{key: getattr(wider, key) for key in cls.model_fields}))

    def changed_from_default(self, *keys: str) -> list[str]:
        """Those of these keys whose value is not the default. A stored run states every key, so `states` won't do."""
        fields = type(self).model_fields
        return [key for key in keys if getattr(self, key) != fields[key].get_default(call_default_factory=True)]

    def problems(self) -> Iterator[str]:
        """Find the settings of this section that do not go together. Each message starts with its full key."""
        yield from ()
