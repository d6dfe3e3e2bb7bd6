"""Two methods for the Nyström coefficients: one pass of sums, or preconditioned conjugate gradients.

Each method solves the problem once without each held-out fold, and then with all rows.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from lusi_engine import Array, Rows, limits
from lusi_engine.data import Shard
from lusi_engine.linalg import Cholesky, Triangle, get_backend, make_slices, map_lazily, map_parallel
from lusi_engine.progress import track_progress
from lusi_engine.solving import KernelMatrix, Problem, UniqueSamples
from lusi_engine.workers import spread
from lusi_plugins.solvers.nystrom_system import (
    ConstraintProjection,
    DesignLayout,
    NormalEquations,
    NystromDesign,
    NystromPenalties,
    RowBatch,
    ScaledPredicates,
    compute_gram_sums,
    run_conjugate_gradients,
)
from lusi_plugins.solvers.synthetic_centres import make_synthetic_centres

# Keeps the coefficients small enough not to amplify the rounding error of a float32 kernel.
_FLOAT32_RIDGE = 1e-5

_OPERATIONS_PER_CALL = 1e10  # Enough work per call to outweigh the transfer of its result.
_SAMPLED_PER_CENTRE = 1.5
_TOLERANCES = {"f": 1e-4, "d": 1e-14}
_TYPICAL_ITERATIONS = 25


@attrs.frozen(eq=False)
class NystromTask:
    """A problem restated on a set of centres, with some of its rows held out."""

    design: NystromDesign
    penalties: NystromPenalties
    training: RowBatch
    held_out: tuple[RowBatch, ...] = ()  # Each is held out in turn.
    shards: tuple[Shard, ...] = ()

    @property
    def layout(self) -> DesignLayout:
        return self.design.compute_layout(self.training)

    def compute_estimates(self, batch: RowBatch, beta: Array) -> Array:
        coefficients, intercept, term_coefficients = self.design.split_coefficients(beta)
        non_kernel_part = intercept + self.design.terms.compute_columns(batch) @ term_coefficients
        return self.design.build_expansion().times(batch.features, coefficients) + non_kernel_part


@attrs.frozen(eq=False)
class NystromTaskBuilder:
    """Builds a `NystromTask` from a problem. Rows are identified by their indices in its training set."""

    problem: Problem
    tau: float
    strength: float
    rank: int
    synthetic: bool

    def build_centres(self, rows: Array) -> Rows:
        """Return the features of the centres for the row indices `rows`."""
        features = self.problem.training.features
        return make_synthetic_centres(features, rows) if self.synthetic else features.take(rows)

    def build_task(
        self,
        centres: Array,
        training_batch: RowBatch,
        held_out: tuple[RowBatch, ...] = (),
        whitening: Array | None = None,
    ) -> NystromTask:
        problem, training, phi = self.problem, self.problem.training, self.problem.phi
        features = self.build_centres(centres)
        design = NystromDesign(
            training.chain,
            problem.kernel,
            features,
            ScaledPredicates(phi.terms, *phi.term_scaling),
            ScaledPredicates(phi.soft, np.zeros(1), np.ones(1)),
            ScaledPredicates(phi.exact, phi.exact_offsets, np.ones(1)),
            problem.v.low_rank(training.sample, self.rank) if problem.v and problem.mix else None,
            "f" if problem.single and not phi.exact and whitening is None else "d",
            training.backend.name,
            whitening,
        )
        matrix = KernelMatrix(features, training.backend)
        if whitening is None:
            norm = matrix.triangle(problem.kernel, np.float64)
        else:
            norm = Triangle.of(np.eye(len(whitening)), training.backend)
        if design.dtype == "f":
            norm.add_diagonal(np.full(len(centres), _FLOAT32_RIDGE * matrix.estimate_scale(problem.kernel)))
        return NystromTask(
            design,
            NystromPenalties(norm, problem.gamma, self.strength, problem.mix, self.tau),
            training_batch,
            held_out,
        )

    def build_batch(self, rows: Array, sample_mask: Array | None = None) -> RowBatch:
        """Return a batch of `rows` in that order, restricted to the samples in `sample_mask` if it is set."""
        problem, training = self.problem, self.problem.training
        weights = problem.weights[rows]
        targets = problem.targets[rows]
        distinct_rows = rows % len(training.rows)
        if sample_mask is not None:
            fractions, target_offsets = _compute_row_fractions(training.cases, sample_mask)
            weights, targets = weights * fractions[distinct_rows], targets + target_offsets[distinct_rows]
        input_rows = training.rows.take(distinct_rows) if training.invariants else None
        return RowBatch(input_rows, training.features.values[rows], weights, targets)

    def select_rows(self, rows: Array, sample_mask: Array) -> Array:
        """Return those of `rows` that have a sample in `sample_mask`.

        An augmented row follows its original.
        """
        samples = self.problem.training.cases
        return rows[np.bincount(samples.row_indices, sample_mask)[rows % samples.distinct_row_count] > 0]

    def make_pilot_builder(self) -> NystromTaskBuilder:
        """Return a builder that uses float32 and real centres, and omits V and the invariants."""
        phi = attrs.evolve(self.problem.phi, exact=(), soft=())
        return attrs.evolve(
            self, synthetic=False, problem=attrs.evolve(self.problem, v=None, phi=phi, single=True)
        )


def _compute_row_fractions(samples: UniqueSamples, sample_mask: Array) -> tuple[Array, Array]:
    """Return the masked samples' fraction of each distinct row's weight, and their offset from its Y."""
    weights, means = samples.aggregate_rows()
    masked_weights = samples.data.weights * sample_mask
    selected_weights = np.bincount(samples.row_indices, masked_weights)
    sums = np.column_stack(
        [np.bincount(samples.row_indices, masked_weights * column) for column in samples.data.targets().T]
    )
    return selected_weights / weights, sums / np.where(selected_weights > 0, selected_weights, 1)[
        :, None
    ] - means


def is_iteration_cheaper(task: NystromTask) -> bool:
    """Return whether conjugate gradients cost fewer operations per entry of K than one pass of sums.

    A product with few columns runs well below full speed, so it counts as 16 columns at least.
    """
    row_count, centre_count = len(task.training) + sum(map(len, task.held_out)), len(task.design.centres)
    iteration_cost = (
        _TYPICAL_ITERATIONS * 2 * max(task.training.targets.shape[1], 16) + 2.5 * centre_count**2 / row_count
    )
    stored_bytes = np.dtype(task.design.dtype).itemsize * row_count * centre_count
    return not task.shards and iteration_cost < centre_count and stored_bytes < limits.get_memory_budget() / 3


def can_iterate(task: NystromTask) -> bool:
    """Return whether conjugate gradients apply.

    One preconditioner does not fit several folds, and whitened features are not stored.
    """
    return len(task.held_out) < 2 and task.design.whitening is None


def accumulate_gram_sums(
    design: NystromDesign, sources: Sequence[RowBatch | Shard], column_count: int
) -> Array:
    """Return the lower triangle of ZᵀZ over all `sources`. The chunks may be summed on other machines."""
    rows_per_call = max(2048, int(_OPERATIONS_PER_CALL / column_count**2))
    calls = [
        (design, chunk)
        for source in sources
        for chunk in (
            map(source.take, make_slices(len(source), rows_per_call))
            if isinstance(source, RowBatch)
            else [source]
        )
    ]
    total = np.zeros((column_count, column_count))
    for sums in track_progress(spread(compute_gram_sums, calls), "Summing over rows", len(calls)):
        total += sums
    return total


def solve_normal_equations(task: NystromTask, sums: Array) -> Array:
    """Return β from the lower triangle `sums` of ZᵀZ, by Cholesky factorisation."""
    layout = task.layout
    first = layout.intercept.start
    full_rows = np.hstack(
        [sums[first:, :first], np.tril(sums[first:, first:]) + np.tril(sums[first:, first:], -1).T]
    )
    equations = NormalEquations(layout, full_rows, task.penalties)
    projection = ConstraintProjection(
        equations, Cholesky(equations.build_hessian(sums, get_backend(task.design.device)))
    )
    return projection.project_to_constraints(projection.factor.solve(equations.right_hand_side))


def solve_by_sums(task: NystromTask) -> tuple[list[Array], Array]:
    """Return β without each held-out fold and with all rows, from one pass in constant memory."""
    column_count = task.layout.column_count
    held_out = [accumulate_gram_sums(task.design, [batch], column_count) for batch in task.held_out]
    sums = accumulate_gram_sums(task.design, [task.training, *task.shards], column_count)
    fold_betas = [
        solve_normal_equations(task, sum((other for other in held_out if other is not fold_sums), sums))
        for fold_sums in held_out
    ]
    return fold_betas, solve_normal_equations(task, sum(held_out, sums))


def solve_by_iterations(task: NystromTask) -> tuple[list[Array], Array]:
    """Return the result of `solve_by_sums`, by conjugate gradients on the stored K.

    The preconditioner uses the centres and a subsample of the rows.
    """
    layout, backend = task.layout, get_backend(task.design.device)
    training = _StoredBasis(task.design, task.training)
    equations = NormalEquations(layout, training.sums, task.penalties)
    factor = Cholesky(equations.build_hessian(_estimate_gram(task, training), backend))
    tolerance = _TOLERANCES[task.design.dtype] * float(task.training.weights.sum())

    def run_iterations(equations: NormalEquations, stores: list[_StoredBasis], start: Array) -> Array:
        projection = ConstraintProjection(equations, factor)

        def multiply_gram(beta: Array) -> Array:
            return np.sum([store.multiply_gram(beta) for store in stores], axis=0)

        return run_conjugate_gradients(
            projection, multiply_gram, projection.project_to_constraints(start), tolerance / 100
        )

    start = np.zeros(equations.right_hand_side.shape)
    start[layout.intercept] = np.average(task.training.targets, axis=0, weights=task.training.weights)
    fold_beta = run_iterations(equations, [training], start)
    if not task.held_out:
        return [], fold_beta
    (held_out,) = (_StoredBasis(task.design, batch) for batch in task.held_out)
    return [fold_beta], run_iterations(
        NormalEquations(layout, training.sums + held_out.sums, task.penalties),
        [training, held_out],
        fold_beta,
    )


class _StoredBasis:
    """√weights·B in blocks of rows, and the rows of ZᵀZ that follow the kernel block."""

    def __init__(self, design: NystromDesign, batch: RowBatch) -> None:
        expansion = design.build_expansion()
        self.backend, self.dtype = backend, dtype = expansion.backend, design.dtype
        centre_count = len(expansion)

        def build_block(row_slice: slice) -> tuple[Array, Array]:
            chunk = batch.take(row_slice)
            sqrt_weights = np.sqrt(chunk.weights)[:, None]
            non_kernel_blocks = design.build_non_kernel_blocks(chunk)
            weighted_blocks = np.hstack(non_kernel_blocks) * sqrt_weights
            block = backend.allocate_empty(
                (len(chunk), centre_count + 1 + non_kernel_blocks[1].shape[1]), dtype
            )
            for columns in make_slices(centre_count, backend.block_entries // backend.tile_rows):
                backend.xp.multiply(
                    expansion.block(chunk.features, columns),
                    backend.to_device(sqrt_weights, dtype),
                    out=block[:, columns],
                )
            block[:, centre_count:] = backend.to_device(
                weighted_blocks[:, : block.shape[1] - centre_count], dtype
            )
            cross_products = backend.to_numpy(
                backend.to_device(weighted_blocks.T, np.float64)
                @ backend.to_device(block[:, :centre_count], np.float64)
            )
            return block, np.hstack([cross_products, weighted_blocks.T @ weighted_blocks])

        self.blocks: list[Array] = []
        self.sums: Array = np.zeros((1, 1))
        row_slices = make_slices(len(batch), backend.tile_rows)
        for block, sums in track_progress(
            map_lazily(build_block, row_slices), "Computing the kernel", len(row_slices)
        ):
            self.blocks.append(block)
            self.sums = self.sums + sums

    def multiply_gram(self, beta: Array) -> Array:
        rows = self.backend.to_device(beta.T, self.dtype)

        def multiply_blocks(block_slice: slice) -> Array:
            products = [self.backend.to_numpy((rows @ block.T) @ block) for block in self.blocks[block_slice]]
            return np.array(products, np.float64).sum(axis=0)

        return np.sum(map_parallel(multiply_blocks, make_slices(len(self.blocks), 8)), axis=0).T


def _estimate_gram(task: NystromTask, training: _StoredBasis) -> Array:
    """Estimate the lower triangle of BᵀB from the first rows (centres) and the last (a random subsample)."""
    backend, centre_count, row_count = training.backend, len(task.design.centres), len(task.training)
    ends = np.cumsum([len(block) for block in training.blocks])
    centre_block_count = int(np.searchsorted(ends, centre_count)) + 1
    first_sampled_block = max(
        centre_block_count, int(np.searchsorted(ends, row_count - _SAMPLED_PER_CENTRE * centre_count))
    )
    weights = np.split(task.training.weights, ends[:-1])
    scale = np.sqrt(
        sum(map(np.sum, weights[centre_block_count:]))
        / (sum(map(np.sum, weights[first_sampled_block:])) or 1)
    )
    rows = [
        *map(backend.to_numpy, training.blocks[:centre_block_count]),
        *(backend.to_numpy(block) * scale for block in training.blocks[first_sampled_block:]),
    ]
    size = rows[0].shape[1]
    gram = Triangle(
        size,
        lambda row_slice: backend.allocate_zeros((row_slice.stop - row_slice.start, row_slice.stop), "d"),
        "d",
        backend,
    )
    for block_slice in make_slices(len(rows), 4):
        gram.add_outer(np.vstack(rows[block_slice]).T, 1)
    return gram.dense()
