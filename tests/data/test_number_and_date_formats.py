"""Number and date formats, and that the formats of a fit apply to later files."""

import json
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from model_files import read_members

from lusi_engine import Column, LusiError, Rows
from lusi_engine.data.levels import match_levels
from lusi_engine.fitting.model import Model
from lusi_engine.parsing.options import ParseOptions
from lusi_engine.storage.migration import ModelDocument
from lusi_plugins.data.table import TableFile
from lusi_plugins.migrations.version_1 import VERSION_1_TAGS, migrate_parse_options


@pytest.fixture
def write_column(write_file):
    """Return a function that writes a file with one column of cells and a class."""

    def write_cells(cells, sep=",", name="c", **others):
        frame = pd.DataFrame({name: cells, **others, "class": np.resize(["a", "b"], len(cells))})
        return write_file(frame.to_csv(index=False, sep=sep))

    return write_cells


def read_for_prediction(data, path, **parameters):
    """Return the first column of `path`, as a model fitted on `data` parses it."""
    model = Model(None, None, data.rows.columns, None, data.classes, data.target, data.reading)
    return np.concatenate(
        [batch.rows.values[:, 0] for batch in TableFile(path, **parameters).batches(model)]
    ).tolist()


def to_seconds(*days):
    return [pd.Timestamp(day).timestamp() for day in days]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["₹1,23,456", "₹999"], [123456, 999]),
        (["R$ 1.234,50", "R$ 2,25"], [1234.5, 2.25]),
        (["CHF 1'234.50", "-CHF 3"], [1234.5, -3]),
        (["12,50 zł", "1 200 zł"], [12.5, 1200]),
        (["1.234,5-", "(2,5)"], [-1234.5, -2.5]),
        (["09:30", "23:59:30"], [34200, 86370]),
        (["12:15 AM", "1:05 pm"], [900, 47100]),
        (["3,5", "4", "4,5"], [3.5, 4, 4.5]),
        (["31JAN2024", "01feb2024"], to_seconds("2024-01-31", "2024-02-01")),
        (["Wed, 31 Jan 2024 10:00:00 GMT"] * 2, to_seconds("2024-01-31 10:00") * 2),
        (["2023-11", "2024-02"], to_seconds("2023-11-01", "2024-02-01")),
        (["2024-01-05", "2024-01-06", "13/01/2024"], to_seconds("2024-01-05", "2024-01-06", "2024-01-13")),
        (["25/12/55", "01/02/68", "01/02/99"], to_seconds("1955-12-25", "1968-02-01", "1999-02-01")),
        (["25/12/98", "01/02/2003", "01/02/04"], to_seconds("1998-12-25", "2003-02-01", "2004-02-01")),
    ],
)
def test_prices_times_and_dates(cells, values, write_column):
    assert TableFile(write_column(cells)).load().rows["c"].tolist() == values


@pytest.mark.parametrize(
    "cells", [["1", "1,2", "2,3", "3"], ["1,10", "2", "3,12", "2"], ["3,1,2", "2,1", "1", "1"]]
)
def test_multiple_choice_answers_are_categories(cells, write_column):
    assert TableFile(write_column(cells * 3)).load().rows["c"].tolist() == cells * 3


def test_a_birth_is_never_in_the_future(write_column):
    year = date.today().year
    data = TableFile(
        write_column([f"13/01/{(year + 2) % 100:02}", f"13/01/{(year + 9) % 100:02}"], name="born")
    ).load()
    assert data.rows["born"].tolist() == to_seconds(f"{year - 98}-01-13", f"{year - 91}-01-13")


def test_the_century_is_that_of_the_fit(write_column):
    data = TableFile(write_column(["13/01/1931", "13/01/1960"])).load()
    assert read_for_prediction(data, write_column(["02/03/45"])) == to_seconds("1945-03-02")


@pytest.mark.parametrize("sep", [";", "\t"])
def test_points_that_may_group_thousands_are_not_guessed(sep, write_column):
    with pytest.raises(LusiError, match=r"line 3: column 'c' holds '1.200'.*decimals or thousands"):
        TableFile(write_column(["950", "1.200", "2.345"], sep)).load()
    rows = TableFile(write_column(["950", "1.200", "2.345"], sep, other=["0,5", "1", "2"])).load().rows
    assert rows["c"].tolist() == [950, 1200, 2345]
    assert TableFile(write_column(["1.125", "1.200"], "\t")).load().rows["c"].tolist() == [1.125, 1.2]


