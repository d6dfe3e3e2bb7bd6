"""Classification solvers with inequality conditions: the bounds 0 ≤ f ≤ 1, and the squared hinge loss."""

from typing import ClassVar

import attrs
import numpy as np

from lusi_engine import Array, limits
from lusi_engine.kinds import Role, Solver
from lusi_engine.linalg import NotPositiveDefinite, Triangle, product
from lusi_engine.solving import (
    LeaveOneOutFormula,
    Noise,
    Problem,
    RegularInverse,
    Solution,
    Unsolvable,
    build_inverse,
    with_intercept,
)
from lusi_plugins.solvers.exact import make_strength_parameter

_FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE = 1e-3, 1e-7
_MAX_REFINEMENT_ROUNDS, _MAX_ADMM_STEPS, _STEPS_PER_CHECK = 12, 2000, 5
_ADMM_PENALTY, _RELAXATION = 0.25, 1.8
_MAX_SLACK = 100.0  # Larger values of f are inactive, and would waste the precision of float32.
_REDUCTION_PER_ROUND = 1e-3  # The factor by which one float32 round reduces the violation.
_MIN_RESPONSE = 1e-12
_DIVERGENCE_THRESHOLD = 1e6  # If no f is feasible, Λ grows without bound.

_INITIAL_ROWS = 128
_MAX_NEWTON_STEPS = 50
_MARGIN_TOLERANCE = 1e-9


@attrs.frozen
class Bounded(Solver):
    """The constrained solver with 0 ≤ f ≤ 1 on the training rows (section 6.1), as a quadratic programme.

    It is for classification. It has no leave-one-out formula, so tuning and calibration use cross-validation.
    It suits up to a few thousand rows.
    """

    def solve(self, problem: Problem) -> Solution:
        problem.require_classes(self)
        targets = problem.targets
        limits.check_memory(self.describe(), 8 * 8 * len(targets) ** 2, "Use fewer rows, or another solver.")
        kernel = problem.build_shifted_kernel().dense()
        inverse = build_inverse(problem)
        coefficients, intercept, inverse_ones = with_intercept(inverse, np.hstack([targets, kernel]))
        # Estimates sum to 1, so f ≥ 0 is sufficient. Its Lagrange multipliers Λ add (I − PK − w1ᵀ)Λ to A, and
        # (1/s − Kw)ᵀΛ to c, where s = 1ᵀS1 and w = S1/s. This needs no inverse of W.
        (a, a_response), (c, c_response) = (
            np.split(part, [targets.shape[1]], axis=-1) for part in (coefficients, intercept)
        )
        a_response = np.eye(len(kernel)) - a_response - inverse_ones[:, None] / inverse_ones.sum()
        c_response = 1 / inverse_ones.sum() - c_response
        response = product(kernel, a_response) + c_response
        tolerance = _FLOAT32_TOLERANCE if problem.single else _FLOAT64_TOLERANCE
        multipliers = _centre_rows(_solve_multipliers(kernel @ a + c, (response + response.T) / 2, tolerance))
        return Solution(a + a_response @ multipliers, c + c_response @ multipliers)


def _centre_rows(values: Array) -> Array:
    return values - values @ np.full((values.shape[1], 1), 1 / values.shape[1], values.dtype)


def _solve_multipliers(unbounded_f: Array, response: Array, tolerance: float) -> Array:
    """Return Λ ≥ 0 such that f ≥ 0, and f = 0 wherever Λ > 0 (the KKT conditions).

    Here f = unbounded_f + response·(Λ minus each row's mean), so Λ minimises a quadratic whose gradient is f.
    Each round evaluates f in float64, then corrects Λ in float32 on the rows at or near a bound.
    """
    # In the units of Λ·scales and f/scales, the response has a unit diagonal.
    scales = np.sqrt(response.diagonal().clip(_MIN_RESPONSE * max(response.diagonal().max(), 1e-100)))[
        :, None
    ]
    multipliers, f, previous_violation = np.zeros_like(unbounded_f), unbounded_f, np.inf
    for _ in range(_MAX_REFINEMENT_ROUNDS):
        violation = np.abs(np.minimum(f, multipliers * scales**2)).max()
        if not tolerance < violation < min(previous_violation, _DIVERGENCE_THRESHOLD):
            break
        is_active = ((f < violation / 4) | (multipliers > 0)).any(axis=1)
        # Excluding only a few rows saves too little.
        rows = np.flatnonzero(is_active | (is_active.mean() > 2 / 3))
        row_scales, unit = scales[rows], violation / np.median(scales)
        change = _compute_correction(
            f[rows] / row_scales / unit,
            response[np.ix_(rows, rows)] / row_scales / row_scales.T,
            multipliers[rows] * row_scales / unit,
            max(_REDUCTION_PER_ROUND * violation, 0.9 * tolerance) / row_scales / unit,
        )
        multipliers[rows] = np.maximum(multipliers[rows] + unit * change / row_scales, 0)
        f = unbounded_f + product(response, _centre_rows(multipliers))
        previous_violation = violation if len(rows) == len(f) else np.inf
    if not f.min() >= -10 * _FLOAT32_TOLERANCE:
        raise Unsolvable(
            "No function of this kernel stays between 0 and 1 and also satisfies the invariants. Use fewer "
            "predicates, or the unconstrained solver."
        )
    return multipliers


