"""The exact solution (13.3) of a `Problem` or of numpy arrays, for any combination of predicate roles."""

from functools import partial

import attrs
import numpy as np
from numpy.linalg import LinAlgError

from lusi_engine.data.rows import Array
from lusi_engine.errors import LusiError
from lusi_engine.linalg import NotPositiveDefinite, Triangle, basis, root, solve_refined
from lusi_engine.solving.function import Unsolvable
from lusi_engine.solving.loo import Diagonals, GroupSegments, LeaveOneOutFormula, extract_blocks
from lusi_engine.solving.problem import Problem, Solution
from lusi_engine.solving.system import (
    RegularInverse,
    SingularInverse,
    System,
    Weighting,
    with_intercept,
    without_intercept,
)

_MIN_ROWS_FOR_REFINEMENT = 1500  # With fewer rows, refinement costs more than float32 saves.
_FLOAT32_MARGIN = 50 * np.finfo(np.float32).eps
_NULL_EIGENVALUE_TOLERANCE = 64 * np.finfo(np.float64).eps


def solve_arrays(
    K: Array,
    Y: Array,
    gamma: float,
    W: Array | None = None,
    Phi: Array | None = None,
    leave_out: bool = False,
    units: Array | None = None,
    *,
    intercept: bool = True,
) -> Solution:
    """Solve the paper's problem (13.3) on arrays, with no tuning, scaling or calibration.

    Minimise rᵀWr + γAᵀKA, where r = Y − KA − c, subject to Φᵀr = 0.

    Parameters
    ----------
    K : array-like of shape (ℓ, ℓ)
        The positive semidefinite kernel matrix.
    Y : array-like of shape (ℓ, k)
        One-hot labels for classification, or target values for regression.
    gamma : float
        The regularisation strength γ, above 0.
    W : array-like of shape (ℓ, ℓ) or (ℓ,), optional
        A positive semidefinite matrix such as a V-matrix, or sample weights. Default: the identity.
    Phi : array-like of shape (ℓ, m), optional
        The predicates, whose invariants hold exactly. Columns may be linearly dependent.
    leave_out : bool, default=False
        Whether to compute leave-one-out estimates.
    units : array-like of shape (ℓ,), optional
        Numeric group labels. Rows with the same label are held out together.
    intercept : bool, default=True
        If false, c is 0, and A = (WK + γI)⁻¹WY without predicates.

    Returns
    -------
    Solution
        `coefficients` is A (ℓ, k), `intercept` is c (k,), and `loo` (ℓ, k) is set if `leave_out` is true.

    Raises
    ------
    LusiError
        If an array has the wrong shape or is not finite, or if the system is singular or infeasible.

    Examples
    --------
    >>> import numpy as np
    >>> from lusi_engine import solve_arrays
    >>> x = np.linspace(0, 1, 20)[:, None]
    >>> K, Y = np.exp(-10 * (x - x.T) ** 2), 1.0 * (x > 0.5)
    >>> solution = solve_arrays(K, Y, gamma=0.1, Phi=x)
    >>> f = K @ solution.coefficients + solution.intercept
    >>> np.allclose(x.T @ f, x.T @ Y)
    True
    """
    row_count = len(K)
    K, Y = _validate_array("K", K, (row_count, row_count)), _validate_array("Y", Y, (row_count, None))
    W = (
        np.ones(row_count)
        if W is None
        else _validate_array("W", W, (row_count,) if np.ndim(W) == 1 else (row_count, row_count))
    )
    if not gamma > 0 or (W if W.ndim == 1 else W.diagonal()).min() < 0:
        raise LusiError(
            f"`gamma` must be above 0 and `W` must have no negative weight, got gamma = {gamma} and a "
            f"minimum weight of {(W if W.ndim == 1 else W.diagonal()).min():g}."
        )
    weighting = (
        Weighting(W, np.zeros((row_count, 0))) if W.ndim == 1 else Weighting(np.zeros(row_count), root(W))
    )
    scale = float(np.median(K.diagonal())) or 1.0
    kernel = Triangle.of(K + scale * intercept)
    constraints = (
        np.zeros((row_count, 0)) if Phi is None else basis(_validate_array("Phi", Phi, (row_count, None)))
    )
    constraints = _drop_null_constraints(constraints, kernel, scale, Y)
    groups = np.arange(row_count) if units is None else _validate_array("units", units, (row_count,))
    loo_formula = (
        LeaveOneOutFormula(GroupSegments.from_row_groups(groups), np.zeros(row_count)) if leave_out else None
    )
    try:
        return _solve_system(kernel, Y, gamma, weighting, constraints, loo_formula, intercept)
    except NotPositiveDefinite, LinAlgError:
        raise Unsolvable(
            f"The system is singular at gamma = {gamma:g}. `K` must be positive semidefinite; if it is, "
            "increase `gamma`."
        ) from None