@pytest.mark.parametrize("parameters", [{"decimal": ","}, {}])
def test_the_decimal_separator_of_the_fit_applies_to_every_block_of_any_file(parameters, write_column):
    data = TableFile(
        write_column(["1.500"] * 300 + ["2.000" if parameters else "2.000,5"], ";"), **parameters
    ).load()
    assert (
        read_for_prediction(data, write_column(["1.500", "7", "2.500"] * 2, "\t"), block_rows=2)
        == [1500, 7, 2500] * 2
    )
    assert read_for_prediction(data, write_column(["1.500", "0.25"])) == [
        1.5,
        0.25,
    ]  # This file determines its separator unambiguously.


def test_a_file_may_not_change_its_decimal_separator(write_column):
    data = TableFile(write_column(["1.5", "2.5"])).load()
    with pytest.raises(LusiError, match=r"holds '2,5', and the column's decimal separator is '\.'"):
        read_for_prediction(data, write_column(["1.500"] * 400 + ["2,5"] * 400, "\t"), block_rows=100)
    with pytest.raises(LusiError, match="decimals or thousands"):
        read_for_prediction(data, write_column(["1,500", "2,250"], ";"))


def test_the_order_of_day_and_month_is_that_of_the_fit(write_column):
    data = TableFile(write_column(["13/01/2024", "02/03/2024"])).load()
    assert read_for_prediction(data, write_column(["04-05-24", "05-05-24"])) == to_seconds(
        "2024-05-04", "2024-05-05"
    )
    assert read_for_prediction(data, write_column([20240504, 20240505])) == to_seconds(
        "2024-05-04", "2024-05-05"
    )
    path = write_column(["04/05/2024"] * 5 + ["04/25/2024"])
    with pytest.raises(
        LusiError, match=r"line 7.*is month-first, and the model's dates are day-first.*%m/%d/%Y"
    ):
        read_for_prediction(data, path, block_rows=2)
    assert read_for_prediction(data, path, date_format="%m/%d/%Y")[4:] == to_seconds(
        "2024-04-05", "2024-04-25"
    )


def test_apostrophes_around_a_cell_are_stripped(write_file):
    data = TableFile(write_file("c,class\n'a b','yes'\nit's,'no'\n'a b','no'\n")).load()
    assert (data.classes.tolist(), data.rows["c"].tolist()) == (["no", "yes"], ["a b", "it's", "a b"])


@pytest.mark.parametrize(
    ("text", "levels", "expected_index"),
    [
        ("Male ", ["female", "male"], 1),
        ("hId", ["hid", "hId"], 1),
        ("HID", ["hid", "hId"], -1),
        ("True", ["FALSE", "TRUE"], 1),
        ("0", ["FALSE", "TRUE"], 0),
        ("2134", ["01002", "02134"], 1),
        ("7.0", ["007", "7"], -1),
        ("1.5", ["1.50", "15"], 0),
        ("2023-01-02 00:00:00.000000Z", ["2023-01-01", "2023-01-02"], 1),
        ("9007199254740993", ["9007199254740992.0"], -1),
    ],
)
def test_a_string_matches_the_only_equivalent_level(text, levels, expected_index):
    assert match_levels([text], levels) == [expected_index]
    rows = Rows(np.zeros((1, 1)), (Column("c", "category", (text,)),))
    assert rows.conform_to((Column("c", "category", tuple(levels)),)).values[0, 0] == expected_index % (
        len(levels) + 1
    )


def test_a_version_1_model_keeps_its_separator_names_and_century():
    old = Path(__file__).parents[1] / "storage" / "version_1" / "logistic.lusi"
    document = ModelDocument(json.loads(read_members(old)["model.json"]), 0)
    document.tag_classes(VERSION_1_TAGS)
    (model,) = document.objects("engine.model")
    (column := model["columns"][0])["kind"] = "date"
    model["reading"] = {"gaps": ["-"], "decimals": {";": ","}, "unnamed": ["column1", "column2"]}
    migrate_parse_options(document)
    options = ParseOptions.from_dict(model["reading"])
    assert (options.gaps, options.decimal, options.names, options.headed) == (
        ["-"],
        ",",
        ["column1", "column2"],
        False,
    )
    assert options.first_years[column["name"]] == 1969
