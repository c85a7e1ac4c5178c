"""KTO's rows: one judged reply and a label."""

from functools import partial

import datasets
import openpyxl
import pytest
from transformers import AutoModelForCausalLM

from lorafit.data.preferences import count_labels, load_pairs, load_rated
from lorafit.errors import InputError
from tests.data.conftest import marked
from tests.data.test_pairs import PLAIN, reply, user
from tests.data.test_turns import FORGETS, SIMPLE, targets
from tests.tokenizer import tiny_tokenizer

ROW = {"prompt": "Q", "completion": "A"}
HISTORY = [user("a"), reply("b"), user("c")]
AS_WRITTEN = "<s>{% for m in messages %}{{ m.content }}{{ '</s>' if m.role == 'assistant' }}{% endfor %}"


@pytest.fixture
def rated(read):
    return partial(read, load_rated)


@pytest.mark.parametrize(
    ("template", "prompts", "completions"),
    [
        (SIMPLE.replace("END", "</s>"), [[user("Hi")], HISTORY], [[reply("Yes")], [reply("No")]]),
        # TRL applies no template to text. Neither does a template that adds nothing to it.
        (AS_WRITTEN, ["The sky is", "Grass is"], [" blue", " red</s>"]),
    ],
    ids=["conversational", "standard"],
)
def test_the_tokens_are_those_of_trls_trainer(rated, tiny, tmp_path, template, prompts, completions):
    from trl import KTOConfig, KTOTrainer

    tokenizer = tiny_tokenizer(template)
    rows = datasets.Dataset.from_dict({"prompt": prompts, "completion": completions, "label": [True, False]})
    arguments = KTOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, per_device_train_batch_size=2, report_to=[])
    model, reference = (AutoModelForCausalLM.from_pretrained(tiny("llama2")) for _ in range(2))
    trainer = KTOTrainer(model, reference, arguments, train_dataset=rows, processing_class=tokenizer)
    ours = list(rated(rows.to_list(), tokenizer))
    for theirs in trainer.train_dataset:
        row, other = ours if theirs["label"] else reversed(ours)
        assert row.desirable == theirs["label"]
        for datum, key in ((row.datum, "completion_ids"), (row.with_reply_of(other, 100), "KL_completion_ids")):
            assert datum.tokens.tolist() == theirs["prompt_ids"] + theirs[key]
            assert datum.weights.tolist() == [0] * len(theirs["prompt_ids"]) + [1] * len(theirs[key])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*HISTORY, reply("d")]},
        {"prompt": HISTORY, "completion": "d"},
        {"instruction": "c", "output": "d", "history": [["a", "b"]]},
        {"prompt": "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", "completion": " d"},
    ],
)
def test_only_the_last_reply_is_judged_and_it_is_rendered_as_in_sft(rated, shown, tokenizer, row):
    rows = rated([row | {"label": False}])
    assert [marked(each.datum, tokenizer) for each in rows] == shown([{"prompt": HISTORY, "completion": "d"}])
    assert rows.notes == [] and count_labels(rows) == (0, 1)


def test_a_row_stays_one_example_whatever_the_template_or_the_length(rated, tokenizer):
    forgets, thinking = tiny_tokenizer(FORGETS), [user("a"), reply("<think>x</think>b"), user("c"), reply("d")]
    [row] = rated([{"messages": thinking, "label": 1}], forgets)
    assert targets(marked(row.datum, forgets)) == ["<think>\n\n</think>d</s>"]
    text, ids = rated([{"text": "a" * 3000, "label": 1}, {"input_ids": [5, 6], "label": 0}], max_length=4000)
    assert (len(text.datum), ids.desirable) == (3002, False)
    assert ids.with_reply_of(text, 10).tokens.tolist() == [5, *text.datum.tokens[1:10]]


def test_each_spelling_of_a_label_in_each_kind_of_file(rated, tmp_path):
    labels = [True, "FALSE", 1, 0, 1.0, "0", " Up", "down", "TRUE"]
    rows, book = [[f"Q{number}", "A", label] for number, label in enumerate(labels)], openpyxl.Workbook()
    header = ["Prompt", "Completion", "Label"]
    for cells in (header, *rows):
        book.active.append(cells)
    book.save(tmp_path / "a.xlsx")
    table = "".join(";".join(map(str, cells)) + "\r\n" for cells in (header, *rows))
    as_json = [dict(zip(header, cells, strict=True)) for cells in rows]
    for loaded in (rated(as_json), rated(table, name="a.csv"), rated(None, name="a.xlsx")):
        assert [row.desirable for row in loaded] == [True, False] * 4 + [True] and count_labels(loaded) == (5, 4)


def test_the_counts_are_of_the_rows_that_are_trained_on(rated):
    rows = rated([ROW | {"prompt": str(number), "label": number < 3} for number in range(10)], eval_fraction=0.5)
    desirable = sum(row.desirable for row in rows)
    assert count_labels(rows) == (desirable, 5 - desirable)


def test_another_column_may_hold_the_label(rated):
    rows = [ROW | {"meta": {"thumb": "down"}, "label": "billing"}]
    assert count_labels(rated(rows, columns={"label": "meta.thumb"})) == count_labels(rated([ROW | {"kto_tag": False}]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW, "KTO needs a label.*the row has prompt, completion"),
        (ROW | {"label": None}, r"KTO needs a label.*label \(null\)"),
        (ROW | {"Feedback": 1}, "data.columns.label=feedback"),
        (ROW | {"label": ""}, "label is empty"),
        (ROW | {"label": 0.5}, "label is 0.5, and should be true or false"),
        (ROW | {"label": "maybe"}, "label is 'maybe'"),
        (PLAIN, "`lorafit dpo`"),
    ],
)
def test_a_missing_or_odd_label_is_refused_by_its_line(rated, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        rated([ROW | {"label": True}, row])


def test_sft_and_dpo_point_to_kto(load, read):
    rows = [ROW | {"label": True}, ROW | {"label": False}]
    assert "`lorafit kto`" in load(rows).train.notes[0]
    for refused in (lambda: load([ROW | {"label": 0}]), lambda: read(load_pairs, rows)):
        with pytest.raises(InputError, match="`lorafit kto`"):
            refused()
