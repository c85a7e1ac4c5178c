"""Which differences in the data a resume refuses, and which it only announces."""

from dataclasses import replace
from pathlib import Path

import pytest

from lorafit.config.load import load_draft
from lorafit.data.sft import load_sft
from lorafit.errors import InputError
from lorafit.runs.checkpoint import find_checkpoint
from lorafit.runs.folder import RunFolder
from lorafit.runs.resume import Inputs, check_resume
from tests.tokenizer import renderer_for

HERE = Path(__file__).parent
ROWS = (HERE / "format-1/rows.jsonl").read_text()


@pytest.fixture
def resume(tmp_path, monkeypatch):
    monkeypatch.chdir(HERE / "format-1")  # where the fixtures' relative paths start

    def check(version, *overrides, rows=ROWS, other_tokens=False, upgraded=False):
        checkpoint = find_checkpoint(HERE / f"format-{version}/stopped")
        (tmp_path / "rows.jsonl").write_text(rows)
        stored = RunFolder(HERE / f"format-{version}/stopped").begun_with("sft")
        overrides = [f"data.train={tmp_path}/rows.jsonl", *overrides]
        config = load_draft(HERE / "format-1/recipe.yaml", overrides, stored=stored).checked()
        inputs = Inputs.of(config, load_sft(config, renderer_for(config)))
        fingerprints = inputs.fingerprints | ({"data.train": "read differently"} if other_tokens else {})
        versions = checkpoint.manifest.versions | ({"lorafit": "99"} if upgraded else {})
        check_resume(checkpoint, config, replace(inputs, fingerprints=fingerprints, versions=versions))

    return check


def test_other_data_is_only_a_warning_for_format_1(resume, caplog):
    resume(1, rows=ROWS.replace("26", "27"))
    assert "are not those of the checkpoint" in caplog.text


@pytest.mark.parametrize("upgraded", [False, True])
def test_changed_rows_or_settings_are_refused(resume, upgraded):
    with pytest.raises(InputError, match=r"data\.train: the rows"):
        resume(2, rows=ROWS.replace("26", "27"), upgraded=upgraded)
    with pytest.raises(InputError, match=r"data\.max_length was 16"):
        resume(2, "data.max_length=8", upgraded=upgraded)


def test_the_same_file_may_give_other_tokens_only_after_an_upgrade(resume, caplog):
    with pytest.raises(InputError, match=r"data\.train: the rows"):
        resume(2, other_tokens=True)
    resume(2, other_tokens=True, upgraded=True)
    assert "the same rows give other tokens" in caplog.text and "is now 99" in caplog.text


def test_a_file_saved_again_with_the_same_rows_is_the_same_data(resume, caplog):
    resume(2, rows=ROWS.replace("\n", "\r\n"))
    assert "tokens" not in caplog.text
