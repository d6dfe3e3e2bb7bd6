"""Tables as statistical packages and journals print them. The numbers are invented."""

import attrs
import numpy as np
import openpyxl
import pytest
from informed import build_statements, fit_informed_model, generate_clinic_data, make_statement

from lusi_engine import Column, LusiError, Rows
from lusi_engine.kinds.classifier import list_named_classes
from lusi_plugins.knowledge.constraints import resolve_constraints


def make_dataset(output_count=2):
    """Return the clinic data, with the categorical column `smoker` and the 0/1 column `diabetes`."""
    data = generate_clinic_data(600, output_count)
    columns = (*data.rows.columns, Column("smoker", "category", ("no", "yes")), Column("diabetes"))
    flags = np.random.default_rng(0).integers(2, size=(len(data), 2))
    return attrs.evolve(data, rows=Rows(np.hstack([data.rows.values, flags]), columns))


DATA, REGRESSION_DATA = attrs.evolve(make_dataset(), target="outcome"), make_dataset(1)
REGION_RATES = {"region = north": 0.2, "region = south": 0.4}
BASELINE_RATES = {"": 0.3, **REGION_RATES, "smoker = yes": 0.5}
BASELINE_MEANS = {("age", "ill"): 57.1, ("age", "well"): 46.2}

PYTHON_TABLEONE_CSV = """\
,,Grouped by outcome,Grouped by outcome,Grouped by outcome,Grouped by outcome,Grouped by outcome
,,Missing,Overall,ill,well,P-Value
n,,,1000,300,700,
"age, mean (SD)",,0,49.5 (17.0),57.1 (9.8),46.2 (10.1),<0.001
"region, n (%)",north,,500 (50.0),100 (33.3),400 (57.1),<0.001
"region, n (%)",south,,500 (50.0),200 (66.7),300 (42.9),
"smoker, n (%)",None,,9 (0.9),4 (1.3),5 (0.7),0.020
"smoker, n (%)",yes,,240 (24.0),120 (40.0),120 (17.1),
"""
PYTHON_TABLEONE_TEXT = """\
                    Grouped by outcome
                               Missing      Overall          ill         well P-Value
n                                              1000          300          700
age, mean (SD)                       0  49.5 (17.0)   57.1 (9.8)  46.2 (10.1) <0.001*
region, n (%)  north                     500 (50.0)   100 (33.3)   400 (57.1) <0.001*
               south                     500 (50.0)   200 (66.7)   300 (42.9)
smoker, n (%)  yes                       240 (24.0)   120 (40.0)   120 (17.1)   0.020
[1] Normality test reports non-normal distributions for: age.
"""
R_TABLEONE_TEXT = """\
                  Stratified by outcome
                   ill          well          p      test
  n                  300          700
  age (mean (SD))  57.10 (9.80) 46.20 (10.10) <0.001
  region (%)                                  <0.001 exact
     north           100 (33.3)   400 (57.1)
     south           200 (66.7)   300 (42.9)
  smoker = yes (%)   120 (40.0)   120 (17.1)   0.020
"""
R_TABLEONE_WRAPPED = """\
##                   Stratified by outcome
##                    ill
##   n                  300
##   age (mean (SD))  57.10 (9.80)
##   region (%)
##      north           100 (33.3)
##      south           200 (66.7)
##   smoker = yes (%)   120 (40.0)
##                   Stratified by outcome
##                    well          p
##   n                  700
##   age (mean (SD))  46.20 (10.10) <0.001
##   region (%)                     <0.001
##      north           400 (57.1)
##      south           300 (42.9)
##   smoker = yes (%)   120 (17.1)   0.020
"""
R_TABLEONE_ALL_LEVELS = """\
"","level","ill","well","p","test","SMD"
"n","","  300","  700","","",""
"age (mean (SD))","","57.10 (9.80)","46.20 (10.10)","<0.001",""," 0.210"
"region (%)","north","  100 (33.3) ","  400 (57.1) ","<0.001",""," 0.110"
"","south","  200 (66.7) ","  300 (42.9) ","","",""
"smoker (%)","yes","  120 (40.0) ","  120 (17.1) "," 0.020",""," 0.310"
"""
R_TABLEONE_PAIRED_LEVELS = """\
"ill"\t"well"
"n"\t"300"\t"700"
"age (mean (SD))"\t"57.10 (9.80)"\t"46.20 (10.10)"
"region = north/south (%)"\t"100/200 (33.3/66.7)"\t"400/300 (57.1/42.9)"
"smoker = yes (%)"\t"120 (40.0)"\t"120 (17.1)"
"""
GTSUMMARY_CSV = """\
"","**Characteristic**","**N**","**Overall**, N = 1,000","**ill**, N = 300","**well**, N = 700","**p-value**"
"1","__Age__","1,000",NA,NA,NA,"<0.001"
"2","Mean (SD)",NA,"49.5 (17.0)","57.1 (9.8)","46.2 (10.1)",NA
"3","Min, Max",NA,"20, 80","22, 80","20, 79",NA
"4","__Region__","1,000",NA,NA,NA,">0.9"
"5","north",NA,"500 (50%)","100 (33%)","400 (57%)",NA
"6","south",NA,"500 (50%)","200 (67%)","300 (43%)",NA
"7","__Smoker__","991","240 (24%)","120 (41%)","120 (17%)","0.020"
"8","Unknown",NA,"9","4","5",NA
"""
GTSUMMARY_MARKDOWN = """\
|**Characteristic** | **ill**  N = 300 | **well**  N = 700 | **p-value** |
|:------------------|:----------------:|:-----------------:|:-----------:|
|Age (years)        |    57.1 (9.8)    |    46.2 (10.1)    |   <0.001    |
|Region             |                  |                   |    >0.9     |
|north              | 100 / 300 (33%)  |  400 / 700 (57%)  |             |
|south              | 200 / 300 (67%)  |  300 / 700 (43%)  |             |
|Smoker             | 120 / 296 (41%)  |  120 / 695 (17%)  |    0.020    |
"""
JOURNAL_TABLE = """\
Table 1. Characteristics of the patients at baseline.*
Characteristic;Outcome;;P Value
;Ill (N=300);Well (N=700);
Age — yr;57·1±9·8;46·2±10·1;<0·001
Region — no. (%)†;;;
  North;100 (33·3);400 (57·1);
  South;200 (66·7)‡;300 (42·9);
Smoker, yes — no. (%);120 (40·0);120 (17·1);0·02
†;Region was reported by the patient.
"""


