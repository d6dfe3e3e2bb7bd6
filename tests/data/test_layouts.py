"""Where the rows of a text file begin and end: headers, quotes and long cells."""

import csv
import io

import pyarrow as pa
import pytest

from lusi_engine import LusiError, limits
from lusi_plugins.data.formats.detection import open_source
from lusi_plugins.data.formats.source import OpenRequest


@pytest.fixture
def read_text(write_file):
    """Return a function that returns the column names and unparsed rows of a text."""

    def read_cells(text, **settings):
        source = open_source(OpenRequest(write_file(text), **settings)).skip_type_conversion()
        table = pa.concat_tables(block.table for block in source.iterate_blocks())
        return list(source.names), [list(row.values()) for row in table.to_pylist()]

    return read_cells


LINES = [f"{i / 8},{'red' if i % 2 else 'blue'},{'ab'[i % 2]}" for i in range(400)]


@pytest.mark.parametrize(
    ("first", "second"),
    [('1,"red,a', '1,"red,a'), ('1,"red,a', '1,red",a'), ('1,",a', '1,",b'), ('1,red,"a', '1,red,"b')],
)
@pytest.mark.parametrize("indices", [(3, 4), (30, 380), (300, 302)])
@pytest.mark.parametrize(("block_rows", "newline"), [(50, "\n"), (1000, "\r\n"), (1000, "\r")])
def test_unmatched_quotes_are_reported(first, second, indices, block_rows, newline, read_text):
    lines = list(LINES)
    lines[indices[0]], lines[indices[1]] = first, second
    with pytest.raises(LusiError, match=rf"line {indices[0] + 1}: .*quote|line {indices[0] + 2}: .*quote"):
        read_text(newline.join(["x,colour,y", *lines, ""]), block_rows=block_rows)


@pytest.mark.parametrize(
    "cell",
    ["Flat 1, High St\nLeeds, UK", 'a "b"\n\nc', "1,000\nor so", "x" * 3_000_000, "word\n" * 30_000],
    ids=["address", "quotes", "number", "long", "many lines"],
)
@pytest.mark.parametrize("index", [0, 350])
def test_a_quoted_cell_may_span_lines_and_be_long(cell, index, read_text):
    rows = [line.split(",") for line in LINES]
    rows[index][1] = cell
    csv.writer(text := io.StringIO()).writerows([["x", "note", "y"], *rows])
    assert read_text(text.getvalue(), block_rows=100) == (["x", "note", "y"], rows)


def test_inch_symbols_are_text(read_text):
    rows = [[f"5'{i % 12}\"" if i % 7 == 0 else "tall", str(i)] for i in range(99)]
    assert read_text("height,n\n" + "\n".join(map(",".join, rows)), block_rows=10)[1] == rows


@pytest.mark.parametrize(
    ("cell", "message"),
    [("x" * 110_000, "a line longer than"), ('"' + "x\n" * 60_000, "quote that is not closed")],
)
def test_a_row_above_the_limit_is_rejected(cell, message, read_text, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 100_000)
    with pytest.raises(LusiError, match=message):
        read_text("\n".join(["x,note,y", *LINES, f"1,{cell},a", *LINES]))


@pytest.mark.parametrize(
    "text",
    ["a,b\n,\n1,2\n3,4\n", "a,b\n\n,\n,\n1,2\n", ",\n1,2\n,\n", "Title\n,\na,b\n,\n1,2\n,", "a,b\n,\n,\n,\n"],
)
def test_a_first_row_of_missing_values_is_data(text, read_text):
    rows = read_text(text, header_names=("a", "b"))[1]
    assert (rows[0], len(rows)) == (["", ""], 3)


ANSWERS = "".join(f"{3200 + 7 * i},{'Yes' if i % 3 else 'No'},{i % 5},{'FM'[i % 2]}\n" for i in range(20))
IMPORT_IDS = ",".join(f'"{{""ImportId"":""q{i}""}}"' for i in range(4))


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("Id,Cycles,Days,Sex\n,Response,Response,Response", ["Id", "Cycles", "Days", "Sex"]),
        ("Id,Cycling,,Sex\n,Ever,Days,Response", ["Id", "Cycling - Ever", "Cycling - Days", "Sex"]),
        ("Id,Cycling,,Sex\n,Ever,Days,", ["Id", "Cycling - Ever", "Cycling - Days", "Sex"]),
        ("Survey\nId,Bike,Bike,Sex\n,Ever,Days,", ["Id", "Bike - Ever", "Bike - Days", "Sex"]),
        (f'Id,Q1,Q2,Sex\nYou,"Do you\ncycle?",How often?,Your sex\n{IMPORT_IDS}', ["Id", "Q1", "Q2", "Sex"]),
        ("Id,Q1,Q2,Sex\nYou,Do you cycle?,How often?,Your sex", ["Id", "Q1", "Q2", "Sex"]),
        ("Id,Cycles,Time,Sex\nnumber,,days,", ["Id", "Cycles", "Time", "Sex"]),
        ("Author:,Ann,,\n,Ever,Days,Sex", ["row_name", "Ever", "Days", "Sex"]),
        ("Who,Cycling,,\nId,Ever,Days,Response", ["Id", "Ever", "Days", "Response"]),
    ],
)
def test_a_header_may_have_several_rows(header, names, read_text):
    assert read_text(f"{header}\n{ANSWERS}") == (names, [line.split(",") for line in ANSWERS.splitlines()])


def test_a_checkbox_column_repeats_its_item(read_text):
    names, rows = read_text("Id,Travel,,Sex\n,Bus,Bike,Response\n1,Bus,,F\n2,,Bike,M\n")
    assert (names, len(rows)) == (["Id", "Travel - Bus", "Travel - Bike", "Sex"], 2)


@pytest.mark.parametrize(
    "first", ["none,Yes,none,F", "3100,Maybe,never,X", ",Maybe,,X", "none,,,", "S1,,<0.5,", "none,,none,"]
)
def test_an_odd_first_row_is_still_data(first, read_text):
    assert read_text(f"Id,Cycles,Days,Sex\n{first}\n{ANSWERS}")[1][0] == first.split(",")
