import zipfile
from datetime import date, datetime, time

import numpy as np
import openpyxl
import pytest

from lusi_engine import LusiError
from lusi_plugins.data.table import TableFile

HEADER = ["size", "colour", "result"]
ROWS = [[7 * i % 11 + 0.5, ["red", "blue", "green"][i % 3], "ab"[i % 2]] for i in range(24)]
FIELDS = [["field", "label"], ["size", "in cm"], ["colour", "by eye"], ["result", "a or b"]]


@pytest.fixture
def write_workbook(tmp_path):
    def write_sheets(name="book.xlsx", hidden=(), merged=(), **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            sheet.sheet_state = "hidden" if title in hidden else "visible"
            for row in rows:
                sheet.append(row)
            for cells in merged:
                sheet.merge_cells(cells)
        book.save(tmp_path / name)
        return tmp_path / name

    return write_sheets


def test_a_cover_is_skipped_and_rows_are_named_as_the_sheet_does(write_workbook):
    path = write_workbook(
        cover=[["Read me"]], all=[[], [], HEADER, *ROWS, ["big", "red", "a"]], some=[HEADER, *ROWS[:9]]
    )
    with pytest.raises(LusiError, match="row 28: column 'size' holds 'big'"):
        TableFile(path).load()
    assert len(TableFile(path, sheet="some").load()) == 9
    with pytest.raises(LusiError, match="Did you mean 'some'"):
        TableFile(path, sheet="sme").load()


def test_the_sheet_is_a_visible_one_with_the_target(write_workbook):
    data, codes = [HEADER, *ROWS], [["code", "label"], *([i, f"c{i}"] for i in range(3))]
    assert len(TableFile(write_workbook(fields=FIELDS, data=data), target="Result").load()) == 24
    assert len(TableFile(write_workbook(old=data[:9], data=data, hidden=["old"])).load()) == 24
    assert len(TableFile(write_workbook(data=data, codes=codes)).load()) == 24
    fields = [["field", "means"], *FIELDS[1:]]
    assert (
        len(TableFile(write_workbook(fields=fields, data=[["size", "colour", "class"], *ROWS])).load()) == 24
    )


def test_predict_reads_the_sheet_of_the_fit_or_one_with_its_columns(write_workbook, run_cli):
    path = write_workbook(first=[HEADER, *ROWS[:9]], second=[HEADER, *ROWS])
    run_cli("fit", path, "--sheet", "second", "-o", "m.lusi", "--classifier", "classifier.logistic")
    assert len(run_cli("predict", "m.lusi", path).out.splitlines()) == 1 + 24
    other = write_workbook("new.xlsx", fields=FIELDS, new=[HEADER[:2], [], *(row[:2] for row in ROWS[:4])])
    assert len(run_cli("predict", "m.lusi", other).out.splitlines()) == 1 + 5


@pytest.mark.parametrize(
    "notes",
    [[[], ["Checked"], ["by Ann"]], [["Source: the census"]], [["Sizes are in cm"], [], [None, "* guessed"]]],
)
def test_notes_under_the_table_are_skipped(notes, write_workbook):
    data = TableFile(write_workbook(data=[HEADER, *ROWS, *notes])).load()
    assert (len(data), data.unlabelled) == (24, None)
    assert any(note.startswith("Skipped the notes under the table") for note in data.notes)


@pytest.mark.parametrize("last", [[[], [2.5]], [[], [None, "red"]], [[None, "pink"]]])
def test_a_sparse_last_row_is_data(last, write_workbook):
    assert len(TableFile(write_workbook(data=[HEADER, *ROWS, *last])).load().unlabelled) == 1


def test_merged_cells_fill_their_rows_and_join_names(write_workbook):
    header = [["Report"], ["shop", "Sales", None, "result"], [None, "May", "June", None]]
    rows = [[None if i % 4 else f"shop {i}", i % 5, i % 3, "ab"[i % 2]] for i in range(8)]
    path = write_workbook(data=header + rows, merged=["A1:D1", "A2:A3", "B2:C2", "D2:D3", "A4:A7", "A8:A11"])
    data = TableFile(path).load()
    assert data.rows.names == ["shop", "Sales - May", "Sales - June"]
    assert data.rows["shop"].tolist() == ["shop 0"] * 4 + ["shop 4"] * 4


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1.003, "1,5", 2, "NA"], [1.003, 1.5, 2, np.nan]),
        ([time(0, 30), time(13, 5), None, time(23, 0)], [1800, 47_100, np.nan, 82_800]),
        ([date(1970, 1, 2), datetime(1970, 1, 1, 6), None, date(1970, 1, 1)], [86_400, 21_600, np.nan, 0]),
        ([date(1970, 1, 2), "13/01/1970", None, date(1970, 1, 1)], [86_400, 12 * 86_400, np.nan, 0]),
    ],
)
def test_cells_keep_their_type(cells, expected, write_workbook):
    data = TableFile(write_workbook(data=[["x", "class"], *zip(cells, "abab", strict=True)])).load()
    np.testing.assert_array_equal(data.rows["x"], expected)


def test_a_sheet_with_a_distant_cell_is_rejected(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(tmp_path / "table.xlsx")
    with pytest.raises(LusiError, match=r"table\.xlsx"):
        TableFile(tmp_path / "table.xlsx").load()


def test_an_opendocument_sheet_with_merged_cells(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = ("".join(map(cell.format, row)) for row in [HEADER, *ROWS])
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    first, second = cell.format(ROWS[0][0]), cell.format(ROWS[1][0])
    body = body.replace(first, first.replace(" ", ' table:number-rows-spanned="2" ', 1), 1)
    body = body.replace(second, "<table:covered-table-cell/>", 1)
    with zipfile.ZipFile(tmp_path / "book.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="data">{body}</table:table>')
    sizes = TableFile(tmp_path / "book.ods").load().rows["size"].tolist()
    assert sizes == [row[0] for row in (ROWS[0], ROWS[0], *ROWS[2:])]
