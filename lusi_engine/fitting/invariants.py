"""Fitted predicates as columns of Φ, and a significance test of their invariants Φᵀr = 0 (7.3)."""

from collections.abc import Iterable, Iterator
from statistics import NormalDist

import attrs
import numpy as np

from lusi_engine import limits
from lusi_engine.data.dataset import Dataset
from lusi_engine.data.rows import Array, Rows
from lusi_engine.fitting.validation import validate_output
from lusi_engine.kinds import Block, FittedPredicate, Predicate
from lusi_engine.linalg import basis

_SPAN_TOLERANCE = 1e-9  # A column is in a span if less than this fraction of its norm lies outside.


@attrs.frozen(eq=False)
class FittedInvariant:
    """One fitted predicate, which may have many columns. `means` is set if they are centred."""

    predicate: Predicate
    fitted: FittedPredicate
    means: Array | None = None

    def count_columns(self, rows: Rows) -> int:
        """Return the number of columns of Φ that the predicate produces."""
        return sum(len(block.names) for block in self.fitted.blocks(rows.take(slice(1))))

    def iterate_blocks(self, rows: Rows) -> Iterator[Block]:
        """Yield validated float64 blocks of Φ for the untransformed `rows`."""
        start = 0
        for block in self.fitted.blocks(rows):
            stop = start + len(block.names)
            limits.check_count(f"columns from {self.predicate.describe()}", stop, limits.PREDICATES)
            values = validate_output(self.predicate, block.values, (len(rows), len(block.names)))
            values = values.astype(np.float64, copy=False)
            yield Block(block.names, values if self.means is None else values - self.means[start:stop])
            start = stop


def fit_invariants(predicates: Iterable[Predicate], data: Dataset) -> tuple[FittedInvariant, ...]:
    return tuple(_fit_invariant(predicate, data) for predicate in predicates)


def concatenate_invariants(invariants: Iterable[FittedInvariant], rows: Rows) -> Block:
    """Return the columns of all `invariants` as one block."""
    blocks = [block for invariant in invariants for block in invariant.iterate_blocks(rows)]
    return Block(
        [name for block in blocks for name in block.names],
        np.hstack([np.empty((len(rows), 0)), *(block.values for block in blocks)]),
    )


def _fit_invariant(predicate: Predicate, data: Dataset) -> FittedInvariant:
    invariant = FittedInvariant(predicate, predicate.fit(data))
    if not predicate.centred:
        return invariant
    normalised_weights = data.weights / data.weights.sum()
    means = [
        _compute_column_means(block.values, normalised_weights)
        for block in invariant.iterate_blocks(data.rows)
    ]
    return attrs.evolve(invariant, means=np.concatenate([np.empty(0), *means]))


def _compute_column_means(values: Array, normalised_weights: Array) -> Array:
    """Return weighted means, relative to the first row so that a constant column centres to exactly 0."""
    return values[0] + normalised_weights @ (values - values[0])


def compute_violation_scores(
    columns: Array,
    residuals: Array,
    weights: Array,
    groups: Array | None = None,
    enforced_columns: Array | None = None,
    held_out_weights: Array | None = None,
) -> Array:
    """Return z = |Σ φᵢrᵢ| in standard errors for each column φ, maximised over the columns r of `residuals`.

    The constant and `enforced_columns` are first projected out of φ, and z is 0 if they span it. Rows with
    the same value in `groups` are one observation. `held_out_weights` is as in `UniqueSamples`, where one row
    represents several.
    """
    enforced_columns = np.empty((len(weights), 0)) if enforced_columns is None else enforced_columns
    sqrt_weights = np.sqrt(weights)[:, None]
    span = basis(
        sqrt_weights
        * np.column_stack([np.ones(len(enforced_columns)), enforced_columns - enforced_columns[0]])
    )
    weighted_columns = sqrt_weights * (columns - columns[0])
    projected = weighted_columns - span @ (span.T @ weighted_columns)
    totals = projected.T @ (sqrt_weights * residuals)
    # A sample of weight w is w/u independent rows of weight u; duplicates count as one row.
    squares = np.square(projected).T * (weights if held_out_weights is None else held_out_weights)
    # A small group with no row of a rare class has tiny residuals, so the overall mean square is a lower
    # bound.
    min_variances = np.outer(squares.sum(axis=1), np.average(np.square(residuals), axis=0, weights=weights))
    variances = np.maximum(squares @ np.square(residuals), min_variances)
    if groups is not None:
        for index, residual in enumerate((sqrt_weights * residuals).T):
            sums = np.zeros((groups.max() + 1, projected.shape[1]))
            np.add.at(sums, groups, projected * residual[:, None])
            variances[:, index] = np.maximum(variances[:, index], np.square(sums).sum(axis=0))
    scores = (np.abs(totals) / np.sqrt(np.where(variances > 0, variances, np.inf))).max(axis=1)
    is_outside_span = np.linalg.norm(projected, axis=0) > _SPAN_TOLERANCE * np.linalg.norm(
        weighted_columns, axis=0
    )
    # Columns with the same invariant, such as an indicator and its complement, must tie despite rounding.
    return np.round(scores * is_outside_span, 6)


def compute_p_value(z: float, test_count: int) -> float:
    """Return the Bonferroni-corrected two-sided p-value of the largest of `test_count` z-scores."""
    return min(2 * NormalDist().cdf(-z) * max(test_count, 1), 1.0)