def resolve_table(text, directory, data=DATA):
    """Return the constraints of a table. In a single line of `text`, "|" separates the rows."""
    path = directory / "table.csv"
    path.write_text(text if "\n" in text else text.replace("|", "\n"), encoding="utf-8")
    return resolve_file(path, data)


def resolve_file(path, data=DATA):
    return resolve_constraints(build_statements([make_statement("file", path=path)]), data)


def get_rates(constraints):
    """Return the rate of the first class, or the mean of a regression target, by group."""
    return {
        moment.function.region.text: round(float(moment.target_values[0]), 3)
        for moment in constraints.moments
        if moment.has_constant_phi
    }


def get_class_means(constraints):
    return {
        (moment.function.column, name): round(value, 2)
        for moment in constraints.moments
        if moment.fact.within_class
        for name, value in moment.fact.stated.items()
    }


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(PYTHON_TABLEONE_CSV, id="python_tableone_csv"),
        pytest.param(PYTHON_TABLEONE_TEXT, id="python_tableone_text"),
        pytest.param(R_TABLEONE_TEXT, id="r_tableone_text"),
        pytest.param(R_TABLEONE_WRAPPED, id="r_tableone_wrapped"),
        pytest.param(R_TABLEONE_ALL_LEVELS, id="r_tableone_all_levels"),
        pytest.param(R_TABLEONE_PAIRED_LEVELS, id="r_tableone_paired_levels"),
        pytest.param(GTSUMMARY_CSV, id="gtsummary_csv"),
        pytest.param(GTSUMMARY_MARKDOWN, id="gtsummary_markdown"),
        pytest.param(JOURNAL_TABLE, id="journal"),
    ],
)
def test_every_export_of_a_baseline_table_gives_the_same_constraints(text, tmp_path):
    constraints = resolve_table(text, tmp_path)
    assert get_rates(constraints) == BASELINE_RATES
    assert get_class_means(constraints) == BASELINE_MEANS
    statements = build_statements([make_statement("file", path=tmp_path / "table.csv")])
    assert [name.casefold() for name in list_named_classes(statements, DATA.rows)] == ["ill", "well"]


