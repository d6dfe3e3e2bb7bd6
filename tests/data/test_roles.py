"""Groups, times, weights, unlabelled rows and regression targets, from files and from Python."""

import numpy as np
import pandas as pd
import pytest

from lusi_engine import LUSIClassifier, LusiError
from lusi_engine.estimators.inputs import build_dataset
from lusi_plugins.data.table import TableFile


def test_columns_can_give_groups_times_and_weights(patients, write_file):
    frame = patients.assign(family=["a", "b", "", "a"] * 15, week=np.arange(60) // 7, w=patients.age / 10)
    frame.loc[0, "outcome"] = None
    data = TableFile(write_file(frame), groups="Family", time="week", weights="w").load()
    assert data.target == "outcome" and data.aside.names == ["family", "week", "w"]
    assert data.groups[:7].tolist() == [1, 2, 0, 0, 1, 3, 0]
    assert (data.times.tolist(), data.weights.tolist()) == (frame.week[1:].tolist(), frame.w[1:].tolist())
    dated = TableFile(write_file(patients), time="visit").load()
    assert dated.times.tolist() == dated.rows["visit"].tolist()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"weights": "balance"}, "line .*column 'balance' holds '-.*0 or more"),
        ({"time": "city"}, "`time` needs dates or numbers"),
        ({"time": "age", "gaps": ("30",)}, "`time` needs a value in every row"),
        ({"groups": "famly"}, "no column 'famly' for `groups`"),
        ({"groups": "outcome", "target": "outcome"}, "cannot also be"),
    ],
)
def test_a_column_invalid_for_its_role_is_rejected(parameters, message, patients, write_file):
    with pytest.raises(LusiError, match=message):
        TableFile(write_file(patients.assign(age=patients.age.clip(lower=30))), **parameters).load()


def test_unlabelled_rows_join_those_without_a_label_and_add_levels(patients, write_file):
    patients.loc[0, "outcome"] = None
    X, unlabelled = (
        patients.drop(columns="outcome"),
        patients.iloc[:3, -2::-1].assign(city=["OSLO", "Lima", "Lima"]),
    )
    from_file = TableFile(
        write_file(patients), unlabelled=write_file(unlabelled.to_csv(sep=";", decimal=","), "more.csv")
    ).load()
    from_python = build_dataset(LUSIClassifier(), X, patients.outcome, groups=X.city, unlabelled=unlabelled)
    for data in (from_file, from_python):
        assert len(data) == 59 and data.unlabelled.columns == data.rows.columns
        assert data.unlabelled["city"].tolist() == [X.city[0], "Oslo", "Lima", "Lima"]
        assert data.unlabelled["glucose"].tolist() == X.glucose[[0, 0, 1, 2]].tolist()
    assert pd.crosstab(from_python.groups, X.city[1:].to_numpy()).astype(bool).sum().tolist() == [1, 1, 1]
    with pytest.raises(LusiError, match="`unlabelled` lacks 1 of the model's 5 columns: 'age'"):
        build_dataset(LUSIClassifier(), X, patients.outcome, unlabelled=unlabelled.drop(columns="age"))


def test_unlabelled_rows_show_that_a_few_distinct_texts_are_categories():
    towns = pd.DataFrame({"x": np.sin(np.arange(60)), "town": list("abcdef") * 10})
    assert build_dataset(LUSIClassifier(), towns[:6], [0, 1] * 3).rows.names == ["x"]
    assert build_dataset(LUSIClassifier(), towns[:6], [0, 1] * 3, unlabelled=towns[6:]).rows.names == [
        "x",
        "town",
    ]


def test_a_fit_may_have_no_labelled_row(patients):
    X = patients.drop(columns="outcome")
    for arguments in ((X[:0], [], None, None, X), (None, None, None, None, X), (X, [None] * 60)):
        data = build_dataset(LUSIClassifier(), *arguments)
        assert (len(data), len(data.unlabelled), data.rows.names) == (0, 60, list(X))


def test_a_continuous_target_is_read_for_regression(patients, write_file, run_cli):
    patients.loc[2, "glucose"] = np.nan
    expected, path = (
        patients.glucose.dropna().tolist(),
        write_file(patients.to_csv(index=False, sep=";", decimal=",")),
    )
    data = TableFile(path, target="glucose").load()
    assert (data.has_classes, data.labels.tolist(), len(data.unlabelled)) == (False, expected, 1)
    assert "read as values" in " ".join(data.notes) and "kind category" in " ".join(data.notes)
    frame = build_dataset(
        LUSIClassifier(), patients.drop(columns="glucose"), patients.glucose, is_regression=True
    )
    assert (frame.labels.tolist(), frame.target) == (expected, "glucose")
    run_cli("fit", path, "--target", "glucose", "-o", "m.lusi")
    assert " 59 " in (output := run_cli("predict", "m.lusi", path, "-o", "out.csv").out) and "rmse" in output
    assert pd.read_csv("out.csv").prediction.corr(patients.glucose) > 0.5
    stars = write_file(patients.assign(outcome=[1, 2, 5] * 20))
    assert TableFile(stars, kinds={"outcome": "number"}).load().labels[:3].tolist() == [1, 2, 5]
