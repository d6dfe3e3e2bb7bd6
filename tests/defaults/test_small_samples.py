"""Scores, sets and notices of the default classifier with class weights, rare classes and few rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from lusi_engine import Dataset, LUSIClassifier, Rows
from lusi_engine.cli import main
from lusi_engine.solving import merge_samples
from lusi_plugins.lusi.leakage import describe_target_leakage

FIXED = {"kernel": {"use": "kernel.rbf", "delta": 0.1}, "gamma": 1.0}


def make_data(row_count, positive_fraction, shift, seed=0):
    rng = np.random.default_rng(seed)
    y = (np.arange(row_count) < positive_fraction * row_count).astype(int)
    return rng.normal(size=(row_count, 4)) + shift * y[:, None], y


def test_scores_and_sets_describe_the_population_under_class_weights():
    (X, y), (X_new, y_new) = make_data(400, 0.5, 0.6), make_data(3000, 0.5, 0.6, seed=1)
    model = LUSIClassifier(class_weight={0: 1, 1: 8}, **FIXED).fit(X, y)
    assert model.details_["loo_error"] == pytest.approx(1 - model.score(X_new, y_new), abs=0.05)
    assert model.details_["baseline_error"] == pytest.approx(0.5)
    assert model.predict_set(X_new, 0.9)[np.arange(3000), y_new].mean() == pytest.approx(0.9, abs=0.04)


def test_weak_evidence_keeps_the_ranking_and_is_reported():
    model = LUSIClassifier(**FIXED).fit(*make_data(100, 0.06, 0.0))
    X_new, _ = make_data(200, 0.06, 0.0, seed=1)
    probabilities, estimates = model.predict_proba(X_new)[:, 1], model.estimate(X_new)[:, 1]
    assert roc_auc_score(estimates > np.median(estimates), probabilities) == 1
    assert np.abs(probabilities - 0.06).max() < 0.03
    assert "no better than" in " ".join(model.details_["summary"])
    assert "no better than" not in " ".join(
        LUSIClassifier(**FIXED).fit(*make_data(100, 0.3, 1.0)).details_["summary"]
    )


def test_a_neglected_class_is_reported_with_its_coverage(tmp_path, capsys):
    (X, y), (X_new, y_new) = make_data(800, 0.06, 0.5), make_data(5000, 0.06, 0.5, seed=1)
    model = LUSIClassifier(**FIXED).fit(X, y)
    with pytest.warns(UserWarning, match="coverage by class: '1' .*each_class=True"):
        is_covered = model.predict_set(X_new, 0.9)[np.arange(5000), y_new]
    actual = [is_covered[y_new == label].mean() for label in (0, 1)]
    np.testing.assert_allclose(model.model_.fitted.estimate_class_coverages(0.9, False), actual, atol=0.06)
    assert model.predict_set(X_new, 0.9, each_class=True)[y_new == 1, 1].mean() > 0.8

    model.save(tmp_path / "model.lusi")
    pd.DataFrame(X[:50], columns=["x0", "x1", "x2", "x3"]).to_csv(tmp_path / "new.csv", index=False)
    assert (
        main(["predict", str(tmp_path / "model.lusi"), str(tmp_path / "new.csv"), "--coverage", "0.9"]) == 0
    )
    assert "Pass --each-class" in capsys.readouterr().err


def test_the_error_is_unbiased_with_many_classes_of_equal_size():
    rng, differences = np.random.default_rng(0), []
    for _ in range(6):
        centres, y = rng.normal(size=(30, 10)), np.arange(1500) % 30
        X = centres[y] + rng.normal(size=(1500, 10))
        model = LUSIClassifier(**FIXED).fit(X[:180], y[:180])
        differences.append(model.details_["loo_error"] - 1 + model.score(X[180:], y[180:]))
    assert abs(np.mean(differences)) < 0.035


@pytest.mark.parametrize(
    ("row_count", "gap", "is_reported"), [(40, 0.1, False), (40, 50, True), (400, 0.1, True)]
)
def test_a_separating_column_is_leakage_given_enough_rows_or_a_wide_gap(row_count, gap, is_reported):
    values, y = (
        np.sort(np.random.default_rng(0).normal(size=row_count)),
        np.arange(row_count) >= row_count / 2,
    )
    data = Dataset.of(Rows((values + gap * y)[:, None]), y)
    assert (describe_target_leakage(data, 0.0) is not None) == is_reported


@pytest.mark.parametrize(("label_noise", "expected"), [(0.2, 700), (0.0, 200)])
def test_conflicting_labels_show_that_repeated_discrete_rows_are_independent(label_noise, expected):
    rng = np.random.default_rng(0)
    indices = rng.integers(200, size=700)
    y = (indices % 2 == 0) ^ (rng.random(700) < label_noise)
    samples = merge_samples(Dataset.of(Rows(rng.integers(8, size=(200, 6))[indices]), y))[0]
    assert samples.observations.sum() == pytest.approx(expected, rel=0.05)


def test_a_weight_equals_duplicates_in_a_distilled_model():
    (X, y), weights = make_data(15, 0.5, 1.0), 1 + np.arange(15) % 3
    weighted = LUSIClassifier(compact=True, **FIXED).fit(X, y, weights)
    repeated = LUSIClassifier(compact=True, **FIXED).fit(X.repeat(weights, axis=0), y.repeat(weights))
    np.testing.assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X), atol=1e-7)
