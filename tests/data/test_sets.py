"""The cache, mixtures, the held-out share and the order."""

import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from huggingface_hub import cached_assets_path

from lorafit.config.data import DataConfig
from lorafit.data import cache
from lorafit.data import encoding as job
from lorafit.data.dataset import Order
from lorafit.data.sft import load_sft
from lorafit.data.statistics import packing_summary
from lorafit.errors import InputError
from tests.tokenizer import TEMPLATE, renderer_for, tiny_tokenizer

ROW = {"prompt": "Q", "completion": "A"}


def numbered(first, count):
    return [{"input_ids": [0, number]} for number in range(first, first + count)]


def numbers(examples):
    return [int(example.tokens[1]) for example in examples]


@pytest.fixture
def builds(monkeypatch):
    jobs, build = [], cache._build
    monkeypatch.setattr(cache, "_build", lambda job, folder: (jobs.append(job), build(job, folder)))
    return jobs


def test_ranks_that_load_at_once_tokenise_once(make_config, builds):
    config = make_config(numbered(0, 500))
    with ThreadPoolExecutor(4) as ranks:
        loaded = list(ranks.map(lambda _: numbers(load_sft(config, renderer_for(config)).train), range(4)))
    assert loaded == [list(range(500))] * 4 and len(builds) == 1


def test_a_second_run_uses_the_cache(make_config, builds):
    config = make_config([ROW])
    first, again = (load_sft(config, renderer_for(config, tiny_tokenizer())) for _ in range(2))
    assert first.train.fingerprint == again.train.fingerprint
    assert len(builds) == 1


def test_no_change_leaves_stale_tokens(load, tmp_path):
    rows, with_variable = [ROW | {"other": "B", "completion": "Aé"}], TEMPLATE.replace("bos_token", "opening")
    sets = [
        load(rows),
        load(rows, tiny_tokenizer()),
        load(rows, tiny_tokenizer(with_variable), variables={"opening": "x"}),
        load(rows, tiny_tokenizer(with_variable), variables={"opening": "y"}),
        load(rows, tiny_tokenizer(TEMPLATE.replace("bos_token", "'z'"))),
        load(rows, max_length=22),
        load(rows, columns={"completion": "other"}),
    ]
    file = tmp_path / "rows.jsonl"
    before = file.stat()
    file.write_text(file.read_text().replace("Q", "R"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    sets.append(load(None))
    assert len({tuple(each.train[0].tokens) for each in sets}) == len(sets)
    assert len({each.train.fingerprint for each in sets}) == len(sets)


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """Gives the test a cache of its own, and lists its finished entries."""
    monkeypatch.setattr(
        "huggingface_hub.cached_assets_path", partial(cached_assets_path, assets_dir=tmp_path / "assets")
    )
    return lambda: set(tmp_path.glob("assets/lorafit/tokens/*/whole"))


DAMAGE = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-4]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "removed": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["tokens", "index", "summary.json", "checksums"])
def test_a_damaged_entry_is_rebuilt(load, entries, damage, name):
    load(numbered(1, 3))
    [entry] = entries()
    DAMAGE[damage](entry / name)
    train = load(None).train
    assert numbers(train) == [1, 2, 3] and "damaged" in train.notes[0]
    assert load(None).train.notes == []


def test_the_least_recently_used_entries_go_unless_they_are_in_use(load, entries, monkeypatch):
    def add(first):
        before, splits = entries(), load(numbered(first, 1000))
        return splits, *(entries() - before)

    held, in_use = add(0)
    reused, idle = add(1)[1], add(2)[1]
    for entry in (in_use, reused, idle):
        for path in entry.parent.iterdir():
            os.utime(path, (0, 0 if entry is not idle else 1))
    load(numbered(1, 1000))
    monkeypatch.setenv(cache.LIMIT_VARIABLE, str(3.5 * sum(file.stat().st_size for file in idle.iterdir()) / 2**30))
    newest = add(3)[1]
    assert entries() == {in_use, reused, newest} and numbers(held.train[:1]) == [0]
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "20GB")
    with pytest.raises(InputError, match=cache.LIMIT_VARIABLE):
        load(None)


def test_an_entry_that_other_code_wrote_is_not_reused(load, builds, monkeypatch, tmp_path):
    code = shutil.copytree(job.CODE, tmp_path / "code")
    monkeypatch.setattr(job, "CODE", code)
    before = load([ROW]).train
    (code / "readers/table.py").write_text("another reading")
    assert load(None).train.source_fingerprint == before.source_fingerprint and len(builds) == 2