def _compute_correction(start: Array, response: Array, multipliers: Array, tolerances: Array) -> Array:
    """Return the correction to the `multipliers` that gave f = `start`, by over-relaxed ADMM in float32.

    A step costs one matrix product. `state` is the correction plus the scaled multiplier of its bound.
    """
    start, response = start.clip(max=_MAX_SLACK).astype("f"), response.astype("f")
    lower_bounds = (-multipliers).astype("f")
    inverse = np.linalg.inv(response / _ADMM_PENALTY + np.eye(len(response), dtype="f"))
    scaled_start = start / _ADMM_PENALTY
    state = -scaled_start.clip(0) * (lower_bounds == 0)
    for step in range(_MAX_ADMM_STEPS):
        correction = np.maximum(state, lower_bounds)
        if step % _STEPS_PER_CHECK == 0:
            f = start + response @ _centre_rows(correction)
            residuals = np.abs(np.minimum(f, correction - lower_bounds))
            if (residuals <= tolerances).all() or residuals.max() > _DIVERGENCE_THRESHOLD:
                break
        right = 2 * correction - state - scaled_start
        centred = _centre_rows(right)
        state += _RELAXATION * (inverse @ centred + right - centred - correction)
    return correction


@attrs.frozen
class Margin(Solver):
    """Minimise the squared hinge loss, as a support vector machine does. It is for classification.

    A residual counts as 0 where f is above 1 for a row's class, or below 0 for another class. That suits
    classes with a smooth boundary between them. f is then a score, which needs calibration.softmax.
    Predicates are terms of f. Leave-one-out is approximate: it assumes that the same other rows stay inside
    the margin.
    """

    roles: ClassVar[tuple[Role, ...]] = ("term",)
    strength: float = make_strength_parameter()

    def solve(self, problem: Problem) -> Solution:
        problem.require_classes(self)
        targets, terms = problem.targets, problem.phi.term_columns
        loo_formula = problem.loo_formula if problem.leave_out and not problem.mix else None
        matrix_count = 3 if loo_formula is None or loo_formula.has_single_row_groups else 5
        limits.check_memory(
            self.describe(), matrix_count * 8 * len(targets) ** 2, "Use fewer rows, or another solver."
        )
        noise = problem.weighting().noise(problem.phi.constraints).scaled(problem.gamma)
        triangle = problem.build_shifted_kernel(self.strength)
        triangle.add_outer(noise.factor, -1)
        matrix, class_count = triangle.dense(), targets.shape[1]
        try:
            fits = [
                _fit_one_class(matrix, noise.diagonal, targets, label, loo_formula)
                for label in range(1 if class_count == 2 else class_count)
            ]
        except NotPositiveDefinite:
            raise problem.make_singular_error() from None
        if class_count == 2:
            first = fits[0]
            fits.append(attrs.evolve(first, a=-first.a, c=1 - first.c, loo=1 - first.loo))
        a, c, loo = (np.array([getattr(fit, name) for fit in fits]).T for name in ("a", "c", "loo"))
        a, estimates = _project_to_sum(0, a), None if loo_formula is None else _project_to_sum(1, loo)
        warning = (
            f"{self.describe()} stopped before the set of rows inside the margin converged. Increase gamma."
        )
        notes = () if all(fit.converged for fit in fits) else (warning,)
        return Solution(a, _project_to_sum(1, c), self.strength * terms.T @ a, estimates, notes=notes)


@attrs.frozen(eq=False)
class _HingeFit:
    a: Array
    c: float
    loo: Array
    converged: bool


def _fit_one_class(
    matrix: Array, noise: Array, targets: Array, label: int, loo_formula: LeaveOneOutFormula | None
) -> _HingeFit:
    """Fit one class by Newton's method: least squares on the rows inside the margin.

    Each step considers twice as many rows as the previous one.
    """
    y = targets[:, label]
    signs, row_limit = (y == 1) * 1.0 - (y == 0), _INITIAL_ROWS  # A row with several labels has the sign 0.
    next_active = np.arange(min(row_limit, len(y)))
    for _ in range(_MAX_NEWTON_STEPS):
        active = next_active
        rows = matrix[active]
        inverse = RegularInverse(Triangle.of(rows[:, active]), Noise(noise[active]))
        coefficients, (c,), inverse_ones = with_intercept(inverse, y[active])
        f = coefficients[:, 0] @ rows + c
        next_active = np.flatnonzero((signs * (y - f) > -_MARGIN_TOLERANCE)[: 2 * row_limit])
        if converged := row_limit >= len(y) and np.array_equal(next_active, active):
            break
        row_limit = min(2 * row_limit, len(y))
    a = np.zeros(len(y))
    a[active] = coefficients[:, 0]
    if loo_formula is None:
        return _HingeFit(a, c, np.empty(0), converged)
    # f = HY, where only the rows inside the margin have a non-zero column of H.
    hat = np.zeros(len(y) if loo_formula.has_single_row_groups else matrix.shape)
    if loo_formula.has_single_row_groups:
        hat[active] = 1 - noise[active] * inverse.compute_p_diagonal(inverse_ones)
    else:
        hat[:, active] = product(rows.T, inverse.compute_p_matrix()) + inverse_ones / inverse_ones.sum()
    return _HingeFit(a, c, loo_formula.compute_from_hat_matrix(targets, label, f, hat), converged)


def _project_to_sum(total: float, values: Array) -> Array:
    """Return `values`, shifted so that they sum to `total` along the last axis."""
    return values - (values.sum(axis=-1, keepdims=True) - total) / values.shape[-1]
