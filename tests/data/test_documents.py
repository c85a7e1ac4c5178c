"""Documents and long texts are split into examples, and every token is trained once."""

import gzip
import random

import pytest

from lorafit.data.preferences import load_pairs
from lorafit.data.prompts import load_prompts
from lorafit.data.readers import documents
from lorafit.errors import InputError
from tests.commands import invoke
from tests.tokenizer import TEMPLATE, byte_tokenizer, save_tiny_tokenizer

ROW = '{"prompt": "a", "completion": "b"}'


def trained(examples):
    return [int(token) for example in examples for token in example.tokens[example.is_target]]


@pytest.fixture
def folder(tmp_path):
    def write(files):
        for name, text in files.items():
            (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return str(tmp_path / "set")

    return write


@pytest.mark.parametrize("seed", range(6))
def test_every_token_is_trained_once(load, tokenizer, monkeypatch, seed):
    rng, has_bos = random.Random(seed), seed % 2
    monkeypatch.setattr(documents, "PASSAGE_CHARACTERS", 300 if has_bos else 10_000)
    tokenizer = tokenizer if has_bos else byte_tokenizer(TEMPLATE.replace("bos_token", "''"), "</s>", ["<turn>"])
    parts = ["word", " ", ". ", "\n", "\n\n# ", "x" * 40, *([] if has_bos else ["語", "🙂"])]
    text, most = "A" + "".join(rng.choices(parts, k=300)), [50, 2, 7, 9, 33, 64][seed]
    train = load(text, tokenizer, name="a.md", max_length=most).train
    assert trained(train) == [*tokenizer(text).input_ids[1:], tokenizer.eos_token_id]
    assert train.longest <= most and train.notes == []
    assert all(
        example.tokens[0] == 1 if has_bos else "\ufffd" not in tokenizer.decode(example.tokens[1:]) for example in train
    )


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("aaaaaaaaaaaaaaaa\n\n# b\n\nc\nd. e ffffffffff", "aaaaaaaaaaaaaaaa\n\n"),
        ("a\n\n# aaaaaaaaaaaaaa\n\nc\nd. e ffffffffff", "a\n\n# aaaaaaaaaaaaaa\n\n"),
        ("aaaaaaaaaaaaaaaa\nd. e ffffffffff", "aaaaaaaaaaaaaaaa\n"),
        ("aaaaaaaaaaaaaaaa. e ffffffffffffff", "aaaaaaaaaaaaaaaa."),
        ("aaaaaaaaaaaaaaaa 1.5 ffffffffffffff", "aaaaaaaaaaaaaaaa 1.5"),
    ],
)
def test_a_split_is_at_the_best_boundary_in_an_examples_second_half(shown, text, first):
    assert shown(text, name="a.txt", max_length=30) == [f"<s>«{first}»", f"<s>«{text.removeprefix(first)}</s>»"]


def test_a_long_row_is_split_by_the_key_however_it_is_saved(load):
    text = "One line.\nAnd another.\n" * 5
    assert "data.split_text=true" in load([{"text": text}], max_length=40).train.notes[0]
    expected = load([{"text": text}], max_length=40, split_text=True).train
    saved = {"a.TXT": text.replace("\n", "\r\n").encode("utf-16"), "a.md.gz": gzip.compress(text.encode("utf-8-sig"))}
    assert {load(each, name=name, max_length=40).train.fingerprint for name, each in saved.items()} == {
        expected.fingerprint
    }
    assert len(expected) == 4 and expected.notes == []
    assert "no effect" in load([{"text": text}], split_text=True).train.notes[0]


def test_part_of_one_document_is_held_out(shown, load, tokenizer):
    text = "".join(f"Line {number}.\n" for number in range(10, 30))
    splits = load(text, name="a.txt", max_length=12, eval_fraction=0.2)
    assert (len(splits.train), len(splits.eval)) == (16, 4)
    lines = tokenizer.decode(trained([*splits.train, *splits.eval]), skip_special_tokens=True).splitlines()
    assert sorted(lines) == text.splitlines()


def test_a_folder_of_documents(load, shown, folder):
    path = folder({"README.md": "a", "empty.txt": "", "guide/testing.md": "b", "guide/training.md": "c", "z.txt": "d"})
    assert shown(None, train=path) == [f"<s>«{letter}</s>»" for letter in "abcd"]
    assert "dropped, with no text (first: " in load(None, train=path).train.notes[-1]
    mixed = load(
        '{"q": "a", "r": "b"}', train=[path, f"{path}/../rows.jsonl"], columns={"prompt": "q", "completion": "r"}
    )
    assert len(mixed.train) == 5


@pytest.mark.parametrize("names", [("wiki.train.txt", "wiki.test.txt", "README.md"), ("a.md", "test/b.md")])
def test_documents_named_for_their_splits(load, tokenizer, folder, names):
    path = folder(dict(zip(names, "abc", strict=False)))
    splits = load(None, train=path, eval=path)
    assert [tokenizer.decode(trained(each)) for each in (splits.train, splits.eval)] == ["a</s>", "b</s>"]


def test_beside_rows_a_document_is_read_only_if_it_is_named(load, folder):
    path = folder({"README.md": "About", "a.jsonl": ROW, "notes.txt": "Mine"})
    for train in (load(None, train=name).train for name in (path, f"{path}/*")):
        assert len(train) == 1 and "README.md" in train.notes[0] and "notes.txt" in train.notes[0]
    named = load(None, train=[f"{path}/README.md", f"{path}/a.jsonl"]).train
    assert len(named) == 2 and "README.md is trained on" in named.notes[0]


def test_a_special_tokens_string_in_a_document(load):
    assert trained(load("a</s>b</s>", name="a.md", special_tokens_as_text=False).train).count(2) == 2
    assert trained(load([{"text": "a</s>b</s>"}]).train).count(2) == 2
    as_text = trained(load("a</s>b</s>", name="a.md").train)
    assert len(as_text) == 11 and as_text.index(2) == 10


@pytest.mark.parametrize("loader", [load_pairs, load_prompts])
def test_only_sft_takes_documents(read, loader):
    with pytest.raises(InputError, match=r"a\.txt is plain text, which only `lorafit sft`"):
        read(loader, "What is 2 + 2?\n", name="a.txt")


def test_inspect_data_tells_of_the_split(make_config, folder):
    model = save_tiny_tokenizer(make_config(None).model.path)
    path = folder({"a.md": "A line.\n" * 6, "b.txt": "Short"})
    result = invoke("inspect-data", "--model", model, "--data", f"{path}/a.md", f"{path}/b.txt", "data.max_length=20")
    assert "split into 3 examples" in result.output and "data.train: 4 examples" in result.output, result.output


def test_text_in_an_unmarked_encoding_is_refused(load):
    with pytest.raises(InputError, match="line 1: looks like UTF-16"):
        load("Hello".encode("utf-16-le"), name="a.txt")
    assert load("A stray \0 from a PDF", name="a.txt").train.notes == []
