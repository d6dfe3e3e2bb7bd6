"""The leave-one-out score of a model with moment constraints matches its score on new rows."""

import numpy as np
import pandas as pd
import pytest
from informed import make_statement

from lusi_engine import LUSIClassifier

FIXED_HYPERPARAMETERS = {"kernel": {"use": "kernel.rbf", "delta": 0.3}, "gamma": 0.1}


def make_clusters(count, class_count, seed):
    centres = np.random.default_rng(0).normal(0, 1.5, (class_count, 6))
    labels = np.arange(count) % class_count
    values = centres[labels] + np.random.default_rng(seed).normal(size=(count, 6))
    return pd.DataFrame(values, columns=list("abcdef")), labels


def make_quartile_rates(X, y):
    return [
        make_statement(
            "rate",
            where={name: {"above": interval.left, "at_most": interval.right}},
            rates=labels.value_counts(normalize=True)
            .reindex(np.unique(y), fill_value=0)
            .rename(str)
            .to_dict(),
        )
        for name in X
        for interval, labels in pd.Series(y).groupby(pd.qcut(X[name], 4, precision=9), observed=True)
    ]


def test_the_multiclass_leave_one_out_log_loss_matches_new_rows():
    population, (X, y) = make_clusters(600, 8, 100), make_clusters(800, 8, 101)
    model, reported, test_losses = (
        LUSIClassifier(knowledge=make_quartile_rates(*population), **FIXED_HYPERPARAMETERS),
        [],
        [],
    )
    for seed in range(1, 5):
        model.fit(*make_clusters(40, 8, seed), unlabelled=population[0])
        reported.append(model.details_["loo_log_loss"])
        test_losses.append(-np.log(model.predict_proba(X)[np.arange(len(y)), y]).mean())
    assert 0.8 < np.mean(reported) / np.mean(test_losses) < 1.3


@pytest.mark.parametrize("class_count", [2, 3])
def test_a_class_of_one_row_has_a_finite_leave_one_out_loss(class_count):
    population, (X, y) = make_clusters(300, class_count, 100), make_clusters(30, class_count, 1)
    is_retained = (y > 0) | (np.arange(30) == 0)
    model = LUSIClassifier(knowledge=make_quartile_rates(*population)).fit(
        X[is_retained], y[is_retained], unlabelled=population[0]
    )
    assert np.isfinite(model.details_["loo_log_loss"])


@pytest.mark.parametrize("unlabelled", [False, True])
def test_a_score_without_refits_is_reported_as_conservative(unlabelled):
    population = make_clusters(300, 2, 100)
    model = LUSIClassifier(knowledge=make_quartile_rates(*population), **FIXED_HYPERPARAMETERS)
    model.fit(*make_clusters(40, 2, 1), unlabelled=population[0] if unlabelled else None)
    assert any("conservative" in note for note in model.details_["notes"]) != unlabelled
