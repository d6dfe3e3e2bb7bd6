"""Leave-one-group-out estimates: the block formulas against actual refits."""

import attrs
import dense_reference
import numpy as np
import pytest

from lusi_engine import Dataset, Rows
from lusi_engine.data.rows import make_numbered_columns
from lusi_engine.solving import (
    Diagonals,
    TrainingSet,
    UniqueSamples,
    factorise,
    leave_one_out,
    solve_arrays,
    solve_exactly,
)
from lusi_engine.testing import check_component
from lusi_engine.testing.solver_checks import build_sample_problem
from lusi_plugins.solvers.exact import Constrained
from lusi_plugins.solvers.inequality import Margin


def make_grouped_samples(rows=45, shared=12, max_group_size=8, seed=0):
    """Return samples in groups of unequal size.

    Some rows are repeated, in another group or with another label.
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    groups = np.repeat(np.arange(rows), 1 + np.arange(rows) % max_group_size)[:rows]
    repeated = rng.integers(rows, size=shared)
    records = np.c_[
        np.r_[:rows, repeated],
        np.r_[groups, rng.choice(groups, shared)],
        rng.integers(3, size=rows + shared),
    ]
    row_indices, groups, labels = np.unique(
        np.r_[records, [[5, records[5, 1], (records[5, 2] + 1) % 3]]], axis=0
    ).T
    weights = rng.uniform(0.5, 2, len(labels))
    data = Dataset(Rows(X[row_indices], make_numbered_columns("x", 3)), labels, np.arange(3), weights)
    return UniqueSamples(data, row_indices, weights, 7 * groups)


def iterate_refits(problem, weight, groups):
    """Yield each group's indices and refitted estimates, with W divided among the samples of a row."""
    samples, terms = problem.training.cases, problem.phi.term_columns
    membership = np.eye(samples.distinct_row_count)[samples.row_indices]
    fractions = membership * samples.data.weights[:, None] / problem.weights
    K = membership @ (problem.kernel_matrix() + weight * terms @ terms.T) @ membership.T
    common = problem.weighting(weight).dense() - (1 - problem.mix) * np.diag(problem.weights)
    W = fractions @ common @ fractions.T + (1 - problem.mix) * np.diag(samples.data.weights)
    for group in groups:
        held_out = np.flatnonzero(samples.units == group)
        yield (
            held_out,
            dense_reference.refit_block(
                held_out, K, W, samples.data.targets(), problem.gamma, fractions @ problem.phi.constraints
            ),
        )


def assert_matches_refits(problem, loo, weight=0.0, groups=None, atol=1e-7):
    for held_out, expected in iterate_refits(
        problem, weight, np.unique(problem.training.cases.units) if groups is None else groups
    ):
        np.testing.assert_allclose(loo[held_out], expected, atol=atol)


@pytest.mark.parametrize("role", [None, "exact", "soft", "term"])
@pytest.mark.parametrize("mix", [0, 0.4, 1])
@pytest.mark.parametrize("shared", [12, 90])
def test_the_block_formula_equals_refits(role, mix, shared):
    problem = attrs.evolve(
        build_sample_problem(make_grouped_samples(shared=shared), role, mix, leave_out=True), gamma=0.2
    )
    assert_matches_refits(problem, solve_exactly(problem, 2.0, 2.0).loo, 2.0)


@pytest.mark.parametrize(("single", "gamma", "atol"), [(False, 1e-5, 1e-5), (True, 0.1, 1e-3)])
def test_first_loo_row_skips_earlier_rows_across_tiles(single, gamma, atol):
    samples = make_grouped_samples(rows=560, shared=0, max_group_size=40)
    problem = attrs.evolve(
        build_sample_problem(samples, None, 0, True), gamma=gamma, single=single, first_loo_row=290
    )
    loo = solve_exactly(problem).loo
    assert np.isnan(loo[:250]).all()
    assert np.isfinite(loo[samples.row_indices >= 290]).all()
    assert_matches_refits(problem, loo, groups=samples.units[[291, 513]], atol=atol)


@pytest.mark.parametrize("singular", [False, True])
def test_invariants_supported_on_one_group_are_dropped_with_it(singular):
    rng = np.random.default_rng(0)
    X, Y, groups = rng.normal(size=(30, 2)), rng.normal(size=(30, 1)), rng.permutation(30) % 6
    Phi = np.c_[X[:, 0], groups == 2, (groups == 2) * X[:, 1], groups > 3]
    K, W = (
        dense_reference.compute_rbf(X, X, 0.7),
        dense_reference.compute_universum_v(X) if singular else np.ones(30),
    )
    loo = solve_arrays(K, Y, 0.3, W, Phi, leave_out=True, units=groups).loo
    for held_out in (np.flatnonzero(groups == group) for group in range(6)):
        expected = dense_reference.refit_block(held_out, K, W if singular else np.eye(30), Y, 0.3, Phi)
        np.testing.assert_allclose(loo[held_out], expected, atol=1e-7)


def test_the_margin_formula_is_a_refit_on_the_rows_inside_the_margin():
    samples = make_grouped_samples(shared=0)
    labels = (samples.data.rows["x0"] > 0).astype(int)
    samples = attrs.evolve(samples, data=attrs.evolve(samples.data, labels=labels, classes=np.arange(2)))
    problem = attrs.evolve(build_sample_problem(samples, None, 0, leave_out=True), gamma=0.05)
    solution = Margin(strength=0.0).solve(problem)
    is_active = solution.coefficients[:, 0] != 0
    assert not is_active.all()
    weights = np.where(is_active, problem.weights, 1e-12)
    row_groups = samples.units[samples.first_indices]
    expected = solve_arrays(
        problem.kernel_matrix(), problem.targets, 0.05, weights, None, True, row_groups
    ).loo
    np.testing.assert_allclose(solution.loo, expected[samples.row_indices], atol=1e-3)


def test_groups_require_full_matrices_and_diagonals_give_none():
    problem = build_sample_problem(make_grouped_samples(), "exact", 0.4, leave_out=True)
    system, eye = factorise(problem), np.eye(len(problem.weights))
    a, p, n = system.solve(problem.targets)[0], system.solve(eye)[0], system.noise.times(eye)
    matrices = p, p @ n, n @ p @ n - n
    assert_matches_refits(problem, leave_one_out(problem, a, n @ a, Diagonals(*matrices)))
    assert leave_one_out(problem, a, n @ a, Diagonals(*map(np.diag, matrices))) is None


@attrs.frozen
class GroupIgnoringSolver(Constrained):
    """Holds out one row at a time, ignoring groups."""

    def solve(self, problem):
        training = TrainingSet.from_samples(attrs.evolve(problem.training.cases, units=None), (), ())
        return solve_exactly(attrs.evolve(problem, training=training))


def test_conformance_check_detects_a_solver_that_ignores_groups():
    check_component(GroupIgnoringSolver, skip=["leave_units_out", "saving"])
    with pytest.raises(AssertionError, match="without the entire group"):
        check_component(GroupIgnoringSolver, skip=["saving"])
