"""The default model for regression."""

import dense_reference
import numpy as np
import pandas as pd
import pytest
from scipy.stats import poisson

from lusi_engine import ComponentRegressor, LusiError, LUSIRegressor, load_model
from lusi_engine.cli import main

NOISE = {
    "gaussian": lambda mean, random: mean + random.normal(size=len(mean)) / 2,
    "skewed": lambda mean, random: np.exp(mean + random.normal(size=len(mean)) / 2),
    "counts": lambda mean, random: random.poisson(np.exp(mean)),
    "heavy tails": lambda mean, random: mean + random.standard_t(2, len(mean)) / 2,
}
EXPECTED = {"skewed": lambda mean: np.exp(mean + 1 / 8), "counts": np.exp}


def make_regression_data(rows, noise="gaussian", seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.uniform(-1.5, 1.5, (rows, 3)), columns=["a", "b", "c"])
    mean = (X.a + np.sin(2 * X.b) / 2).to_numpy()
    return X, NOISE[noise](mean, random), EXPECTED.get(noise, lambda mean: mean)(mean)


def test_with_a_kernel_it_is_the_exact_method():
    X, y, _ = make_regression_data(40)
    X, y = X.to_numpy(), 1000 + y
    model = LUSIRegressor(
        transforms=[],
        kernel={"use": "kernel.rbf", "delta": 0.5},
        gamma=0.2,
        v={"use": "v.universum", "mix": 0.5},
        predicates=[{"use": "predicate.column", "name": "x0"}],
        solver={"use": "solver.constrained"},
    ).fit(X, y)
    problem = (
        dense_reference.compute_rbf(X, X, 0.5),
        (np.eye(40) + dense_reference.compute_universum_v(X)) / 2,
        y[:, None],
        0.2,
        X[:, :1],
    )
    coefficients, intercept = dense_reference.solve_dense(*problem)
    np.testing.assert_allclose(model.predict(X), (problem[0] @ coefficients + intercept)[:, 0], atol=1e-6)
    np.testing.assert_allclose(
        model.loo_estimates_[7], dense_reference.refit_without_rows([7], *problem), atol=1e-6
    )


@pytest.mark.parametrize("noise", NOISE)
def test_predictions_are_expected_values_and_intervals_cover_new_rows(noise):
    (X, y, _), (X_test, values, expected) = (
        make_regression_data(600, noise),
        make_regression_data(3000, noise, seed=1),
    )
    model = LUSIRegressor().fit(X, y)
    errors, (low, high) = model.predict(X_test) - expected, model.predict_interval(X_test, coverage=0.9).T
    assert np.sqrt(np.mean(errors**2)) < 0.25 * expected.std()
    assert abs(errors.mean()) < (0.15 if noise == "heavy tails" else 0.07) * expected.std()
    # The 5% quantile of a small count is 0, so even the true interval covers more than 90%.
    max_coverage = 0.935
    if noise == "counts":
        true_low, true_high = poisson.interval(0.9, expected)
        max_coverage = np.mean((true_low <= values) & (values <= true_high))
    assert 0.865 <= np.mean((low <= values) & (values <= high)) <= max_coverage


def test_intervals_widen_with_noise_in_a_column_that_the_mean_ignores():
    X, _, mean = make_regression_data(600)
    y = mean + np.where(X.c > 0, 1.0, 0.2) * np.random.default_rng(1).normal(size=600)
    widths = np.ptp(LUSIRegressor().fit(X, y).predict_interval(X), axis=1)
    assert widths[X.c > 0.5].mean() > 2.5 * widths[X.c < -0.5].mean()


@pytest.mark.parametrize(("offset", "unit"), [(1.7e9, 1.0), (0.0, 1e-30), (0.0, 1e30)])
def test_the_unit_and_the_origin_of_the_target_change_nothing(offset, unit):
    X, y, _ = make_regression_data(100)
    expected_predictions, rescaled_predictions = (
        LUSIRegressor().fit(X, target).predict(X) for target in (y, offset + unit * y)
    )
    np.testing.assert_allclose((rescaled_predictions - offset) / unit, expected_predictions, atol=1e-3)


