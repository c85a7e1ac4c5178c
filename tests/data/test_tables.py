"""CSV and TSV: cells come back as they were written, or a message says why not."""

import csv
import json
import random

import pytest

from lorafit.config.data import DataConfig
from lorafit.data.readers.table import read_table_rows
from lorafit.errors import InputError

PIECES = [
    *('"', '""', ",", ";", "|", "\t", "\n", "\r", "\r\n", " ", "\\", "'", "```", "\u2028", "\0", "é", "a", "NA", "008"),
    *("text", "prompt,completion", "problem\tsolution", "\n| Input | Output |\n|--|--|\n", "[{"),
]
DIALECTS = {
    "excel.csv": {"dialect": "excel"},
    "unix.csv": {"dialect": "unix"},
    "excel-tab.tsv": {"dialect": "excel-tab"},
    "tabs.csv": {"delimiter": "\t"},
    "semicolons.csv": {"delimiter": ";"},
    "bars.csv": {"delimiter": "|", "quoting": csv.QUOTE_NONNUMERIC},
}
HEADERS = [["text"], ["prompt", "completion"], ["id", "Question", "answer", "category"]]
MESSAGES = [{"role": "system", "content": "S"}, {"role": "user", "content": "It's Q"}]


@pytest.fixture
def read(tmp_path):
    """The cells of each row, and the warnings about the file."""

    def read(name, text=None, **settings):
        if text is not None:
            (tmp_path / name).write_text(text, newline="")
        notes = []
        rows = read_table_rows(tmp_path / name, {}, DataConfig(train=name, **settings), notes)
        return [list(row.fields.values()) for row in rows], notes

    return read


def write(path, rows, **dialect):
    with path.open("w", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def tidied(cell):
    cell = cell.replace("\r\n", "\n")
    return cell if "\n" in cell else cell.strip()


@pytest.mark.parametrize("name", DIALECTS)
def test_arbitrary_cells_come_back(read, tmp_path, name):
    generator = random.Random(0)
    for _ in range(150):
        header = generator.choice(HEADERS)
        cells = [
            ["".join(generator.choices(PIECES, k=generator.randrange(6))) for _ in header]
            for _ in range(generator.randint(1, 8))
        ]
        rows = [row for row in cells if "".join(row).strip() and [cell.strip() for cell in row] != header]
        write(tmp_path / name, [header, *rows], **DIALECTS[name])
        try:
            assert read(name)[0] == [[tidied(cell) for cell in row] for row in rows]
        except InputError as error:  # right only if the file is also a whole table with its quotes as text
            lines = (tmp_path / name).read_text().split("\n")
            assert all(line.count("\t") >= len(header) - 1 for line in lines if line.strip()), error
            assert "data.csv_quoting=standard" in str(error)
        assert read(name, csv_verbatim=True, csv_quoting="standard")[0] == rows


def test_a_row_of_known_words_is_not_the_header(read):
    assert read("a.csv", "prompt,completion,category\nQ,A,x\nproblem,solution,text\nR,B,y\n") == (
        [["Q", "A", "x"], ["problem", "solution", "text"], ["R", "B", "y"]],
        [],
    )


def test_a_markdown_table_in_a_cell_is_not_the_header(read):
    cell = "See:\n| Input | Output | Text |\n|---|---|---|\n| 1 | 2 | 3 |"
    assert read("a.csv", f'prompt,completion\nQ,"{cell}"\n') == ([["Q", cell]], [])


@pytest.mark.parametrize("above", ["Text\n\n", "Query,select 1,today\n", "ticket,reply\nhelp,me\n"])
def test_lines_that_might_be_rows_are_not_passed_over_in_silence(read, above):
    rows, [note] = read("a.csv", above + "prompt,completion\nQ,A\n")
    assert rows == [["Q", "A"]] and "the lines above it are not read" in note


def test_a_second_header_that_is_read_as_a_row_is_named(read):
    assert "line 2: looks like a second header" in read("a.csv", "Input,Output\nprompt,completion\nQ,A\n")[1][0]


def test_the_header_of_a_joined_file_is_left_out_and_counted(read):
    rows, [note] = read("a.csv", "prompt,completion\nQ,A\n\ufeffprompt,completion\nR,B\n")
    assert rows == [["Q", "A"], ["R", "B"]] and "(1, from line 3)" in note


@pytest.mark.parametrize(
    "rows",
    [
        [['"Open', "A"], ["R", "B"], ["S", "C"]],
        [['"Hi," he said', "A"]],
        [['"Hello"', "A"]],
        [['"Open', "A"], ["R", "B"], ['shut"', 'a 5" nail']],
    ],
)
def test_quotes_in_an_unquoted_tsv_are_text(read, rows):
    found, [note] = read("a.tsv", "".join("\t".join(row) + "\n" for row in [["prompt", "completion"], *rows]))
    assert found == rows and "line 2" in note


def test_a_quote_that_may_join_rows_is_never_silent(read):
    text = 'prompt\tcompletion\n"Open\tA\nR\tB\nshut"\tC\n'
    with pytest.raises(InputError, match=r"line 2: a quote joins lines.*data\.csv_quoting=none"):
        read("a.tsv", text)
    assert read("a.tsv", csv_quoting="none") == ([['"Open', "A"], ["R", "B"], ['shut"', "C"]], [])
    assert read("a.tsv", csv_quoting="standard") == ([["Open\tA\nR\tB\nshut", "C"]], [])
    assert "a quote joins lines" in read("a.csv", text.replace("\t", ","))[1][0]


def test_trimmed_cells_are_counted_where_they_are_used(load):
    [note] = load("id,prompt,completion\n 1,Q,A\n2,Q, A\n", name="a.csv").train.notes
    assert "1 of 2 rows: spaces around a cell" in note and "line 3" in note


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_hold_a_list_of_messages(shown, tmp_path, spell):
    reply = [{"role": "assistant", "content": "A"}]
    write(tmp_path / "a.csv", [["prompt", "completion"], [spell(MESSAGES), spell(reply)], ["Q", '[{"a": 1}]']])
    expected = shown([{"messages": MESSAGES + reply}, {"prompt": "Q", "completion": '[{"a": 1}]'}])
    assert shown(None, name="a.csv") == expected


def test_messages_that_json_holds_as_text_are_messages_unless_they_answer_plain_words(load, shown):
    reply = [{"role": "assistant", "content": "A"}]
    expected = shown([{"messages": MESSAGES + reply}])
    assert shown([{"prompt": json.dumps(MESSAGES), "completion": json.dumps(reply)}]) == expected
    rows = [{"prompt": "Write a chat", "completion": json.dumps(MESSAGES)}]
    assert f"«{json.dumps(MESSAGES)}</s>»" in shown(rows)[0] and "spells a list of" in load(rows).train.notes[0]


def test_a_cell_of_messages_that_is_cut_short_is_refused(load, tmp_path):
    write(tmp_path / "a.csv", [["prompt", "completion"], [json.dumps(MESSAGES)[:-3], "A"]])
    with pytest.raises(InputError, match="line 2: prompt looks like a list of messages"):
        load(None, name="a.csv")