@pytest.mark.parametrize(
    "text",
    [
        "region,ill %,n|north,20.0 (18.4-21.6),2400|south,40.0 (38.0–42.0),2300",
        'region,ill % (95% CI),n|north,"20 [18, 22]",2400|south,40 (38 to 42),2300',
        "region,ill %,95% CI,n|north,20,18-22,2400|south,40,38-42,2300",
        "region,ill % (SE),n|north,20 (0.8),2400|south,40 (1.0),2300",
        "region,ill % (n),total|north,20 (480),2400|south,40 (920),2300",
        "region,ill (%),total|north,480 (20.0),2400|south,920 (40.0),2300",
        'region,"ill (per 1,000)",n|north,200,2400|south,400,2300',
        'region,"ill per 100,000 residents",population|north,"20,000",2400|south,"40,000",2300',
        "region,ill (per 100k),No. at risk|north,20000,2400|south,40000,2300",
        "region,ill per 500,lower,upper,n|north,100,90,110,2400|south,200,190,210,2300",
        "region,ill ‰,n|north,200,2400|south,400,2300",
        "region,ill rate,n|north,0.2,2400|south,0.4,2300",
        "region,ill (thousands),total (thousands)|north,0.48,2.4|south,0.92,2.3",
        "region;ill %;n|north;20,0;2.400|south;40,0;2.300",
        "region;ill;well|north;480;1.920|south;920;1.380",
        "region;ill;well|north;480;1\u202f920|south;920;1’380",
        "region,ill|north,480/2400 (20%)|south,920 of 2300",
        "region,ill|north,20% (480/2400)|south,40% (920/2300)",
        "region,ill,well|north,480*,1920ᵃ|south†,920 [b],1380",
        "region,ill,,well,|,n,%,n,%|north,480,20,1920,80|south,920,40,1380,60",
        "region,ill,well,n|north,20.0,80.0,2400|south,40.0,60.0,2300",
        "region,ill,well,OR (95% CI),p|north,480,1920,1 (ref),|south,920,1380,2.7 (2.3-3.0),<0.001",
        "Stratified by region|,north,south|n,2400,2300|age (mean (SD)),50 (9),51 (9)"
        "|outcome = ill (%),480 (20.0),920 (40.0)",
        ",north (N=2400),south (N=2300)|Outcome,,|ill,480 (20%),920 (40%)|well,1920 (80%),1380 (60%)"
        "|Smoker,5 (0.2%),9 (0.4%)",
    ],
)
def test_every_notation_gives_the_same_rates_and_sizes(text, tmp_path):
    constraints = resolve_table(text, tmp_path)
    assert get_rates(constraints) == REGION_RATES
    assert [moment.fact.rows for moment in constraints.moments] == pytest.approx([2400, 2300])


