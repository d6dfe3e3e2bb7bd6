"""Generated tables in the layouts of statistical offices: titles, footers, flags, markers and totals."""

import csv
import gzip
import io

import numpy as np
import openpyxl
import pytest

from lusi_engine import LusiError
from lusi_plugins.data.formats.detection import open_source
from lusi_plugins.data.formats.source import OpenRequest
from lusi_plugins.data.table import TableFile

ROW_COUNT = 24
VALUES = np.random.default_rng(0).uniform(10, 90, (ROW_COUNT, 3)).round(1)
ROWS = [
    [["east", "west"][index % 2], *VALUES[index, :2].tolist(), "ab"[index % 2]] for index in range(ROW_COUNT)
]
HEADER = ["site", "load", "depth", "class"]
FOOTERS = {
    "source": [[], ["Source: regional survey"], ["Note: provisional, revised in May"]],
    "rule": [
        ["---"],
        ["Dataset: Inspections"],
        ["Caveats:"],
        *([[f"{number}. Rates are crude."] for number in range(60)]),
    ],
    "padded": [
        ["__________", "", "", ""],
        ["Two lines,\nin one cell", "", "", ""],
        ["As of:", "01.03.2024", "", ""],
    ],
    "count": [["Record count: 24", "", "", ""], ["Page 1 of 1", "", "", ""]],
    "legend": [
        ["", "", "", ""],
        ["Special value", "", "", ""],
        [":", "not available", "", ""],
        ["p", "provisional", "", ""],
    ],
    "heading": [["Footnotes", "", "", ""], ["a", "Provisional figure for 2024", "", ""]],
    "numbered": [["1) Provisional figures.", "", "", ""], ["2) Revised.", "", "", ""]],
    "totals": [["Total", 1200.5, 1100.5, ""], [], ["© Statistics Office 2024"]],
}


