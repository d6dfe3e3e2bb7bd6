import numpy as np
import pandas as pd
import pytest

from lusi_engine import LusiError, limits
from lusi_plugins.data.table import TableFile


def get_column_types(data):
    return {column.name: column.kind for column in data.rows.columns}


@pytest.mark.parametrize("row", [0, 41, 59])
@pytest.mark.parametrize("name", ["age", "glucose", "visit", "flag"])
def test_an_invalid_token_is_reported_with_its_line(name, row, patients, write_file):
    frame = patients.assign(flag=patients.age % 2, city="two\nlines").astype(object)
    frame.loc[row, name] = "twelve"
    path = write_file("Title\n\n" + frame.to_csv(index=False))
    with pytest.raises(LusiError, match=f"line {4 + 2 * row}: column '{name}' holds 'twelve'"):
        TableFile(path, block_rows=20).load()
    assert np.isnan(TableFile(path, gaps=("twelve",)).load().rows[name]).nonzero()[0].tolist() == [row]
    assert "twelve" in TableFile(path, kinds={name: "category"}).load().rows[name]


def test_a_word_far_below_the_first_rows_is_reported(patients, write_file):
    frame = pd.concat([patients] * 50, ignore_index=True).astype({"age": object})
    frame.loc[2900, "age"] = "old"
    with pytest.raises(LusiError, match="line 2902: column 'age'"):
        TableFile(write_file(frame), block_rows=500).load()


def test_ranks_such_as_3_or_more_are_categories_and_the_notes_say_so(patients, write_file):
    data = TableFile(write_file(patients.assign(children=["0", "1", "2", "3+"] * 15))).load()
    assert "children (4 levels, numbers mixed with '3+')" in " ".join(data.notes)


def test_missing_value_markers(write_file):
    path = write_file("size,land,class\n1,NA,a\nNA,?,b\n?,,a\n-999,None,b\n,None,b\n")
    data = TableFile(path).load()
    np.testing.assert_array_equal(data.rows["size"], [1, np.nan, np.nan, -999, np.nan])
    assert data.rows["land"].tolist() == ["", "", "", "None", "None"]
    data = TableFile(path, gaps=("-999",), not_gaps=("NA",), kinds={"size": "category"}).load()
    assert (data.rows["size"].tolist(), data.rows["land"][0]) == (["1", "NA", "", "", ""], "NA")


@pytest.mark.parametrize(
    "labels", [["no", "yes"], ["007", "7"], ["hId", "hid"], ["+1", "-1"], ["1.1", "1.10"], ["FALSE", "TRUE"]]
)
def test_labels_stay_as_written(labels, patients, write_file):
    assert (
        TableFile(write_file(patients.assign(outcome=labels * 30)), target=" OutCome").load().classes.tolist()
        == labels
    )


def test_equivalent_labels_are_one_class(patients, write_file):
    data = TableFile(write_file(patients.assign(outcome=["1", "1.0", " 0", "0"] * 15))).load()
    assert data.classes[data.labels[:4]].tolist() == ["1", "1", "0", "0"]


def test_unlabelled_rows_are_counted_and_retained_for_a_universum(patients, write_file):
    patients.loc[[3, 9], "outcome"] = ["", "?"]
    table = TableFile(write_file(patients))
    data = table.load()
    assert (len(data), data.unlabelled["age"].tolist()) == (58, patients.age[[3, 9]].tolist())
    assert any(note.startswith("2 rows have no label") for note in data.notes)
    assert table.load_rows()["age"].tolist() == patients.age.tolist()
    assert len(TableFile(write_file(patients.drop(columns="outcome"))).load_rows()) == 60


def test_identifiers_are_excluded_and_free_text_is_a_feature(patients, write_file):
    extra = {
        "patientId": np.arange(60) * 37 % 61 + 500,
        "code": [f"P{i}" for i in range(60)],
        "remarks": [f"came in on day {i} with a cough" for i in range(60)],
        "ward_id": [4, 9, 2] * 20,
        "zip": ["02134", "10001"] * 30,
        "paid": np.arange(60) * 37 % 61,
    }
    path = write_file(pd.concat([pd.Series(range(1, 61), name="n"), patients.assign(**extra)], axis=1))
    data = TableFile(path, aside=("Visit",)).load()
    assert data.aside.names == ["n", "visit", "patientId", "code"]
    assert [column.identifier for column in data.aside.columns] == [True, False, True, True]
    assert get_column_types(data)["remarks"] == "text" and data.rows["remarks"].tolist() == extra["remarks"]
    assert data.aside["code"][7] == "P7" and data.aside.columns[1].kind == "date"
    assert [get_column_types(data)[name] for name in ("ward_id", "zip", "paid")] == [
        "category",
        "category",
        "number",
    ]
    assert "n" in TableFile(path, kinds={"n": "number"}).load().rows.names


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("1.5,2,a\n2.5,7,b\n0.5,1,a\n", ["column1", "column2"], 3),
        ("y,n,a\nn,y,b\ny,y,a\nn,n,b\n", ["column1", "column2"], 4),
        ("cap,y,kind\nx,n,a\nb,y,b\nx,y,a\nb,n,b\n", ["cap", "y"], 4),
        ("0,1,2\n1.5,2.5,0\n2.5,7.1,1\n0.5,1.2,0\n", ["0", "1"], 3),
        ("400,402,class\n1.5,2.5,a\n2.5,7.1,b\n0.5,1.2,a\n", ["400", "402"], 3),
        ("  5.1   3   a\n 12.0  14   b\n  4.2   1   a\n", ["column1", "column2"], 3),
        ("1,5;2,5;a\n2,5;7,5;b\n", ["column1", "column2"], 2),
        ("a,a,y\n1,2,u\n3,4,v\n", ["a", "a (2)"], 2),
        (",,a\n1,2,b\n3,4,a\n", ["column1", "column2"], 3),
    ],
)
def test_headers(text, names, rows, write_file):
    data = TableFile(write_file(text)).load()
    assert (data.rows.names, len(data)) == (names, rows)


