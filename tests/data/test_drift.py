"""What `lusi predict` and the estimators report about rows that differ from the training data."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest

from lusi_engine import ComponentClassifier


@pytest.fixture
def table(patients):
    return patients.assign(share=[f"{age}.5%" for age in patients.age], rate=patients.age)


@pytest.fixture
def model(table, run_cli):
    fitted = ComponentClassifier({"use": "classifier.logistic"}).fit(
        table.drop(columns="outcome"), table.outcome
    )
    fitted.save("m.lusi")
    return fitted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"city": lambda t: t.city.str[:2]}, "'city' has a value that the fit never saw in 60 of 60 rows"),
        ({"city": lambda t: t.city.mask(t.index % 2 == 0, "Lima")}, "'city'.* 30 of 60 rows, such as 'Lima'"),
        ({"age": np.nan}, "'age' is empty in all 60 rows"),
        ({"share": lambda t: t.share.str.rstrip("%")}, "'share' had per cent signs"),
        ({"rate": lambda t: t.rate.map("{}%".format)}, "'rate' has per cent signs"),
    ],
)
def test_a_column_that_seems_misread_stops_the_command_and_warns_in_python(
    change, message, table, model, run_cli, write_file
):
    new = table.assign(**change)
    for options in ([], ["--block-rows", "7", "-o", "out.csv"]):
        printed = run_cli("predict", "m.lusi", write_file(new), *options, expected_status=2)
        assert re.search(f"{message}.*--allow-unknown", printed.err)
        assert not printed.out and not Path("out.csv").exists()
    assert len(run_cli("predict", "m.lusi", write_file(new), "--allow-unknown").out.splitlines()) == 61
    with pytest.warns(UserWarning, match=message):
        assert len(model.predict(new)) == 60


def test_minor_drift_is_summarised(table, model, run_cli, write_file):
    table.loc[:1, "city"], table.loc[:29, "age"], table.loc[3, "glucose"] = "Lima", np.nan, 999
    table["share"] = table.share.str.rstrip("%").astype(float) / 100  # As a workbook stores it.
    output = run_cli("predict", "m.lusi", write_file(table), "--block-rows", "12").err
    assert (
        "Unseen categories: city (2 rows, such as 'Lima')." in output
        and "Missing values: age (30 rows)." in output
    )
    assert "Outside the range of the fit: glucose (1 row, such as 999)." in output
    with warnings.catch_warnings(action="error"):
        model.predict(table)
        model.predict(table[:2])


def test_a_last_row_of_totals_is_not_scored(table, model, run_cli, write_file):
    path = write_file(table.to_csv(index=False) + "3000,7000,12,Total,,,,\n,,,,,,,\n")
    assert len(run_cli("predict", "m.lusi", path, "--block-rows", "25").out.splitlines()) == 1 + 60


def test_unknown_labels_are_listed_with_similar_classes(table, model, run_cli, write_file):
    output = run_cli("predict", "m.lusi", write_file(table.assign(outcome=table.outcome + "."))).err
    assert "'ill.' (the class is 'ill')" in " ".join(output.split())
