"""`lorafit benchmark` on a tiny model. It must run, whatever the figures are."""

import re

import numpy as np
import pytest

from lorafit.benchmark.work import answer_groups, long_sequence, mixed_lengths, short_examples, tool_calls
from lorafit.data.packing import computed_tokens, plan_packs
from lorafit.kernels.attention_schedule import CUDNN_FROM
from tests.commands import invoke


def test_a_contender_that_fails_costs_no_other_figure(tiny, tmp_path, monkeypatch):
    (tmp_path / "peft.py").write_text("import os\nos._exit(139)\n")  # a broken install, which kills its process
    monkeypatch.syspath_prepend(tmp_path)
    words = ["--tokens", 256, "--layers", 1, "--rounds", 1, "--batches", 1, "--work", "long,mixed", "--profile"]
    result = invoke("benchmark", tiny("qwen3"), "--only", "peft,lorafit", *words)
    assert result.exit_code == 1 and "peft failed" in result.output
    for work in ("long", "mixed"):
        assert re.search(rf"^ *{work} +lorafit +[1-9][\d,]* ", result.output, re.MULTILINE), result.output
    assert "aten::" in result.output


@pytest.mark.parametrize("flag", ["--only", "--work"])
def test_an_unknown_name_is_refused(tiny, flag):
    result = invoke("benchmark", tiny("qwen3"), flag, "fastest")
    assert result.exit_code == 2 and f"{flag}: there is no 'fastest'" in result.output


@pytest.mark.parametrize("make", [long_sequence, short_examples, mixed_lengths])
def test_each_step_is_full(make):
    for batch in make(1000, 4096, 20).batches:
        assert 4095 <= sum(map(len, batch)) <= 4096
        assert all(example.target_count for example in batch)


def test_mixed_packs_need_both_attention_kernels():
    for batch in mixed_lengths(1000, 4096, 3).batches:
        assert set(np.array([len(example) for example in batch]) >= CUDNN_FROM) == {True, False}


@pytest.mark.parametrize(("make", "saving"), [(tool_calls, 11.45), (answer_groups, 1.58), (short_examples, 1)])
def test_works_share_as_much_as_the_data_that_they_imitate(make, saving):
    work = make(49152, 4096, 20)
    computed = np.mean([computed_tokens(plan_packs(batch, 4096)) for batch in work.batches])
    assert work.tokens / computed == pytest.approx(saving, rel=0.05)