def solve_exactly(problem: Problem, tau: float = 0.0, strength: float = 0.0) -> Solution:
    """Solve `problem` by one Cholesky factorisation (13.3), for any W and any predicate roles.

    Parameters
    ----------
    problem : Problem
        The problem. Its exact predicates are constraints.
    tau : float, default=0
        The weight τ of the soft predicates: W gains τM (13.11).
    strength : float, default=0
        The weight t of the predicates that are terms of f: K gains tΨΨᵀ.

    Returns
    -------
    Solution
        With leave-one-out estimates if `problem.leave_out` is true and there are no augmented rows.

    Raises
    ------
    Unsolvable
        If the system is singular, or the invariants cannot all hold.
    """
    weighting, loo_formula = problem.weighting(tau), problem.loo_formula if problem.leave_out else None
    use_float32 = problem.single and _is_float32_sufficient(problem, weighting, strength)
    try:
        kernel, constraints = _build_kernel_and_constraints(
            problem, strength, np.float32 if use_float32 else np.float64
        )
        solution = _solve_system(
            kernel,
            problem.targets,
            problem.gamma,
            weighting,
            constraints,
            loo_formula,
            problem.fits_intercept,
        )
    except NotPositiveDefinite, LinAlgError:
        if use_float32:
            return solve_exactly(attrs.evolve(problem, single=False), tau, strength)
        raise problem.make_singular_error() from None
    term_coefficients = strength * problem.phi.term_columns.T @ solution.coefficients
    return attrs.evolve(solution, term_coefficients=term_coefficients)


def factorise(problem: Problem, tau: float = 0.0, strength: float = 0.0) -> System:
    """Factorise `problem` in float64, to solve it for many right-hand sides.

    Parameters
    ----------
    problem : Problem
        A problem with an invertible W.
    tau, strength : float, default=0
        As in `solve_exactly`.

    Returns
    -------
    System
        Its `solve(Y)` returns A and c.
    """
    kernel, constraints = _build_kernel_and_constraints(problem, strength, np.float64)
    try:
        noise = problem.weighting(tau).noise(constraints).scaled(problem.gamma)
        return System(RegularInverse(kernel, noise), noise)
    except NotPositiveDefinite:
        raise problem.make_singular_error() from None


def build_inverse(problem: Problem) -> RegularInverse | SingularInverse:
    """Return the function that multiplies by S in float64. Unlike `factorise`, it accepts a singular W."""
    kernel, constraints = _build_kernel_and_constraints(problem, 0.0, np.float64)
    try:
        return _factorise_system(kernel, problem.gamma, problem.weighting(), constraints)
    except NotPositiveDefinite:
        raise problem.make_singular_error() from None


def _factorise_system(
    kernel: Triangle, gamma: float, weighting: Weighting, constraints: Array
) -> RegularInverse | SingularInverse:
    if weighting.diagonal.all():
        return RegularInverse(kernel, weighting.noise(constraints).scaled(gamma))
    return SingularInverse(kernel, gamma, weighting, constraints)


def leave_one_out(
    problem: Problem, coefficients: Array, residuals: Array, diagonals: Diagonals
) -> Array | None:
    """Compute `Solution.loo` by the exact leave-one-out formula.

    Parameters
    ----------
    problem : Problem
        The solved problem.
    coefficients, residuals : ndarray of shape (ℓ, k)
        A and r = NA.
    diagonals : Diagonals
        The three full matrices, or only their diagonals.

    Returns
    -------
    ndarray of shape (n_samples, k) or None
        None if the formula does not apply: with augmented rows, or with only diagonals when a group has
        several rows.
    """
    loo_formula, matrices = problem.loo_formula, (diagonals.p, diagonals.q, diagonals.t)
    if loo_formula is None or not (
        loo_formula.has_single_row_groups or all(matrix.ndim == 2 for matrix in matrices)
    ):
        return None
    blocks = (Diagonals(*(extract_blocks(matrix, rows) for matrix in matrices)) for rows in loo_formula.rows)
    try:
        return loo_formula.compute_estimates(
            problem.targets, coefficients, residuals, problem.phi.constraints, blocks
        )
    except LinAlgError:
        raise problem.make_singular_error() from None


