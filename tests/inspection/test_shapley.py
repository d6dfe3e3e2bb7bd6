"""The Shapley value estimator on simple functions, compared with the definition."""

from itertools import permutations

import numpy as np
import pytest

from lusi_engine.inspection.shapley import ShapleyEstimator, count_default_pairs


def compute_by_definition(f, row, background):
    orders, total = list(permutations(range(len(row)))), np.zeros(len(row))
    for order in orders:
        mixed = background.copy()
        for column in order:
            before = f(mixed).mean()
            mixed[:, column] = row[column]
            total[column] += f(mixed).mean() - before
    return total / len(orders)


def estimate_values(f, row, background, effort=1):
    estimator = ShapleyEstimator(background, f(background), effort * count_default_pairs(*background.shape))
    return estimator.compute_values(f, row[None], f(row[None]))[0, :, 0], estimator.is_exact


def predict_with_interactions(values):
    values = np.nan_to_num(values, nan=2.0)
    return np.tanh(values[:, :3].prod(axis=1) + values[:, 1:-1].sum(axis=1) / 2)[:, None]


def test_few_columns_are_exact_also_where_cells_are_equal_or_missing():
    values = np.random.default_rng(0).choice([-1, 0.5, np.nan], (40, 5))
    actual, is_exact = estimate_values(predict_with_interactions, values[0], values)
    assert is_exact
    np.testing.assert_allclose(
        actual, compute_by_definition(predict_with_interactions, values[0], values), atol=1e-12
    )


def test_antithetic_permutations_are_exact_for_pairwise_interactions():
    rng = np.random.default_rng(0)
    values, pairs = rng.integers(3, size=(60, 20)).astype(float), rng.normal(size=(20, 20))
    row, background = values[0], values[1:]
    actual, is_exact = estimate_values(
        lambda z: ((z @ pairs) * z).sum(axis=1, keepdims=True), row, background
    )
    # A quadratic's mean slope between two points is its gradient at their midpoint.
    expected = ((row - background) * ((row + background) / 2 @ (pairs + pairs.T))).mean(axis=0)
    assert not is_exact
    np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_sampled_values_are_additive_ignore_an_unused_column_and_improve_with_effort():
    values = np.random.default_rng(0).normal(size=(101, 11))
    row, background = values[0], values[1:]
    expected, is_exact = estimate_values(predict_with_interactions, row, background, 30)
    assert is_exact
    errors = []
    for effort in (1, 16):
        actual, _ = estimate_values(predict_with_interactions, row, background, effort)
        assert actual.sum() == pytest.approx(
            predict_with_interactions(row[None])[0, 0] - predict_with_interactions(background).mean(),
            abs=1e-12,
        )
        assert actual[-1] == pytest.approx(0, abs=1e-14)
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    assert errors[1] < errors[0] / 2 and errors[0] < 0.1
