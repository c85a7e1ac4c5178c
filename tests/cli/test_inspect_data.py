"""`lorafit inspect-data` shows what the model will see."""

import json

import pytest

from tests.commands import invoke
from tests.tokenizer import save_tiny_tokenizer


@pytest.fixture
def inspect(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 102}')

    def run(rows, *words):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return invoke("inspect-data", "--model", tmp_path, "--data", tmp_path / "rows.jsonl", *words)

    return run


def test_examples_lengths_losses_and_packing(inspect):
    rows = [{"input_ids": [7] * length, "labels": [-100, -100] + [7] * (length - 2)} for length in (3, 5, 8, 20)]
    result = inspect(rows, "data.max_length=8", "train.batch_size=4", "train.share_prefixes=false", "--examples", "1")
    assert "Example 1: 3 tokens\n 7 7[[ 7]]" in result.stdout and "Example 2" not in result.stdout
    bins = [line.split()[:4] for line in result.stdout.splitlines() if " - " in line]
    assert bins == [["3", "-", "4", "1"], ["5", "-", "8", "2"], ["9", "-", "16", "0"], ["17", "-", "32", "1"]]
    assert "4 examples and 24 tokens" in result.stdout and "1 of 4 rows: cut" in result.stderr
    assert "3.0 micro-batches of 8 tokens to 100%" in result.stdout and "75% real tokens" in result.stdout


def test_text_stays_text(inspect, tmp_path):
    save_tiny_tokenizer(tmp_path, special=["\x1b"])
    output = inspect([{"prompt": "[bold]a[/b] :smile:", "completion": "\x1b[2J"}]).output
    assert "[bold]a[/b] :smile:" in output and "[[\\x1b[2J</s>]]" in output and "\x1b" not in output


def test_grpo_prompts_and_what_rewards_get(inspect, tmp_path):
    save_tiny_tokenizer(tmp_path)
    output = inspect([{"question": "Q", "answer": "7"}], "task=grpo", "grpo.reward=gsm8k").output
    assert "Q</s>\n<turn>assistant\n\nFor rewards, answer: '7'" in output


def test_a_bad_row_exits_2(inspect):
    result = inspect([{"input_ids": [1, 2]}, {"input_ids": "no"}])
    assert result.exit_code == 2 and "rows.jsonl, line 2" in result.stderr


def test_the_saving_from_shared_prefixes(inspect):
    rows = [{"input_ids": [7] * 99 + [last] * 101} for last in (8, 9)]
    assert "Shared prefixes save 2" in inspect(rows, "train.batch_size=2").stdout  # about 99 of 400 tokens
    assert "Shared prefixes: off" in inspect(rows, "train.share_prefixes=false").stdout
