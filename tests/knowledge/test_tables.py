"""Published tables of counts in their common layouts, and files of statements."""

import attrs
import numpy as np
import openpyxl
import pytest
from informed import (
    build_statements,
    fit_informed_model,
    generate_clinic_data,
    generate_patients,
    make_statement,
)

from lusi_engine import Dataset, LusiError
from lusi_engine.kinds.classifier import expand_statements, list_named_classes
from lusi_plugins.knowledge.constraints import resolve_constraints

DATA = generate_clinic_data(200, unlabelled=300)
NORTH, SOUTH = ("region = north", 0.3, 100), ("region = south", 0.1, 2000)


def read_moments(path, data=DATA):
    moments = resolve_constraints(build_statements([make_statement("file", path=path)]), data).moments
    return [
        (
            moment.function.column or moment.function.region.text,
            round(np.nanmax(moment.target_values[: 1 + moment.fact.within_class]), 4),
            moment.fact.rows,
        )
        for moment in moments
    ]


def write_table(directory, text, name="counts.csv"):
    (directory / name).write_text(text.replace("|", "\n"), encoding="utf-8")
    return directory / name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('region,ill,well|north,30,70|south,200,"1,800"', [NORTH, SOUTH]),
        (
            "Table 2. Cases;;|;;|Region;Ill (n = 230);Well|"
            "north;30 (13%);70 (4%)|south;200 (87%);1800 (96%)|Source: a;;",
            [NORTH, SOUTH],
        ),
        (
            ",ill,well,Total|north,30,70,100|south,200,1800,2000|Total,230,1870,2100",
            [NORTH, SOUTH, ("", 0.1095, 2100)],
        ),
        ("region,n,ill %|north,100,30|south,2000,10", [NORTH, SOUTH]),
        ("region\till\trows|north\t0.3\t100|south\t10%\t2000", [NORTH, SOUTH]),
        ("region,ill,total|north,30,100|south,200,2000|west,<5,40|missing,3,9", [NORTH, SOUTH]),
        ("region,outcome,count|north,ill,30|north,well,70|south,well,1800|south,ill,200", [NORTH, SOUTH]),
        ("outcome,north,south|ill,30,200|well,70,1800|Total,100,2000", [NORTH, SOUTH]),
        ("ill,well|30,70", [("", 0.3, 100)]),
        ("outcome,count|ill,30|well,70", [("", 0.3, 100)]),
        (
            "column,group,ill,well,p|region,north,30,70,0.01|,south,200,1800,|age,65+,5,5,0.2",
            [NORTH, SOUTH, ("age ≥ 65", 0.5, 10)],
        ),
        (
            "column,value,outcome,n|region,north,ill,30|region,north,well,70|age,65+,ill,5",
            [NORTH, ("age ≥ 65", 1, 5)],
        ),
        (
            'Characteristic,ill,well|N,230,1870|"Age, mean (SD)",61.5 (9.1),44 (12)|'
            '"Region, n (%)",,|  north,30,70|  south,200,1800',
            [
                ("", 0.1095, 2100),
                NORTH,
                SOUTH,
                ("age", 61.5, pytest.approx(230, 0.01)),
                ("age", 44, pytest.approx(1230, 0.05)),
            ],
        ),
        (
            "region,age,ill,well|north,under 40,1,9|,40 and over,5,5|south,,200,1800",
            [("region = north and age < 40", 0.1, 10), ("region = north and age ≥ 40", 0.5, 10), SOUTH],
        ),
        (
            'age,ill,well|20–29,1,9|30-50 years,2,8|50 to 65,5,5|"(65, 80]",9,1',
            [
                ("age ≥ 20 and age < 30", 0.1, 10),
                ("age ≥ 30 and age < 50", 0.2, 10),
                ("age ≥ 50 and age ≤ 65", 0.5, 10),
                ("age > 65 and age ≤ 80", 0.9, 10),
            ],
        ),
        ("region,ill|north,0", [("region = north", 0, None)]),
    ],
)
def test_a_layout_is_read(text, expected, tmp_path):
    assert read_moments(path := write_table(tmp_path, text)) == expected
    assert {
        name.casefold()
        for name in list_named_classes(build_statements([make_statement("file", path=path)]), DATA.rows)
    } in (
        {"ill", "well"},
        {"ill"},
    )


