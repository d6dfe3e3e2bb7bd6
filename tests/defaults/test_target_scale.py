"""The support of a regression target, exposure, quantiles, and extrapolation."""

import numpy as np
import pandas as pd
import pytest

from lusi_engine import ComponentRegressor, LusiError, LUSIRegressor, load_model
from lusi_engine.cli import main
from lusi_plugins.lusi.support import fit_positive_link, infer_support

INCREASING = [{"use": "knowledge.monotone", "column": "a", "direction": "up"}]


def make_features(row_count, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(random.normal(size=(row_count, 2)), columns=["a", "b"]), random


def make_claims(row_count, seed=0):
    """Return features, exposures, Poisson counts and the true rates."""
    X, random = make_features(row_count, seed)
    years, rates = random.lognormal(size=row_count), np.exp(0.7 * X.a.to_numpy())
    return X, years, random.poisson(years * rates), rates


@pytest.fixture(scope="module")
def claims_model():
    X, years, counts, _ = make_claims(400)
    return LUSIRegressor().fit(X, counts, exposure=years)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-1, 2], (-np.inf, np.inf)),
        ([0, 7], (0, np.inf)),
        ([-3, 0], (-np.inf, 0)),
        ([0.1, 0.97], (0, 1)),
        ([0.1, 0.3], (0, np.inf)),
        ([40, 100, 100], (0, 100)),
    ],
)
def test_the_support_is_inferred_from_the_values(values, expected):
    assert infer_support(np.array(values, float)) == expected


def test_the_link_is_positive_and_matches_the_weighted_total():
    random = np.random.default_rng(0)
    means, weights = np.exp(random.normal(size=500)), random.integers(1, 4, 500)
    counts, raw = random.poisson(means), means + random.normal(0, 0.5, 500)
    link = fit_positive_link(raw, 0.8 * means, counts, weights, counts.mean())
    assert weights @ link.compute_means(raw, 0.8 * means) == pytest.approx(weights @ counts)
    assert np.abs(link.compute_means(raw, 0.8 * means) / means - 1).mean() < 0.15
    assert link.compute_means(np.array([-1e12]), np.array([-1e12])) > 0


@pytest.mark.parametrize("compact", [False, True])
def test_counts_get_positive_predictions_and_non_negative_bounds(compact):
    (X, random), X_test = make_features(100), 3 * make_features(300, seed=1)[0].clip(-1.2, 1.2)
    model = LUSIRegressor(compact=compact).fit(X, random.poisson(np.exp(1.2 * X.a)))
    assert model.predict(X_test).min() > 0
    assert model.predict_interval(X_test).min() == 0


def test_quantiles_are_zero_where_most_values_are():
    X, random = make_features(300)
    model = LUSIRegressor().fit(X, random.poisson(np.exp(1.5 * X.a - 1)))
    medians = model.predict_quantiles(pd.DataFrame({"a": [-2, -1, 0, 2], "b": 0}), [0.5])[:, 0]
    assert medians[:3].tolist() == [0, 0, 0]
    assert medians[3] == pytest.approx(7, abs=2.5)


def test_the_exposure_option_reads_a_few_integers_as_counts(tmp_path):
    X, years, counts, _ = make_claims(40)
    X.assign(years=years, y=counts.clip(max=2)).to_csv(path := tmp_path / "rows.csv", index=False)
    assert main(["fit", str(path), "--exposure", "years", "-o", str(tmp_path / "m.lusi")]) == 0
    assert isinstance(load_model(tmp_path / "m.lusi"), LUSIRegressor)


def test_proportions_stay_between_zero_and_one():
    X, random = make_features(150)
    model = LUSIRegressor().fit(X, (0.5 + 0.4 * X.a + random.normal(0, 0.05, 150)).clip(0, 1))
    outputs = np.column_stack([model.predict(X), model.predict_interval(X)])
    assert (outputs.min(), outputs.max()) == (0, 1)


def test_several_large_values_stay_in_the_mean():
    X, random = make_features(300)
    y = np.r_[60_000, 75_000, 90_000, random.gamma(5, 10, 297)]
    predictions = LUSIRegressor().fit(X, y).predict(make_features(2000, seed=1)[0])
    assert predictions.mean() == pytest.approx(y.mean(), rel=0.3)


def test_exposure_gives_rates_and_proportional_counts(claims_model, tmp_path):
    X, years, counts, rates = make_claims(2000, seed=1)
    claims_model.save(tmp_path / "model.lusi")
    model = load_model(tmp_path / "model.lusi")
    assert np.median(np.abs(model.predict(X) / rates - 1)) < 0.15
    np.testing.assert_allclose(model.predict(X, exposure=years), years * claims_model.predict(X))
    low, high = model.predict_interval(X, exposure=years).T
    assert 0.86 < np.mean((low <= counts) & (counts <= high)) < 0.96
    assert model.score(X, counts, exposure=years) > 0.6
    assert model.detect_drift(X).index.tolist() == ["a", "b"]


