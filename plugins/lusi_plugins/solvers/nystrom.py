"""`solver.nystrom`, the solver for large data: selects the centres and the solution method."""

from contextlib import suppress
from typing import ClassVar, Literal

import attrs
import numpy as np
lazy from scipy.linalg import solve_triangular
lazy from scipy.linalg.lapack import dpstrf

from lusi_engine import Array, LusiError, key, limits
from lusi_engine.linalg import NotPositiveDefinite, limit_blas_threads
from lusi_engine.solving import (
    HOLDOUT_FOLD_COUNT,
    KernelMatrix,
    Problem,
    Solution,
    Unsolvable,
    build_fold_masks,
    needs_every_row,
    select_holdout_masks,
)
from lusi_engine.solving.function import ORIGIN_ROWS
from lusi_plugins.solvers.exact import Mixed
from lusi_plugins.solvers.nystrom_methods import (
    NystromTask,
    NystromTaskBuilder,
    accumulate_gram_sums,
    can_iterate,
    is_iteration_cheaper,
    solve_by_iterations,
    solve_by_sums,
    solve_normal_equations,
)
from lusi_plugins.solvers.nystrom_system import NotConverged, RowBatch

_MAX_RESERVED_PER_CLASS = 20
_RANK_PROBE_CENTRES = 512
# A direction that the ridge shrinks to this fraction of its size does not need a centre.
_NEGLIGIBLE_SHRINKAGE = 0.01
_SMALL_GAMMA, _NORMAL_EQUATION_RESOLUTION = 1e-3, 1e-5  # As fractions of the diagonal of K.

_PILOT_CENTRE_COUNTS = (250, 500, 1000)
_DEFAULT_CENTRES = 4000
_PILOT_ROWS, _PILOT_VALIDATION_ROWS = 16_000, 4000
_LOSS_TOLERANCE_RATIO = 1.01
_CENTRES_PER_ERROR = 2

_MAX_CENTRES, _MAX_KERNEL_ENTRIES = 8000, 4.8e8
_MAX_SUM_OPERATIONS = 4e11  # Rows × centres², when several folds rule out conjugate gradients.
_MIN_ROWS_PER_CENTRE = 3  # With more centres than this allows, an exact fit is cheaper.