def test_every_sheet_of_a_workbook_is_read(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["A report"])
    for title, row in {"a": ["north", 30, 70], "b": ["south", 200, 1800]}.items():
        sheet = workbook.create_sheet(title)
        for cells in ([], [None, "region", "ill", "well"], [None, *row]):
            sheet.append(cells)
    workbook.save(tmp_path / "counts.xlsx")
    assert read_moments(tmp_path / "counts.xlsx") == [NORTH, SOUTH]


def test_regression_means_and_totals_are_read(tmp_path):
    data = generate_clinic_data(20, 1, unlabelled=300)
    assert read_moments(write_table(tmp_path, "region,mean cost,n|north,52.5,80"), data) == [
        ("region = north", 52.5, 80)
    ]
    mean = round(5000 / np.sum(data.unlabelled["region"] == "north"), 4)
    assert read_moments(write_table(tmp_path, "region,total|north,5000"), data) == [
        ("region = north", mean, None)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("region,ill,wel|north,3,4", "counts.csv: row 2: There is no class 'wel'"),
        ("regio,ill,well|a,3,4|b,5,6", "names a column.*Did you mean 'region'"),
        ("region,ill,well,total|north,3,4,9", "row 2: The counts add up to 7"),
        ("region,ill,well|north,many,4", "row 2: 'many' is not a number"),
        ("region,ill,well|north,-3,4", "negative"),
        ("region,ill,well|north,30%,40%", "add up to 0.7"),
        ("age,ill,well|young,3,4", "'young' is not a range"),
        ("column,group,ill,well|height,tall,3,4", "No header or row label names a column"),
        ("region,ill,well", "contains no table"),
    ],
)
def test_an_error_in_a_table_is_located(text, message, tmp_path):
    with pytest.raises(LusiError, match=message):
        read_moments(write_table(tmp_path, text))


def test_toml_contains_statements_and_may_refer_to_a_table(tmp_path):
    write_table(tmp_path, "region,ill,well|north,30,70")
    text = '[[knowledge]]|use = "knowledge.rate"|rates = { ill = 0.4 }|'
    text += '[[knowledge]]|use = "knowledge.file"|path = "counts.csv"'
    parts = expand_statements(
        build_statements([make_statement("file", path=write_table(tmp_path, text, "known.toml"))])
    )
    assert [part.describe() for part in parts] == [
        "knowledge.rate at known.toml, statement 1",
        "knowledge.counts at counts.csv",
    ]
    for invalid, message in {
        "rats": "known.toml:1.*needs the key",
        'use = "x"|rates': "not valid TOML",
    }.items():
        with pytest.raises(LusiError, match=message):
            read_moments(write_table(tmp_path, text.replace("rates", invalid), "known.toml"))
    with pytest.raises(LusiError, match="another TOML file"):
        read_moments(write_table(tmp_path, text.replace("counts.csv", "known.toml"), "known.toml"))
    with pytest.raises(LusiError, match="Cannot read"):
        read_moments(tmp_path / "absent.csv")


def test_counts_in_bags_give_a_model_with_no_labelled_row(tmp_path):
    full_data, bags = generate_clinic_data(1500), np.arange(1500) // 15
    rows = attrs.evolve(
        full_data.rows,
        values=np.column_stack([full_data.rows.values[:, :2], bags, full_data.rows.values[:, 3]]),
    )
    counts = np.bincount(bags, full_data.labels == 0)
    text = "noise,ill,well|" + "|".join(f"{bag},{count:g},{15 - count:g}" for bag, count in enumerate(counts))
    data = Dataset(rows.take(slice(0)), np.zeros(0, int), full_data.classes, unlabelled=rows)
    predict = fit_informed_model(
        [make_statement("file", path=write_table(tmp_path, text))],
        data,
        lambda batch: np.full((len(batch), 2), 0.5),
    )[1]
    test_data = generate_clinic_data(1000, seed=3)
    assert np.mean(predict(generate_patients(1000, 3)).argmax(axis=1) != test_data.labels) < 0.3
