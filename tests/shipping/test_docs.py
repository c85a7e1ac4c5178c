"""What the manual names exists: pages and headings, commands and flags, recipe keys, and files of the project."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import pytest
import typer
import yaml
from markdown_it import MarkdownIt

from lorafit.cli.main import app
from lorafit.config.explain import known_keys
from lorafit.config.load import SECTIONS, shipped

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
KEYS = set(known_keys())
FLAGS = {
    name: {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}
    for name, command in typer.main.get_command(app).commands.items()
}
FILE_SUFFIXES = {"csv", "json", "jsonl", "md", "py", "safetensors", "yaml"}  # as in train.jsonl, which is no key

each_page = pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)


@cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code(page):
    """Each inline span, and each line of a shell block without its comment."""
    spans = [token.content for token in tokens(page) if token.type == "code_inline"]
    blocks = [token.content for token in tokens(page) if token.type == "fence" and token.info == "bash"]
    return spans + [line.partition(" #")[0] for block in blocks for line in block.replace("\\\n", "").splitlines()]


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in tokens(page))
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    titles = [tokens(page)[at + 1].content for at, token in enumerate(tokens(page)) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_to_files_and_headings(page):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        file = page.parent / name if name else page
        return not file.exists() or (anchor and anchor not in anchors(file))

    assert list(filter(is_broken, links(page))) == []


def commands(page):
    """Each `lorafit` command, with its flags."""
    texts = [text for text in code(page) if not text.startswith("docker")]
    texts += [re.sub(r".* lorafit ", "lorafit ", text) for text in code(page) if text.startswith("docker run")]
    found = [each for text in texts for each in re.findall(r"(?<![\w/.-])lorafit ([a-z][\w-]*)([^&|;]*)", text)]
    return [(command, set(re.findall(r"(?<![\w-])--[\w-]+", rest))) for command, rest in found]


def keys_in_text(page):
    pattern = rf"(?<![\w/.-])((?:{'|'.join(SECTIONS)})\.\w+)(?![\w(*/-])"
    named = {key for text in code(page) for key in re.findall(pattern, text)}
    return {key for key in named if key.rpartition(".")[2] not in FILE_SUFFIXES}


def keys_in_recipes(page):
    named = set()
    for token in tokens(page):
        if token.type == "fence" and token.info == "yaml":
            recipe = yaml.safe_load(token.content)
            sections = {name: keys for name, keys in recipe.items() if isinstance(keys, Mapping)}
            named |= {*recipe, *(f"{name}.{key}" for name, keys in sections.items() for key in keys)}
    return named


def files(page):
    return re.findall(r"(?<![\w/.-])(?:lorafit|scripts|tests|examples)/[\w/.-]+\.(?:py|sh)\b", "\n".join(code(page)))


def modules(page):
    """The file of each that `python -m` runs."""
    found = re.findall(r"python -m ((?:scripts|tests)[\w.]+)", "\n".join(code(page)))
    names = [name.replace(".", "/") for name in found]
    return [f"{name}/__main__.py" if (ROOT / name).is_dir() else f"{name}.py" for name in names]


@pytest.mark.parametrize(
    ("find", "known"),
    [
        (links, "hardware.md"),
        (commands, ("doctor", {"--check", "--nproc"})),
        (keys_in_text, "rollout.colocate"),
        (keys_in_recipes, "data.train"),
        (files, "scripts/build_cpu_vllm.sh"),
        (modules, "tests/standin/__main__.py"),
    ],
)
def test_each_pattern_finds_what_the_manual_is_known_to_name(find, known):
    """A pattern that matched nothing would let every page pass."""
    assert any(known in find(page) for page in MANUAL)


@each_page
def test_commands_and_their_flags_exist(page):
    assert [(name, flags) for name, flags in commands(page) if name not in FLAGS or flags - FLAGS[name]] == []


@each_page
def test_recipe_keys_exist(page):
    assert (keys_in_text(page) | keys_in_recipes(page)) - KEYS == set()


@each_page
def test_files_of_the_project_exist(page):
    assert [file for file in files(page) + modules(page) if not (ROOT / file).is_file()] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in MANUAL} <= {link.partition("#")[0] for link in links(ROOT / "README.md")}


def test_every_command_is_shown():
    shown = "\n".join(text for page in MANUAL for text in code(page))
    assert [name for name in FLAGS if f"lorafit {name}" not in shown] == []


def test_the_table_of_recipes_has_just_the_shipped_ones():
    assert set(re.findall(r"(?m)^\| `(.+?)` \|", (ROOT / "docs/recipes.md").read_text())) == set(shipped())