def _move_all_classes_first(problem: Problem, rows: Array, count: int) -> Array:
    """Return `rows`, reordered so that the first `count` include every class, however rare."""
    if not problem.training.has_classes:
        return rows
    per_class = np.clip(count // (2 * problem.targets.shape[1]), 1, _MAX_RESERVED_PER_CLASS)
    is_deferred = np.ones(len(rows), bool)
    for class_targets in problem.training.targets.T:
        is_deferred[np.flatnonzero(class_targets[rows])[:per_class]] = False
    return rows[np.argsort(is_deferred, kind="stable")]


def _select_independent_centres(builder: NystromTaskBuilder, centres: Array) -> tuple[Array, Array | None]:
    """Return (`centres`, None) or, for a kernel of low rank, fewer centres and L⁻¹, where LLᵀ is their K.

    The normal equations square the condition number of K, and so lose the small eigendirections of a linear
    or very wide kernel. The features L⁻¹k(x) are orthonormal under the kernel's norm, and lose none.
    """
    problem = builder.problem
    gamma, scale = problem.gamma, problem.estimate_kernel_scale()
    total_weight = problem.weights.sum() + sum(shard.count for shard in problem.shards)
    # An invariant is never shrunk.
    negligible = 0.0 if problem.phi.exact else _NEGLIGIBLE_SHRINKAGE * gamma / total_weight
    # Directions too small for the normal equations to resolve matter only when gamma is small.
    unresolved = (
        _NORMAL_EQUATION_RESOLUTION * scale if gamma < _SMALL_GAMMA * scale * problem.weights.mean() else 0.0
    )
    probed = centres[:_RANK_PROBE_CENTRES]
    if 2 * len(_find_spanning_centres(builder, probed, max(negligible, unresolved))[0]) > len(probed):
        return centres, None
    spanning, lower = _find_spanning_centres(builder, centres, negligible)
    retained = np.union1d(np.arange(min(ORIGIN_ROWS, len(centres))), spanning)  # Keeps the origin unchanged.
    with limit_blas_threads():
        return centres[retained], solve_triangular(lower, 1.0 * (spanning[:, None] == retained), lower=True)


def _find_spanning_centres(
    builder: NystromTaskBuilder, centres: Array, tolerance: float
) -> tuple[Array, Array]:
    """Return the indices of centres that span the rest within `tolerance`, and their Cholesky factor."""
    problem = builder.problem
    kernel_matrix = KernelMatrix(builder.build_centres(centres), problem.training.backend)
    matrix = kernel_matrix.triangle(problem.kernel, np.float64).dense()
    rounding = len(matrix) * np.finfo(np.float64).eps * matrix.diagonal().max()
    with limit_blas_threads():
        factor, pivots, rank, _ = dpstrf(matrix.T, max(tolerance, rounding), lower=True, overwrite_a=True)
    if not rank:  # The kernel is zero on all centres, so any one will do.
        return np.arange(1), np.ones((1, 1))
    return pivots[:rank] - 1, np.tril(factor[:rank, :rank])


@attrs.frozen(eq=False)
class PilotResult:
    order: Array  # The candidate centres, sampled without replacement in proportion to their errors.
    centre_count: int


def _run_pilot_fit(
    builder: NystromTaskBuilder, rows: Array, held_out: Array, candidates: Array, max_centres: int
) -> PilotResult:
    """Estimate how many centres are needed and where, from small fits without the mask `held_out`.

    The sets of centres are nested, so one pass of sums covers them all.
    """
    pilot_builder = builder.make_pilot_builder()
    sizes = sorted({min(size, max(1, max_centres // 2)) for size in _PILOT_CENTRE_COUNTS})
    has_classes = pilot_builder.problem.training.has_classes
    training_rows = _move_all_classes_first(
        pilot_builder.problem, pilot_builder.select_rows(rows, ~held_out), sizes[0]
    )
    validation = pilot_builder.build_batch(
        pilot_builder.select_rows(rows, held_out)[:_PILOT_VALIDATION_ROWS], held_out
    )
    largest_task = pilot_builder.build_task(
        training_rows[: sizes[-1]], pilot_builder.build_batch(training_rows[:_PILOT_ROWS], ~held_out)
    )
    sums = accumulate_gram_sums(
        largest_task.design, [largest_task.training], largest_task.layout.column_count
    )
    losses = {}
    for size in sizes:
        task = (
            largest_task
            if size == sizes[-1]
            else pilot_builder.build_task(training_rows[:size], largest_task.training)
        )
        used = np.r_[: task.design.kernel_column_count, largest_task.design.kernel_column_count : len(sums)]
        beta = solve_normal_equations(task, sums[np.ix_(used, used)])
        estimates = task.compute_estimates(validation, beta)
        losses[size] = validation.weights @ _compute_squared_errors(estimates, validation, has_classes).sum(
            axis=1
        )
    sufficient_size = next(
        size for size in sizes if losses[size] <= _LOSS_TOLERANCE_RATIO * min(losses.values())
    )
    # In regression there is one column, so no row counts as an error.
    error_count = len(training_rows) * np.mean(estimates.argmax(axis=1) != validation.targets.argmax(axis=1))
    centre_count = (
        2 * sufficient_size
        if sufficient_size < sizes[-1]
        else max(_DEFAULT_CENTRES, int(_CENTRES_PER_ERROR * error_count))
    )
    batch = pilot_builder.build_batch(candidates)
    squares = (
        batch.weights[:, None]
        * _compute_squared_errors(largest_task.compute_estimates(batch, beta), batch, has_classes)
        + 1e-12
    )
    # Half of the probability is proportional to the errors. The other half is divided equally among the
    # classes, so that rare classes get centres, or in regression among the rows, so that a few outliers do
    # not attract all of them.
    uniform = (squares / squares.sum(axis=0)).mean(axis=1) if has_classes else 1 / len(batch)
    probabilities = squares.sum(axis=1) / squares.sum() + uniform
    draws = np.random.default_rng(0).exponential(size=len(candidates))
    return PilotResult(candidates[np.argsort(draws / probabilities)], centre_count)


def _compute_squared_errors(estimates: Array, batch: RowBatch, has_classes: bool) -> Array:
    """Return squared errors. In classification, estimates are clipped to [0, 1] first."""
    return np.square((estimates.clip(0, 1) if has_classes else estimates) - batch.targets)


@attrs.frozen
class Nystrom(Mixed):
    """LUSI for large data, by the Nyström approximation.

    f is built on a subset of the rows (the centres), and fitted to all of them. Each predicate is used
    according to its `role`, and exact invariants hold over all rows. V is used in a low-rank form. A pilot
    fit puts the centres where its errors are largest. With as many centres as distinct rows, this is the
    exact solver.
    """

    streams: ClassVar[bool] = True

    centres: int | None = key(None, at_least=1, doc="The number of centres. Default: chosen by a pilot fit.")
    most_centres: int = key(
        _MAX_CENTRES,
        kw_only=True,
        at_least=1,
        at_most=_MAX_CENTRES,
        doc="The maximum number of centres that the pilot fit may choose.",
    )
    method: Literal["sums", "iterations"] | None = key(
        None,
        doc=(
            "One pass of sums, or conjugate gradients on the stored kernel where applicable. Default: the "
            "cheaper."
        ),
    )
    rank: int = key(256, at_least=1, doc="The rank of the low-rank approximation of V.")
    synthetic: bool = key(
        False,
        kw_only=True,
        doc="Replace each centre by a mean of three neighbouring rows, so that f contains no training row.",
    )

    def solve(self, problem: Problem) -> Solution:
        row_count, folds = len(problem.weights), select_holdout_masks(problem.training.cases)
        max_centres = min(
            row_count,
            self.centres
            or min(self.most_centres, _compute_max_centres(problem, has_multiple_folds=len(folds) > 1)),
        )
        if (
            row_count <= (self.centres or min(max_centres, _DEFAULT_CENTRES))
            and not problem.shards
            and self.method is None
            and not self.synthetic
        ):
            limits.check_memory(f"A fit on {row_count:,} centres", 6 * row_count**2, "Set `centres` lower.")
            return super().solve(problem)
        phi = problem.phi
        column_count = max_centres + sum(
            invariant.count_columns(phi.rows) for invariant in (*phi.exact, *phi.soft, *phi.terms)
        )
        limits.check_memory(
            f"A fit on {column_count:,} centres and predicates",
            8 * _count_square_matrices(len(folds) > 1) * column_count**2,
            "Use fewer centres or predicates.",
        )
        try:
            return self._solve_on_centres(
                NystromTaskBuilder(problem, self.tau, self.strength, self.rank, self.synthetic),
                folds,
                max_centres,
            )
        except NotPositiveDefinite:
            raise Unsolvable(
                f"The centres of {problem.kernel.describe()} give a singular system. Increase gamma, or "
                "scale the columns."
            ) from None

    def _solve_on_centres(
        self, builder: NystromTaskBuilder, folds: list[Array], max_centres: int
    ) -> Solution:
        problem, samples = builder.problem, builder.problem.training.cases
        rows = np.arange(len(problem.weights))
        # A group's rows are consecutive, but every slice of `rows` must be a representative subsample.
        if samples.units is not None:
            rows = np.random.default_rng(0).permutation(rows)
        centres, whitening = _select_independent_centres(
            builder, self._select_centres(builder, rows, folds, max_centres)
        )
        rows = _move_to_front(centres, rows)

        if not problem.leave_out:
            folds = []
        elif (
            folds
            and needs_every_row(samples, folds[0])
            and len(centres) <= _compute_max_centres(problem, has_multiple_folds=True)
        ):
            folds = build_fold_masks(samples)
        held_out_rows = [builder.select_rows(np.sort(rows), fold) for fold in folds]
        never_held_out = ~np.any([np.zeros(len(samples), bool), *folds], axis=0)
        training_batch = builder.build_batch(builder.select_rows(rows, never_held_out), never_held_out)
        task = builder.build_task(
            centres,
            training_batch,
            tuple(map(builder.build_batch, held_out_rows, folds, strict=True)),
            whitening,
        )
        fold_betas, beta, method = self._solve_task(attrs.evolve(task, shards=problem.shards))
        if fold_betas and samples.data.dependence and samples.data.dependence.in_shards:
            fold_betas = self._solve_task(task)[0]

        loo = np.full((len(samples), beta.shape[1]), np.nan)
        for fold, fold_rows, batch, fold_beta in zip(
            folds, held_out_rows, task.held_out, fold_betas, strict=True
        ):
            indices = np.searchsorted(fold_rows, samples.row_indices[fold])
            loo[fold] = task.compute_estimates(batch.take(slice(indices[-1] + 1)), fold_beta)[indices]
        note = f"solver.nystrom approximates the fit on {len(centres):,} centres, by {method}."
        return Solution(
            *task.design.split_coefficients(beta), loo if folds else None, task.design.centres, (note,)
        )

    def _select_centres(
        self, builder: NystromTaskBuilder, rows: Array, folds: list[Array], max_centres: int
    ) -> Array:
        """Return the row indices of the centres. Rows that are always held out are chosen last."""
        problem, count = builder.problem, max_centres
        candidates = builder.select_rows(rows, ~folds[0]) if len(folds) == 1 else rows
        if folds and (self.centres or 0) < len(candidates):
            pilot = _run_pilot_fit(builder, rows, folds[0], candidates, max_centres)
            max_by_rows = problem.training.cases.distinct_row_count // _MIN_ROWS_PER_CENTRE
            candidates, count = pilot.order, self.centres or min(max_centres, pilot.centre_count, max_by_rows)
        return _move_all_classes_first(problem, _move_to_front(candidates, rows), count)[:count]

    def _solve_task(self, task: NystromTask) -> tuple[list[Array], Array, str]:
        """Return β without each held-out fold, β with all rows, and the name of the method."""
        if self.method == "iterations" and task.shards:
            raise LusiError(
                'method = "iterations" stores the kernel, and these rows are streamed. Use "sums".'
            )
        if can_iterate(task) and (self.method == "iterations" if self.method else is_iteration_cheaper(task)):
            with suppress(NotConverged):
                return *solve_by_iterations(task), "conjugate gradients"
        return *solve_by_sums(task), "one pass of sums"


def _move_to_front(subset: Array, rows: Array) -> Array:
    return np.concatenate([subset, rows[~np.isin(rows, subset)]])


def _compute_max_centres(problem: Problem, has_multiple_folds: bool) -> int:
    """Return the maximum number of centres that the time and memory budgets allow."""
    row_count = len(problem.training.cases) + sum(shard.count for shard in problem.shards)
    by_time = min(
        _MAX_KERNEL_ENTRIES / row_count,
        np.sqrt(_MAX_SUM_OPERATIONS / row_count) if has_multiple_folds else np.inf,
    )
    by_memory = int(np.sqrt(limits.get_memory_budget() / (16 * _count_square_matrices(has_multiple_folds))))
    return max(1, min(by_memory, int(np.clip(by_time, _PILOT_CENTRE_COUNTS[-1], _MAX_CENTRES))))


def _count_square_matrices(has_multiple_folds: bool) -> int:
    """Return the number of centres × centres matrices that are in memory at once."""
    return 6 + has_multiple_folds * HOLDOUT_FOLD_COUNT
