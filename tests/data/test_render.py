"""`Engine.render` and `Engine.prompt` give the tokens that a run would use."""

import pytest

from lorafit.data.prompts import render_prompt
from lorafit.data.sft import render_row
from lorafit.errors import InputError
from tests.data.test_omissions import ENDED
from tests.data.test_turns import FORGETS, chat
from tests.tokenizer import renderer_for, tiny_tokenizer

ROW = {"prompt": "Q", "completion": "A"}
NO_SYSTEM = ENDED.replace("messages %", "messages if m.role != 'system' %")


@pytest.fixture
def renderer(make_config):
    return lambda *template: renderer_for(make_config(None), tiny_tokenizer(*template))


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        *chat("a", "<think>why</think>b", "c", "d"),
        {"text": "word " * 40},
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
    ],
)
def test_a_row_gives_the_datums_of_an_sft_run(load, renderer, row):
    expected = load([row], tiny_tokenizer(FORGETS), max_length=99, truncate=False).train
    assert [(each.tokens.tolist(), each.weights.tolist()) for each in render_row(renderer(FORGETS), row, 99)] == [
        (each.tokens.tolist(), each.is_target.astype(float).tolist()) for each in expected
    ]


def test_settings_are_keys_of_the_data_section_and_a_label_is_left_to_the_caller(renderer):
    row, columns = {"q": "Q", "a": "A", "system": "S", "label": 0}, {"prompt": "q", "completion": "a"}
    with pytest.raises(InputError, match="or allow_omissions=true"):
        render_row(renderer(NO_SYSTEM), row, 99, columns=columns)
    [datum] = render_row(renderer(NO_SYSTEM), row, 99, columns=columns, allow_omissions=True)
    assert datum.target_count == 2


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (ROW | {"completion": "A" * 99}, {}, "row: has 122 tokens, and the engine's max_length is 99"),
        (ROW | {"choices": ["x", "y"]}, {}, "row: the model would not see choices"),
        ([ROW], {}, "row: a row should be an object"),
        (ROW, {"shuffle": False}, "shuffle: render takes only"),
        (ROW, {"split_turns": "maybe"}, "split_turns: "),
    ],
)
def test_a_row_that_cannot_be_rendered_whole_is_refused(renderer, row, settings, message):
    with pytest.raises(InputError, match=message):
        render_row(renderer(), row, 99, **settings)


def test_a_prompt_is_what_transformers_serves(renderer):
    [row], tools, served = chat("a", "b", "c"), [{"type": "function", "function": {"name": "add"}}], renderer()
    expected = tiny_tokenizer().apply_chat_template(row["messages"], tools=tools, add_generation_prompt=True)
    assert render_prompt(served, row["messages"], tools) == expected["input_ids"]
    with pytest.raises(InputError, match="messages: give a list"):
        render_prompt(served, "Hello", None)
    with pytest.raises(InputError, match="leaves out a system message"):
        render_prompt(renderer(NO_SYSTEM), [{"role": "system", "content": "S"}, *row["messages"]], None)
