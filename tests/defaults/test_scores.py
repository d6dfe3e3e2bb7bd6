"""The cross-validation score of a fit, its interval and baseline, and the leakage note."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from lusi_engine import Dataset, LUSIClassifier, Rows
from lusi_engine.solving import merge_samples
from lusi_plugins.lusi.ensemble import _assign_scoring_folds
from lusi_plugins.lusi.record import compute_score


def make_noisy_data(rows, offset=0.0, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.normal(size=(rows, 3)), columns=["a", "b", "c"])
    return X, np.where(2 * X.a + random.logistic(size=rows) > offset, "yes", "no")


def test_the_score_is_unbiased_with_a_calibration_of_many_classes():
    random, differences = np.random.default_rng(0), []
    for _ in range(3):
        centres, y = 0.7 * random.normal(size=(30, 5)), random.integers(30, size=3600)
        X = centres[y] + random.normal(size=(len(y), 5))
        model = LUSIClassifier().fit(X[:600], y[:600])
        differences.append(1 - model.score(X[600:], y[600:]) - model.details_["loo_error"])
    assert abs(np.mean(differences)) < 0.025


def test_the_score_comes_with_its_interval_its_rows_and_the_baseline():
    X, y = make_noisy_data(300, offset=1)
    details = LUSIClassifier().fit(X, y).details_
    # Doubling the variance of a 95% interval makes it a 99.47% one.
    wilson = binomtest(round(300 * details["loo_error"]), 300).proportion_ci(0.9947, "wilson")
    assert details["loo_error_interval"] == pytest.approx(tuple(wilson), abs=1e-3)
    assert (details["loo_rows"], details["baseline_error"]) == (300, pytest.approx(np.mean(y == "yes")))
    assert "all 300 rows" in details["summary"][0]


def test_a_large_fit_reports_the_scored_row_count():
    X, y = make_noisy_data(3000)
    details = LUSIClassifier().fit(X, y).details_
    assert f"{details['loo_rows']:,} of the 3,000 rows" in details["summary"][0]


def test_the_summary_of_a_rare_class_starts_with_a_ranking_score():
    X, y = make_noisy_data(600, offset=4)
    details = LUSIClassifier().fit(X, y).details_
    assert details["summary"][0].startswith("'yes' is rare")
    assert details["loo_average_precision"] > 3 * details["baseline_average_precision"]


def test_grouped_rows_widen_the_interval():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=20).repeat(30)
    cases = merge_samples(Dataset.of(Rows(random.normal(size=(600, 1))), labels))[0]
    groups = np.arange(600) // 30
    predictions = np.eye(2)[np.where(groups % 4, cases.data.labels, 1 - cases.data.labels)]
    independent_width, grouped_width = (
        np.ptp(
            compute_score(
                predictions,
                type(cases)(cases.data, cases.row_indices, cases.held_out_weights, group_ids),
                600,
                600,
            )[1].interval
        )
        for group_ids in (None, groups)
    )
    assert grouped_width > 4 * independent_width


def test_equal_rows_of_a_few_categories_are_split_across_the_folds():
    random = np.random.default_rng(0)
    category = random.integers(4, size=1200)
    y = (category % 2 == 0) ^ (random.random(1200) < 0.1)
    fractions = np.array(
        _assign_scoring_folds(merge_samples(Dataset.of(Rows(category[:, None] * 1.0), y))[0])
    )
    np.testing.assert_allclose(fractions, 1 / len(fractions), atol=0.04)
    assert LUSIClassifier().fit(category[:, None], y).details_["loo_error"] == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize(
    "leak",
    [
        lambda yes, random: yes + random.random(len(yes)) / 2,
        lambda yes, random: np.where(
            yes, random.choice(["p", "r"], len(yes)), random.choice(["q", "s"], len(yes))
        ),
        lambda yes, random: np.where(yes, random.normal(size=len(yes)), np.nan),
    ],
    ids=["a number", "a category", "missing values"],
)
def test_a_column_with_target_leakage_is_named(leak):
    X, y = make_noisy_data(200)
    notes = (
        LUSIClassifier().fit(X.assign(refund=leak(y == "yes", np.random.default_rng(1))), y).details_["notes"]
    )
    assert any(note.startswith("The column 'refund' alone determines") for note in notes)


def test_jointly_predictive_columns_are_not_reported_as_leakage():
    X, _ = make_noisy_data(300)
    details = LUSIClassifier().fit(X, X.a + X.b > 0).details_
    assert details["loo_error"] < 0.05
    assert not any("away" in note for note in details["notes"])
