import json

import pytest

from lorafit.config.schema import Config
from lorafit.data.sft import load_sft
from tests.tokenizer import renderer_for, tiny_tokenizer


@pytest.fixture
def make_config(tmp_path):
    """A config for rows, a file's text or bytes, or a source. The model is a config.json alone."""
    model = tmp_path / "model"
    model.mkdir()

    def make(rows, name="rows.jsonl", vocab_size=200_000, variables=None, sections=None, **data):
        (model / "config.json").write_text(json.dumps({"vocab_size": vocab_size}))
        if isinstance(rows, list):
            rows = "".join(json.dumps(row) + "\n" for row in rows)
        if rows is not None:
            (tmp_path / name).write_bytes(rows.encode() if isinstance(rows, str) else rows)
        return Config(
            model={"path": str(model), "chat_template_kwargs": variables or {}},
            data={"train": str(tmp_path / name)} | data,
            **sections or {},
        )

    return make


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer(special=["é", "\u2028"])


@pytest.fixture
def load(make_config, tokenizer):
    def load(rows, tokenizer=tokenizer, **settings):
        config = make_config(rows, **settings)
        return load_sft(config, renderer_for(config, tokenizer))

    return load


@pytest.fixture
def read(make_config, tokenizer):
    """The training rows as another task's loader reads them."""

    def load(loader, rows, tokenizer=tokenizer, **settings):
        config = make_config(rows, **settings)
        return loader(config, renderer_for(config, tokenizer)).train

    return load


@pytest.fixture
def shown(load, tokenizer):
    """Each training example as text, with its targets in «»."""

    def shown(rows, tokenizer=tokenizer, **settings):
        return [marked(example, tokenizer) for example in load(rows, tokenizer, **settings).train]

    return shown


def marked(example, tokenizer):
    pieces = [tokenizer.decode([token]) for token in example.tokens]
    text = "".join(f"«{piece}»" if target else piece for piece, target in zip(pieces, example.is_target, strict=True))
    return text.replace("»«", "")
