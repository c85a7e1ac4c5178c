"""Each shape of row gives the tokens of the same conversation written as messages."""

import json
from pathlib import Path

import pytest

from lorafit.config.engine import ModelConfig
from lorafit.data.chat.renderer import Renderer
from lorafit.data.prompts import load_prompts
from lorafit.data.sft import load_sft
from lorafit.errors import InputError
from lorafit.models.tokenizer import load_tokenizer

SHARED = Path(__file__).parents[3] / "shared/data"
USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
GOOD = {"prompt": "Q", "completion": "A"}
PLAIN = "<s><turn>user\nQ</s>\n<turn>assistant\n«A</s>»\n"


@pytest.mark.parametrize(
    "row",
    [
        GOOD,
        {"messages": [USER, REPLY], "prompt": "a summary", "text": "rendered"},
        {"messages": json.dumps([USER, REPLY])},
        {" Messages": [{"Role": " User ", "Content": "Q"}, REPLY | {"role": "ASSISTANT", "tool_calls": None}]},
        {"messages": [USER | {"content": [{"type": "text", "text": "Q"}]}, REPLY]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "tools": "[]"},
        {"instruction": "Q", "input": "", "output": "A", "text": "with a preamble"},
        {"question": "Q", "answer": "A", "solution": "other"},
        {"input": "Q", "output": "A"},
        {"prompt": [USER], "completion": [REPLY]},
        {"prompt": [USER], "reward_model": {"ground_truth": "1"}, "extra_info": {"answer": "A"}},
    ],
)
def test_shapes_are_found(shown, row):
    assert shown([row]) == [PLAIN]


def test_alpaca_input_system_and_history(shown):
    row = {"instruction": "Do", "input": "this", "output": 42, "system": "S", "history": [["Q", "A"]]}
    system, later = {"role": "system", "content": "S"}, [USER | {"content": "Do\n\nthis"}, REPLY | {"content": "42"}]
    assert shown([row]) == shown([{"messages": [system, USER, REPLY, *later]}])


def test_replies_inside_a_prompt_are_context(shown):
    [text] = shown([{"prompt": [USER, REPLY, USER], "completion": "B"}])
    assert text.count("«") == 1 and "«B</s>»" in text


def test_columns_map_any_other_shape(shown):
    row = {"Text": "Q", "meta": {"label": "A"}, "messages": "not these"}
    assert shown([row], columns={"question": "text", "completion": "meta.label"}) == [PLAIN]
    assert shown([GOOD | {"body": "ab"}], columns={"text": "body"}) == ["<s>«ab</s>»"]


@pytest.mark.parametrize(
    ("columns", "asked"),
    [
        ({"question": "Q", "Context": "C"}, "Q\n\nC"),
        ({"input": "Q", "context": ["C", "D"]}, "Q\n\nC\n\nD"),
        ({"instruction": "Q", "input": "I", "context": "C"}, "Q\n\nI\n\nC"),
        ({"prompt": "Q", "context": float("nan")}, "Q"),
    ],
)
def test_a_context_joins_the_prompt(shown, columns, asked):
    assert shown([columns | {"answer": "A"}]) == [PLAIN.replace("Q", asked)]


@pytest.mark.parametrize(
    "column",
    [
        {"question": "another"},
        {"video_title": "T"},
        {"source": "a sentence that is to be translated"},
        {"label": 7},
    ],
    ids=str,
)
def test_a_column_that_may_change_the_meaning_is_named(load, column):
    [name] = column
    [note] = load([GOOD, GOOD | column]).train.notes
    assert f"the column {name} is not used" in note and "line 2" in note
    assert load([GOOD | column], ignore_columns=[name.upper()]).train.notes == []


def test_bookkeeping_and_empty_columns_are_not_named(load):
    assert (
        load([GOOD | {"question_id": 7, "Source": "web", "images": [], "notes": "", "label": True}]).train.notes == []
    )
    assert load([GOOD], ignore_columns=["imgaes"]).train.notes == ["data.ignore_columns: no row has imgaes"]


def test_grpo_names_only_the_columns_that_a_model_would_need(read):
    [note] = read(load_prompts, [{"question": "Q", "answer": "A", "tests": "T", "passage": "P"}]).notes
    assert "the column passage is not used" in note
    with pytest.raises(InputError, match="would not see choices"):
        read(load_prompts, [{"question": "Q", "answer": "A", "choices": ["yes", "no"]}])


