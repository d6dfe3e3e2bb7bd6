"""The Cholesky-based check of a precomputed K or V agrees with its eigenvalues."""

import numpy as np
import pytest

from lusi_engine.fitting.validation import is_semidefinite


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize(
    ("min_eigenvalue", "expected"), [(0.1, True), (0, True), (-1e-7, True), (-1e-3, False)]
)
def test_only_rounding_may_make_an_eigenvalue_negative(scale, min_eigenvalue, expected):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(40, 40)))[0]
    matrix = scale * (rotation * np.linspace(min_eigenvalue, 1, 40)) @ rotation.T
    assert is_semidefinite(matrix) is expected


def test_a_matrix_of_zeros_is_semidefinite():
    assert is_semidefinite(np.zeros((3, 3)))
