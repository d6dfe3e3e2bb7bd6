"""Drift detection, `feature_importances_` and `lusi describe`."""

import json
from pathlib import Path

import attrs
import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp
from sklearn.feature_selection import SelectFromModel

from lusi_engine import Dataset, LUSIClassifier, LusiError, LUSIRegressor, Rows, load_model
from lusi_engine.cli import main
from lusi_engine.data.rows import Column
from lusi_engine.inspection import DriftTest, build_histograms

FAST_PARAMETERS = {"kernel": {"use": "kernel.rbf", "delta": 0.3}, "gamma": 0.1}
COLUMNS = (
    Column("normal"),
    Column("skewed"),
    Column("discrete"),
    Column("few", "category", tuple("abc")),
    Column("many", "category", tuple(map(str, range(100)))),
)


def draw_rows(rng, row_count, group_size=1):
    count = row_count // group_size
    skewed = np.where(rng.random(count) < 0.2, np.nan, rng.lognormal(size=count))
    codes = [rng.integers(3, size=count), rng.integers(100, size=count)]
    values = np.column_stack([rng.normal(size=count), skewed, rng.poisson(1, count) / 10, *codes])
    return Rows(np.repeat(values, group_size, axis=0), COLUMNS)


def run_tests(training, rows, groups=None):
    data = attrs.evolve(Dataset.of_values(training, np.zeros(len(training))), groups=groups)
    test = DriftTest(build_histograms(data, training.columns), training.columns)
    for batch in np.array_split(np.arange(len(rows)), 2):
        test.add_rows(rows.take(batch))
    return test.test_columns()


@pytest.mark.parametrize(
    ("training_count", "new_count", "group_size"),
    [(30, 2000, 1), (400, 400, 1), (2000, 3, 1), (400, 400, 10)],
)
def test_false_alarms_are_under_five_percent(training_count, new_count, group_size):
    rng = np.random.default_rng(0)
    groups = np.arange(training_count) // group_size if group_size > 1 else None
    draws = (
        run_tests(draw_rows(rng, training_count, group_size), draw_rows(rng, new_count, group_size), groups)
        for _ in range(100)
    )
    assert np.mean([any(result.is_drifted for result in results) for results in draws]) < 0.05


@pytest.mark.parametrize(
    ("index", "transform", "change"),
    [
        (0, lambda values: values + 0.7, "higher"),
        (0, lambda values: values / 4, "more concentrated"),
        (0, lambda values: values * 4, "more dispersed"),
        (1, lambda values: np.where(np.arange(len(values)) % 2, np.nan, values), "missing, against"),
        (3, lambda values: np.minimum(values, 1), "'b' in 6"),
        (4, lambda values: values % 5, "other frequencies"),
    ],
)
def test_only_the_changed_column_is_reported(index, transform, change):
    rng = np.random.default_rng(0)
    training, rows = draw_rows(rng, 400), draw_rows(rng, 400)
    rows.values[:, index] = transform(rows.values[:, index])
    results = run_tests(training, rows)
    assert [result.name for result in results if result.is_drifted] == [COLUMNS[index].name]
    assert change in results[index].change


def test_rows_like_the_weighted_population_or_like_the_sample_have_not_drifted():
    rng = np.random.default_rng(0)
    sample = rng.normal(0.6, 1, (1000, 1))
    data = Dataset.of_values(Rows(sample), np.zeros(1000))
    histograms = build_histograms(attrs.evolve(data, weights=np.exp(-0.6 * sample[:, 0])), data.rows.columns)
    for mean, expected in ((0, False), (0.6, False), (1.3, True)):
        test = DriftTest(histograms, data.rows.columns)
        test.add_rows(Rows(rng.normal(mean, 1, (1000, 1))))
        assert test.test_columns()[0].is_drifted == expected