def test_the_source_fingerprint_follows_the_rows_and_not_their_reading(load):
    row = ROW | {"context": "C"}
    same = [load([row]), load([row], name="moved.jsonl", ignore_columns=["context"]), load([row], max_length=26)]
    assert len({each.train.fingerprint for each in same}) == 3
    # Checkpoints keep this value, so it may never change.
    assert {each.train.source_fingerprint for each in same} == {
        "d9fcd7eb244ee5d53964b3ba00fd7fe7af07102f8d1d9a18f153ab64951861fb"
    }
    assert load([ROW]).train.source_fingerprint != same[0].train.source_fingerprint


def test_a_failed_build_leaves_nothing_to_reuse(load):
    for _ in range(2):
        with pytest.raises(InputError, match="line 2"):
            load([ROW, {}])


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_workers_keep_the_order_and_the_line_numbers(load, shown, monkeypatch):
    rows = [{"prompt": "Q", "completion": str(number)} for number in range(100)]
    alone = shown(rows, name="alone.jsonl")
    monkeypatch.setattr(job, "CHUNK_ROWS", 3)
    assert shown(rows) == alone
    with pytest.raises(InputError, match="line 101"):
        load([*rows, {}])


def test_a_mixture_has_the_weights_shares_and_every_row(load, tmp_path):
    for name, rows in {"a.json": numbered(0, 30), "b.json": numbered(100, 4)}.items():
        (tmp_path / name).write_text(json.dumps(rows))
    first, second = str(tmp_path / "a.json"), str(tmp_path / "b.json")
    assert numbers(load(None, train=[first, second]).train) == [*range(30), *range(100, 104)]
    mixed = load(None, train=[{"path": first, "weight": 3}, {"path": second, "weight": 2}]).train
    assert Counter(numbers(mixed)) == dict.fromkeys(range(30), 1) | dict.fromkeys(range(100, 104), 5)
    assert sum(number >= 100 for number in numbers(mixed[:10])) == 4
    assert "b.json 5 times" in mixed.notes[0]
    held = load(None, train=[{"path": first, "weight": 1}, {"path": second, "weight": 1}], eval_fraction=0.2)
    assert len(held.eval) == 7 and not set(numbers(held.eval)) & set(numbers(held.train))


def test_the_held_out_share_is_apart_and_the_same_at_every_seed(load):
    splits = load(numbered(0, 50), eval_fraction=0.1)
    assert len(splits.eval) == 5 and sorted(numbers(splits.train) + numbers(splits.eval)) == list(range(50))
    reseeded = load(numbered(0, 50), eval_fraction=0.1, sections={"train": {"seed": 1}})
    assert numbers(reseeded.eval) == numbers(splits.eval)
    with pytest.raises(InputError, match="leaves none to train on"):
        load(numbered(0, 1), eval_fraction=0.1)


def test_the_turns_of_one_conversation_are_held_out_together(load):
    rows = [{"prompt": letter, "completion": "A", "history": [[letter, "B"]]} for letter in "abcdefgh"]
    splits = load(rows, split_turns=True, eval_fraction=0.5)
    train, held_out = ({int(example.tokens[7]) for example in part} for part in (splits.train, splits.eval))
    assert len(train) == len(held_out) == 4 and not train & held_out and len(splits.eval) == 8


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"train": [{"path": "a", "weight": 1}, "b"]}, "every source a weight"),
        ({"train": {"path": "a", "weight": 2}}, "no effect on a single source"),
        ({"train": "a", "eval": "b", "eval_fraction": 0.1}, "no effect beside data.eval"),
        ({"train": []}, "empty list"),
    ],
)
def test_settings_without_effect_are_refused(settings, problem):
    assert problem in " ".join(DataConfig(**settings).problems())


def test_the_packing_summary_counts_a_shared_prefix_once(make_config):
    rows = [{"input_ids": [1] * 600 + [number] * 200} for number in (2, 3)]
    config = make_config(rows, sections={"train": {"batch_size": 2, "micro_batch_tokens": 2000}}, max_length=2000)
    summary = packing_summary(config, load_sft(config, renderer_for(config)).train)
    assert summary.sharing == pytest.approx(1.6, abs=0.01) and summary.fill == pytest.approx(0.5, abs=0.01)


def test_the_order_depends_on_the_seed_and_the_position_alone():
    whole = Order(10, seed=3).indices(0, 30)
    epochs = [whole[start : start + 10] for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs) and len(set(map(tuple, epochs))) == 3
    assert all(Order(10, seed=3).indices(position, 4) == whole[position : position + 4] for position in range(26))
    assert Order(10, seed=4).indices(0, 10) not in epochs
    assert Order(3, seed=3, shuffle=False).indices(2, 4) == [2, 0, 1, 2]
