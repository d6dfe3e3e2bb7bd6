"""An ensemble member: one kernel model, its solution on a training set, and its optimisation for prediction.

There are two optimisations. A function that is linear in text features has one feature per centre, but needs
only their product with one weight vector per class, so that product is precomputed. And a function predicts
in float32 where the rounding error is negligible.
"""

import math
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import attrs
import numpy as np
lazy from scipy.optimize import brentq

from lusi_engine import Array, Rows
from lusi_engine.data import find_column_indices
from lusi_engine.fitting import FittedInvariant, TransformChain, TransformStep
from lusi_engine.kinds import Kernel, Predicate, Role, Solver, Transform, V
from lusi_engine.linalg import get_backend
from lusi_engine.solving import (
    DecisionFunction,
    Expansion,
    Problem,
    TrainingSet,
    Unsolvable,
    solve_and_validate,
)
from lusi_engine.solving.function import Float32Expansion, compute_origin
from lusi_plugins.kernels.composite import OnColumns, Sum
from lusi_plugins.kernels.standard import RBF, Laplacian, Linear, Matern, Polynomial
from lusi_plugins.lusi.request import make_gamma_field
from lusi_plugins.text.transforms import FittedJoin, SparseProjection

_GAMMA_RANGE = (1e-9, 1e9)

_INNER_PRODUCT = Polynomial(degree=1, delta=1.0, offset=0.0)

_FLOAT32_TOLERANCE = 2e-4  # As a fraction of the range of f.
_FLOAT32_CHECK_ROWS = 16
_FLOAT32_MIN_CENTRES, _FLOAT32_MAX_COLUMNS = 100, 300  # Outside these limits, float32 saves little time.


@attrs.frozen
class EnsembleMember:
    """The full specification of one kernel model.

    Only tunable parameters may be None, until they are tuned.
    """

    transforms: tuple[Transform, ...]
    kernel: Kernel
    solver: Solver
    gamma: float = make_gamma_field()
    norm_bound: float | None = None
    v: V | None = None
    predicates: tuple[Predicate, ...] = ()
    cross_fit: bool = False
    precision: Literal["single", "double"] = "single"
    device: str = "cpu"

    def get_role(self, predicate: Predicate) -> Role:
        return predicate.role or self.solver.roles[0]


@attrs.frozen(eq=False)
class MemberFit:
    """The solution of one member."""

    functions: tuple[DecisionFunction, ...]  # f is their mean.
    loo: Array | None  # Shape (cases, outputs): f from a fit without the case, or NaN.
    gamma: float
    notes: tuple[str, ...]


def has_v_matrix(v: V | None) -> bool:
    return v is not None and v.mix != 0


def estimate_exact_fit_bytes(v: V | None, row_count: int) -> int:
    return row_count**2 * (64 if has_v_matrix(v) else 6)


def check_exact_fit_memory(v: V | None, row_count: int, device: str) -> None:
    get_backend("cpu" if has_v_matrix(v) else device).check_memory(  # A V-matrix stays on the CPU.
        f"An exact fit of {row_count:,} distinct rows",
        estimate_exact_fit_bytes(v, row_count),
        "Use solver.nystrom, or unset `solver`.",
    )


def solve_member(member: EnsembleMember, training: TrainingSet, loo_start: int | None) -> MemberFit:
    """Solve `member`, with leave-one-out estimates from distinct row `loo_start` on, unless it is None."""
    if training.copies and not member.solver.streams:
        check_exact_fit_memory(member.v, len(training.weights), member.device)
    gamma = member.gamma if member.norm_bound is None else _find_gamma_for_norm(member, training)
    return _solve_with_gamma(member, training, gamma, loo_start)