def test_the_layout_can_be_specified(write_file):
    path = write_file("1:2:3\n9:5:4\n7:1:0\n6:2:1\n")
    data = TableFile(path, delimiter=":", skip_rows=1, header=True, target=3).load()
    assert (data.rows.names, data.rows["9"].tolist()) == (["9", "5"], [7, 6])


def test_ambiguous_formats_require_a_parameter(write_file):
    path = write_file('day,sum,class\n01/02/2024,"1,234",a\n03/04/2024 1:30 PM,"5,678",b\n')
    with pytest.raises(LusiError, match=r"line 2: column 'day'.*'%d/%m/%Y' or '%m/%d/%Y'"):
        TableFile(path).load()
    with pytest.raises(LusiError, match=r"column 'sum'.*decimals or thousands"):
        TableFile(path, date_format="%d/%m/%Y").load()
    rows = TableFile(path, date_format="%d/%m/%Y", decimal=",").load().rows
    assert rows["sum"].tolist() == [1.234, 5.678]
    assert rows["day"].tolist() == [
        pd.Timestamp(day).timestamp() for day in ("2024-02-01", "2024-04-03 13:30")
    ]


def test_time_zones_and_percentages(write_file):
    rows = (
        TableFile(write_file("at,part,y\n1970-01-01T03:00+02:00,5%,a\n1970-01-01 02:00,0.5,b\n")).load().rows
    )
    assert rows.values.tolist() == [[3600, 0.05], [7200, 0.5]]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (
            lambda text: text.replace(",2024-", ",v"),
            {"target": "visit"},
            "is an identifier.*few values: city, outcome",
        ),
        (str, {"target": "outcom"}, "Did you mean 'outcome'"),
        (str, {"aside": ("nothing",)}, "no column 'nothing' to exclude"),
        (str, {"image_shape": (2, 2), "aside": ("city", "visit")}, "need 4 columns, not 3"),
        (lambda text: text.replace("city", "outcome"), {}, "two columns named 'outcome'"),
        (lambda text: text.partition("\n")[0], {}, "no rows of data"),
        (lambda text: "", {}, "is empty"),
        (lambda text: text + "1,2,3\n", {}, "line 62: it has 3 cells, and the table has 6"),
        (
            lambda text: text + '1,2,3,a,2024-01-01,"ill\n4,5,6,a,2024-01-01,ill\n',
            {},
            "quote that is not closed",
        ),
        (lambda text: text + "1,inf,3,a,2024-01-01,ill\n", {}, "line 62: column 'glucose'.*infinite"),
        (lambda text: text + "1,2,3,a,2024-02-31,ill\n", {}, "line 62: column 'visit'.*not a date"),
        (lambda text: text + text, {}, "line 62: column 'age' holds 'age'"),
    ],
)
def test_errors_name_their_cause(change, settings, message, patients, write_file):
    with pytest.raises(LusiError, match=message):
        TableFile(write_file(change(patients.to_csv(index=False))), **settings).load()


def test_a_numeric_target_can_be_declared_categorical(patients, write_file):
    data = TableFile(write_file(patients), target="age", kinds={"age": "category"}).load()
    assert len(data.classes) == patients.age.nunique()


def test_too_many_categories_or_classes_are_rejected(patients, write_file, monkeypatch):
    monkeypatch.setattr(limits, "CATEGORIES", 10)
    with pytest.raises(LusiError, match="Too many categories in column 'age'"):
        TableFile(write_file(patients), kinds={"age": "category"}).load()
    monkeypatch.setattr(limits, "CLASSES", 2)
    with pytest.raises(LusiError, match="Too many classes in column 'city'"):
        TableFile(write_file(patients), target="city").load()


def test_any_text_gives_rows_or_a_message(write_file):
    random = np.random.default_rng(0)
    pieces = [*",,,,;\t \"'\n\n\n\r.-0112ab{}:@", "NA", "1/2/2020", "é", "1e999", "class"]
    loaded = 0
    for _ in range(300):
        text = list("a,b,class\n1,2.5,x\n3,4,y\n5,6,x\n")
        for index in random.integers(len(text), size=random.integers(1, 12)):
            text[index] = random.choice(pieces)
        try:
            loaded += len(TableFile(write_file("".join(text)), block_rows=2).load()) > 1
        except LusiError:
            continue
    assert loaded > 20