@pytest.mark.parametrize(
    "text",
    [
        ",ill (n=100),well (n=900)|Region,,|north,40%,60%|south,60%,40%",
        ',ill (n=100),well (n=900)|"Region, %",,|north,40.0,60.0|south,60.0,40.0',
        "region,ill (n=100),well (n=900)|north,40,60|south,60,40|Total,100,100",
        ",ill,well|n,100,900|region = north (%),40.0,60.0|region = south (%),60.0,40.0",
    ],
)
def test_column_percentages_are_weighted_by_the_class_sizes(text, tmp_path):
    expected = {"": 0.1, "region = north": round(40 / 580, 3), "region = south": round(60 / 420, 3)}
    assert get_rates(resolve_table(text, tmp_path)) == expected


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("Diabetes", "diabetes = 1"),
        ("Smoker (%)", "smoker = yes"),
        ('"North, n (%)"', "region = north"),
        ("smoker = TRUE (%)", "smoker = yes"),
        ("North region", "region = north"),
        ("Region (north)", "region = north"),
        ('"Age ≥ 65 years, n (%)"', "age ≥ 65"),
    ],
)
def test_a_single_row_names_its_group(label, expected, tmp_path):
    text = f",ill,well|{label},30 (10%),70 (10%)"
    assert get_rates(resolve_table(text, tmp_path)) == {expected: 0.3}


def test_a_section_of_a_crossed_table_restricts_its_groups(tmp_path):
    text = "Age group,ill,well|North,,|<50,1,9|50+,2,8|smoker = yes,,|<50,3,7"
    assert get_rates(resolve_table(text, tmp_path)) == {
        "region = north and age < 50": 0.1,
        "region = north and age ≥ 50": 0.2,
        "smoker = yes and age < 50": 0.3,
    }


@pytest.mark.parametrize("label", ['"Age, median (IQR)"', "Age"])
def test_quartiles_are_class_conditional_probabilities(label, tmp_path):
    text = f',ill,well|{label},"60 (48, 71)",42 [31-55]'
    means = get_class_means(resolve_table(text, tmp_path))
    assert list(means) == [
        *((f"age ≤ {value}", "ill") for value in (48, 60, 71)),
        *((f"age ≤ {value}", "well") for value in (31, 42, 55)),
    ]
    assert list(means.values()) == pytest.approx([0.25, 0.5, 0.75] * 2, abs=0.015)


def test_medians_move_the_predictions(tmp_path):
    resolve_table(',ill (N=3000),well (N=7000)|Age,"62 (52, 72)","44 (31, 58)"', tmp_path)
    data = generate_clinic_data(12, unlabelled=1000)
    predict = fit_informed_model([make_statement("file", path=tmp_path / "table.csv")], data)[1]
    risk, is_old = predict(data.unlabelled)[:, 0], data.unlabelled["age"] > 50
    assert risk[is_old].mean() > risk[~is_old].mean() + 0.15