@pytest.mark.parametrize(
    "column",
    [
        {"image": {"path": "a.png"}},
        {"image_url": "a.png"},
        {"Choices": ["yes", "no"]},
        {"passage": "P"},
        {"input": "I"},
        {"Option_B": "no"},
        {"context": {"title": "T"}},
    ],
    ids=str,
)
def test_a_question_about_what_the_model_would_not_see_is_refused(load, column):
    [name] = map(str.lower, column)
    with pytest.raises(InputError, match=rf"line 2: .*{name}.*data.ignore_columns=\[{name}\]"):
        load([GOOD, GOOD | column])
    assert load([GOOD | column], ignore_columns=[name]).train.notes == []
    assert f"column {name} is not used" in load([GOOD | column], allow_unused_columns=True).train.notes[0]


def test_options_in_lettered_columns_are_refused_but_the_numbers_of_a_sum_are_not(load):
    with pytest.raises(InputError, match=r"would not see a\. .*write the options there"):
        load([GOOD | dict(zip("ABCD", "wxyz", strict=True))])
    assert len(load([GOOD | {"a": 3, "b": 4}]).train) == 1


def test_choices_are_added_when_asked_and_need_not_be_if_the_prompt_has_them(load, shown):
    row = GOOD | {"choices": ["yes", "no"]}
    assert shown([row], columns={"input": "choices"}) == [PLAIN.replace("Q", "Q\n\nyes\n\nno")]
    assert load([row | {"prompt": "yes or no?"}]).train.notes == []


@pytest.mark.parametrize("name", ["label", "label_text", "sentiment"])
def test_labelled_text_is_refused_with_the_columns_of_a_classifier(load, shown, name):
    rows = [{"text": "Q", name: "A"}]
    with pytest.raises(InputError, match=f"data.columns='{{prompt: text, completion: {name}}}'"):
        load(rows)
    assert shown(rows, columns={"prompt": "text", "completion": name}) == [PLAIN]
    assert shown(rows, columns={"text": "text"}) == ["<s>«Q</s>»"]


def test_a_reference_that_rewards_get_in_another_spelling_is_counted(read):
    rows = '{"prompt": "Q", "answer": 3.1}\n{"prompt": "Q", "answer": 3.10}'
    assert "1 of 2 rows: answer is a number" in read(load_prompts, rows).notes[0]


def test_a_reply_that_is_labelled_bad_is_not_trained_on(load, shown):
    rows = [GOOD | {"label": True}, GOOD | {"completion": "B", "label": False}]
    assert shown(rows) == shown("prompt,completion,label\nQ,A,TRUE\nQ,B,FALSE", name="a.csv") == [PLAIN]
    assert "1 of 2 rows: left out, as label marks the reply as bad" in load(rows).train.notes[0]
    assert len(shown(rows, ignore_columns=["label"])) == len(shown(rows, columns={"completion": "label"})) == 2


@pytest.mark.parametrize(("name", "good", "bad"), [("rating", "up", "Down"), ("feedback", "thumbs up", "thumbs_down")])
def test_a_reply_that_is_rated_down_is_not_trained_on(shown, name, good, bad):
    assert shown([{"question": "Q", "answer": "A", name: good}, {"question": "Q", "answer": "B", name: bad}]) == [PLAIN]


@pytest.mark.parametrize(("name", "bad"), [("label", 0), ("label", "0"), ("rating", -1), ("score", 0.0)])
def test_a_number_that_may_be_a_class_or_a_thumb_is_refused(load, shown, name, bad):
    rows = [GOOD | {name: 1}, GOOD | {"completion": "B", name: bad}]
    with pytest.raises(InputError, match=rf"line 2: .*data.columns.rating={name}.*data.ignore_columns=\[{name}\]"):
        load(rows)
    assert shown(rows, columns={"rating": name}) == [PLAIN] and len(shown(rows, ignore_columns=[name])) == 2


