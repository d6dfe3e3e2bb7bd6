"""Conformance checks of kernels, V-matrices and solvers.

The solver checks ignore the caller's data. They use a small built-in problem, and compare with its solution
by dense linear algebra.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import attrs
import numpy as np
lazy from scipy.optimize import minimize_scalar

from lusi_engine.data.rows import Array, Rows
from lusi_engine.errors import LusiError
from lusi_engine.fitting.invariants import concatenate_invariants
from lusi_engine.fitting.validation import validate_output
from lusi_engine.kinds import Kernel, Pairs, Predicate, Role, Sample, V, VMatrix
from lusi_engine.solving import Expansion, Problem, Solution, TrainingSet, UniqueSamples, merge_samples
from lusi_engine.solving.problem import solve_and_validate
from lusi_engine.testing.case import (
    Case,
    Check,
    assert_batch_independent,
    assert_close,
    assert_inputs_unchanged,
    build_pairs,
    expect,
    sample_table,
)
from lusi_engine.testing.pipeline_checks import check_component_saving

_GAMMA = 3.0  # With the narrow kernel, f stays inside [0, 1], so a solver with bounds has the same optimum.

_SOLVER_TOLERANCE = 1e-3  # The typical accuracy of an iterative solver.
_LOG_WEIGHTS = np.linspace(-14, 14, 29)


def check_kernel_shapes(case: Case) -> None:
    """Return finite numbers, with a row for each left row and a column for each right row."""
    rows = case.features
    for left, right in ((rows, rows), (rows.take(slice(7)), rows), (rows, rows.take(slice(1)))):
        _compute_kernel_block(case.assign_hyperparameters(), left, right)


def check_kernel_determinism(case: Case) -> None:
    """Draw random numbers from np.random.default_rng(seed), with `seed` as a parameter, and keep no state."""
    kernel, rows = case.assign_hyperparameters(), case.features
    assert_close(
        _compute_kernel_block(kernel, rows, rows),
        _compute_kernel_block(kernel, rows, rows),
        "Two calls on the same rows differ",
        0,
    )


def check_kernel_batching(case: Case) -> None:
    """Compute K(x, x′) from x and x′ only. For a data-dependent bandwidth, use `tunable` with a `unit`."""
    kernel, rows = case.assign_hyperparameters(), case.features
    assert_batch_independent(
        lambda indices: _compute_kernel_block(kernel, rows.take(indices), rows), len(rows)
    )
    assert_batch_independent(
        lambda indices: _compute_kernel_block(kernel, rows, rows.take(indices)).T, len(rows)
    )


def check_kernel_inputs(case: Case) -> None:
    """The arrays of `pairs` are shared with other kernels: write `d = d * 2`, not `d *= 2`."""
    kernel, pairs = case.assign_hyperparameters(), build_pairs(case.features)
    arrays = (pairs.left, pairs.right, pairs.dot, pairs.squared, pairs.euclidean, pairs.manhattan)
    assert_inputs_unchanged(lambda: kernel.block(pairs), *arrays)


def check_kernel_symmetry(case: Case) -> None:
    """Make the formula symmetric in the left and the right row."""
    matrix = _compute_kernel_block(case.assign_hyperparameters(), case.features, case.features)
    assert_close(matrix, matrix.T, "K(x, x′) and K(x′, x) differ")


def check_kernel_positive_semidefinite(case: Case) -> None:
    """Build it from sums and products of valid kernels.

    Few functions of a distance are positive semidefinite.
    """
    for rows in (case.features, *(sample_table(100, columns).rows for columns in (1, 2, 50))):
        for offset in (0, -0.5, 0.5, -1, 1):
            with suppress(LusiError):  # The kernel may reject these columns, or an end of its search range.
                matrix = _compute_kernel_block(
                    kernel := case.assign_hyperparameters(rows, offset), rows, rows
                )
                norms = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
                min_eigenvalue = np.linalg.eigvalsh((matrix + matrix.T) / 2 / np.outer(norms, norms))[0]
                context = f"With {len(rows.columns)} column(s), {kernel!r}"
                expect(min_eigenvalue > -1e-6, f"{context} has the eigenvalue {min_eigenvalue:.3g}.")


def check_kernel_float32(case: Case) -> None:
    """Hyperparameter search uses float32.

    Avoid subtracting nearly equal numbers, and use the distances of `pairs`.
    """
    kernel, rows = case.assign_hyperparameters(), case.features
    float32_rows = attrs.evolve(rows, values=rows.values.astype(np.float32))
    assert_close(
        _compute_kernel_block(kernel, float32_rows, float32_rows),
        _compute_kernel_block(kernel, rows, rows),
        "float32 changes it",
        1e-3,
    )


def _compute_kernel_block(kernel: Kernel, left: Rows, right: Rows) -> Array:
    with np.errstate(all="ignore"):
        return validate_output(kernel, kernel.block(build_pairs(left, right)), (len(left), len(right)))


def check_v_shapes(case: Case) -> None:
    """Return a VMatrix of finite numbers: a `diagonal` value and a row of `factor` for each row."""
    _compute_dense_v(case.assign_hyperparameters(), _build_sample(case))


def check_v_positive_semidefinite(case: Case) -> None:
    """Keep `diagonal` non-negative. VMatrix.of_dense factorises a dense matrix."""
    expect(
        (case.assign_hyperparameters().matrix(_build_sample(case)).diagonal >= 0).all(),
        "Its diagonal has a negative value.",
    )


def check_v_determinism(case: Case) -> None:
    """Draw random numbers from np.random.default_rng(seed), with `seed` as a parameter, and keep no state."""
    v = case.assign_hyperparameters()
    assert_close(
        _compute_dense_v(v, _build_sample(case)),
        _compute_dense_v(v, _build_sample(case)),
        "Two calls on the same rows differ",
        0,
    )


def check_v_inputs(case: Case) -> None:
    """Treat the arrays of the sample as read-only: write `x = x - mean`, not `x -= mean`."""
    v, sample = case.assign_hyperparameters(), _build_sample(case)
    assert_inputs_unchanged(lambda: v.matrix(sample), sample.features.values, sample.weights)


def check_v_row_order(case: Case) -> None:
    """V[i, j] may depend on rows i and j and on the set of all rows, but not on their order."""
    v, sample = case.assign_hyperparameters(), _build_sample(case)
    order = np.random.default_rng(0).permutation(len(sample.weights))
    shuffled = attrs.evolve(sample, features=sample.features.take(order), weights=sample.weights[order])
    assert_close(
        _compute_dense_v(v, shuffled),
        _compute_dense_v(v, sample)[order][:, order],
        "Shuffling the rows changes it",
    )


def check_v_ignores_mix(case: Case) -> None:
    """Return V without mixing. The engine builds it once, and mixes it with the identity for every `mix`."""
    if attrs.fields_dict(type(v := case.assign_hyperparameters()))["mix"].init:
        first, second = (
            _compute_dense_v(attrs.evolve(v, mix=mix), _build_sample(case)) for mix in (0.0, 0.7)
        )
        assert_close(first, second, "It depends on `mix`")


def check_v_low_rank(case: Case) -> None:
    """Return a module-level function or an attrs object that maps each row independently to its row of G."""
    v, sample = case.assign_hyperparameters(), _build_sample(case)
    if type(v).low_rank is not V.low_rank:
        feature_map, values = v.low_rank(sample, 32), sample.features.values
        pickle.dumps(feature_map)  # It is sent to worker processes.
        validate_output(v, feature_map(values), (len(values), None))
        assert_batch_independent(lambda indices: feature_map(values[indices]), len(values))


def _build_sample(case: Case) -> Sample:
    data, features = case.data, case.features

    def embed_rows(rows: Rows) -> Rows:
        return rows.conform_to(features.columns)

    return Sample(features, data.weights, data.unlabelled, embed_rows)


def _compute_dense_v(v: V, sample: Sample) -> Array:
    """Return V as a dense matrix with a mean diagonal of 1, since its scale is arbitrary."""
    matrix, size = v.matrix(sample), len(sample.weights)
    expect(isinstance(matrix, VMatrix), f"It returned a {type(matrix).__name__}.")
    dense = VMatrix(
        validate_output(v, matrix.diagonal, (size,)), validate_output(v, matrix.factor, (size, None))
    ).dense()
    return dense / (abs(dense.diagonal().mean()) or 1.0)


@attrs.frozen
class _NarrowGaussianKernel(Kernel):
    def block(self, pairs: Pairs) -> Array:
        return pairs.xp.exp(-2 * pairs.squared)


@attrs.frozen
class _CosineV(V):
    """V = cos 9(x₂ − x₂′). Its diagonal is 1, so removing a row does not change its scale."""

    def matrix(self, sample: Sample) -> VMatrix:
        return VMatrix(np.zeros(len(sample.weights)), _compute_cosine_factor(sample.features.values))

    def low_rank(self, sample: Sample, rank: int) -> Callable[[Array], Array]:
        return _compute_cosine_factor


def _compute_cosine_factor(values: Array) -> Array:
    return np.column_stack([np.cos(9 * values[:, 2]), np.sin(9 * values[:, 2])])


@attrs.frozen
class _ParityPredicate(Predicate):
    """Indicators of two halves of the rows, and the constant, which is their sum."""

    def columns(self, rows: Rows) -> dict[str, Array]:
        odd = np.floor(rows["x1"] * 40) % 2
        return {"odd": odd, "even": 1 - odd, "one": np.ones(len(rows))}


def build_sample_cases() -> UniqueSamples:
    """Return a small training set with unequal weights."""
    data = sample_table(36, 3)
    return merge_samples(attrs.evolve(data, weights=np.random.default_rng(0).uniform(0.5, 1.5, len(data))))[0]


def build_sample_problem(
    cases: UniqueSamples, role: Role | None, mix: float, leave_out: bool = False
) -> Problem:
    """Return a problem whose predicates have `role`, or one without predicates if `role` is None."""
    training = TrainingSet.from_samples(cases, (), [_ParityPredicate()] if role else [])
    v = _CosineV(mix=mix) if mix else None
    return Problem(training, _NarrowGaussianKernel(), _GAMMA, v, training.get_phi(role or "exact"), leave_out)


def solve_dense_reference(problem: Problem, weight: float) -> Array:
    """Return the optimal f on the training rows, where soft predicates or terms have `weight`.

    It solves the Lagrange conditions in A, c and μ: W·r + Q·μ = γA, 1ᵀA = 0, Qᵀr = 0.
    """
    terms, q, targets = problem.phi.term_columns, problem.phi.constraints, problem.targets
    w, ones = problem.weighting(weight).dense(), np.ones((len(targets), 1))
    design = np.hstack([problem.kernel_matrix() + weight * terms @ terms.T, ones, 0 * q])
    ridge = np.hstack([problem.gamma * np.eye(len(targets)), 0 * ones, -q])
    total = np.hstack([ones.T, np.zeros((1, 1 + q.shape[1]))])
    if not problem.fits_intercept:
        total = np.eye(total.shape[1])[[len(targets)]]  # c = 0 replaces 1ᵀA = 0.
    left = np.vstack([w @ design + ridge, total, q.T @ design])
    right = np.vstack([w @ targets, np.zeros((1, targets.shape[1])), q.T @ targets])
    return design @ np.linalg.lstsq(left, right)[0]


def check_solver_shapes(case: Case) -> None:
    """Return a Solution of finite numbers, whose arrays have one column per class."""
    for _, problem in _iterate_problems(case, leave_out=True):
        _solve_problem(case, problem)


def check_solver_determinism(case: Case) -> None:
    """Draw random numbers from np.random.default_rng(seed), with `seed` as a parameter, and keep no state."""
    first, second = (_compute_fitted_values(case, next(_iterate_problems(case))[1]) for _ in range(2))
    assert_close(first, second, "Two solutions of one problem differ", 0)


def check_solver_inputs(case: Case) -> None:
    """The problem's arrays are shared by all fits of a hyperparameter search.

    Copy one before modifying it.
    """
    for _, problem in _iterate_problems(case):
        phi = problem.phi
        arrays = (problem.targets, problem.weights, phi.constraints, phi.soft_factor, phi.term_columns)
        assert_inputs_unchanged(
            partial(_solve_problem, case, problem), *arrays, problem.training.features.values
        )


def check_solver_intercept(case: Case) -> None:
    """Solve for an unpenalised c together with A, subject to 1ᵀA = 0, as `factorise(problem).solve` does."""
    for name, problem in _iterate_problems(case):
        solution, fitted = _solve_problem(case, problem), _compute_fitted_values(case, problem)
        if not case.component.fits_intercept:
            expect(not solution.intercept.any(), f"{name}, c is not 0 although `fits_intercept` is false.")
            continue
        assert_close(
            fitted.sum(axis=1), np.ones(len(fitted)), f"{name}, f does not sum to 1", _SOLVER_TOLERANCE
        )
        if solution.centres is None:
            totals = solution.coefficients.sum(axis=0)
            assert_close(totals, 0 * totals, f"{name}, ΣᵢAᵢ is not 0", _SOLVER_TOLERANCE)


def check_solver_invariants(case: Case) -> None:
    """Enforce Qᵀ(Y − f) = 0 for Q = problem.phi.constraints, or remove "exact" from the solver's `roles`."""
    for name, problem in _iterate_problems(case):
        violations = problem.phi.constraints.T @ (problem.targets - _compute_fitted_values(case, problem))
        assert_close(violations, 0 * violations, f"{name}, an invariant is violated", _SOLVER_TOLERANCE)


