"""The score that a fit reports for unlabelled rows that differ from the labelled rows."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from lusi_engine import LUSIClassifier, LUSIRegressor

FAST_PARAMETERS = {"kernel": {"use": "kernel.rbf", "delta": 0.1}, "gamma": 0.3}


def draw_rows(rng, x0):
    X = pd.DataFrame({"x0": x0, "x1": rng.normal(size=len(x0)), "site": rng.choice(["a", "b"], len(x0))})
    return X, np.where(rng.random(len(x0)) < expit(1.5 * x0), "ill", "well")


def draw_bimodal_rows(rng, row_count):
    return draw_rows(rng, rng.normal(size=row_count) + rng.choice([-2, 2], row_count))


def find_shift_notes(model):
    return [note for note in model.details_["notes"] if note.startswith("The unlabelled rows differ")]


def test_the_error_on_harder_unlabelled_rows_is_estimated():
    rng, differences = np.random.default_rng(0), []
    for _ in range(5):
        (X, y), (X_new, y_new) = draw_bimodal_rows(rng, 300), draw_rows(rng, rng.normal(0, 0.6, 1500))
        model = LUSIClassifier(**FAST_PARAMETERS).fit(X, y, unlabelled=X_new)
        true_error = 1 - model.score(X_new, y_new)
        assert true_error > model.details_["loo_error"] + 0.15
        assert "x0 (more concentrated)" in find_shift_notes(model)[0]
        differences.append(model.details_["loo_unlabelled_error"] - true_error)
    assert abs(np.mean(differences)) < 0.06


def test_the_rmse_on_noisier_unlabelled_rows_is_estimated():
    rng = np.random.default_rng(0)
    X, X_new = rng.uniform(0, 2, (400, 1)), rng.uniform(1.4, 2, (1000, 1))
    y, y_new = (x[:, 0] + x[:, 0] ** 2 * rng.normal(size=len(x)) for x in (X, X_new))
    model = LUSIRegressor(**FAST_PARAMETERS).fit(X, y, unlabelled=X_new)
    true_rmse = np.sqrt(np.mean((model.predict(X_new) - y_new) ** 2))
    assert model.details_["loo_unlabelled_rmse"] == pytest.approx(true_rmse, rel=0.15)
    assert model.details_["loo_rmse"] < 0.75 * true_rmse


@pytest.mark.parametrize("change", [{"x1": np.linspace(2, 6, 500)}, {"site": "c"}, {"x1": np.nan}])
def test_rows_that_no_labelled_row_resembles_get_no_estimate(change):
    rng = np.random.default_rng(0)
    X_new = draw_bimodal_rows(rng, 500)[0].assign(**change)
    model = LUSIClassifier(**FAST_PARAMETERS).fit(*draw_bimodal_rows(rng, 150), unlabelled=X_new)
    assert "does not apply" in find_shift_notes(model)[0] and "loo_unlabelled_error" not in model.details_


def test_unlabelled_rows_from_the_same_distribution_get_no_note():
    rng = np.random.default_rng(0)
    model = LUSIClassifier(**FAST_PARAMETERS)
    assert not find_shift_notes(
        model.fit(*draw_bimodal_rows(rng, 150), unlabelled=draw_bimodal_rows(rng, 900)[0])
    )
