"""solver.nystrom with groups, rare classes, regression and kernels of low rank."""

import attrs
import numpy as np
import pytest

from lusi_engine import Dataset, Rows
from lusi_engine.data.rows import make_numbered_columns
from lusi_engine.solving import (
    Expansion,
    Problem,
    TrainingSet,
    UniqueSamples,
    folds,
    merge_samples,
    solve_exactly,
)
from lusi_engine.testing.solver_checks import build_sample_problem
from lusi_plugins.kernels.standard import RBF, Linear
from lusi_plugins.solvers.nystrom import Nystrom


@pytest.fixture(autouse=True)
def low_holdout_threshold(monkeypatch):
    monkeypatch.setattr(folds, "_MIN_ROWS_FOR_HOLDOUT", 100)


def make_dataset(rows, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    labels = (X[:, 0] + X[:, -1] ** 2 + rng.normal(size=rows) / 2 > 1).astype(int)
    return Dataset.of(Rows(X, make_numbered_columns("x", columns)), labels)


def make_solver(centres, **parameters):
    return Nystrom(tau=2.0, strength=2.0, centres=centres, **parameters)


def make_kernel_problem(samples, kernel, gamma, **parameters):
    training = TrainingSet.from_samples(samples, (), ())
    return Problem(training, kernel, gamma, None, training.get_phi("exact"), **parameters)


def compute_estimates(problem, solution, X):
    centres = problem.training.features if solution.centres is None else solution.centres
    return Expansion(problem.kernel, centres).times(X, solution.coefficients) + solution.intercept


@pytest.mark.parametrize(("group_count", "method"), [(7, "sums"), (400, "sums"), (400, "iterations")])
@pytest.mark.parametrize(("role", "mix"), [(None, 0), ("exact", 0.3)])
def test_held_out_groups_match_a_refit_on_the_same_centres(group_count, method, role, mix):
    data = make_dataset(600)
    data = data.take(np.r_[:600, 0:600:5])  # These rows belong to two groups.
    groups = np.random.default_rng(0).integers(group_count, size=len(data))
    samples = merge_samples(attrs.evolve(data, groups=groups))[0]
    problem = build_sample_problem(samples, role, mix, leave_out=True)
    solution = make_solver(30, method=method).solve(problem)
    scored, fold = ~np.isnan(solution.loo[:, 0]), folds.select_holdout_masks(samples)[0]
    assert scored.all() if group_count == 7 else (scored == fold).all()
    assert not np.isin(samples.units[fold], samples.units[~fold]).any()

    # Weighted least squares in β, with the norm βᵀKβ and a multiplier for each invariant.
    refit_problem = build_sample_problem(samples.take(~fold), role, mix)
    X, centres, Q = refit_problem.training.features.values, solution.centres, refit_problem.phi.constraints
    kernel, W = Expansion(problem.kernel, centres), refit_problem.weighting().dense()
    B = np.c_[kernel.block(X), np.ones(len(X))]
    H = B.T @ W @ B + problem.gamma * np.pad(kernel.block(centres.values), (0, 1))
    system = np.block([[H, B.T @ Q], [Q.T @ B, np.zeros((Q.shape[1],) * 2)]])
    beta = np.linalg.solve(system, np.r_[B.T @ W @ refit_problem.targets, Q.T @ refit_problem.targets])
    expected = kernel.block(samples.data.rows.values[fold]) @ beta[:30] + beta[30]
    np.testing.assert_allclose(solution.loo[fold], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "gamma", "columns"),
    [(Linear(), 1e-4, 1), (Linear(), 1.0, 5), (RBF(1e-4), 1e-6, 3), (RBF(1e-7), 1e-5, 3)],
)
@pytest.mark.parametrize("single", [False, True])
def test_a_kernel_of_low_rank_gives_the_exact_fit_on_few_centres(kernel, gamma, columns, single):
    problem = make_kernel_problem(merge_samples(make_dataset(900, columns))[0], kernel, gamma)
    solution = make_solver(300, method="iterations").solve(attrs.evolve(problem, single=single))
    X = make_dataset(50, columns, 1).rows.values
    expected = compute_estimates(problem, solve_exactly(problem), X)
    np.testing.assert_allclose(compute_estimates(problem, solution, X), expected, atol=1e-3)
    assert len(solution.centres) < 150


@pytest.mark.parametrize("rare", [slice(1500, 1506), slice(-6, None)], ids=["kept", "held out"])
def test_a_rare_class_keeps_its_centres_and_all_its_rows_get_estimates(rare):
    data = make_dataset(3000)
    X, labels = data.rows.values.copy(), data.labels.copy()
    X[rare], labels[rare] = 8 + X[rare] / 10, 2
    data = Dataset.of(attrs.evolve(data.rows, values=X), labels)
    problem = make_kernel_problem(
        UniqueSamples(data, np.arange(3000), data.weights), RBF(1.0), 0.1, leave_out=True
    )
    solution = make_solver(20).solve(problem)
    assert (compute_estimates(problem, solution, X[rare]).argmax(axis=1) == 2).all()
    assert (solution.loo[rare].argmax(axis=1) == 2).all()


def test_pilot_fit_selects_centres_where_regression_error_is_large():
    rows = make_dataset(3000, 1).rows
    x = rows.values[:, 0]
    values = 5 + np.where(x > 1, np.sin(8 * x), 0)
    samples = merge_samples(Dataset.of_values(rows, values))[0]
    solution = make_solver(40).solve(make_kernel_problem(samples, RBF(8.0), 0.01, leave_out=True))
    assert np.mean(solution.centres.values > 1) > 2 * np.mean(x > 1)
    assert np.nanmean((solution.loo[:, 0] - samples.data.labels) ** 2) < values.var() / 10


def test_modified_weights_and_targets_are_used():
    problem = make_kernel_problem(merge_samples(make_dataset(90))[0], RBF(1.0), 0.3)
    rng = np.random.default_rng(0)
    problem = attrs.evolve(problem, weights=rng.uniform(0.1, 3, 90), targets=rng.normal(size=(90, 2)))
    X, solution = make_dataset(20, seed=1).rows.values, make_solver(90, method="sums").solve(problem)
    np.testing.assert_allclose(
        compute_estimates(problem, solution, X),
        compute_estimates(problem, solve_exactly(problem), X),
        atol=1e-6,
    )
