"""Which files and splits a source stands for. None is read or passed over unannounced."""

import json
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from lorafit.cli.arguments import gather_data
from lorafit.config.load import load_config
from lorafit.errors import InputError
from lorafit.runs.formats import upgrade_config
from tests.data.test_sets import numbers
from tests.tokenizer import TEMPLATE, tiny_tokenizer

ROWS = [{"prompt": "Q", "completion": "A"}, {"prompt": "R", "completion": "B"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def folder(tmp_path):
    """Makes `set`, where the file at place n holds n + 1 rows."""

    def make(*names):
        for count, name in enumerate(names, 1):
            path = tmp_path / "set" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text((json.dumps(ROWS[0]) + "\n") * count)
        return str(tmp_path / "set")

    return make


@pytest.mark.parametrize(
    "names",
    [
        ("training.jsonl", "validation.jsonl"),
        ("data.jsonl", "held-out.jsonl"),
        ("TrainData.json", "myTestSet.json"),
        ("trainset.jsonl", "devset.jsonl"),
        ("train/unit_test.jsonl", "val/part-0.jsonl"),
        ("split=train/0.json", "split=test/0.json"),
        ("train_test_split/train.jsonl", "train_test_split/test.jsonl"),
    ],
)
def test_held_out_files_are_known_by_any_usual_name(load, folder, names):
    splits = load(None, name="set", eval=folder(*names))
    assert (len(splits.train), len(splits.eval)) == (1, 2)
    assert splits.train.notes[0].endswith(f"not read: {names[1]}")


def test_a_word_that_only_contains_a_splits_name_is_not_one(load, folder):
    folder("latest.jsonl", "medieval.jsonl", "devices.jsonl")
    train = load(None, name="set").train
    assert len(train) == 6 and train.notes == []


def test_one_file_in_two_formats_is_named(load, folder):
    folder("a.jsonl", "a.json", "b.json")
    [note] = load(None, name="set").train.notes
    assert "several formats" in note and "a.jsonl" in note and "b.json" not in note


def test_held_out_files_that_the_user_names_are_trained_on_with_a_warning(load, folder):
    path = folder("train.jsonl", "test.jsonl")
    both = [f"{path}/train.jsonl", f"{path}/test.jsonl"]
    train = load(None, train=both).train
    assert len(train) == 3 and train.notes[0].endswith("but are trained on: test.jsonl")
    assert len(load(None, train=f"{path}/*.jsonl").train) == 1
    assert gather_data(both, [])[0] == both and gather_data(both[:1], both[1:])[0] == both[0]  # as a shell expands it
    assert load(ROWS, train=f"{path}/train.jsonl", eval=str(Path(path, "../rows.jsonl"))).eval.notes == []


def test_rows_that_a_split_column_holds_out_are_not_trained_on(load, tmp_path):
    marks = ["train", "Test", "", "validation", "train", "train"]
    rows = [{"input_ids": [0, number], "Split": mark} for number, mark in enumerate(marks)]
    for name in ("rows.jsonl", "*.jsonl"):
        train = load(rows, train=str(tmp_path / name)).train
        assert numbers(train) == [0, 2, 4, 5] and "marks 2 rows" in train.notes[0]
    marked = [row for row in rows if row["Split"]]
    both = load(marked, eval=str(tmp_path / "rows.jsonl"))
    assert (numbers(both.train), numbers(both.eval)) == ([0, 4, 5], [1, 3])
    share = load(rows, eval_fraction=0.5)
    assert len(share.eval) == 2 and sorted(numbers(share.train) + numbers(share.eval)) == [0, 2, 4, 5]
    with pytest.raises(InputError, match=r"no rows left to use\n.*data\.ignore_columns=\[split\]"):
        load(rows[1:2])
    assert len(load(rows, ignore_columns=["split"]).train) == 6


def test_a_stored_run_keeps_the_rows_that_it_began_with(load, folder):
    """Version 0.1 trained on all of these, with a warning at most."""
    path = Path(folder("train.jsonl", "test.jsonl"))
    more = [{"split": "test"}, {"label": 0}, {"rating": "down"}, {"choices": ["x"]}, {"image": "a.png"}, {"input": "I"}]
    rows = [*(ROWS[0] | columns for columns in more), {"text": "Q", "label": "A"}, ROWS[0] | {"system": "S"}]
    (path / "train.jsonl").write_text("\n".join(map(json.dumps, [*rows, ROWS[0] | {"label": False}])))
    no_system = tiny_tokenizer(TEMPLATE.replace("messages %", "messages if message.role != 'system' %"))
    train = load(None, no_system, **upgrade_config({"data": {"train": f"{path}/*.jsonl"}})["data"]).train
    assert len(train) == len(rows) + 2
    assert all(name in str(train.notes) for name in ("test.jsonl", "split", "rating", "choices", "system message"))


@pytest.mark.parametrize("name", ["set", "set/*"])
def test_every_skipped_file_is_named(load, folder, name):
    path = folder("a.jsonl", "b.jsonl.lz4", "c.xlsx", "_SUCCESS")
    Path(path, "linked").symlink_to(Path(path).parent / "model")
    train = load(None, name=name).train
    [note] = train.notes
    assert len(train) == 1 and all(each in note for each in ("b.jsonl.lz4", "c.xlsx", "linked"))
    assert "_SUCCESS" not in note


@pytest.mark.parametrize("name", ["set", "set/t.parquet/", "set/*.parquet", "set/**/*"])
def test_a_table_that_spark_wrote_as_a_folder(load, folder, name):
    path = Path(folder("t.parquet/_SUCCESS", "t.parquet/.part-0.snappy.parquet.crc"), "t.parquet")
    for number, row in enumerate(ROWS):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path / f"part-{number}.snappy.parquet")
    train = load(None, name=name).train
    assert train.fingerprint == load(ROWS).train.fingerprint and train.notes == []


def test_eval_never_reads_training_rows_unannounced(load, folder, tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    for path in (str(tmp_path / "saved"), folder("train/0.jsonl")):
        with pytest.raises(InputError, match=r"only a train split.*data\.eval_fraction"):
            load(None, train=path, eval=path)
        assert "its train split is read" in load(ROWS, eval=path).eval.notes[0]
    assert "not held out" in load(ROWS, eval=str(tmp_path / "*.jsonl")).train.notes[0]


def test_a_glob_that_the_shell_expanded_gives_every_file(folder, tmp_path):
    path = folder("a.json", "b.json", "c.json")
    recipe = tmp_path / "recipe.json"
    recipe.write_text('{"model": {"path": "a/b"}}')
    first, *rest = sorted(map(str, Path(path).glob("*")))
    data, words = gather_data([first], [str(recipe), *rest, "train.steps=3"])
    assert words == [str(recipe), "train.steps=3"]
    assert load_config(recipe, flags={"data.train": data}).data.train == [first, *rest]
    assert gather_data(None, rest) == (None, rest)


def test_folders_and_globs(load, tmp_path):
    folder = tmp_path / "my [data]"
    (folder / ".hidden").mkdir(parents=True)
    for name, row in {"a.jsonl": ROWS[0], "b.json": ROWS[1], ".hidden/c.jsonl": {}, "README.md": {}}.items():
        (folder / name).write_text(json.dumps(row))
    expected = load(ROWS).train.fingerprint
    assert load(None, name="my [data]").train.fingerprint == expected
    assert load(None, name="my*/*").train.fingerprint == expected


def test_a_folder_of_splits_keeps_the_test_rows_out_of_training(load, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text(LINES * 2)
    (tmp_path / "set/test.jsonl").write_text(LINES)
    splits = load(None, name="set", eval=str(tmp_path / "set"))
    assert (len(splits.train), len(splits.eval)) == (4, 2)
    assert "not read: test.jsonl" in splits.train.notes[0]
    assert len(load(None, train={"path": str(tmp_path / "set"), "split": "test"}).train) == 2


def test_the_splits_of_a_saved_data_set(load, tmp_path):
    parts = {"train": datasets.Dataset.from_list(ROWS * 2), "validation": datasets.Dataset.from_list(ROWS)}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    splits = load(None, name="saved", eval=str(tmp_path / "saved"))
    assert (len(splits.train), len(splits.eval)) == (4, 2)
    with pytest.raises(InputError, match="has the splits train, validation"):
        load(None, train={"path": str(tmp_path / "saved"), "split": "dev"})


def test_a_hub_id_goes_to_datasets_with_its_config_and_split(load, tmp_path, monkeypatch):
    """The real loader reads a local copy of a hub repository."""
    repository = tmp_path / "hub/owner/name"
    repository.mkdir(parents=True)
    (repository / "rows.jsonl").write_text(LINES * 3)
    (repository / "README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files:\n  - split: extra\n    path: rows.jsonl\n---\n"
    )
    real = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda path, *rest, **more: real(str(tmp_path / "hub" / path), *rest, cache_dir=str(tmp_path / "hf"), **more),
    )
    source = {"path": "owner/name", "config": "main"}
    assert len(load(None, train=source).train) == 6
    assert load(None, train=source | {"split": "extra[:2]"}).train.fingerprint == load(ROWS).train.fingerprint
    with pytest.raises(InputError, match=r"data\.train: owner/name .*'other' not found"):
        load(None, train=source | {"config": "other"})
