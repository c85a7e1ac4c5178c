"""Reads another tool's config as dotted keys, from YAML files, launch scripts and KEY=VALUE words."""

import ast
import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import webencodings

from lorafit.config.yaml_text import MAX_BYTES, dotted_items, parse_yaml, read_yaml
from lorafit.errors import InputError

REFERENCE = re.compile(r"\$\{(?:oc\.select:)?(\.*)([\w.]+)(?:,[^{}]*)?\}")  # OmegaConf's
MAX_LINKS = 10

UNKNOWN = "\0"  # stands in a value for what only running the script would tell
PROGRAM = "(program)"  # a key for the modules and files that the script starts
MAX_VALUE = 10_000  # characters, with variables filled in

SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\))*+\)|`[^`]*+`"
BRACED = r"\$\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
DOUBLE_QUOTED = rf'"(?:\\.|{SUBSTITUTION}|{BRACED}|[^"\\])*+"'
PART = re.compile(rf"""\\.|'[^']*+'|{DOUBLE_QUOTED}|{SUBSTITUTION}|{BRACED}|\$\w+|\$[@*#?]""", re.DOTALL)
IN_QUOTES = re.compile(rf"""\\[$`"\\\n]|{SUBSTITUTION}|{BRACED}|\$\w+|\$[@*#?]""", re.DOTALL)
TOKEN = re.compile(
    rf"""(?P<gap>[^\S\n]+|\\[^\S\n]*\n|\#[^\n]*)|(?P<mark>[\n;&|()])|(?P<word>(?:{PART.pattern}|[^\s;&|()'"])++)|.""",
    re.DOTALL,
)
HERE_DOCUMENT = re.compile(r"""<<-?\s*(['"]?)(\w+)\1([^\n]*\n).*?^\s*\2$""", re.DOTALL | re.MULTILINE)
SETTING = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)(\+?)=(.*)", re.DOTALL)
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}
OPENING_WORDS = {"export", "local", "readonly", "declare", "then", "else", "do", "{"}
BRANCHES = {"if": 1, "case": 1, "for": 1, "while": 1, "fi": -1, "esac": -1, "done": -1}


def read_settings(files: Sequence[Path], words: Sequence[str]) -> dict[str, Any]:
    """Later files and words win. A value that the text does not settle is UNKNOWN."""
    settings: dict[str, Any] = {}
    for file in files:
        is_yaml = file.suffix.lower() in (".yaml", ".yml", ".json")
        settings = _merged(settings, _from_yaml(file) if is_yaml else _from_script(file))
    for word in words:
        if not (setting := SETTING.fullmatch(word)):
            raise InputError(f"{word}: write a setting as KEY=VALUE with no spaces")
        settings = _merged(settings, dict(dotted_items(setting[1], _typed(setting[3]))))
    return {key: _resolved(key, settings) for key in settings}


def _from_yaml(file: Path, children: int = 0) -> dict[str, Any]:
    tree = read_yaml(file)
    if not isinstance(tree, dict):
        raise InputError(f"{file}: holds no `key: value` lines")
    if children > MAX_LINKS:
        raise InputError(f"{file}: its `defaults` lead back to it")
    parents = tree.get("defaults")
    parents = parents if isinstance(parents, list) else [parents]
    settings: dict[str, Any] = {}
    # NeMo-RL's `defaults` name files, which we can read. Hydra's name config groups.
    if all(isinstance(parent, str) and parent.endswith((".yaml", ".yml")) for parent in parents):
        del tree["defaults"]
        for parent in (file.parent / name for name in parents):
            inherited = _from_yaml(parent, children + 1) if parent.is_file() else {"defaults": str(parent)}
            settings = _merged(settings, inherited)
    return _merged(settings, dict(dotted_items("", tree)))


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Later keys come last, so they also win over another spelling. A null or a list replaces the section before it."""
    sections = tuple(f"{key}." for key, value in later.items() if value is None or isinstance(value, list))
    return {key: value for key, value in earlier.items() if key not in later and not key.startswith(sections)} | later


def _from_script(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{file}: a script may be at most {MAX_BYTES >> 20} MiB")
        text, _ = webencodings.decode(content, "utf-8", errors="strict")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{file}: cannot be read as text: {error}") from None
    words = read_script(re.sub(r"\r\n?", "\n", text), str(file))
    return {key: value for name, word in words.items() for key, value in dotted_items(name, _typed(word))}


def _typed(text: str) -> Any:
    if UNKNOWN in text:
        return UNKNOWN
    if " " in text and text[0] not in "[{'\"":  # a sentence, in which YAML would find comments and keys
        return text
    try:
        return parse_yaml(text, "the value")
    except InputError:  # Hydra takes bare text that YAML does not
        return text


def _resolved(key: str, settings: dict[str, Any]) -> Any:
    for _ in range(MAX_LINKS):
        value = settings.get(key, UNKNOWN)
        if not (reference := REFERENCE.fullmatch(str(value))):
            return UNKNOWN if "${" in str(value) or value == "???" else None if value == "None" else value
        dots, name = reference.groups()
        key = ".".join([*key.split(".")[: -len(dots)], name]) if dots else name
    return UNKNOWN


def read_script(text: str, source: str) -> dict[str, str]:
    """Find a launch script's `a.b=c` words. It is read, never run, so only what its own text settles is known."""
    script = _Script()
    for command in _commands(HERE_DOCUMENT.sub(lambda match: "\n" * match[0].count("\n"), text), source):
        script.follow(command)
    if "ppo_megatron_trainer" in text:  # verl's base config decides its backend
        script.settings.setdefault("model_engine", "megatron")
    return script.settings | ({PROGRAM: " ".join(script.programs)} if script.programs else {})


