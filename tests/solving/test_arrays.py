"""The exact solution on numpy arrays, on modified problems, and for regression."""

import attrs
import dense_reference
import numpy as np
import pytest

from lusi_engine import Dataset, LusiError
from lusi_engine.solving import solve_arrays, solve_exactly
from lusi_engine.testing.solver_checks import build_sample_cases, build_sample_problem
from lusi_plugins.solvers.inequality import Bounded, Margin

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 30, 2))
K, WEIGHTS = dense_reference.compute_rbf(X, X, 0.7), RNG.uniform(0.5, 2, 30)


def assert_matches_reference(solution, *problem):
    A, c = dense_reference.solve_dense(*problem)
    np.testing.assert_allclose(
        problem[0] @ (solution.coefficients - A) + solution.intercept, 0 * A + c, atol=1e-8
    )
    refits = [dense_reference.refit_without_rows([row], *problem) for row in range(5)]
    np.testing.assert_allclose(solution.loo[:5], refits, atol=1e-7)


@pytest.mark.parametrize(
    "W", [WEIGHTS, dense_reference.compute_universum_v(X), X @ X.T + 1], ids=["weights", "V", "rank 3"]
)
@pytest.mark.parametrize("Phi", [None, X[:, [0, 0]] ** 2], ids=["free", "invariants"])
def test_solve_arrays_matches_reference(W, Phi):
    solution = solve_arrays(K, Y, 0.3, W, Phi, leave_out=True)
    assert_matches_reference(solution, K, W if W.ndim == 2 else np.diag(W), Y, 0.3, Phi)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Y": Y[1:]}, r"Y has the shape \(29, 2\)"),
        ({"K": K * np.nan}, "K contains NaN"),
        ({"K": -K}, "positive semidefinite"),
        ({"W": -WEIGHTS}, "negative"),
        ({"gamma": 0}, "above 0"),
    ],
)
def test_invalid_arrays_are_rejected(change, message):
    with pytest.raises(LusiError, match=message):
        solve_arrays(**{"K": K, "Y": Y, "gamma": 0.3} | change)


@pytest.mark.parametrize("mix", [0, 0.5])
def test_a_problem_with_new_weights_and_targets_keeps_leave_one_out(mix):
    problem = build_sample_problem(build_sample_cases(), "exact", mix, leave_out=True)
    rng = np.random.default_rng(1)
    changed = attrs.evolve(problem, weights=rng.uniform(0.1, 3, 36), targets=rng.normal(size=(36, 3)))
    W, Q = changed.weighting().dense(), problem.phi.constraints
    assert_matches_reference(
        solve_exactly(changed), problem.kernel_matrix(), W, changed.targets, problem.gamma, Q
    )


def make_regression_problem():
    samples = build_sample_cases()
    data = Dataset.of_values(samples.data.rows, 100 + samples.data.rows["x0"] ** 2)
    return build_sample_problem(
        attrs.evolve(samples, data=data, held_out_weights=data.weights), "exact", 0.5, leave_out=True
    )


def test_regression_target_is_one_column_of_y():
    problem = make_regression_problem()
    W, Q = problem.weighting().dense(), problem.phi.constraints
    assert problem.targets.shape == (36, 1)
    assert_matches_reference(
        solve_exactly(problem), problem.kernel_matrix(), W, problem.targets, problem.gamma, Q
    )


@pytest.mark.parametrize("solver", [Margin(), Bounded()])
def test_classification_solvers_reject_regression(solver):
    with pytest.raises(LusiError, match="supports only classification"):
        solver.solve(make_regression_problem())
