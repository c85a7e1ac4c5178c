"""Unless the user chose data.max_length, no reply is cut short and no text is lost."""

import pytest

from lorafit.config.data import DataConfig
from lorafit.data.preferences import load_pairs
from tests.data.test_turns import chat, targets


@pytest.fixture(autouse=True)
def unstated(monkeypatch):
    """A length in these tests stands for the model's context."""
    monkeypatch.setattr(DataConfig, "cuts_rows", False)


def test_a_long_conversation_ends_at_a_whole_turn(load, shown):
    rows = chat("a", "b", "c", "d", "e", "f" * 100)
    [text] = shown(rows, max_length=80)
    assert targets(text) == ["b</s>", "d</s>"] and text.endswith("</s>»")
    train = load(rows, max_length=80).train
    assert "ended at the last whole turn" in train.notes[0] and train.stores[0].lost_targets == 101


@pytest.mark.parametrize(("length", "kept"), [(22, 1), (23, 2), (24, 2)])
def test_a_reply_is_kept_with_its_end_or_left_out(load, length, kept):
    train = load([{"input_ids": [5, 6]}, *chat("a", "b")], max_length=length).train
    assert len(train) == kept and ("no whole reply" in str(train.notes)) == (kept == 1)


@pytest.mark.parametrize(("context", "longest"), [(8192, 2048), (512, 512)])
def test_text_is_split_and_nothing_is_lost(load, tokenizer, context, longest):
    text = "abcd" * 1500
    train = load([{"text": text}], max_length=context).train
    assert train.longest == longest and train.notes == []
    assert "".join(tokenizer.decode(each.tokens[each.is_target]) for each in train) == text + "</s>"


def test_a_pair_is_whole_or_left_out(read):
    fits, long = {"prompt": "a", "chosen": "b", "rejected": "c"}, "x" * 4000
    rows = [
        fits,
        fits | {"rejected": long},
        *({"chosen": f"a {text}", "rejected": "a b"} for text in (long, long[:2500])),
    ]
    pairs = read(load_pairs, rows, max_length=3000)
    assert [len(pair.chosen) for pair in pairs] == [24, 2504] and "2 of 4 rows: dropped" in pairs.notes[0]
