"""A file as people save it gives the clean file's tokens, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import uuid
from decimal import Decimal

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from lorafit.data.readers import text as text_file
from lorafit.data.row import MAX_CHARACTERS
from lorafit.errors import InputError

ROWS = [
    {"prompt": 'Say "café", twice; please', "completion": "NA"},
    {"prompt": "008", "completion": "  one\n\ntwo\u2028three"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2)


def table(header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


SAVED = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "windows.jsonl": LINES.replace("\n", "\r\n  \r\n"),
    "array.jsonl": ARRAY,
    "lines.json": LINES,
    "indented.json": "".join(json.dumps(row, indent=2) for row in ROWS),
    "packed.JSONL.GZ": gzip.compress(LINES.encode()),
    "plain.csv": table(),
    "windows.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": table().replace("\n", "\r"),
    "excel.tsv": table(delimiter="\t").encode("utf-16"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";") + ";\n\n",
    "titled.csv": 'Text\nExported "today\n\n' + table((" Prompt", "COMPLETION ")),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "packed.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "packed.tsv.bz2": bz2.compress(table(delimiter="\t").encode()),
    "packed.json.xz": lzma.compress(ARRAY.encode()),
    "packed.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it(shown, load, name):
    assert shown(SAVED[name], name=name) == [
        f"<s><turn>user\n{row['prompt']}</s>\n<turn>assistant\n«{row['completion']}</s>»\n" for row in ROWS
    ]
    assert load(SAVED[name], name=name).train.fingerprint == load(ROWS).train.fingerprint


@pytest.mark.parametrize("name", ["utf16.jsonl", "windows.jsonl", "array.jsonl", "windows.csv"])
def test_rows_and_characters_may_straddle_pieces(load, monkeypatch, name):
    expected = load(ROWS).train.fingerprint
    monkeypatch.setattr(text_file, "PIECE_BYTES", 3)
    monkeypatch.setattr(text_file, "MAX_CHARACTERS", 100)
    assert load(SAVED[name], name=name).train.fingerprint == expected


BROKEN = {
    "latin.csv": (table().replace("\u2028", "").encode("cp1252"), "line 2: is not UTF-8"),
    "comma.csv": (table() + "a,b,c\n", "line 6: the row has 3 cells"),
    "short.csv": (table() + "a\n", "line 6: the row has 1 cells"),
    "quote.csv": (table() + 'a,"b\nc,d\n', "line 6: .*quote"),
    "twice.csv": (table(("prompt", "Prompt")), "two columns are named prompt"),
    "unknown.csv": (table(("ticket", "reply")), "'ticket,reply'.*data.columns"),
    "labelled.csv": ("file,kind\na,text\nb,image\n", "'file,kind'.*data.columns"),
    "empty.csv": ("", "has no rows"),
    "empty.jsonl": ("\n", "has no rows"),
    "cut.jsonl": (LINES + '\n{"prompt": "a\n' + LINES, "line 4: the row is not valid JSON"),
    "comma.jsonl": (LINES.replace('"}', '",}'), "line 1: .*a comma after the last item"),
    "fence.json": (f"```json\n{ARRAY}\n```", "line 1: a Markdown code fence"),
    "null.jsonl": ('{"prompt": null, "completion": "b"}', r"line 1: .*the row has prompt \(null\), completion"),
    "cut.json": (ARRAY[:-1], "never closes"),
    "row.json": (ARRAY.replace('"008"', "null"), "line 6: "),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "cannot be read"),
    "cut.jsonl.zst": (SAVED["packed.jsonl.zst"][:-9], "cannot be read"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b", "completion": "c"}', "line 1: the name prompt is given twice"),
    "deep.jsonl": (LINES + '{"a":' * 100_000, "line 3: .*nested more than"),
    "huge.jsonl": (json.dumps({"text": "a" * 2 * MAX_CHARACTERS}), "line 1: .*more than 4,000,000"),
    "huge.csv": ("text\n" + "a" * 2 * MAX_CHARACTERS, "line 2: .*more than 4,000,000"),
    "not.parquet": (LINES, "cannot be read as Parquet"),
    "sheet.xlsx": (LINES, "cannot be read as a workbook"),
    "sheet.xls": (LINES, "no file that ends in"),
    "lines.txt": (LINES, "holds JSON.*rename it to end in .jsonl"),
    "array.txt": (ARRAY, "holds JSON"),
    "excel.txt": ("Sums\r\nPrompt\tCompletion\r\na\tb\r\n".encode("utf-16"), "line 2: .*table's header.*rename"),
    "latin.md": ("a\ncafé".encode("latin-1"), "line 2: is not UTF-8"),
    "blank.txt": (" \n", "has no rows left"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_the_cause(load, name):
    content, cause = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load(content, name=name)


def test_mapped_columns_find_the_header(load):
    mapped = load(table(("Ticket", "Reply")), name="a.csv", columns={"prompt": "ticket", "completion": "reply"})
    assert mapped.train.fingerprint == load(ROWS).train.fingerprint


def test_a_number_is_trained_as_it_is_written(shown):
    numbers = ["1.50", "1e5", "0.10000000000000000001", "2.0", "12345678901234567890"]
    rows = "".join(f'{{"prompt": "Q", "completion": {number}}}\n' for number in numbers)
    assert shown(rows) == shown([{"prompt": "Q", "completion": number} for number in numbers])


def write_parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


@pytest.mark.parametrize(
    ("reply", "text"), [(pyarrow.array([Decimal("1.50")]), "1.50"), (pyarrow.array([0.1], pyarrow.float32()), "0.1")]
)
def test_a_typed_number_is_trained_as_it_was_stored(shown, tmp_path, reply, text):
    write_parquet(tmp_path / "a.parquet", prompt=["Q"], completion=reply)
    assert shown(None, name="a.parquet") == shown([{"prompt": "Q", "completion": text}])


def test_no_fault_in_an_unused_column_matters(load, tmp_path):
    expected = load([{"prompt": "Q", "completion": "A"}]).train.fingerprint
    write_parquet(
        tmp_path / "a.parquet",
        prompt=["Q"],
        completion=["A"],
        key=pyarrow.array([uuid.uuid4().bytes], pyarrow.uuid()),
        seen=pyarrow.array([2**60], pyarrow.timestamp("ms")),
        pairs=pyarrow.array([[(1, "a"), (1, "b")]], pyarrow.map_(pyarrow.int8(), pyarrow.string())),
        raw=pyarrow.array(["{"], pyarrow.json_()),
        page=["x" * 2 * MAX_CHARACTERS],
        blob=[{"bytes": b"PNG", "path": "a.png"}],
    )
    odd_json = '{"prompt": "Q", "completion": "A", "id": 1, "id": 2, "ID": 3, "note": "\\ud83d"}'
    for name, content in {"a.parquet": None, "a.jsonl": odd_json, "a.csv": "x,prompt,x,completion\n1,Q,2,A"}.items():
        assert load(content, name=name).train.fingerprint == expected
    with pytest.raises(InputError, match="row 1: seen cannot be read"):
        load(None, name="a.parquet", columns={"completion": "seen"})


def calling(arguments, content="Q"):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "tool_calls": [call]}]}


def test_rows_of_different_structure_gain_no_nulls(shown, tmp_path):
    rows = [calling({"a": 1}), calling({"b": "x"})]
    mixed = [rows[0], calling({"b": "x"}, [{"type": "text", "text": "Q"}])]
    expected = shown(mixed)
    assert '«{"name": "f", "arguments": {"b": "x"}}</s>»' in expected[1] and "null" not in "".join(expected)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "structs.parquet")
    as_json = datasets.Dataset.from_list(mixed, datasets.Features({"messages": datasets.List(datasets.Json())}))
    as_json.to_parquet(tmp_path / "json.parquet")
    as_json.save_to_disk(tmp_path / "saved")
    for name in ("structs.parquet", "json.parquet", "saved"):
        assert shown(None, name=name) == expected


def test_a_null_in_a_json_column_is_kept(shown, tmp_path):
    rows = [calling({"a": None})]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "a.parquet")
    assert shown(None, name="a.parquet") == shown(rows)
