"""The default model predicts from synthetic centres, and its file contains no training row."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import log_loss

from lusi_engine import ComponentClassifier, LUSIClassifier, LUSIRegressor, Rows, load_model
from lusi_engine.solving import DecisionFunction
from lusi_plugins.lusi import thresholds
from lusi_plugins.solvers.synthetic_centres import make_synthetic_centres


def make_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    return X, X[:, 0] * X[:, 1] + X[:, 2] + 0.3 * rng.normal(size=row_count)


def assert_contains_no_row(model, X, tmp_path):
    model.save(path := tmp_path / "model.lusi")
    loaded = load_model(path)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    fitted, rows = loaded.model_.fitted, loaded.model_.conform_rows(Rows(X.reshape(len(X), -1)))
    noise_model = fitted.interval_model and fitted.interval_model.noise_model
    for function in (*fitted.predictor.functions, noise_model):
        if isinstance(function, DecisionFunction) and function.coefficients.any():
            assert cdist(function.centres.values, function.chain.apply(rows).values).min() > 1e-4


@pytest.mark.parametrize("row_count", [3, 8, 150])
def test_a_default_model_file_contains_no_training_row(row_count, tmp_path):
    X, y = make_data(row_count)
    assert_contains_no_row(LUSIClassifier().fit(X, y > np.median(y)), X, tmp_path)
    assert_contains_no_row(LUSIRegressor().fit(X, y), X, tmp_path)


def test_an_image_model_contains_no_training_row(tmp_path):
    images = np.random.default_rng(0).random((40, 8, 8))
    model = LUSIClassifier(images=(8, 8)).fit(images, images[:, :4].sum(axis=(1, 2)) > 16)
    assert_contains_no_row(model, images, tmp_path)


def test_a_large_model_is_fitted_on_synthetic_centres(monkeypatch, tmp_path):
    monkeypatch.setattr(thresholds, "MAX_EXACT_TABLE_ROWS", 100)
    X, y = make_data(200)
    model = LUSIClassifier(gamma=0.1).fit(X, y > 0)
    assert model.details_["solver"] == "solver.nystrom"
    assert_contains_no_row(model, X, tmp_path)
    assert model.score(X, y > 0) > 0.85


def test_no_centre_on_a_grid_is_a_row():
    grid = Rows(np.array([0.0, 1, 2, 3, 4, 10, 11, 13])[:, None])
    assert cdist(make_synthetic_centres(grid, np.arange(8)).values, grid.values).min() > 0.1


def test_projection_keeps_the_loss_with_fewer_centres_and_is_resolved():
    (X, y), (X_new, y_new) = make_data(600), make_data(3000, seed=1)
    projected, exact = (LUSIClassifier(synthetic_centres=value).fit(X, y > 0) for value in (None, False))
    losses = [log_loss(y_new > 0, model.predict_proba(X_new)) for model in (projected, exact)]
    assert losses[0] < 1.02 * losses[1]
    counts = [
        sum(len(function.centres) for function in model.model_.fitted.predictor.functions)
        for model in (projected, exact)
    ]
    assert counts[0] < counts[1] / 2
    refitted = ComponentClassifier(projected.resolved_).fit(X, y > 0)
    np.testing.assert_allclose(refitted.predict_proba(X_new), projected.predict_proba(X_new), atol=1e-9)


def test_projection_keeps_the_trend_of_a_regression():
    X = np.random.default_rng(0).normal(size=(200, 3))
    y, far = 3 * X[:, 0] + np.sin(2 * X[:, 1]), np.array([[4.0, 0, 0]])
    projected, exact = (
        LUSIRegressor(synthetic_centres=value).fit(X, y).predict(far) for value in (None, False)
    )
    assert projected == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize(
    "parameters",
    [
        {"kernel": {"use": "kernel.rbf"}},
        {"synthetic_centres": False},
        {"predicates": [{"use": "predicate.column", "name": "x0", "role": "exact"}]},
    ],
)
def test_a_named_kernel_or_an_exact_invariant_stays_exact(parameters):
    X, y = make_data(40)
    functions = LUSIClassifier(**parameters).fit(X, y > 0).model_.fitted.predictor.functions
    assert all(len(function.centres) == 40 for function in functions if function.coefficients.any())
    assert not any(function.has_synthetic_centres for function in functions)