def check_solver_optimality(case: Case) -> None:
    """Minimise rᵀWr + γAᵀKA, with W = problem.weighting(). Skip this check if the solver has another loss."""
    for name, problem in _iterate_problems(case):
        fitted, weight = _compute_fitted_values(case, problem), 0.0
        problem = attrs.evolve(problem, fits_intercept=case.component.fits_intercept)
        if problem.phi.soft or problem.phi.terms:
            expect(
                np.abs(fitted - solve_dense_reference(problem, 0)).max() > 1e-7,
                f"{name}, the predicates have no effect.",
            )
            weight = _infer_predicate_weight(problem, fitted)
        assert_close(
            fitted,
            solve_dense_reference(problem, weight),
            f"{name}, f is not the minimiser",
            _SOLVER_TOLERANCE,
        )


def check_leave_one_out(case: Case) -> None:
    """Use `solving.leave_one_out`: the ridge shortcut is wrong unless W = I. Or return loo=None."""
    _compare_with_refits(case, build_sample_cases(), "`loo` differs from a refit")


def check_leave_group_out(case: Case) -> None:
    """Leave out the rows of a group together, as `solving.leave_one_out` does. Or return loo=None."""
    cases = build_sample_cases()
    cases = attrs.evolve(cases, units=np.arange(len(cases)) // 3)
    _compare_with_refits(case, cases, "`loo` differs from a refit without the entire group")


def _compare_with_refits(case: Case, cases: UniqueSamples, message: str) -> None:
    groups = np.arange(len(cases)) if cases.units is None else cases.units
    for role, mix in _list_configurations(case):
        # A refit would rescale soft predicates, whereas the formula keeps their scale fixed.
        tested_role = None if role == "soft" else role
        if (
            loo := _solve_problem(case, build_sample_problem(cases, tested_role, mix, leave_out=True)).loo
        ) is not None:
            for group in np.unique(groups[~np.isnan(loo[:, 0])])[:3]:
                held_out_indices = np.flatnonzero(groups == group)
                refit_problem = build_sample_problem(
                    cases.exclude_samples(held_out_indices), tested_role, mix
                )
                refit = _compute_estimates(
                    refit_problem, _solve_problem(case, refit_problem), cases.data.rows.take(held_out_indices)
                )
                assert_close(
                    loo[held_out_indices],
                    refit,
                    f"{_describe_configuration(role, mix)}, {message}",
                    _SOLVER_TOLERANCE,
                )


def _list_configurations(case: Case) -> list[tuple[Role | None, float]]:
    return [(role, mix) for role in (None, *case.component.roles) for mix in (0.0, 0.2)]


def _iterate_problems(case: Case, leave_out: bool = False) -> Iterator[tuple[str, Problem]]:
    for role, mix in _list_configurations(case):
        yield (
            _describe_configuration(role, mix),
            build_sample_problem(build_sample_cases(), role, mix, leave_out),
        )


def _describe_configuration(role: Role | None, mix: float) -> str:
    return f"With {role or 'no'} predicates and {'a' if mix else 'no'} V-matrix"


def _solve_problem(case: Case, problem: Problem) -> Solution:
    return solve_and_validate(case.assign_hyperparameters(problem.training.features), problem)


def _compute_estimates(problem: Problem, solution: Solution, rows: Rows) -> Array:
    centres = problem.training.features if solution.centres is None else solution.centres
    estimates = (
        Expansion(problem.kernel, centres).times(rows.values, solution.coefficients) + solution.intercept
    )
    if problem.phi.terms:
        centre, span = problem.phi.term_scaling
        estimates += (
            (concatenate_invariants(problem.phi.terms, rows).values - centre)
            / span
            @ solution.term_coefficients
        )
    return estimates


def _compute_fitted_values(case: Case, problem: Problem) -> Array:
    return _compute_estimates(problem, _solve_problem(case, problem), problem.training.rows)


def _infer_predicate_weight(problem: Problem, fitted: Array) -> float:
    """Return the weight of the soft predicates or terms that best explains `fitted`.

    The solver chooses it.
    """

    def compute_distance(log_weight: float) -> float:
        return float(np.square(solve_dense_reference(problem, np.exp(log_weight)) - fitted).sum())

    grid_optimum = min(_LOG_WEIGHTS, key=compute_distance)
    return float(
        np.exp(
            minimize_scalar(compute_distance, bounds=(grid_optimum - 1, grid_optimum + 1), method="bounded").x
        )
    )


# The keys are the names that failures report and that `check_component(skip=...)` accepts.
KERNEL_CHECKS: dict[str, Check] = {
    "shapes": check_kernel_shapes,
    "determinism": check_kernel_determinism,
    "batching": check_kernel_batching,
    "inputs": check_kernel_inputs,
    "symmetry": check_kernel_symmetry,
    "positive_semidefinite": check_kernel_positive_semidefinite,
    "single_precision": check_kernel_float32,
    "saving": check_component_saving,
}
V_CHECKS: dict[str, Check] = {
    "shapes": check_v_shapes,
    "positive_semidefinite": check_v_positive_semidefinite,
    "determinism": check_v_determinism,
    "inputs": check_v_inputs,
    "row_order": check_v_row_order,
    "mix": check_v_ignores_mix,
    "low_rank": check_v_low_rank,
    "saving": check_component_saving,
}
SOLVER_CHECKS: dict[str, Check] = {
    "shapes": check_solver_shapes,
    "determinism": check_solver_determinism,
    "inputs": check_solver_inputs,
    "intercept": check_solver_intercept,
    "invariants": check_solver_invariants,
    "optimality": check_solver_optimality,
    "leave_one_out": check_leave_one_out,
    "leave_units_out": check_leave_group_out,
    "saving": check_component_saving,
}