def test_the_distance_approximates_the_kolmogorov_smirnov_statistic():
    rng = np.random.default_rng(0)
    before, after = rng.normal(size=(500, 1)), rng.normal(0.5, 1, (500, 1))
    (result,) = run_tests(Rows(before), Rows(after))
    assert result.distance == pytest.approx(ks_2samp(before[:, 0], after[:, 0]).statistic, abs=0.03)


def test_a_saved_model_detects_drift_in_python_and_in_predict(
    fitted_classifier, make_customers, tmp_path, capsys
):
    model, X = fitted_classifier[0], make_customers(200, seed=4)[0]
    model.save(tmp_path / "model.lusi")
    shifted = X.assign(spend=550 + (X.spend - 500) / 4)
    report = model.detect_drift(shifted)
    assert list(report.index[report.drifted]) == ["spend"] and not model.detect_drift(X).drifted.any()
    pd.testing.assert_frame_equal(load_model(tmp_path / "model.lusi").detect_drift(shifted), report)
    for frame in (X, shifted):
        frame.to_csv(tmp_path / "new.csv", index=False)
        assert not main(["predict", str(tmp_path / "model.lusi"), str(tmp_path / "new.csv")])
        assert ("Drift from the training rows: spend (higher)" in capsys.readouterr().err) == (
            frame is shifted
        )


def test_a_model_file_without_histograms_is_rejected():
    model = load_model(next((Path(__file__).parents[1] / "storage/version_1").glob("*default*.lusi")))
    with pytest.raises(LusiError, match="no histograms"):
        model.detect_drift(None)


def test_feature_importances_follow_the_input_columns(fitted_regressor, tmp_path):
    model, X, _ = fitted_regressor
    np.testing.assert_allclose(model.feature_importances_, model.importances() / model.importances().sum())
    assert len(model.feature_importances_) == X.shape[1] and "feature_importances_" not in dir(model)
    model.save(tmp_path / "model.lusi")
    loaded = load_model(tmp_path / "model.lusi")
    assert loaded.feature_names_in_[loaded.feature_importances_.argmax()] == "spend"


def test_feature_importances_serve_scikit_learn_selectors():
    X = np.random.default_rng(0).normal(size=(60, 4))
    selector = SelectFromModel(LUSIRegressor(**FAST_PARAMETERS)).fit(X, X[:, 2])
    assert selector.get_support().tolist() == [False, False, True, False]
    assert not hasattr(LUSIClassifier(), "feature_importances_")
    images = LUSIClassifier(**FAST_PARAMETERS, transforms=[], images=(2, 2)).fit(X, X[:, 0] > 0)
    assert not hasattr(images, "feature_importances_")


def test_describe_prints_the_contents_of_a_model(make_customers, tmp_path, capsys):
    X, y, _ = make_customers(60)
    rate = {"use": "knowledge.rate", "rates": {"leaves": 0.1, "stays": 0.9}}
    model = LUSIClassifier(**FAST_PARAMETERS, knowledge=[rate]).fit(X.replace("plus", "\x1b[2J"), y)
    model.save(path := tmp_path / "model.lusi")
    assert not main(["describe", str(path)])
    text = capsys.readouterr().out
    expected = ("2 classes, leaves, stays", "joined", "gamma = 0.1", "knowledge.rate", "Saved by lusi-engine")
    assert all(part in text for part in (*expected, *model.details_["summary"])) and "\x1b" not in text
    assert not main(["describe", str(path), "--json"])
    description = json.loads(capsys.readouterr().out)
    assert description["details"]["loo_error"] == model.details_["loo_error"]
    assert [column["type"] for column in description["columns"]] == ["number", "category", "number", "date"]
    assert main(["describe", __file__]) == 2


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[1] / "storage").glob("version_*/*default*.lusi"))
)
def test_describe_reads_earlier_formats(path, capsys):
    assert not main(["describe", str(path)])
    assert f"in model format {path.parent.name[-1]}" in capsys.readouterr().out
