import numpy as np
import pytest

from lusi_engine.linalg import Cholesky, NotPositiveDefinite, Triangle, get_backend, solve_refined


@pytest.fixture(params=["cpu", "torch-cpu"])
def backend(request):
    if request.param != "cpu":
        pytest.importorskip("torch")
    return get_backend(request.param)


def make_positive_definite(size, ridge=1.0):
    rows = np.random.default_rng(size).normal(size=(size, 20))
    return rows @ rows.T + ridge * np.eye(size), rows[:, :3] ** 2


@pytest.mark.parametrize("size", [1, 7, 256, 257, 700])
def test_the_factor_agrees_with_dense_algebra(size, backend):
    matrix, right = make_positive_definite(size)
    factor = Cholesky(Triangle.of(matrix, backend))
    assert factor.solve(right) == pytest.approx(np.linalg.solve(matrix, right), abs=1e-9)
    assert factor.solve_lower(right) == pytest.approx(
        np.linalg.solve(np.linalg.cholesky(matrix), right), abs=1e-9
    )
    np.testing.assert_allclose(factor.compute_inverse(), np.linalg.inv(matrix), atol=1e-10)
    assert factor.inverse_diagonal() == pytest.approx(np.linalg.inv(matrix).diagonal())
    assert factor.inverse_diagonal(size // 2) == pytest.approx(np.linalg.inv(matrix).diagonal()[size // 2 :])


def test_a_triangle_acts_as_its_matrix(backend):
    matrix, right = make_positive_definite(600)
    triangle = Triangle.of(matrix, backend)
    triangle.add_outer(right, -0.5)
    triangle.add_diagonal(right[:, 0])
    matrix += np.diag(right[:, 0]) - 0.5 * right @ right.T
    np.testing.assert_allclose(triangle.dense(), matrix, atol=1e-10)
    assert triangle.times(right) == pytest.approx(matrix @ right)
    assert triangle.compute_quadratic_form(right) == pytest.approx(right.T @ matrix @ right)


@pytest.mark.parametrize("ridge", [1.0, 1e-6])
def test_refinement_gives_float64_answers_at_any_conditioning(ridge, backend):
    matrix, right = make_positive_definite(600, ridge)
    expected = np.linalg.solve(matrix, right)
    error = np.abs(solve_refined(Triangle.of(matrix, backend), right) - expected).max()
    assert error < 1e-10 / ridge**0.7 * np.abs(expected).max()


@pytest.mark.parametrize("row", [0, 300, 899])
def test_an_indefinite_matrix_is_reported_from_any_panel(row, backend):
    matrix, _ = make_positive_definite(900)
    matrix[row, row] = -1
    with pytest.raises(NotPositiveDefinite):
        Cholesky(Triangle.of(matrix, backend))
