"""The design matrix and the normal equations of the Nyström approximation.

f = Bβ, where B = [K(x, centres), 1, Ψ]. Substituting r = Y − Bβ into rᵀWr + γ‖f‖² and Φᵀr = 0 gives a
quadratic problem in β with linear constraints. It depends on the rows only through the sums ZᵀZ (see
`NystromDesign`).
"""

from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from lusi_engine import Array, Rows
from lusi_engine.data import Shard
from lusi_engine.fitting import FittedInvariant, TransformChain, concatenate_invariants
from lusi_engine.kinds import Kernel
from lusi_engine.linalg import Backend, Cholesky, Triangle, get_backend, make_slices
from lusi_engine.solving import Expansion, Unsolvable

_BATCH_ROWS = 8192

_DIAGONAL_JITTER = 1e-14  # Relative to the diagonal: nearly duplicate centres make the matrix singular.
_MAX_ITERATIONS = 200


@attrs.frozen(eq=False)
class RowBatch:
    """A subset of the training rows."""

    rows: Rows | None  # Untransformed, if a predicate needs them.
    features: Array
    weights: Array
    targets: Array

    def __len__(self) -> int:
        return len(self.weights)

    def take(self, selection: Array | slice) -> RowBatch:
        rows = None if self.rows is None else self.rows.take(selection)
        return RowBatch(rows, self.features[selection], self.weights[selection], self.targets[selection])


@attrs.frozen(eq=False)
class ScaledPredicates:
    """Predicates whose columns are shifted by `centre` and divided by `span`."""

    invariants: tuple[FittedInvariant, ...]
    centre: Array
    span: Array

    def compute_columns(self, batch: RowBatch) -> Array:
        if batch.rows is None or not self.invariants:
            return np.zeros((len(batch), 0))
        return (concatenate_invariants(self.invariants, batch.rows).values - self.centre) / self.span


@attrs.frozen(eq=False)
class NystromDesign:
    """The design matrix Z = [K(x, centres), 1, Ψ, Y, G, soft Φ, exact Φ].

    f is Bβ, where B is the first three blocks, and V ≈ GGᵀ.
    """

    chain: TransformChain
    kernel: Kernel
    centres: Rows
    terms: ScaledPredicates
    soft: ScaledPredicates
    exact: ScaledPredicates
    low_rank: Callable[[Array], Array] | None
    dtype: str
    device: str
    whitening: Array | None = None  # If set, the kernel block of Z is K(x, centres)·whiteningᵀ.

    @property
    def kernel_column_count(self) -> int:
        """The number of columns of the kernel block."""
        return len(self.centres if self.whitening is None else self.whitening)

    def split_coefficients(self, beta: Array) -> tuple[Array, Array, Array]:
        """Split `beta` into the centres' coefficients, the intercept and the terms' coefficients."""
        kernel_beta = beta[: self.kernel_column_count]
        return (
            kernel_beta if self.whitening is None else self.whitening.T @ kernel_beta,
            beta[self.kernel_column_count],
            beta[self.kernel_column_count + 1 :],
        )

    def build_expansion(self) -> Expansion:
        return Expansion(self.kernel, self.centres, self.dtype, get_backend(self.device))

    def build_non_kernel_blocks(self, batch: RowBatch) -> list[Array]:
        """Return the blocks of Z that follow the kernel block."""
        g = np.zeros((len(batch), 0)) if self.low_rank is None else self.low_rank(batch.features)
        ones = np.ones((len(batch), 1))
        return [
            ones,
            self.terms.compute_columns(batch),
            batch.targets,
            g,
            self.soft.compute_columns(batch),
            self.exact.compute_columns(batch),
        ]

    def compute_layout(self, batch: RowBatch) -> DesignLayout:
        widths = [
            self.kernel_column_count,
            *(block.shape[1] for block in self.build_non_kernel_blocks(batch.take(slice(1)))),
        ]
        ends = np.cumsum([0, *widths]).tolist()
        return DesignLayout(*map(slice, ends[:-1], ends[1:], strict=True))


@attrs.frozen
class DesignLayout:
    """The column slice of each block of Z."""

    kernel: slice
    intercept: slice
    terms: slice
    targets: slice
    v: slice
    soft: slice
    exact: slice

    @property
    def basis(self) -> slice:
        return slice(0, self.terms.stop)

    @property
    def column_count(self) -> int:
        return self.exact.stop