def _solve_with_gamma(
    member: EnsembleMember, training: TrainingSet, gamma: float, loo_start: int | None
) -> MemberFit:
    """Solve once for all classes jointly, and once more for each class that has class-specific predicates."""
    kernel, solver, leave_out = member.kernel, member.solver, loo_start is not None
    use_float32 = member.precision == "single"
    output_count = training.targets.shape[1]
    separate_classes = sorted(
        {
            owner
            for invariant in training.invariants
            if (owner := training.get_class_index(invariant)) is not None
        }
    )
    joint_classes = [label for label in range(output_count) if label not in separate_classes]
    # Separate solutions do not sum to 1, so the joint classes absorb the difference, as in (13.10).
    correction_weights = np.isin(np.arange(output_count), joint_classes or separate_classes) / len(
        joint_classes or separate_classes
    )
    # Regression outputs, and estimates without an intercept, have no sum constraint.
    correction_weights *= training.cases.data.has_classes and solver.fits_intercept
    coefficients: Any = 0.0
    intercept, loo = correction_weights, correction_weights if leave_out else None
    terms: list[FittedInvariant] = []
    term_coefficients = [np.zeros((0, output_count))]
    for owner in ([None] if joint_classes else []) + separate_classes:
        phi = training.get_phi(solver.roles[0], owner)
        problem = Problem(training, kernel, gamma, member.v, phi, leave_out, use_float32, loo_start or 0)
        solution = solve_and_validate(solver, problem)
        is_selected = np.isin(np.arange(output_count), joint_classes if owner is None else owner)
        select_columns = partial(_select_and_centre, is_selected, correction_weights)
        coefficients = coefficients + select_columns(solution.coefficients)
        intercept = intercept + select_columns(solution.intercept)
        loo = None if loo is None or solution.loo is None else loo + select_columns(solution.loo)
        if phi.terms and solution.term_coefficients is not None:
            centre, scale = phi.term_scaling
            terms += phi.terms
            term_coefficients.append(select_columns(solution.term_coefficients) / scale[:, None])
            intercept = intercept - centre @ term_coefficients[-1]
    centres = training.features if solution.centres is None else solution.centres
    function = DecisionFunction(
        training.chain,
        kernel,
        centres,
        coefficients,
        intercept,
        tuple(terms),
        np.vstack(term_coefficients),
        solution.addend,
    )
    return MemberFit((function,), loo, gamma, solution.notes)


def _select_and_centre(is_selected: Array, correction_weights: Array, values: Array) -> Array:
    """Return the selected classes' columns, minus their sum distributed by `correction_weights`."""
    selected = values * is_selected
    return selected - selected.sum(axis=-1, keepdims=True) * correction_weights


def _find_gamma_for_norm(member: EnsembleMember, training: TrainingSet) -> float:
    """Return the smallest gamma that satisfies `norm_bound` (10.2). The norm decreases as gamma grows."""
    kernel, bound = member.kernel, member.norm_bound or math.inf
    gamma_scale = training.kernel_matrix.estimate_scale(kernel) * training.cases.row_weight

    def compute_log_excess(log_gamma: float) -> float:
        try:
            f = _solve_with_gamma(member, training, math.exp(log_gamma), None).functions[0]
        except Unsolvable:
            if log_gamma == high:
                raise
            return 50.0
        values = Expansion(kernel, f.centres).times(f.centres.values, f.coefficients)
        norms = (f.coefficients * values).sum(axis=0)
        return math.log(max(norms.max(), 1e-300) / bound)

    low, high = (math.log(limit * gamma_scale) for limit in _GAMMA_RANGE)
    if (min_excess := compute_log_excess(high)) > 0:
        raise Unsolvable(
            f"No gamma brings ‖f‖² below {bound * math.exp(min_excess):.4g}, and `norm_bound` is {bound:g}. "
            "Raise the bound, or make the invariants soft."
        )
    if compute_log_excess(low) <= 0:
        return math.exp(low)
    return math.exp(
        brentq(compute_log_excess, low, high, xtol=1e-3 if member.precision == "single" else 1e-9)
    )


def precompute_linear_weights(function: DecisionFunction) -> tuple[DecisionFunction, ...]:
    """Return smaller, faster functions whose mean equals `function`, where it is linear in text features."""
    parts = _split_summands(function)
    return (
        tuple(_precompute_summand(_scale_function(part, len(parts))) for part in parts)
        if len(parts) > 1
        else (_precompute_summand(function),)
    )


