"""Prediction in float32."""

import numpy as np
import pytest

from lusi_engine import LUSIClassifier, Rows
from lusi_engine.solving import Expansion
from lusi_engine.solving.function import Float32Expansion
from lusi_plugins.kernels.composite import Sum
from lusi_plugins.kernels.standard import RBF, Laplacian, Linear, Matern


def make_mixed_features(rows, seed):
    rng = np.random.default_rng(seed)
    return 50 + np.hstack([rng.normal(size=(rows, 4)), rng.integers(3, size=(rows, 3))]) / 3


@pytest.mark.parametrize("kernel", [RBF(1.0), Laplacian(1.0), Sum((Matern(1.0), Linear()))])
def test_float32_expansion_matches_float64_in_any_batch(kernel):
    centres, new = Rows(make_mixed_features(2100, 0)), make_mixed_features(600, 1)
    coefficients = np.random.default_rng(2).normal(size=(2100, 3)) / 50
    expansion = Float32Expansion(kernel, centres, coefficients)
    full_result = expansion.times(new)
    np.testing.assert_allclose(full_result, Expansion(kernel, centres).times(new, coefficients), atol=1e-5)
    for row_slice in (slice(1), slice(7, 40), slice(599, None), slice(None, None, -1), slice(0)):
        np.testing.assert_allclose(expansion.times(new[row_slice]), full_result[row_slice], rtol=0, atol=1e-7)
    assert np.isfinite(expansion.times(new[:2] * 1e200)).all()


@pytest.mark.parametrize(
    ("parameters", "expects_float32"),
    [
        ({}, True),
        ({"precision": "double"}, False),
        ({"kernel": {"use": "kernel.rbf"}}, False),
        ({"predicates": [{"use": "predicate.column", "name": "x0", "role": "exact"}]}, False),
    ],
)
def test_only_a_fit_in_float32_without_exact_invariants_predicts_in_it(parameters, expects_float32):
    X = make_mixed_features(150, 0)
    model = LUSIClassifier(**parameters).fit(X, X[:, 0] + X[:, 1] > 100)
    assert (
        any(function.use_float32 for function in model.model_.fitted.predictor.functions) == expects_float32
    )
