"""The effective sample size of weighted, repeated and grouped rows."""

import attrs
import numpy as np
import pytest

from lusi_engine import Dataset, Rows
from lusi_engine.solving import compute_effective_size, merge_samples


def make_discrete_dataset(weights):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(len(weights), 2))
    return attrs.evolve(Dataset.of(Rows(X), X[:, 0] + rng.logistic(size=len(X)) > 1), weights=weights)


def test_effective_size_counts_observations_groups_and_subsets():
    weights = np.array([1.0, 1, 2, 4])
    assert compute_effective_size(weights) == pytest.approx(64 / 22)
    assert compute_effective_size(weights * 1e-200, observations=weights) == pytest.approx(8)
    assert compute_effective_size(weights, groups=np.array([0, 0, 0, 1])) == pytest.approx(2)
    subsets = weights[:, None] * [[1, 0], [1, 0], [0, 0], [0, 0]]
    np.testing.assert_allclose(compute_effective_size(subsets, np.ones(4)), [2, 0])
    np.testing.assert_allclose(compute_effective_size(subsets, groups=np.array([0, 0, 1, 1])), [1, 0])


@pytest.mark.parametrize("mean_weight", [0.01, 1, 5, 1000])
def test_survey_weights_are_not_counts(mean_weight):
    weights = np.random.default_rng(1).lognormal(0, 0.8, 400)
    samples = merge_samples(make_discrete_dataset(weights * mean_weight / weights.mean()))[0]
    assert samples.effective_size == pytest.approx(compute_effective_size(weights), rel=0.1)


def test_integer_weights_are_counts():
    weights = 1.0 + np.arange(400) % 4
    assert merge_samples(make_discrete_dataset(weights))[0].effective_size == pytest.approx(1000)


def test_class_weights_are_removed_from_the_population():
    data = make_discrete_dataset(np.ones(400))
    importance = np.where(data.labels, 8.5, 1.0)
    population = merge_samples(attrs.evolve(data, weights=importance, importance=importance))[
        0
    ].remove_class_weights()
    np.testing.assert_allclose(population.data.weights, merge_samples(data)[0].data.weights)
    assert population.effective_size == pytest.approx(400)