def compute_gram_sums(design: NystromDesign, source: RowBatch | Shard) -> Array:
    """Return the lower triangle of Zᵀ·diag(weights)·Z. A shard is read by the process that sums it."""
    expansion, total = design.build_expansion(), None
    backend, kernel_column_count = expansion.backend, design.kernel_column_count
    whitening = None if design.whitening is None else backend.to_device(design.whitening, np.float64)
    for batch in _iterate_batches(design, source):
        sqrt_weights = np.sqrt(batch.weights)
        other_blocks = backend.to_device(
            np.hstack(design.build_non_kernel_blocks(batch)).T * sqrt_weights, np.float64
        )
        if total is None:
            total = backend.allocate_zeros((kernel_column_count + len(other_blocks),) * 2, np.float64)
        for row_slice in make_slices(len(batch), backend.tile_rows):
            columns: Any = backend.allocate_empty((len(total), row_slice.stop - row_slice.start), np.float64)
            tile_weights = backend.to_device(sqrt_weights[row_slice], np.float64)
            block = expansion.block(batch.features[row_slice]).T
            backend.xp.multiply(
                block if whitening is None else whitening @ block,
                tile_weights,
                out=columns[:kernel_column_count],
            )
            columns[kernel_column_count:] = other_blocks[:, row_slice]
            backend.add_gram(total, columns, 1)
    return np.zeros((1, 1)) if total is None else backend.to_numpy(total)


def _iterate_batches(design: NystromDesign, source: RowBatch | Shard) -> Iterator[RowBatch]:
    if isinstance(source, RowBatch):
        yield from map(source.take, make_slices(len(source), _BATCH_ROWS))
        return
    data = source.read()
    for subset in map(data.take, make_slices(len(data), _BATCH_ROWS)):
        yield RowBatch(subset.rows, design.chain.apply(subset.rows).values, subset.weights, subset.targets())


class NotConverged(ArithmeticError):
    """Raised when conjugate gradients do not converge. The caller falls back to one pass of sums."""


@attrs.frozen(eq=False)
class NystromPenalties:
    """The regulariser βᵀ·diag(γ·centres, 0, γ/strength)·β, and the weights of V and M."""

    # The squared norm of the kernel part of f: K on the centres, or I if they are whitened.
    centres: Triangle
    gamma: float
    strength: float
    mix: float
    tau: float


class NormalEquations:
    """Minimise βᵀHβ/2 − βᵀb subject to Cβ = d."""

    def __init__(self, layout: DesignLayout, sums: Array, penalties: NystromPenalties) -> None:
        """`sums` has the full rows of ZᵀZ from the intercept block on."""
        self.layout, self.penalties, first = layout, penalties, layout.intercept.start

        def get_rows(block: slice) -> Array:
            return sums[block.start - first : block.stop - first]

        total_weight = float(get_rows(layout.intercept)[0, first])
        v = get_rows(layout.v)
        soft = get_rows(layout.soft)
        norms = np.sqrt(soft[:, layout.soft].diagonal())
        soft = soft[norms > 0] / norms[norms > 0, None]
        soft *= np.sqrt(penalties.tau / max(1, len(soft)))
        if penalties.mix == 1 and not v.any():
            raise Unsolvable(
                "At mix = 1, V is zero on these rows. Lower mix, or use a universum that covers them."
            )
        factor = np.vstack([v * np.sqrt(penalties.mix * total_weight / (v[:, layout.v].trace() or 1)), soft])
        self.factor = factor[:, layout.basis]
        least_squares_right = get_rows(layout.targets)[:, layout.basis].T
        self.right_hand_side = (1 - penalties.mix) * least_squares_right + self.factor.T @ factor[
            :, layout.targets
        ]
        constraints = _compute_orthonormal_sums(get_rows(layout.exact), layout.exact)
        self.constraints = constraints[:, layout.basis]
        self.constraint_targets = constraints[:, layout.targets]
        self.ridge = np.zeros(layout.basis.stop)
        self.ridge[layout.terms] = penalties.gamma / max(penalties.strength, 1e-100)

    def build_hessian(self, gram: Array, backend: Backend) -> Triangle:
        """Return H, from the lower triangle `gram` of BᵀB or an estimate of it."""
        size, penalties, centres = len(self.ridge), self.penalties, self.penalties.centres
        matrix = Triangle(
            size,
            lambda row_slice: backend.to_device((1 - penalties.mix) * gram[row_slice, : row_slice.stop], "d"),
            "d",
            backend,
        )
        matrix.add_top_left(centres, penalties.gamma)
        matrix.add_outer(self.factor.T, 1)
        matrix.add_diagonal(self.ridge + _DIAGONAL_JITTER * np.sqrt(size) * matrix.get_diagonal())
        return matrix

    def multiply_hessian(self, beta: Array, multiply_gram: Callable[[Array], Array]) -> Array:
        """Return Hβ."""
        penalties = self.penalties
        result = (
            (1 - penalties.mix) * multiply_gram(beta)
            + self.factor.T @ (self.factor @ beta)
            + self.ridge[:, None] * beta
        )
        result[self.layout.kernel] += penalties.gamma * penalties.centres.times(beta[self.layout.kernel])
        return result


