"""GRPO's rows: the reference goes to the rewards and never to the model."""

import pyarrow
import pyarrow.parquet
import pytest

from lorafit.data.prompts import column_names, load_prompts
from lorafit.errors import InputError

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "SECRET"}
PROMPT = "<s><turn>user\nQ</s>\n<turn>assistant\n"


@pytest.fixture
def prompts(read):
    return lambda rows, **settings: read(load_prompts, rows, **settings)


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "Answer": "SECRET"},
        {"prompt": "Q", "completion": "SECRET"},
        {"prompt": "Q", "input": "for the reward", "ground_truth": "SECRET"},
        {"prompt": [USER, REPLY]},
        {"messages": [USER, REPLY]},
        {
            "messages": [
                USER,
                {"role": "assistant", "function_call": {"name": "f"}},
                {"role": "tool", "content": "SECRET"},
                REPLY,
            ]
        },
        {"instruction": "Q", "input": "", "output": "SECRET"},
    ],
)
def test_the_reference_reaches_the_reward_and_not_the_prompt(prompts, tokenizer, row):
    [prompt] = prompts([row])
    assert (prompt.text, tokenizer.decode(prompt.tokens), prompt.columns["answer"]) == ("Q", PROMPT, "SECRET")
    assert not prompt.columns.keys() & {"prompt", "completion"}


def test_verl_rows(prompts, tokenizer, tmp_path):
    row = {
        "data_source": "gsm8k",
        "prompt": [USER],
        "reward_model": {"ground_truth": "7"},
        "extra_info": {"answer": "long"},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "verl.parquet")
    [prompt] = prompts(None, name="verl.parquet")
    assert tokenizer.decode(prompt.tokens) == PROMPT
    assert prompt.columns == {key: row[key] for key in row if key != "prompt"} | {"answer": "7"}


def test_earlier_turns_stay_and_other_columns_keep_their_values(prompts, tokenizer):
    rows = [
        {"messages": [USER, REPLY, USER | {"content": "R"}], "Tests": [1, 2], "answer": 0},
        {"prompt": "Q", "tests": []},
    ]
    loaded = prompts(rows)
    assert loaded[0].text == "R" and "SECRET" in tokenizer.decode(loaded[0].tokens)
    assert loaded[0].columns == {"Tests": [1, 2], "tests": [1, 2], "answer": 0}
    assert column_names(loaded) == {"tests"}


def test_mapped_columns(prompts):
    [prompt] = prompts([{"task": "Q", "gold": "7", "answer": "no"}], columns={"prompt": "task", "answer": "gold"})
    assert (prompt.text, prompt.columns["answer"]) == ("Q", "7")


def test_prompts_that_leave_no_room_are_dropped_and_counted(prompts):
    rows = [{"prompt": "Q" * length} for length in (10, 11, 1)]
    loaded = prompts(rows, max_length=40, sections={"task": "grpo", "rollout": {"max_new_tokens": 10}})
    assert [len(prompt.tokens) for prompt in loaded] == [30, 21]
    assert "1 of 3 rows: dropped" in loaded.notes[0] and "line 2" in loaded.notes[0]


def test_a_row_without_a_question_is_reported(prompts):
    with pytest.raises(InputError, match="line 1: there is no user message"):
        prompts([{"messages": [REPLY]}])


def test_an_object_reaches_the_reward_with_its_order_and_its_nulls(prompts, tmp_path):
    truth = {"z": 1, "a": None, "tests": [{"out": None, "in": "1"}]}
    row = {"prompt": "Q", "reward_model": {"ground_truth": truth}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    for [prompt] in (prompts([row]), prompts([], train=str(tmp_path / "rows.parquet"))):
        assert repr(prompt.columns["answer"]) == repr(prompt.columns["reward_model"]["ground_truth"]) == repr(truth)