def format_csv(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


def write_workbook(rows, path):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("footer", FOOTERS)
def test_a_footer_is_skipped_however_the_table_is_saved(footer, write_file, tmp_path):
    rows = [["Inspections by site"], [], HEADER, *ROWS, *FOOTERS[footer]]
    for source in (
        TableFile(write_file(format_csv(rows), "commas.csv")),
        TableFile(write_file(format_csv(rows, "\t"), "tabs.txt"), block_rows=5),
        TableFile(write_file(gzip.compress(format_csv(rows, ";").encode()), "table.csv.gz"), block_rows=5),
        TableFile(write_file(format_csv(rows).encode("utf-16"), "wide.csv"), encoding="utf-16"),
        TableFile(write_workbook(rows, tmp_path / "table.xlsx")),
    ):
        data = source.load()
        assert (data.rows.names, data.unlabelled) == (HEADER[:3], None), source.path
        np.testing.assert_array_equal(data.rows.values[:, 1:], VALUES[:, :2])
        assert any(note.startswith("Skipped the notes under the table") for note in data.notes)


@pytest.mark.parametrize("last", ["north,,,", "New York,,,", "east,,,", ",12.5,,", "Isle of Man,12.5,3.5,"])
def test_a_sparse_last_row_is_data(last, write_file):
    assert len(TableFile(write_file(f"{format_csv([HEADER, *ROWS])}{last}\n")).load().unlabelled) == 1


@pytest.mark.parametrize("last", ["east,12.5", "north", "east,not taken today,3.5,a"])
def test_a_damaged_last_row_is_an_error(last, write_file):
    with pytest.raises(LusiError, match="line 26"):
        TableFile(write_file(f"{format_csv([HEADER, *ROWS])}{last}\n")).load()


@pytest.mark.parametrize("text", ["Warning: do not buy this", "a last one,\nSource: me\nin three lines"])
def test_an_unlabelled_last_text_is_data(text, write_file):
    rows = [[f"the parcel came after {index} days", "ab"[index % 2]] for index in range(30)]
    data = TableFile(write_file(format_csv([["text", "class"], *rows, [text, ""]]))).load()
    assert data.unlabelled["text"].tolist() == [text]


def test_subtotals_markers_and_remarks_of_a_query_export(write_file):
    lines = ['"Notes"\t"State"\t"Year"\tDeaths\tPopulation\tCrude Rate']
    for index, (deaths, population, rate) in enumerate(VALUES):
        cells = {3: "Suppressed", 5: "Unreliable", 7: f"{rate} (Unreliable)"}.get(index, rate)
        lines.append(
            f'\t"State {index // 8}"\t"{2010 + index % 8}"\t{deaths:.0f}\t{1000 * population:.0f}\t{cells}'
        )
        lines += [f'"Total"\t"State {index // 8}"\t\t500\t400000\t40.1'] * (index % 8 == 7)
    lines += [
        '"Total"\t\t\t1500\t1200000\t40.1',
        '"---"',
        '"Help: see "About" for more."',
        "Caveats:",
        '"---"',
    ]
    data = TableFile(write_file("\r\n".join(lines), "export.txt"), target="Deaths").load()
    assert data.labels.tolist() == VALUES[:, 0].round().tolist()
    np.testing.assert_array_equal(
        data.rows["Crude Rate"], np.where(np.isin(range(24), [3, 5]), np.nan, VALUES[:, 2])
    )
    assert "Skipped 4 rows of totals, from line 10." in data.notes


def test_titles_units_and_a_blank_corner_of_a_semicolon_export(write_file):
    head = "Tabelle: 61111-0002\nPreisindex: Land, Monate;;;;\nLand;;;;\n"
    head += ";;Index;Zum Vorjahr;Zum Vormonat\n;;2020=100;in (%);in (%)\n"
    rows = [
        f"{2020 + index // 12};M{index % 12};{a};+{b};{c if index % 5 else '...'}"
        for index, (a, b, c) in enumerate(VALUES)
    ]
    body = "\n".join(row.replace(".", ",").replace(",,,", "...") for row in rows)
    text = f'{head}{body}\n__________\n"Ab 2021:\nneue Basis."\n'
    text += "© Amt für Statistik, 2024\nStand: 01.03.2024 / 12:00:00\n"
    data = TableFile(write_file(text.encode("cp1252")), encoding="cp1252", target="Index").load()
    assert data.labels.tolist() == VALUES[:, 0].tolist() and data.unlabelled is None
    assert data.rows["Zum Vorjahr"].tolist() == VALUES[:, 1].tolist()
    assert np.isnan(data.rows["Zum Vormonat"]).sum() == 5


@pytest.mark.parametrize(
    "periods", [("2019", "2020", "2021"), ("2020-01", "2020-02", "2020-03"), ("2015", "2020", "2025")]
)
def test_flags_and_periods_of_a_tab_separated_export(periods, write_file):
    lines = ["freq,unit,geo\\TIME_PERIOD\t" + " \t".join(periods) + " "]
    for index, (a, b, c) in enumerate(VALUES):
        first = [f"{a} ", ": ", f"{a} bep", ": c"][index % 4]
        lines.append(f"A,PC,R{index}\t{first}\t{b} {'pe'[index % 2]}\t{c} {'d' * (index == 3)}")
    data = TableFile(write_file("\n".join(lines), "table.tsv")).load()
    assert data.rows.names == list(periods[:2]) and data.labels.tolist() == VALUES[:, 2].tolist()
    np.testing.assert_array_equal(data.rows[periods[0]], np.where(np.arange(24) % 2, np.nan, VALUES[:, 0]))
    assert data.rows[periods[1]].tolist() == VALUES[:, 1].tolist()


def test_a_workbook_with_metadata_above_and_flags_in_separate_columns(tmp_path):
    head = [
        ["Data extracted on 01/03/2024"],
        ["Dataset: ", "Loads by region"],
        [],
        ["Unit of measure", None, "Percentage"],
        [],
    ]
    rows = [
        [f"Region {index}", a, "p" if index % 7 == 0 else None, b, None]
        for index, (a, b, _) in enumerate(VALUES)
    ]
    legend = [[], ["Special value"], [":", "not available"], ["Available flags:"], ["p", "provisional"]]
    path = write_workbook(
        [*head, ["TIME", "2019", None, "2020", None], *rows, *legend], tmp_path / "book.xlsx"
    )
    data = TableFile(path, target="2020").load()
    assert (
        data.labels.tolist() == VALUES[:, 1].tolist() and data.rows["2019"].tolist() == VALUES[:, 0].tolist()
    )
    assert data.unlabelled is None


def test_a_header_of_three_rows_is_joined_as_far_as_needed(write_file):
    header = ";Men;;Women;\n;young;old;young;old\n;Count;Count;Count;Count\n"
    body = "".join(f"{'ab'[index % 2]};{a};{b};{c};{a + 1:.1f}\n" for index, (a, b, c) in enumerate(VALUES))
    names = TableFile(write_file(header + body), target=1).load().rows.names
    assert names == ["Men - young", "Men - old", "Women - young", "Women - old"]


@pytest.mark.parametrize("cells", [["3*", "4*", "5*"], ["1 b", "2", "2 c"], ["0", "<1", "2"]])
def test_a_few_integers_with_suffixes_are_categories(cells, write_file):
    data = TableFile(write_file(format_csv([["c", "class"], *zip(cells * 8, "ab" * 12, strict=True)]))).load()
    assert data.rows["c"].tolist() == cells * 8


def test_columns_aligned_by_spaces_with_a_tab_before_a_quoted_name(write_file):
    lines = [
        f'{a:<8}{b:<8}{index % 3}\t"series {index % 2} pump"\n' for index, (a, b, _) in enumerate(VALUES)
    ]
    data = TableFile(write_file("".join(lines), "pumps.data")).load()
    assert data.rows["column2"].tolist() == VALUES[:, 1].tolist()
    assert data.classes.tolist() == ["series 0 pump", "series 1 pump"]


@pytest.mark.parametrize("indices", [[0], [9], [9, 15], [23]])
@pytest.mark.parametrize("column", [0, 2])
def test_an_unpaired_quote_between_tabs_is_literal(indices, column, write_file):
    notes = ['"as new' if index in indices else "used" for index in range(ROW_COUNT)]
    rows = [
        ["note", "load", "class"],
        *([note, str(row[1]), row[3]] for note, row in zip(notes, ROWS, strict=True)),
    ]
    text = "".join("\t".join(row[::-1] if column else row) + "\n" for row in rows)
    assert TableFile(write_file(text, "table.tsv")).load().rows["note"].tolist() == notes


def test_quoted_tabs_and_line_breaks_between_tabs_are_still_quoted(write_file):
    notes = ["a\tb", "two\nlines", "used"] * 8
    rows = [["class", "note"], *zip("ab" * 12, notes, strict=True)]
    assert TableFile(write_file(format_csv(rows, "\t") + "a\tused\t\n")).load().rows["note"].tolist() == [
        *notes,
        "used",
    ]


@pytest.mark.parametrize("block_rows", [5, 1000])
def test_backslash_escaped_quotes(block_rows, write_file):
    cells = [r'"a \"fine\", old one"', r'"5\" wide"', "used"] * 8
    text = "note,class\n" + "".join(f"{cell},{'ab'[index % 2]}\n" for index, cell in enumerate(cells))
    notes = TableFile(write_file(text), block_rows=block_rows).load().rows["note"]
    assert notes.tolist() == ['a "fine", old one', '5" wide', "used"] * 8
    paths = TableFile(
        write_file(format_csv([["path", "class"], *[["C:\\a, b\\", "a"], ["D:", "b"]] * 3]))
    ).load()
    assert paths.rows["path"][0] == "C:\\a, b\\"


def test_an_unclosed_quote_in_the_first_row_is_named(write_file):
    with pytest.raises(LusiError, match="quote that is not closed"):
        TableFile(
            write_file(format_csv([HEADER, *ROWS]).replace("east", '"as new', 1)), target="class"
        ).load()


@pytest.mark.parametrize(
    ("head", "row", "tail", "names"),
    [
        (
            "Table 1\nCountry;\n;Population\n;Number\n",
            "31.12.19{0:02};{1}",
            "____\nAs of: 2024",
            ["row_name", "Population"],
        ),
        (
            "Title;;\n;;;Sex;\n;;;men;women\n;;;Number;Number\n",
            "a;{0};b;{1};{1}",
            "",
            ["row_name", "column2", "column3", "men", "women"],
        ),
        ("# A comment, with a comma\n" * 70 + "x,y,z\n", "{0},{1},a", "", ["x", "y", "z"]),
        ("# some more words\n" * 70 + "# the end\n", " {0:3}  {1}", "", ["column1", "column2"]),
        ("# of rooms,price\n", "{0},{1}", "", ["# of rooms", "price"]),
        (" x | y \n---+---\n", " {0} | {1}", "(24 rows)\n\n", ["x", "y"]),
        ("x,y,z\n", "{0},{1},a", "Source: a survey,,\n2024,,\n", ["x", "y", "z"]),
    ],
    ids=["one value", "labels", "comments", "no header", "hash", "rule", "year"],
)
def test_the_rectangle_of_other_exports(head, row, tail, names, write_file):
    body = "".join(row.format(index + 10, value) + "\n" for index, value in enumerate(VALUES[:, 0]))
    source = open_source(OpenRequest(write_file(head + body + tail)))
    assert list(source.names) == names
    assert sum(len(block.table) for block in source.iterate_blocks()) == ROW_COUNT


def test_long_decimal_commas_among_a_workbooks_numbers_are_not_lists(tmp_path):
    rows = [
        [61, "a"],
        *([f"{value},59999999999999", "b"] for value in range(20, 24)),
        *([f"{value},3", "a"] for value in range(30, 50)),
    ]
    data = TableFile(write_workbook([["x", "class"], *rows], tmp_path / "book.xlsx")).load()
    assert data.rows["x"][[0, 1, 5]] == pytest.approx([61, 20.6, 30.3])


def test_repeated_labels_under_a_blank_corner_are_a_feature(write_file):
    data = TableFile(write_file(format_csv([["", *HEADER[1:]], *ROWS]))).load()
    assert data.rows["row_name"].tolist() == [row[0] for row in ROWS]
