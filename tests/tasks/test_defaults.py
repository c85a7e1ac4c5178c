"""The settings that follow the data, and keeping held-out rows out of training."""

import json
import shutil

import pytest

from lorafit.api.rows import RowReader
from lorafit.config.load import load_config
from lorafit.errors import InputError
from tests.commands import invoke
from tests.tokenizer import save_tiny_tokenizer

CONTEXT = 8192


@pytest.fixture(autouse=True)
def model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = save_tiny_tokenizer(shutil.copytree(tiny("qwen3"), tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))


def write(path, rows):
    with open(path, "w") as file:  # noqa: PTH123
        file.writelines(json.dumps(row) + "\n" for row in rows)


def sums(count, first=0, **more):
    return [{"prompt": f"{n}+1", "completion": str(n + 1), **more} for n in range(first, first + count)]


def read(rows, *overrides):
    """The settled config, and the rows."""
    if rows:
        write("rows.jsonl", rows)
    config = load_config(None, ["model.path=model", *["data.train=rows.jsonl"] * bool(rows), *overrides])
    found = RowReader().read(config)
    return found.settled(config), found.splits


def contents(rows):
    return [str(row.chosen.tokens if hasattr(row, "chosen") else row.tokens) for row in rows]


@pytest.mark.parametrize(
    ("count", "overrides", "batch_size", "epochs"),
    [
        (96, [], 2, 1),
        (64, [], 2, 2),
        (6, [], 2, 4),
        (500, [], 10, 1),
        (1700, [], 32, 1),
        (96, ["train.epochs=3"], 6, 3),
        (96, ["train.epochs=1", "train.batch_size=32"], 32, 1),
        (96, ["train.batch_size=8"], 8, 4),
        (96, ["train.batch_size=auto"], 2, 1),
        (96, ["train.steps=5"], 32, 1),
        (96, ["task=grpo", "grpo.reward=gsm8k"], 32, 1),
    ],
)
def test_a_small_file_gets_about_50_steps_by_the_keys_that_are_unstated(count, overrides, batch_size, epochs):
    train = read(sums(count), *overrides)[0].train
    assert (train.batch_size, train.epochs) == (batch_size, epochs)


@pytest.mark.parametrize("steps", [5, 7, 9, 17, 48, 1001])
def test_five_to_ten_steps_are_scored(steps):
    every = read(sums(20), "data.eval_fraction=0.2", f"train.steps={steps}")[0].train.eval_every
    assert 5 <= len({*range(every, steps, every), steps}) <= 10


@pytest.mark.parametrize(
    ("row", "overrides", "length"),
    [
        ({"prompt": "a", "completion": "b"}, [], 2048),
        ({"prompt": "a", "completion": "b" * 3000}, [], 3072),
        ({"prompt": "a" * 3000, "chosen": "b" * 500, "rejected": "c"}, ["task=dpo"], 3584),
        ({"prompt": "a" * 3000}, ["task=grpo", "grpo.reward=gsm8k", "rollout.max_new_tokens=4000"], 7168),
        ({"text": "word " * 3000}, [], 2048),
    ],
)
def test_an_unstated_length_holds_every_row_and_a_resume_reads_the_same_tokens(row, overrides, length):
    config, splits = read([row], *overrides)
    [store] = splits.train.stores
    assert config.data.max_length == length and store.lost_rows == 0
    assert RowReader().read(config).splits.train.fingerprint == splits.train.fingerprint


def test_a_stated_length_cuts():
    config, splits = read([{"prompt": "a", "completion": "b" * 3000}], "data.max_length=2048")
    assert (config.data.truncate, splits.train.longest) == (True, 2048)


@pytest.mark.parametrize("overrides", [[], ["task=grpo", "grpo.reward=gsm8k"]])
def test_a_few_rows_beyond_the_context_are_left_out_and_many_are_refused(overrides):
    long = [{"prompt": str(n) * CONTEXT, "completion": "b"} for n in range(3)]
    config, splits = read(sums(40) + long[:1], *overrides)
    assert (config.data.max_length, len(splits.train)) == (2048, 40) and "1 of 41 rows" in splits.train.notes[0]
    with pytest.raises(InputError, match="7% of the rows' content lies beyond the model's context of 8,192"):
        read(sums(40) + long, *overrides)


def test_the_choices_are_printed_and_validate_config_reads_no_rows():
    write("rows.jsonl", [*sums(95), {"prompt": "a", "completion": "b" * 3000}])
    shown = invoke("sft", "--model=model", "--data=rows.jsonl", "--dry-run").output
    assert (
        "data.max_length=3072, to hold the longest row" in shown and "train.batch_size=2, so that 96 examples" in shown
    )
    write("rows.jsonl", ["not a row"])
    report = json.loads(invoke("validate-config", "--model=model", "--data=rows.jsonl", "--json").stdout)
    assert report["valid"] and "The rows fit in 2,048 tokens" in report["assumed"][0]


@pytest.mark.parametrize("overrides", [[], ["task=grpo", "grpo.reward=gsm8k"], ["task=dpo"]])
def test_no_copy_of_a_held_out_row_is_trained_on(overrides):
    rows = [row for copy in range(3) for row in sums(100, id=copy)]
    if overrides == ["task=dpo"]:
        rows = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in rows]
    splits = read(rows, "data.eval_fraction=0.1", *overrides)[1]
    assert (len(splits.train), len(set(contents(splits.eval)))) == (270, 10)
    assert not set(contents(splits.train)) & set(contents(splits.eval))


def test_copies_in_an_eval_file_or_another_source_are_left_out(tmp_path):
    (tmp_path / "set").mkdir()
    write("set/train.jsonl", sums(20))
    write("set/test.jsonl", sums(10, first=15))
    for train in ("set/*.jsonl", "[set/train.jsonl, set/test.jsonl]"):
        assert len(read(None, f"data.train={train}", "data.eval=set/test.jsonl")[1].train) == 15
    assert len(read(None, "data.train=set/*.jsonl")[1].train) == 20
    splits = read(None, "data.train=[set/train.jsonl, set/test.jsonl]", "data.eval_fraction=0.5")[1]
    assert not set(contents(splits.train)) & set(contents(splits.eval))


def test_an_eval_file_that_is_the_whole_training_set_stays_and_is_called_not_held_out():
    splits = read(sums(20), "data.eval=rows.jsonl")[1]
    assert len(splits.train) == 20 and "are not held out" in splits.train.notes[0]


def test_many_held_out_rows_are_scored_on_a_fixed_sample():
    held_out = read(sums(100), "data.eval_fraction=0.5")[1].eval
    assert len(sample := contents(held_out.sample(20))) == 20 and contents(held_out.sample(20)) == sample
    assert contents(held_out.sample(None)) == contents(held_out.sample(512)) == contents(held_out)
