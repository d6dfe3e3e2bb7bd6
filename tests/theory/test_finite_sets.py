"""Empirical risk minimisation and halving over a finite set of rules, against explicit enumeration."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

from lusi_engine import ComponentClassifier, LusiError, load_model

THRESHOLDS = np.arange(1, 32) + 0.5
PREDICATES = [{"use": "predicate.box", "where": {"x": {"above": threshold}}} for threshold in THRESHOLDS]
X = pd.DataFrame({"x": np.random.default_rng(0).permutation(np.linspace(1, 32, 200))})


def fit_rules(use, y):
    return ComponentClassifier({"use": use, "predicates": PREDICATES}).fit(X, y)


@pytest.mark.parametrize("class_count", [2, 3])
def test_erm_selects_the_rule_with_the_fewest_errors(class_count, tmp_path):
    random = np.random.default_rng(1)
    y = np.where(random.random(200) < 0.3, random.integers(class_count, size=200), X.x < 12)
    error_counts = [np.sum(y != label) for label in range(class_count)] + [
        np.sum(y != np.where(X.x > threshold, inside, outside))
        for threshold in THRESHOLDS
        for inside, outside in itertools.permutations(range(class_count), 2)
    ]
    fit_rules("classifier.finite_erm", y).save(tmp_path / "rule.lusi")
    model = load_model(tmp_path / "rule.lusi")
    assert model.details_["rules"] == len(error_counts)
    assert np.sum(model.predict(X) != y) == min(error_counts)
    assert binom.cdf(min(error_counts), 200, model.details_["bound"]) == pytest.approx(
        0.05 / len(error_counts)
    )


@pytest.mark.parametrize(
    ("threshold", "is_reversed"), [(1.5, False), (9.5, True), (20.5, False), (31.5, True)]
)
def test_halving_finds_one_of_64_rules_with_6_labels(threshold, is_reversed):
    y = (X.x > threshold) != is_reversed
    model = fit_rules("classifier.halving", y)
    assert [query["remaining_rules"] for query in model.details_["queries"]] == [32, 16, 8, 4, 2, 1]
    np.testing.assert_array_equal(model.predict(X), y)


def test_a_predicate_that_is_not_an_indicator_is_rejected():
    classifier = {"use": "classifier.halving", "predicates": [{"use": "predicate.column", "name": "x"}]}
    with pytest.raises(LusiError, match="must be 0 or 1"):
        ComponentClassifier(classifier).fit(X, X.x > 9)