def test_a_constant_target_is_predicted_as_it_is():
    X, _, _ = make_regression_data(50)
    model = LUSIRegressor().fit(X, np.full(50, 2.5))
    np.testing.assert_allclose(model.predict_interval(X), 2.5)


def test_the_resolved_and_the_saved_model_are_the_same(tmp_path):
    X, y, _ = make_regression_data(120, "skewed")
    model = LUSIRegressor().fit(X, y)
    model.save(tmp_path / "model.lusi")
    loaded = load_model(tmp_path / "model.lusi")
    assert type(loaded) is LUSIRegressor
    assert (loaded.predict_interval(X) == model.predict_interval(X)).all()
    np.testing.assert_allclose(
        ComponentRegressor(model.resolved_).fit(X, y).predict(X), model.predict(X), 1e-8
    )


def test_nystrom_supports_regression():
    (X, y, _), (X_test, _, expected) = make_regression_data(6000), make_regression_data(500, seed=1)
    model = LUSIRegressor(solver={"use": "solver.nystrom", "centres": 100}, compress=True).fit(X, y)
    assert np.sqrt(np.mean((model.predict(X_test) - expected) ** 2)) < 0.1
    assert model.details_["loo_rmse"] == pytest.approx(0.5, abs=0.03)


def test_the_command_infers_regression_for_a_continuous_target(tmp_path, capsys):
    X, y, _ = make_regression_data(150, "skewed")
    X.assign(price=y).to_csv(tmp_path / "t.csv", index=False)
    assert main(["fit", str(tmp_path / "t.csv"), "--target", "price", "-o", str(tmp_path / "m.lusi")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "read as values" in printed
    assert "RMSE" in printed
    np.testing.assert_allclose(
        load_model(tmp_path / "m.lusi").predict(X), LUSIRegressor().fit(X, y).predict(X), 1e-4
    )


def test_classification_only_settings_are_rejected():
    X, y, _ = make_regression_data(30)
    with pytest.raises(LusiError, match="supports only classification"):
        ComponentRegressor({"use": "classifier.linear_machine"}).fit(X, y)
    with pytest.raises(LusiError, match="`calibration` applies only to a target of classes"):
        ComponentRegressor({"use": "classifier.lusi", "calibration": {"use": "calibration.clip"}}).fit(X, y)
    with pytest.raises(LusiError, match="between 0 and 1"):
        LUSIRegressor().fit(X, y).predict_interval(X, coverage=90)


def test_a_target_outlier_is_clipped_and_reported():
    (X, y, _), (X_test, _, expected) = make_regression_data(300), make_regression_data(500, seed=1)
    model = LUSIRegressor().fit(X, np.r_[1e6, y[1:]])
    assert np.sqrt(np.mean((model.predict(X_test) - expected) ** 2)) < 0.25
    assert any("compress = false" in note for note in model.details_["notes"])


def test_a_zero_inflated_target_is_not_clipped():
    X, random = make_regression_data(600)[0], np.random.default_rng(2)
    amounts = (np.arange(600) < 12) * random.lognormal(9, 1.5, 600)
    assert LUSIRegressor().fit(X, amounts).predict(X).mean() == pytest.approx(amounts.mean(), rel=0.15)


def test_two_rows_give_a_score_of_the_targets_size():
    assert LUSIRegressor().fit(np.eye(2), [0.0, 1.0]).details_["loo_rmse"] < 2


def test_one_outlier_does_not_determine_an_interval_that_the_pooled_residuals_resolve():
    generator = np.random.default_rng(3)
    X = generator.normal(size=(800, 1))
    y = X[:, 0] + generator.normal(size=len(X))
    y[np.abs(X[:, 0]).argmin()] += 200  # At the centre, where it does not change the slope.
    model = LUSIRegressor(kernel={"use": "kernel.linear"}, gamma=1.0).fit(X, y)
    assert np.ptp(model.predict_interval(X, coverage=0.994), axis=1).max() < 12
    assert (np.diff(model.predict_quantiles(X, np.linspace(0.002, 0.998, 250))) >= 0).all()
