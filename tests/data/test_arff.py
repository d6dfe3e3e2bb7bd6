import numpy as np
import pytest

from lusi_engine import LusiError
from lusi_plugins.data.table import TableFile

ARFF = """% A comment
@RELATION test
@attribute 'the size' REAL
@attribute grade {1,2,3}
@attribute "note" {'a, b','it\\'s'}
@attribute class {yes, no}
@data
1.5\t2 'a, b' yes % Spaces separate too
% Another
?,3,'it\\'s',no
{0 4, 3 no}
"""


def test_arff_keeps_declared_kinds_and_reads_sparse_rows(write_file):
    data = TableFile(write_file(ARFF, "table.arff")).load()
    np.testing.assert_array_equal(data.rows["the size"], [1.5, np.nan, 4])
    assert data.rows["grade"].tolist() == ["2", "3", "1"]
    assert data.rows["note"].tolist() == ["a, b", "it's", "a, b"]
    with pytest.raises(LusiError, match="line 12"):
        TableFile(write_file(ARFF + "1,2\n", "table.arff")).load()


@pytest.fixture
def load_arff(write_file):
    """Return a function that loads a file with an attribute x of type `kind`, and a class."""

    def read_rows(kind, *rows, classes="a,b", **settings):
        header = f"@relation r\n@attribute x {kind} % of 'x'\n@attribute class {{{classes}}}\n@data\n"
        return TableFile(write_file(header + "\n".join(rows), "table.arff"), **settings).load()

    return read_rows


@pytest.mark.parametrize("ending", ["%checked", " % it's odd, {3}", ",{2}", " {2} % twice"])
def test_comments_and_weights_are_stripped_from_rows(ending, load_arff):
    data = load_arff("real", f"1.5,a{ending}", "2.5,b", f"{{0 7, 1 b}}{ending}")
    assert (data.rows.values.tolist(), data.labels.tolist()) == ([[1.5], [2.5], [7]], [0, 1, 1])
    assert data.weights.tolist() == ([2, 1, 2] if "{2}" in ending else [1, 1, 1])


def test_a_declared_level_is_not_missing(load_arff):
    data = load_arff("{'?',NA,'5%'}", "'?',EU", "?,NA", "NA,NA", "'5%',EU", "NA,?", classes="EU,NA,AS")
    assert data.rows["x"].tolist() == ["?", "", "NA", "5%"]
    assert data.classes[data.labels].tolist() == ["EU", "NA", "NA", "EU"]


def test_escapes_in_strings(load_arff):
    data = load_arff("string", r"'a\tb',a", r"'\u00e9\\n',b", r"'per\%',a", "'?',b", "?,b")
    assert data.rows["x"].tolist() == ["a\tb", "é\\n", "per%", "?", ""]


@pytest.mark.parametrize(
    ("kind", "cell", "moment"),
    [
        ("date", "2024-02-01T03:04:05", "2024-02-01T03:04:05"),
        ("DATE dd/MM/yyyy", "01/02/2024", "2024-02-01"),
        ("date 'MM/dd/yy'", "01/02/68", "1968-01-02"),
        ("date yyyyMMdd", "20240201", "2024-02-01"),
        ("date \"d MMM yyyy 'at' h:mm a Z\"", "'1 Feb 2024 at 3:04 PM +0100'", "2024-02-01T14:04"),
    ],
)
def test_dates_are_read_as_declared(kind, cell, moment, load_arff):
    rows = load_arff(kind, f"{cell},a", "?,b").rows
    np.testing.assert_array_equal(rows["x"], [np.datetime64(moment, "s").astype(float), np.nan])
    assert rows.columns[0].kind == "date"


@pytest.mark.parametrize(
    ("kind", "rows", "message"),
    [
        ("{u,v}", ["u,a", "w,b"], "line 6: column 'x' holds 'w', which its @attribute line does not list"),
        ("date dd/MM/yyyy", ["01/02/2024,a", "01/13/2024,b"], "line 6.*not a date as 'dd/MM/yyyy'"),
        ("date yyyy-ww", ["2024-01,a"], "has 'ww'"),
        ("relational", [], "line 2: 'x' is relational"),
    ],
)
def test_a_cell_that_violates_its_declaration_is_rejected(kind, rows, message, load_arff):
    with pytest.raises(LusiError, match=message):
        load_arff(kind, *rows)