class ConstraintProjection:
    """Solves with a Cholesky factor of H or of a preconditioner, while satisfying Cβ = d exactly."""

    def __init__(self, equations: NormalEquations, factor: Cholesky) -> None:
        self.equations, self.factor = equations, factor
        solved_constraints = factor.solve(equations.constraints.T)
        eigenvalues, eigenvectors = np.linalg.eigh(equations.constraints @ solved_constraints)
        is_retained = eigenvalues > 1e-13 * eigenvalues.max(initial=0)
        self._correction = (
            solved_constraints
            @ (eigenvectors[:, is_retained] / eigenvalues[is_retained])
            @ eigenvectors[:, is_retained].T
        )

    def compute_step(self, gradient: Array) -> Array:
        """Return the preconditioned step for `gradient` that leaves Cβ unchanged."""
        unconstrained_step = self.factor.solve(gradient)
        return unconstrained_step - self._correction @ (self.equations.constraints @ unconstrained_step)

    def project_to_constraints(self, beta: Array) -> Array:
        """Return the β nearest to `beta` that satisfies the constraints."""
        equations = self.equations
        for _ in range(2):
            beta = beta + self._correction @ (equations.constraint_targets - equations.constraints @ beta)
        violations = equations.constraint_targets - equations.constraints @ beta
        if np.abs(violations).max(initial=0) > 1e-6 * np.abs(equations.constraint_targets).max(initial=1):
            raise Unsolvable(
                "The invariants cannot all hold on these centres. Increase `centres`, or give the "
                'predicates role = "soft", as the unconstrained solver does.'
            )
        return beta


def run_conjugate_gradients(
    projection: ConstraintProjection, multiply_gram: Callable[[Array], Array], beta: Array, tolerance: float
) -> Array:
    """Iterate from the feasible `beta` until a step reduces the squared error by less than `tolerance`."""
    equations = projection.equations
    residual = equations.right_hand_side - equations.multiply_hessian(beta, multiply_gram)
    direction = projection.compute_step(residual)
    squared_norm = float(np.vdot(residual, direction))
    for _ in range(_MAX_ITERATIONS):
        hessian_direction = equations.multiply_hessian(direction, multiply_gram)
        if not (curvature := float(np.vdot(direction, hessian_direction))) > 0:
            if squared_norm > tolerance:  # Rounding error dominates the system.
                raise NotConverged
            return projection.project_to_constraints(beta)
        # All classes use one step length, so that their estimates still sum to 1.
        beta = beta + squared_norm / curvature * direction
        residual = residual - squared_norm / curvature * hessian_direction
        if squared_norm**2 / curvature < tolerance:
            return projection.project_to_constraints(beta)
        step, previous_squared_norm = projection.compute_step(residual), squared_norm
        squared_norm = float(np.vdot(residual, step))
        direction = step + squared_norm / previous_squared_norm * direction
    raise NotConverged


def _compute_orthonormal_sums(rows: Array, predicate_columns: slice) -> Array:
    """Return the `rows` of ZᵀZ that an orthonormal basis of the predicates would have."""
    norms = np.sqrt(rows[:, predicate_columns].diagonal())
    scaled = rows[norms > 0] / norms[norms > 0, None]
    values, vectors = np.linalg.eigh(scaled[:, predicate_columns][:, norms > 0] / norms[norms > 0])
    is_retained = values > 1e-12 * values.max(initial=0)
    return (vectors[:, is_retained] / np.sqrt(values[is_retained])).T @ scaled
