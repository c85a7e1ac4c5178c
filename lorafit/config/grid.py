"""A sweep's grid: the keys that vary, their values, and a name for each combination."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import product
from typing import Any

from lorafit.config.explain import known_keys
from lorafit.config.load import SECTIONS
from lorafit.config.yaml_text import parse_yaml
from lorafit.errors import InputError

# An engine and its sampler are built from these sections and keys, so a sweep cannot vary them.
FIXED_SECTIONS = ("model", "parallel", "recompute", "megatron", "rollout", "distill")
FIXED_KEYS = (
    "backend", "data.packing", "train.micro_batch_tokens", "train.share_prefixes", "train.compile", "train.cuda_graphs",
)  # fmt: skip
# These go with each request to the sampler, so it can.
REQUEST_KEYS = ("rollout.temperature", "rollout.max_new_tokens", "rollout.stop", "rollout.overlap")
LIST_KEYS = (
    "lora.target_modules", "lora.exclude_modules", "lora.train_tokens",
    "optimizer.betas", "grpo.reward", "grpo.tools", "rollout.stop",
    "eval.reward", "data.train", "data.eval", "data.ignore_columns", "train.loggers",
)  # fmt: skip
PUNCTUATION = re.compile(r"""(?<![\w.])("(\\.|[^"\\])*"|'[^']*')|[][{},]""")  # quoted text is passed over
MAX_POINTS = 1000
LONGEST_LABEL = 40
LONGEST_NAME = 200


@dataclass(frozen=True)
class Axis:
    key: str
    values: list[Any]

    @classmethod
    def parse(cls, word: str) -> "Axis":
        """Read KEY=A,B,C, where each value is written as in a setting."""
        key, _, text = (part.strip() for part in word.partition("="))
        pieces = [piece.strip() for piece in _split(text)]
        if not all([*key.split("."), *pieces]):
            raise InputError(f"--sweep {word}: write KEY=A,B,C with no spaces, such as optimizer.lr=1e-4,3e-4")
        values = [parse_yaml(piece, key) for piece in pieces]
        if len(values) == 1 and isinstance(values[0], list):  # the user put brackets around them all
            if key in LIST_KEYS and not any(isinstance(value, list) for value in values[0]):
                raise InputError(
                    f"{key}: {text} could be one value or several. Leave out the brackets for a point with each, "
                    "or give several lists, as in [a,b],[c]."
                )
            values = values[0]
        return cls(key, values)


@dataclass(frozen=True)
class Point:
    name: str  # it names the folder, and the model in vLLM, which takes no `=` or `,`
    settings: dict[str, Any]

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={as_text(value)}" for key, value in self.settings.items()]


def make_grid(axes: Sequence[Axis], overrides: Sequence[str], flags: Mapping[str, Any]) -> list[Point]:
    """List every combination, the last axis fastest. `overrides` and `flags` are the command's other settings."""
    if problems := list(_problems(axes, overrides, flags)):
        raise InputError(*dict.fromkeys(problems))
    keys, order = [axis.key for axis in axes], {key: place for place, key in enumerate(known_keys())}
    short = Counter(key.rpartition(".")[2] for key in keys)
    points = []
    for choice in product(*(zip(axis.values, _labels(axis.values), strict=True) for axis in axes)):
        values, labels = (dict(zip(keys, part, strict=True)) for part in zip(*choice, strict=True))
        parts = []
        for key in sorted(keys, key=lambda key: (order.get(key, len(order)), key)):  # the typed order must not matter
            last = key.rpartition(".")[2]
            parts.append(f"{_label(last if short[last] == 1 else key)}-{labels[key]}")
        name = "_".join(parts)
        points.append(Point(name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}-{_digest(name)}", values))
    return points


def as_text(value: Any) -> str:
    """Write a value so that YAML reads it back."""
    return _number(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def _split(text: str) -> Iterator[str]:
    """Split at the commas outside brackets and quotes."""
    depth = start = 0
    for match in PUNCTUATION.finditer(text):
        depth += (match[0] in ("[", "{")) - (match[0] in ("]", "}"))
        if match[0] == "," and depth == 0:
            yield text[start : match.start()]
            start = match.end()
    yield text[start:]


def _problems(axes: Sequence[Axis], overrides: Sequence[str], flags: Mapping[str, Any]) -> Iterator[str]:
    settings = [(key, value) for key, value in flags.items() if value is not None]
    for key, _, text in (word.partition("=") for word in overrides):
        settings.append((key.strip(), parse_yaml(text, key) if key.strip() in SECTIONS else text))
    fixed = [leaf for key, value in settings for leaf in _leaves(key, [value])]
    swept: list[str] = []
    if not axes:
        yield "sweep: has no key; give one with its values, such as {'optimizer.lr': [1e-4, 3e-4]}"
    if math.prod(len(axis.values) for axis in axes) > MAX_POINTS:
        yield f"sweep: the grid has more than {MAX_POINTS:,} points; give fewer values, or run it in parts"
    for axis in axes:
        if not axis.values:
            yield f"{axis.key}: the sweep gives it no values"
        for key in (leaves := _leaves(axis.key, axis.values)):
            if key in ("task", "output_dir"):
                yield f"{key}: cannot be swept; a sweep is one command, with a folder for each point under --output"
            elif key in FIXED_KEYS or (key.partition(".")[0] in FIXED_SECTIONS and key not in REQUEST_KEYS):
                yield f"{key}: cannot be swept, as it needs another engine and all points share one; run each by itself"
            elif any(_overlap(key, other) for other in swept):
                yield f"{key}: is swept twice; give all its values together"
            elif any(_overlap(key, other) for other in fixed):
                yield f"{key}: is both swept and set; remove one of them"
        swept += leaves


def _leaves(key: str, values: Iterable[Any]) -> list[str]:
    """The keys that are set: a section's value, as in `lora={rank: 8, alpha: 16}`, sets only those that it names."""
    names = [name for value in values if key in SECTIONS and isinstance(value, Mapping) for name in value]
    return [f"{key}.{name}" for name in dict.fromkeys(names)] or [key]


def _overlap(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _labels(values: Sequence[Any]) -> list[str]:
    """A label that is long, empty or like another ends in a digest of its value. Some file systems ignore case."""
    labels = [_label(value) for value in values]
    counts = Counter(label.lower() for label in labels)
    return [
        label
        if 0 < len(label) <= LONGEST_LABEL and counts[label.lower()] == 1
        else f"{label[:LONGEST_LABEL]}-{_digest(value)}".lstrip("-")
        for label, value in zip(labels, values, strict=True)
    ]


def _label(value: Any) -> str:
    if isinstance(value, dict):
        value = [part for item in value.items() if item[0] != "args" for part in item]  # `args` may hold a key
    if isinstance(value, list):
        return "-".join(map(_label, value)) or "none"
    if not isinstance(value, str):
        return as_text(value)
    name = re.split(r"/|\.py:", value.rstrip("/"))[-1]  # keep the file's name, or the function's
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")


def _number(value: float) -> str:
    """One spelling for each number: 1e-4 and 0.0001 name the same folder, as do 16 and 16.0."""
    number = Decimal(repr(value)).normalize()
    return format(number, "f" if -2 <= number.adjusted() < 6 else "e").replace("+", "")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:6]
