"""solver.low_rank, against dense least squares on the same centres."""

import attrs
import numpy as np
import pytest

from lusi_engine import Dataset, LUSIClassifier, LusiError, Rows
from lusi_engine.solving import Expansion, Problem, TrainingSet, merge_samples
from lusi_plugins.kernels.composite import Sum
from lusi_plugins.kernels.standard import RBF, Laplacian, Linear
from lusi_plugins.lusi import thresholds
from lusi_plugins.solvers.low_rank import LowRank


def make_data(row_count, noise=0.5):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    return X, np.sin(2 * X[:, 0]) * X[:, 1] + X[:, 2] + noise * rng.normal(size=row_count) > 0


def make_problem(data, kernel):
    training = TrainingSet.from_samples(merge_samples(data)[0], (), ())
    return Problem(training, kernel, 0.3, None, training.get_phi("exact"), leave_out=True)


def solve_dense(problem, centres, weights, X):
    """Return f at `X`, for coefficients that sum to 0."""
    expansion, count = Expansion(problem.kernel, centres), len(centres)
    design, constraint = (
        np.c_[expansion.block(problem.training.features.values), np.ones(len(weights))],
        np.r_[np.ones(count), 0],
    )
    matrix = design.T * weights @ design + problem.gamma * np.pad(
        expansion.block(centres.values) + 1e-5 * np.eye(count), (0, 1)
    )
    system = np.block([[matrix, constraint[:, None]], [constraint, 0]])
    beta = np.linalg.solve(system, np.r_[design.T * weights @ problem.targets, [[0, 0]]])
    return expansion.block(X) @ beta[:count] + beta[count]


@pytest.mark.parametrize("kernel", [Laplacian(0.5), Sum((RBF(1.0), Linear()))])
@pytest.mark.parametrize("group_size", [1, 4])
def test_the_fit_and_its_leave_one_out_match_dense_refits(kernel, group_size):
    X, y = make_data(160)
    groups = np.arange(160) // group_size if group_size > 1 else None
    data = attrs.evolve(Dataset.of(Rows(X + 5), y), weights=1.0 + np.arange(160) % 3, groups=groups)
    problem = make_problem(data, kernel)
    solution, features = LowRank().solve(problem), problem.training.features.values
    actual = (
        Expansion(kernel, solution.centres).times(features + 0.1, solution.coefficients) + solution.intercept
    )
    np.testing.assert_allclose(
        actual, solve_dense(problem, solution.centres, problem.weights, features + 0.1), atol=2e-3
    )
    units = np.arange(160) if groups is None else problem.training.cases.units
    for unit in (0, 7, 30):
        expected = solve_dense(
            problem, solution.centres, problem.weights * (units != unit), features[units == unit]
        )
        np.testing.assert_allclose(solution.loo[units == unit], expected, atol=2e-3)


def test_noisy_labels_need_fewer_centres():
    clean, noisy = (
        len(LowRank().solve(make_problem(Dataset.of(Rows(X), y), Laplacian(0.1))).centres)
        for X, y in (make_data(900, noise) for noise in (0, 5))
    )
    assert noisy < clean


def test_the_default_uses_it_on_a_larger_table(monkeypatch):
    monkeypatch.setattr(thresholds, "SMALL_TABLE_ROWS", 100)
    X, y = make_data(200)
    assert LUSIClassifier().fit(X, y).details_["solver"] == "solver.low_rank"
    assert LUSIClassifier(synthetic_centres=False).fit(X, y).details_["solver"] == "solver.constrained"


def test_predicates_are_rejected():
    with pytest.raises(LusiError, match="does not support predicates"):
        LUSIClassifier(solver=LowRank(), predicates=[{"use": "predicate.moments"}]).fit(*make_data(30))