def _split_summands(function: DecisionFunction) -> list[DecisionFunction]:
    """Return one function per chain of a transform.join, if the kernel is a sum with one term per chain."""
    steps, kernel, centres = function.chain.steps, function.kernel, function.centres
    if not (
        len(steps) == 1 and isinstance(joined := steps[0].fitted, FittedJoin) and isinstance(kernel, Sum)
    ):
        return [function]
    if len(kernel.kernels) != len(joined.chains):
        return [function]
    parts, weights = [], kernel.weights or (1.0,) * len(kernel.kernels)
    column_ranges = pairwise(accumulate(joined.feature_counts, initial=0))
    for chain, term, weight, (start, stop) in zip(
        joined.chains, kernel.kernels, weights, column_ranges, strict=True
    ):
        if not isinstance(term, OnColumns) or find_column_indices(centres.columns, term.columns) != [
            *range(start, stop)
        ]:
            return [function]
        chain_centres = Rows(centres.values[:, start:stop].copy(), centres.columns[start:stop])
        coefficients, no_term_coefficients = function.coefficients * weight, function.term_coefficients[:0]
        parts.append(
            DecisionFunction(
                chain,
                term.kernel,
                chain_centres,
                coefficients,
                0 * function.intercept,
                (),
                no_term_coefficients,
            )
        )
    remaining_fields = {name: getattr(function, name) for name in ("intercept", "terms", "term_coefficients")}
    return [attrs.evolve(parts[0], **remaining_fields), *parts[1:]]


def _scale_function(function: DecisionFunction, factor: float) -> DecisionFunction:
    names = ("coefficients", "intercept", "term_coefficients")
    return attrs.evolve(function, **{name: getattr(function, name) * factor for name in names})


def _precompute_summand(function: DecisionFunction) -> DecisionFunction:
    """Multiply the coefficients of a linear kernel into the preceding sparse projection, if there is one."""
    steps = function.chain.steps
    if not (
        steps
        and isinstance(projection := steps[-1].fitted, SparseProjection)
        and isinstance(function.kernel, Linear)
    ):
        return function
    origin = compute_origin(function.centres.values)  # kernel.linear centres its inputs on this point.
    weights = (function.centres.values - origin).T @ function.coefficients
    identity = np.eye(weights.shape[1])
    return attrs.evolve(
        function,
        chain=TransformChain(
            (*steps[:-1], TransformStep(steps[-1].transform, projection.multiply_basis(weights)))
        ),
        kernel=_INNER_PRODUCT,
        centres=Rows(identity),
        coefficients=identity,
        intercept=function.intercept - origin @ weights,
    )


def convert_to_float32(function: DecisionFunction) -> DecisionFunction:
    """Return `function` set to predict in float32, if that is faster and the error is negligible."""
    kernel, centres, coefficients = function.kernel, function.centres, function.coefficients
    if (
        len(centres) < _FLOAT32_MIN_CENTRES
        or len(centres.columns) > _FLOAT32_MAX_COLUMNS
        or not _is_stable_in_float32(kernel)
    ):
        return function
    rows = centres.values[:_FLOAT32_CHECK_ROWS]
    exact = Expansion(kernel, centres).times(rows, coefficients)
    with np.errstate(all="ignore"):
        error = np.abs(Float32Expansion(kernel, centres, coefficients).times(rows) - exact).max()
    return attrs.evolve(function, use_float32=bool(error <= _FLOAT32_TOLERANCE * np.ptp(exact)))


def _is_stable_in_float32(kernel: Kernel) -> bool:
    """Return False for the exponential kernel, whose square root amplifies errors in small distances."""
    if isinstance(kernel, Sum):
        return all(isinstance(part, Linear) or _is_stable_in_float32(part) for part in kernel.kernels)
    return type(kernel) in (RBF, Laplacian) or (type(kernel) is Matern and kernel.nu > 1)