def _solve_system(
    kernel: Triangle,
    targets: Array,
    gamma: float,
    weighting: Weighting,
    constraints: Array,
    loo_formula: LeaveOneOutFormula | None,
    fits_intercept: bool,
) -> Solution:
    """Solve (K + N)A + c1 = Y, overwriting `kernel`.

    A non-finite result raises `LinAlgError`, like a singular system.
    """
    solve = with_intercept if fits_intercept else without_intercept
    is_large = kernel.dtype == np.float64 and kernel.size >= _MIN_ROWS_FOR_REFINEMENT
    if is_large and loo_formula is None and weighting.diagonal.all():
        matrix = weighting.noise(constraints).scaled(gamma).add_to_matrix(kernel)
        return _require_finite(Solution(*solve(partial(solve_refined, matrix), targets)[:2]))
    inverse = _factorise_system(kernel, gamma, weighting, constraints)
    coefficients, intercept, inverse_ones = solve(inverse, targets)
    if loo_formula is None:
        return _require_finite(Solution(coefficients, intercept))
    residuals = inverse.compute_residuals(targets, coefficients, intercept)
    loo = loo_formula.compute_estimates(
        targets, coefficients, residuals, constraints, inverse.iterate_blocks(inverse_ones, loo_formula)
    )
    return _require_finite(Solution(coefficients, intercept, loo=loo))


def _require_finite(solution: Solution) -> Solution:
    if not np.isfinite(solution.coefficients).all():
        raise LinAlgError
    return solution


def _is_float32_sufficient(problem: Problem, weighting: Weighting, strength: float) -> bool:
    """Return whether N is far enough above the float32 rounding error of K."""
    if problem.phi.exact or not weighting.diagonal.all():
        return False
    scale = problem.estimate_kernel_scale() + strength * problem.phi.term_columns.shape[1] / 4
    ridge = problem.gamma / np.median(weighting.diagonal + np.vecdot(weighting.factor, weighting.factor))
    return 1e-20 < scale < min(1e20, ridge / _FLOAT32_MARGIN / np.sqrt(len(problem.weights)))


def _build_kernel_and_constraints(problem: Problem, strength: float, dtype: type) -> tuple[Triangle, Array]:
    kernel, constraints = problem.build_shifted_kernel(strength, dtype), problem.phi.constraints
    if constraints.size:
        constraints = _drop_null_constraints(
            constraints, kernel, problem.estimate_kernel_scale(), problem.targets
        )
    return kernel, constraints


def _drop_null_constraints(constraints: Array, kernel: Triangle, scale: float, targets: Array) -> Array:
    """Drop the constraints that no function in the kernel's space affects. Those must already hold."""
    eigenvalues, eigenvectors = np.linalg.eigh(kernel.compute_quadratic_form(constraints))
    is_null = eigenvalues < _NULL_EIGENVALUE_TOLERANCE * eigenvalues.max(initial=kernel.size * scale)
    if (
        np.abs((constraints @ eigenvectors[:, is_null]).T @ targets).max(initial=0)
        > 1e-6 * np.abs(targets).max()
    ):
        raise Unsolvable(
            f"The {len(eigenvalues):,} independent invariants cannot all hold: no function of this kernel "
            "satisfies them. Use the unconstrained solver, which treats them as soft penalties."
        )
    return constraints @ eigenvectors[:, ~is_null] if is_null.any() else constraints


def _validate_array(name: str, values: Array, shape: tuple[int | None, ...]) -> Array:
    """Return a float64 copy of `values` if it is finite and of `shape` (None matches any length)."""
    values = np.array(values, np.float64)
    if values.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, values.shape, strict=True)):
        raise LusiError(f"{name} has the shape {values.shape}, expected {str(shape).replace('None', 'any')}.")
    if not np.isfinite(values).all():
        raise LusiError(f"{name} contains NaN or infinity, expected finite numbers.")
    return values