@pytest.mark.parametrize(
    "text",
    [
        "region,Mean age,Mean cost,n|north,55,50,200|south,54,60,200",
        "region,Mean age,Mean,SD,n|north,55,50,9,200|south,54,60,9,200",
        'region,"Cost, mean (SD)",Median cost,N|north,$50 (9),48,200|south,$60 (9),58,200',
        "region,total cost (thousands),n|north,10,200|south,12,200",
        ',north,south,p|n,200,200,|"age, mean (SD)",55 (9),54 (9),0.2|"cost, mean (SD)",50 (9),60 (9),0.1',
    ],
)
def test_the_regression_target_is_selected_by_name(text, tmp_path):
    constraints = resolve_table(text, tmp_path, REGRESSION_DATA)
    assert get_rates(constraints) == {"region = north": 50, "region = south": 60}
    assert [moment.fact.rows for moment in constraints.moments] == [200, 200]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("region,ill,well|north,33.3,57.1|south,66.7,42.9|Total,100,100", r"column percentages.*\(n=120\)"),
        ("region,ill,well|north,40%,60%|south,60%,40%", "Add 'row %' or 'column %'"),
        ('"Cases per 1,000 residents"|region,ill,n|north,200,2400', "Add the unit to their headers"),
        ("region,ill,n|north,20.5,2400", "'20.5' may be a count or a rate"),
        ("region,ill,n|north,20 (18-22),2400", r"may be a count or a rate.*'ill \(%\)'"),
        ("region,ill|north,30 (13%)|south,20 (9%)", "Add a `total` column"),
        ("region,ill (n=50)|north,30|south,20", "size is unknown"),
        ("region,ill per 1000 person-years|north,20", "rate over time"),
        ("region;ill %;n|north;20,5;100|south;40.5;100", "'40.5' has a decimal point and '20,5'"),
        (",Men,,Women,|region,ill,well,ill,well|north,1,2,3,4", "'ill' has several columns"),
        ("region,ill,well|Cohort A,,|north,1,2", "row 2: the section 'Cohort A'"),
        (",ill (n=20),well (n=70)|Region,,|north,30,40", "count of 'ill' is 30, but its size is 20"),
        (",ill (n=100),well (n=100)|Region (%),,|north,40.0 (1.2),60.0 (1.3)", r"'% \(SE\)'"),
        ("region,ill (100s),n|north,3,1000", r"unit of 'ill \(100s\)'"),
        (",ill N = 3001,well N = 7001|Region,,|north,100 (33%),400 (57%)", "3001.*footnote marker"),
        (",ill,well|Age,57 (0.4),46 (0.3)", "no group.*needs 'mean' or 'median' \\('Age'"),
        ("region,mean ill,n|north,3,10", "not a count or a rate"),
    ],
)
def test_an_ambiguous_table_is_rejected_with_a_hint(text, message, tmp_path):
    with pytest.raises(LusiError, match=message):
        resolve_table(text, tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("region,Mean price,Mean fee|north,5,6", "'Mean price' and 'Mean fee'.*'mean cost'"),
        ("region,Mean age,n|north,55,200", "needs a `mean` or `total` column of cost"),
        ("region;mean;n|north;950;20|south;1.200;20", "'1.200' may separate thousands or decimals"),
        ("Costs in thousands|region,mean,n|north,5,20", "Add the unit"),
    ],
)
def test_an_ambiguous_regression_table_is_rejected_with_a_hint(text, message, tmp_path):
    with pytest.raises(LusiError, match=message):
        resolve_table(text, tmp_path, REGRESSION_DATA)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("region,ill\n" + "north,1\n" * 20_000, "rows in the table", id="rows"),
        pytest.param("," * 1000 + "\n" * 1000, "cells in the table", id="cells"),
        pytest.param("region,ill\n" + "a" * 4001 + ",1\n", "characters in a cell", id="characters"),
    ],
)
def test_an_oversized_table_is_rejected(text, message, tmp_path):
    with pytest.raises(LusiError, match=message):
        resolve_table(text, tmp_path)


def test_the_notes_name_what_is_read_and_everything_that_is_skipped(tmp_path):
    text = (
        'Table 1|,ill (confirmed),well,p|"Age, mean (SD)",57 (9),46 (10),0.1|BMI,28 (0.2),27 (0.2),0.3'
        "|Blood group,,,0.2|  A,5,6,|  B,7,8,|Region,,,|  north,100†,400,|  south,<5,300,|  east,1,2,"
        '|  Unknown,3,4,|"Noise, median",99,98,|Source: a registry'
    )
    read, skipped = resolve_table(text, tmp_path).notes
    assert read.endswith("table.csv: Read the class counts by region; the class means of age.")
    texts = ["Table 1", "ill (confirmed)", "p", "57 (9)", "BMI", "Blood group", "100†", "<5", "east"]
    for name in [*texts, "region", "Noise, median", "Source: a registry"]:
        assert repr(name) in skipped


def test_a_percentage_in_a_workbook_is_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["region", "ill %", "n"], ["north", 0.2, 2400], ["south", 0.4, 2300]):
        workbook.active.append(row)
    workbook.active["B2"].number_format, workbook.active["B3"].number_format = "0%", "0.0%"
    workbook.save(tmp_path / "table.xlsx")
    assert get_rates(resolve_file(tmp_path / "table.xlsx")) == REGION_RATES


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_the_encodings_of_excel_are_read(encoding, tmp_path):
    (tmp_path / "table.txt").write_text("region\till\twell\nnorth\t1†\t4\nsouth\t2\t3\n", encoding=encoding)
    assert get_rates(resolve_file(tmp_path / "table.txt")) == REGION_RATES