def _commands(text: str, source: str) -> Iterator[list[str]]:
    """An array's words come as the arguments of a command `(`."""
    words: list[str] = []
    for token in TOKEN.finditer(text):
        if token["word"]:
            words.append(token["word"])
        elif token[0] == "(" and words and words[-1].endswith("="):
            words = ["("]
        elif token["mark"] and (words[:1] != ["("] or token[0] == ")"):
            yield words
            words = []
        elif not token.lastgroup:
            line = text.count("\n", 0, token.start()) + 1
            raise InputError(f"{source}, line {line}: a quote that opens here never closes")
    yield words


class _Script:
    def __init__(self) -> None:
        self.variables = {"HOME": "~"}
        self.settings: dict[str, str] = {}
        self.programs: list[str] = []
        self.depth = 0  # of branches and loops

    def follow(self, words: list[str]) -> None:
        program = None
        for word in words:
            if program is None:
                self.depth += BRANCHES.get(word, 0)
            is_variable = re.fullmatch(r"\$\{?\w+\}?", word)  # unquoted, so it may hold several words
            for text in self.expand(word).split() if is_variable else [self.expand(word)]:
                setting = SETTING.fullmatch(text)
                if setting and program is None and "." not in setting[1]:
                    before = self.variables.get(setting[1], "") if setting[2] else ""
                    self._set(self.variables, setting[1], before + setting[3])
                elif setting and program not in ("echo", "printf") and not setting[1].isupper():
                    self._set(self.settings, setting[1], setting[3])
                elif program is None and text not in OPENING_WORDS:
                    program = text
                if program not in (None, "echo", "printf") and re.fullmatch(r"[\w./~-]+\.\w+", text):
                    self.programs.append(text)

    def _set(self, values: dict[str, str], name: str, value: str) -> None:
        depends_on_branch = self.depth > 0 and values.get(name, value) != value
        values[name] = UNKNOWN if depends_on_branch or len(value) > MAX_VALUE else value

    def expand(self, word: str) -> str:
        return PART.sub(self._expand_part, word)

    def _expand_part(self, match: re.Match[str]) -> str:
        part = match[0]
        if part[0] == "\\":
            return part[1].strip("\n")
        if part[0] == "'":
            return part[1:-1]
        if part[0] == '"':
            return IN_QUOTES.sub(self._expand_part, part[1:-1])
        if part.startswith("$(("):
            return self._arithmetic(part[3:-2])
        variable = re.fullmatch(r"\$\{?(\w+)(?::?([-=])(.*)(?=\}))?\}?", part, re.DOTALL)
        if variable is None:
            return UNKNOWN
        name, kind, default = variable.groups()
        value = self.variables.get(name, UNKNOWN) if kind is None else self.variables.get(name) or self.expand(default)
        if kind == "=":
            self.variables[name] = value
        return value

    def _arithmetic(self, text: str) -> str:
        try:
            return str(self._value(ast.parse(self.expand(text).strip(), mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
            return UNKNOWN

    def _value(self, node: Any) -> int:
        if isinstance(node, ast.BinOp):
            return OPERATORS[type(node.op)](self._value(node.left), self._value(node.right))
        return int(self.variables[node.id] if isinstance(node, ast.Name) else ast.unparse(node))