def test_an_exposure_column_equals_an_array_in_python_and_in_the_commands(
    claims_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    X, years, counts, _ = make_claims(400)
    X.assign(years=years, claims=counts).to_csv("claims.csv", index=False)
    assert main(["fit", "claims.csv", "--exposure", "years", "-o", "m.lusi"]) == 0
    assert main(["predict", "m.lusi", "claims.csv", "--quantiles", "0.5,0.9", "-o", "out.csv"]) == 0
    output = pd.read_csv("out.csv")
    np.testing.assert_allclose(output["prediction"], claims_model.predict(X, exposure=years), rtol=1e-3)
    expected = claims_model.predict_quantiles(X, [0.5, 0.9], exposure=years)
    np.testing.assert_allclose(output[["q_0.5", "q_0.9"]], expected, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    ("exposure", "message"),
    [
        (np.arange(30), "above 0 in every row, got 0"),
        ([1, 2], "each of the 30 rows"),
        ("c", "not an input column"),
    ],
)
def test_an_invalid_exposure_is_rejected(exposure, message):
    X, _, counts, _ = make_claims(30)
    with pytest.raises(LusiError, match=message):
        LUSIRegressor().fit(X, counts, exposure=exposure)


def test_exposure_is_rejected_where_it_would_be_ignored():
    X, years, counts, _ = make_claims(30)
    with pytest.raises(LusiError, match="requires the default regressor"):
        ComponentRegressor({"use": "classifier.ridge"}).fit(X, counts, exposure=years)
    with pytest.raises(LusiError, match="fitted with an array"):
        LUSIRegressor().fit(X, counts).predict(X, exposure=years)


def test_quantiles_are_calibrated_ordered_and_agree_with_intervals():
    (X, random), X_test = make_features(600), make_features(3000, seed=1)[0]
    y, y_test = (np.exp(rows.a + random.normal(0, 0.5, len(rows))).to_numpy() for rows in (X, X_test))
    model, levels = LUSIRegressor().fit(X, y), [0.05, 0.25, 0.5, 0.75, 0.95]
    quantiles = model.predict_quantiles(X_test, levels)
    np.testing.assert_allclose((y_test[:, None] <= quantiles).mean(axis=0), levels, atol=0.05)
    assert np.diff(quantiles).min() >= 0
    np.testing.assert_allclose(quantiles[:, [0, -1]], model.predict_interval(X_test, 0.9))
    is_covered = (quantiles[:, 0] <= y_test) & (y_test <= quantiles[:, -1])
    assert is_covered[np.argsort(model.predict(X_test))].reshape(4, -1).mean(axis=1).min() > 0.85
    with pytest.raises(LusiError, match="`quantiles` must be numbers between 0 and 1"):
        model.predict_quantiles(X, [10, 90])


def test_a_coverage_beyond_the_data_widens_the_interval_and_warns():
    X, random = make_features(40)
    model = LUSIRegressor().fit(X, X.a + random.normal(size=40))
    with pytest.warns(UserWarning, match="40 cross-validated rows support"):
        widths = np.ptp(model.predict_interval(X, 0.999), axis=1)
    assert (widths > 1.2 * np.ptp(model.predict_interval(X, 0.95), axis=1)).all()


@pytest.mark.parametrize("knowledge", [[], INCREASING], ids=["default", "monotone"])
def test_a_trend_continues_and_intervals_widen_beyond_the_range(knowledge):
    X, random = make_features(200)
    X["a"] = random.uniform(0, 10, 200)
    model = LUSIRegressor(knowledge=knowledge).fit(X, 3 * X.a - 10 + random.normal(size=200))
    X_test = pd.DataFrame({"a": [5, 12, 14, -3], "b": 0})
    np.testing.assert_allclose(model.predict(X_test), 3 * X_test.a - 10, atol=3.5)
    widths = np.ptp(model.predict_interval(X_test), axis=1)
    assert 1.5 * widths[0] < widths[1] < widths[2]


@pytest.mark.parametrize(
    "days", [np.arange(240), pd.date_range("2022-01-01", periods=240)], ids=["numbers", "dates"]
)
def test_the_time_option_keeps_a_trend(days, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, random = make_features(240)
    table = X.assign(day=days, sales=1000 + 4 * np.arange(240) + 100 * X.a + random.normal(0, 30, 240))
    table[:200].to_csv("past.csv", index=False)
    table[200:].to_csv("future.csv", index=False)
    assert main(["fit", "past.csv", "--time", "day", "-o", "m.lusi"]) == 0
    assert main(["predict", "m.lusi", "future.csv", "-o", "out.csv"]) == 0
    assert np.abs(pd.read_csv("out.csv").prediction - table.sales[200:].to_numpy()).mean() < 50


def test_intervals_cover_exponential_growth_beyond_the_training_range():
    random = np.random.default_rng(0)
    x = np.append(random.uniform(0, 10, 200), random.uniform(10.5, 14, 300))
    X, y = np.column_stack([x, random.normal(size=500)]), np.exp(0.3 * x + random.normal(0, 0.1, 500))
    low, high = LUSIRegressor().fit(X[:200], y[:200]).predict_interval(X[200:], coverage=0.9).T
    assert np.mean((low <= y[200:]) & (y[200:] <= high)) > 0.8
    assert np.median((high - low) / y[200:]) < 1.5
