"""YAML as people mean it: `1e-4` is a number, `010` is ten, a date is text, and a key is given once."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lorafit.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 10_000  # this limit and the next count what aliases expand to
MAX_CHARACTERS = 4_000_000

TAG = "tag:yaml.org,2002:"
INT = re.compile(r"[-+]?[0-9][0-9_]{0,99}$")
FLOAT = re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$")
PASTED = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "it has no-break spaces, as text from a web page does: type plain ones",
    "```": "remove the ``` lines",
}
KEPT_RESOLVERS = {TAG + name for name in ("bool", "null", "merge")}
PLAIN_TAGS = {TAG + name for name in ("bool", "null", "merge", "str", "int", "float", "seq", "map")}


class RecipeLoader(yaml.SafeLoader):
    """It checks the limits while it reads, so that nothing large is ever built."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in KEPT_RESOLVERS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self.depth = 0
        self.values = 0
        self.characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self.depth += 1
        self._count(mark, self.depth)
        node = super().compose_node(parent, index)
        if is_alias and node is not None and node.end_mark is None:
            raise yaml.MarkedYAMLError(problem="an alias cannot stand inside its own anchor", problem_mark=mark)
        if is_alias:
            self._count_alias(node, mark, self.depth + 1)
        elif node is not None and node.tag not in PLAIN_TAGS:
            raise yaml.MarkedYAMLError(problem=f"the tag {node.tag} is not supported", problem_mark=mark)
        elif isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
        elif isinstance(node, yaml.ScalarNode):
            self._count_text(node, mark)
        self.depth -= 1
        return node

    def _count(self, mark: Any, depth: int) -> None:
        self.values += 1
        if depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} levels deep", problem_mark=mark)
        if self.values > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"more than {MAX_VALUES:,} values, counting aliases", problem_mark=mark)

    def _count_text(self, node: yaml.ScalarNode, mark: Any) -> None:
        self.characters += len(node.value)
        if self.characters > MAX_CHARACTERS:
            problem = f"more than {MAX_CHARACTERS:,} characters, counting aliases"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)

    def _count_alias(self, node: Any, mark: Any, depth: int) -> None:
        """What an alias stands for is copied later, so it counts again."""
        if isinstance(node, yaml.ScalarNode):
            self._count_text(node, mark)
            return
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            self._count_text(key, mark)
        for child in node.value if isinstance(node, yaml.SequenceNode) else [value for _, value in node.value]:
            self._count(mark, depth)
            self._count_alias(child, mark, depth + 1)


class RecipeDumper(yaml.SafeDumper):
    """It quotes any text that either our loader or another program's would read as a number."""


for dialect in (RecipeLoader, RecipeDumper):
    dialect.add_implicit_resolver(TAG + "int", INT, list("-+0123456789"))
    dialect.add_implicit_resolver(TAG + "float", FLOAT, list("-+.0123456789"))
RecipeLoader.add_constructor(TAG + "int", lambda _, node: int(node.value.replace("_", "")))


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be a plain word", problem_mark=key.start_mark)
        if key.value in lines:
            problem = f"{key.value} is already set on line {lines[key.value]}; keep one"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        lines[key.value] = key.start_mark.line + 1


def parse_yaml(text: str | bytes, source: str) -> Any:
    """`source` is what a message calls the text. Bytes may be UTF-8, or UTF-16 with a BOM."""
    try:
        return yaml.load(text, RecipeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        content = (error.problem_mark and error.problem_mark.buffer) or ""
        hint = "".join(f"; {advice}" for sign, advice in PASTED.items() if sign in content)
        raise InputError(f"{source}{line}: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{source}: {error.reason} at position {error.position}; save it as UTF-8 text") from None
    except (ValueError, KeyError) as error:  # a value that is not what its explicit tag says
        raise InputError(f"{source}: a value does not fit its tag: {error}") from None


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a recipe may be at most {MAX_BYTES >> 20} MiB; is this the data file?")
    return parse_yaml(content, str(path))


def dotted_items(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The leaves of a tree that stands at `key`, each under its full dotted key."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from dotted_items(f"{key}.{name}".lstrip("."), item)
    else:
        yield key, value


def nested(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the tree that these dotted keys spell."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def dump_yaml(tree: Any) -> str:
    return yaml.dump(tree, Dumper=RecipeDumper, sort_keys=False, allow_unicode=True)
