import csv
import io
import json
from functools import partial

import pytest

from lorafit.data.preferences import load_pairs
from lorafit.errors import InputError
from tests.data.conftest import marked
from tests.data.test_turns import FORGETS
from tests.tokenizer import tiny_tokenizer


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def sharegpt(speaker, text):
    return {"from": speaker, "value": text}


def table(row, separator=","):
    cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([map(str.title, row), cells])
    return text.getvalue()


GOOD, BAD = [user("Hi"), reply("Yes")], [user("Hi"), reply("No")]
PLAIN = {"prompt": "Hi", "chosen": "Yes", "rejected": "No"}
FORMS = {
    "text": PLAIN,
    "messages": {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
    "whole": {"chosen": GOOD, "rejected": BAD},
    "whole, beside its prompt": {"prompt": GOOD[:1], "chosen": GOOD, "rejected": BAD},
    "ultrafeedback": {"prompt": "Hi", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
    "one side whole": {"chosen": GOOD, "rejected": "No"},
    "sharegpt": {
        "conversations": [sharegpt("human", "Hi")],
        "chosen": sharegpt("gpt", "Yes"),
        "rejected": sharegpt("gpt", "No"),
    },
    "alpaca": {"instruction": "Hi", "input": "", "chosen_response": "Yes", "rejected_response": "No"},
    "messages with the reply": {"messages": GOOD, "chosen": "Yes", "rejected": "No"},
    "ms-swift": {"messages": GOOD, "rejected_response": "No"},
    "ms-swift's messages": {"messages": GOOD, "rejected_messages": BAD},
    "ms-swift's query": {"query": "Hi", "response": "Yes", "rejected_response": "No"},
    "formatted": {"prompt": "\n\nHuman: Hi\n\nAssistant:", "chosen": " Yes", "rejected": " No"},
    "transcripts": {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
}


@pytest.fixture
def pairs(read):
    return partial(read, load_pairs)


@pytest.fixture
def sides(pairs, tokenizer):
    return lambda rows, **settings: [marked(side, tokenizer) for pair in pairs(rows, **settings) for side in pair.sides]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_what_sft_makes_of_the_two_conversations(pairs, sides, shown, form):
    row, expected = FORMS[form], shown([{"messages": GOOD}, {"messages": BAD}])
    assert sides([row]) == expected and pairs([row]).notes == []
    for separator in ",;":
        assert sides(table(row, separator), name="rows.csv") == expected


def test_columns_may_be_mapped_and_the_system_prompt_and_tools_reach_both_sides(sides, shown):
    shared = {"system": "Be brief", "tools": [{"name": "add"}]}
    expected = shown([{"messages": side, **shared} for side in (GOOD, BAD)])
    columns = {"prompt": "q", "chosen": "a.good", "rejected": "a.bad"}
    assert sides([{"q": "Hi", "a": {"good": "Yes", "bad": "No"}, **shared}], columns=columns) == expected
    assert sides([FORMS["whole"] | shared]) == expected


def test_only_the_replies_after_the_common_start_are_trained(sides):
    start = [user("a"), reply("b"), user("c")]
    rows = [{"chosen": [*start, reply("d"), user("e"), reply("f")], "rejected": [*start, reply("g")]}]
    chosen, rejected = sides(rows)
    assert (chosen.count("«"), rejected.count("«")) == (2, 1)
    assert "«d</s>»" in chosen and "«f</s>»" in chosen and "«g</s>»" in rejected


def test_of_two_plain_texts_the_common_start_is_the_prompt(sides):
    rows = [{"chosen": "The sky is blue", "rejected": "The sky is green"}]
    assert sides(rows) == ["<s>The sky is «blue</s>»", "<s>The sky is «green</s>»"]


def test_a_pair_that_teaches_nothing_is_counted_and_dropped(pairs):
    long = "x" * 40
    rows = [
        PLAIN,
        PLAIN | {"rejected": "Yes"},
        {"chosen": GOOD, "rejected": GOOD},
        PLAIN | {"chosen": long + "a", "rejected": long + "b"},
        PLAIN | {"prompt": long},
        PLAIN | {"rejected": long},
    ]
    kept = pairs(rows, max_length=40)
    assert len(kept) == 2 and len(kept[1].rejected) == 40
    assert [note.partition(" (first")[0] for note in kept.notes[:4]] == [
        "data.train: 2 of 6 rows: dropped, as chosen and rejected are the same",
        "data.train: 1 of 6 rows: dropped, as chosen and rejected are the same within data.max_length=40",
        "data.train: 1 of 6 rows: dropped, with no token to train on within data.max_length=40",
        "data.train: 1 of 6 rows: cut at data.max_length=40",
    ]


def test_odd_transcripts_are_counted(pairs):
    sound, start = FORMS["transcripts"], "\n\nHuman: Hi\n\nAssistant: "
    kept = pairs([sound, sound | {"chosen": start}, sound | {"rejected": start.replace("Hi", "Ho") + "No"}])
    assert len(kept) == 1 and "2 of 3 rows: dropped" in kept.notes[0]


def test_a_side_that_is_served_as_several_texts_is_refused(pairs):
    row = {
        "chosen": [user("a"), reply("<think>why</think>b"), user("c"), reply("d")],
        "rejected": [user("a"), reply("e")],
    }
    with pytest.raises(InputError, match=r"later turns.*data\.allow_omissions"):
        pairs([row], tiny_tokenizer(FORGETS))
    assert len(pairs([row], tiny_tokenizer(FORGETS), allow_omissions=True)) == 1


def test_a_prompt_that_whole_conversations_lack_is_named(pairs):
    [note] = pairs([FORMS["whole"] | {"prompt": "Other"}]).notes
    assert "the column prompt is not used" in note


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "completion": "Yes"}, "a pair needs the columns chosen and rejected"),
        (PLAIN | {"rejected": " "}, "rejected is empty"),
        ({"chosen": GOOD, "rejected": [user("Hi"), reply("")]}, "with the rejected reply, message 2"),
        ({"chosen": "Yes", "rejected": "No"}, "the pair has no prompt"),
        ({"ticket": "Hi", "chosen": "It is", "rejected": "It is not"}, "the pair has no prompt"),
        ({"chosen": GOOD[1:], "rejected": BAD[1:]}, "the pair has no prompt"),
        ({"chosen": GOOD, "rejected": [user("Ho"), reply("No")]}, "differ at message 1, the user's"),
        ({"chosen": GOOD, "rejected": BAD[:1]}, "rejected has no reply"),
    ],
)
def test_a_bad_row_is_named_by_its_line(pairs, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        pairs([PLAIN, row])


@pytest.mark.parametrize("form", ["text", "whole", "sharegpt"])
def test_sft_points_to_dpo(load, form):
    with pytest.raises(InputError, match="`lorafit dpo`"):
        load([FORMS[form]])


def test_sft_still_trains_on_what_it_can_read_of_such_rows(load):
    assert "`lorafit dpo`" in load([FORMS["ultrafeedback"]]).train.notes[0]
    assert "dpo" not in str(load([PLAIN], columns={"completion": "chosen"}).train.notes)
