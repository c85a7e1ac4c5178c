"""Workbooks as people save them. XlsxWriter, which lorafit does not read with, writes most."""

import datetime
import zipfile

import openpyxl
import pytest
import xlsxwriter
from openpyxl.cell import MergedCell

from lorafit.errors import InputError

HEADER = ["Prompt", "Completion"]
CELLS = [HEADER, ["Two\r\nlines", "008"], ["=", "NA"]]
ROWS = [{"prompt": "Two\nlines", "completion": "008"}, {"prompt": "=", "completion": "NA"}]


@pytest.fixture
def book(tmp_path):
    return xlsxwriter.Workbook(tmp_path / "a.XLSX", {"strings_to_formulas": False})


@pytest.fixture
def saved(book):
    def save(**source):
        if not book.fileclosed:
            book.close()
        return {"path": str(book.filename), **source}

    return save


def fill(book, rows, name=None, top=0, left=0):
    sheet = book.add_worksheet(name)
    for number, row in enumerate(rows, top):
        sheet.write_row(number, left, row)
    return sheet


def test_a_title_empty_rows_and_a_stray_style(load, book, saved):
    sheet = fill(book, [CELLS[0], [], CELLS[1], [" "], CELLS[2]], top=40, left=2)
    sheet.merge_range("A1:D2", "Questions")
    sheet.write_blank(1_048_575, 16_000, None, book.add_format({"bold": True}))
    book.add_worksheet()
    train = load(None, train=saved()).train
    assert train.fingerprint == load(ROWS).train.fingerprint and train.notes == []


def test_numbers_dates_and_formulas(load, book, saved):
    values = [4, 0.1 + 0.2, 1e6, True, None, None, None]
    sheet = fill(book, [HEADER, *(["Q", value] for value in values)])
    sheet.write_formula("B6", "=6*7", None, 42)
    sheet.write_datetime("B7", datetime.date(2024, 2, 1), book.add_format({"num_format": "dd/mm/yyyy"}))
    sheet.write("B8", 0.5, book.add_format({"num_format": "0%"}))
    train = load(None, train=saved()).train
    texts = ["4", "0.3", "1000000", "TRUE", "42", "2024-02-01", "0.5"]
    assert train.fingerprint == load([{"prompt": "Q", "completion": text} for text in texts]).train.fingerprint
    [note] = train.notes
    assert "2 of 7 rows: a number or date is read as its value" in note and "sheet Sheet1, row 7" in note


def test_a_cell_merged_down_belongs_to_each_row(load, book, saved):
    fill(book, [["System"], [], []]).merge_range("A2:A4", "Be brief.")
    for number, row in enumerate(CELLS):
        book.worksheets()[0].write_row(number, 1, row)
    expected = load([row | {"system": "Be brief."} for row in ROWS]).train
    assert load(None, train=saved()).train.fingerprint == expected.fingerprint


def test_a_cell_without_a_value_stops_its_row_if_it_is_used(load, tmp_path):
    book = openpyxl.Workbook()
    for row in [
        ["id", "instruction", "input", "output"],
        ["#REF!", "a", "", "b"],
        [2, "a", "#N/A", "b"],
        [3, "a", "=A1", "b"],
    ]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"(?s)row 3: the cell C3 holds the error #N/A.*row 4: .*no saved result"):
        load(None, name="a.xlsx")
    assert len(load(None, name="a.xlsx", skip_bad_rows=True).train) == 1


def test_a_formulas_zero_counts_only_if_it_was_calculated(load, shown, book, saved, tmp_path):
    fill(book, [HEADER, ["Q"]]).write_formula("B2", "=1-1")
    with pytest.raises(InputError, match=r"row 2: .*no saved result"):
        load(None, train=saved())
    calculated = xlsxwriter.Workbook(tmp_path / "b.xlsx")
    calculated.calc_on_load = False
    fill(calculated, [HEADER, ["Q"]]).write_formula("B2", "=1-1")
    calculated.close()
    assert shown(None, name="b.xlsx") == shown([{"prompt": "Q", "completion": "0"}])


def test_several_sheets(load, book, saved):
    fill(book, [["About this file"]], "Notes")
    fill(book, CELLS, "May")
    fill(book, CELLS[:2], "June")
    fill(book, CELLS, "Old").hide()
    train = load(None, train=saved()).train
    assert len(train) == 3 and "not read: Notes, Old" in train.notes[0] and "May, June are all read" in train.notes[1]
    assert [len(load(None, train=saved(split=name)).train) for name in ("june", "Old")] == [1, 2]
    with pytest.raises(InputError, match="has the sheets Notes, May, June, Old"):
        load(None, train=saved(split="July"))
    with pytest.raises(InputError, match=r"sheet Notes: no header.*'About this file'"):
        load(None, train=saved(split="Notes"))


def test_sheets_named_for_their_splits(load, book, saved):
    fill(book, CELLS, "Train")
    fill(book, CELLS[:2], "Test")
    splits = load(None, train=saved(), eval=saved(), deduplicate_eval=False)
    assert (len(splits.train), len(splits.eval)) == (2, 1) and "not read: Test" in splits.train.notes[0]


def test_a_folder_with_an_open_workbook(load, book, saved, tmp_path):
    fill(book, CELLS)
    (folder := tmp_path / "set").mkdir()
    (tmp_path / saved()["path"]).rename(folder / "a.xlsx")
    (folder / "~$a.xlsx").write_text("owner")
    (folder / "README.md").write_text("About")
    assert {len(load(None, name=name).train) for name in ("set", "set/*.xlsx")} == {2}


def test_a_merged_empty_column_costs_nothing(load, book, saved, tmp_path, monkeypatch):
    fill(book, CELLS).merge_range("D1:E2", "")
    with zipfile.ZipFile(saved()["path"]) as small, zipfile.ZipFile(tmp_path / "merged.xlsx", "w") as merged:
        for name in small.namelist():
            merged.writestr(name, small.read(name).replace(b'"D1:E2"', b'"D1:E1048576"'))
    monkeypatch.setattr(MergedCell, "__init__", lambda *_, **__: pytest.fail("each merged cell is being made"))
    assert load(None, train=str(tmp_path / "merged.xlsx")).train.fingerprint == load(ROWS).train.fingerprint