def test_a_few_empty_replies_are_counted(load):
    train = load([GOOD] * 38 + [GOOD | {"completion": ""}, {"messages": [USER, REPLY | {"content": " "}]}]).train
    assert len(train) == 38 and "2 of 40 rows: left out, with an empty reply" in train.notes[0]


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ("<s><turn>user\nQ</s>\n<turn>assistant\n", "A"),
        ("<turn>user\nQ</s>\n<turn>assistant\n", "A</s>\n"),
        ("Q", "A</s>"),
        ("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n", "A<|im_end|>\n"),
        ("<|im_start|>user\nQ<|im_end|>\n", "A"),
        ("<bos><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\n", "A<end_of_turn>"),
        ("<s>[INST] Q [/INST]", "A </s>"),
        ("\n\nHuman: Q\n\nAssistant:", " A"),
    ],
)
def test_a_formatted_prompt_is_not_wrapped_again_and_its_reply_ends_once(shown, read, tokenizer, prompt, completion):
    rows = [{"prompt": prompt, "completion": completion}]
    assert [text.rstrip() for text in shown(rows)] == [PLAIN.rstrip()]
    assert tokenizer.decode(read(load_prompts, rows)[0].tokens) == PLAIN.partition("«")[0]


def test_a_formatted_prompts_earlier_turns_are_context_and_it_may_begin_the_reply(shown):
    system = {"role": "system", "content": "S"}
    row = {"prompt": "[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s><s>[INST] Q [/INST] It is ", "completion": "B"}
    assert shown([row]) == shown([{"prompt": [system, USER, REPLY, USER], "completion": "It is B"}])


@pytest.mark.parametrize(
    "prompt", ["Human: Hi\n\nAssistant: Hello\n\nWho spoke first?", "[INST] is what?", "<turn> is what?"]
)
def test_a_question_about_a_format_is_a_question(shown, prompt):
    assert shown([GOOD | {"prompt": prompt}]) == [PLAIN.replace("Q", prompt)]


def test_each_spelling_of_a_tool_call(shown):
    call, tool = {"name": "add", "arguments": {"a": 1}}, {"name": "add", "parameters": {}}
    as_text = call | {"arguments": '{"a": 1}'}
    rows = [
        {
            "messages": [
                USER,
                {"role": "assistant", "tool_calls": [{"function": as_text}]},
                {"role": "tool", "content": "2"},
                REPLY,
            ],
            "tools": [{"type": "function", "function": tool}],
        },
        {
            "messages": [
                USER,
                REPLY | {"content": None, "function_call": as_text},
                {"role": "function", "content": "2"},
                REPLY,
            ],
            "functions": [tool],
        },
        {
            "conversations": [
                USER,
                {"from": "function_call", "value": json.dumps(call)},
                {"from": "observation", "value": "2"},
                REPLY,
            ],
            "tools": json.dumps([tool]),
        },
    ]
    [text] = set(shown(rows))
    assert f"assistant\n«{json.dumps(call)}</s>»\n<turn>tool\n2</s>" in text and json.dumps(tool) in text


def test_ids_and_labels_need_no_tokenizer(make_config):
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, 8]},
        {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]},
    ]
    config = make_config(rows)
    assert load_tokenizer(ModelConfig(path=config.model.path)) is None
    assert [
        (example.tokens.tolist(), example.is_target.tolist())
        for example in load_sft(config, Renderer.new(config)).train
    ] == [
        ([5, 6, 7, 8], [False, False, True, True]),
        ([5, 6], [False, True]),
    ]
    with pytest.raises(InputError, match=r"model\.path: .* has no tokenizer"):
        load_sft(make_config([GOOD]), Renderer.new(config))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 9001]}, "id 9001, outside the model's vocabulary of 1\\d\\d tokens"),
        ({"input_ids": [1, -1]}, "id -1"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2], "labels": [2]}, "labels has 1 entries"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "do not shift"),
        ({"ticket": "Q", "reply": "A"}, "ticket, reply.*data.columns"),
        ({"prompt": "Q", "completion": None, "text": "Q"}, "prompt has no reply"),
        ({"prompt": "Q", "completion": " "}, "completion is empty"),
        ({"prompt": "Q", "completion": float("nan")}, "completion should be text, not missing"),
        ({"prompt": "Q", "response": "A", "answer": "B"}, "response or answer"),
        ({"text": "Q", "output": "A"}, "is text the prompt for output"),
        (GOOD | {"Prompt": "R"}, "differ only in case"),
        (GOOD | {"prompt": "\ud83d"}, "half of a character"),
        ({"messages": [USER | {"images": ["a.png"]}, REPLY]}, "the row has an image, and"),
        ({"messages": [USER]}, "no assistant message"),
        ({"messages": [USER, {"role": "assistant"}]}, "message 2: its content should be text, not missing"),
        ({"messages": [USER, REPLY | {"role": "asistant"}]}, "the role 'asistant'"),
        ({"messages": [USER, REPLY | {"weight": 0.5}]}, "weight should be 0"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}, REPLY]}, "the row has an image, and"),
        ({"messages": [USER, REPLY | {"tool_calls": [{"name": "f", "arguments": "{a"}]}]}, "arguments of f"),
        (GOOD | {"deep": json.loads("[" * 40 + "]" * 40)}, "nested more than 32"),
        ("a string", "should be an object"),
    ],
)
def test_a_bad_row_is_reported_by_file_and_line(load, row, cause):
    with pytest.raises(InputError, match=rf"^\S*rows\.jsonl, line 2: .*{cause}"):
        load([GOOD, row, GOOD], vocab_size=101)


def test_bad_rows_are_reported_together_or_skipped_and_counted(load):
    rows = [GOOD, {"prompt": "Q"}, GOOD, {"messages": []}]
    with pytest.raises(InputError, match=r"line 2: .*\n.*line 4: "):
        load(rows)
    train = load(rows, skip_bad_rows=True).train
    assert (
        len(train) == 2 and "2 of 4 rows: skipped" in train.notes[0] and "line 2: prompt has no reply" in train.notes[0]
    )


def test_rows_that_are_cut_or_left_without_a_target_are_counted(load):
    long_prompt, long_reply = GOOD | {"prompt": "Q" * 50}, GOOD | {"completion": "A" * 50}
    train = load([GOOD, long_prompt, long_reply, long_prompt], max_length=30).train
    assert [(len(example), example.target_count) for example in train] == [(24, 2), (30, 9)]
    assert "2 of 4 rows: dropped" in train.notes[0] and "line 2" in train.notes[0]
    assert "1 of 4 rows: cut" in train.notes[1]
    with pytest.raises(InputError, match=r"no rows left to use\n.*data\.max_length=30"):
        load([long_prompt], max_length=30)


def test_the_tokens_that_a_cut_loses_are_given(load):
    note = load([GOOD, GOOD | {"completion": "A" * 477}], max_length=30).train.notes[-1]
    assert "470 of 524 tokens (90%), and 469 of 480 tokens to train on (98%)" in note


@pytest.mark.skipif(not SHARED.exists(), reason="needs the public samples in ../shared/data")
@pytest.mark.parametrize("file", sorted(SHARED.glob("sft/*")), ids=lambda file: file.name)
def test_public_files_load_whole(load, file):
    rows = json.loads(file.read_bytes()) if file.suffix == ".json" else file.read_bytes().splitlines()
    train = load(None, train=str(file), max_length=100_000).train
    assert len(train) == len(rows) and train.notes == []
    assert all(0 < example.target_count < len(example) - 10 for example in train)


@pytest.mark.parametrize(
    ("columns", "harmless", "message"),
    [
        ({"Answer A": "yes", "Answer B": "no"}, {"answer_1": "yes"}, "would not see answer a"),
        ({"Stars": 2}, {"Stars": 4}, "stars is 2, which may mark a bad reply"),
        ({"Conversation ID": 7, "Turn": 2}, {"Conversation ID": 7, "Turn": 1}, "would not see the turns before it"),
        ({"Set": "Test"}, {"Set": "train"}, "Rename the column to split"),
    ],
)
def test_a_column_that_changes_what_a_row_teaches_is_refused(load, columns, harmless, message):
    with pytest.raises(InputError, match=message):
        load([GOOD | columns])
    assert len(load([GOOD | harmless]).train) == len(load([GOOD | columns], ignore_columns=list(columns)).train) == 1


def test_a_spreadsheets_error_is_no_reply(load):
    with pytest.raises(InputError, match=r"line 3: completion is the spreadsheet error #N/A"):
        load("prompt,completion,note\nQ,A,#REF!\nR,#N/A,\n", name="rows.csv")
    assert len(load("prompt,completion\nR,#N/A\n", name="rows.csv", csv_verbatim=True).train) == 1


def test_a_greeting_after_the_system_message_is_context(shown):
    said = {"system": "S", "assistant": "Welcome", "user": "Q"}
    messages = [{"role": role, "content": text} for role, text in [*said.items(), ("assistant", "A")]]
    [text] = shown([{"messages": messages}])
    assert "Welcome" in text.partition("«")[0] and text.count("«") == 1
