"""Exact leave-one-out and leave-one-group-out estimates from one factorisation, for any W and any invariants.

Groups of equal size are processed in one batch. Shapes are given for u groups of b segments and k columns of
Y.
"""

from collections.abc import Iterable

import attrs
import numpy as np

from lusi_engine.data.rows import Array
from lusi_engine.linalg import make_slices
from lusi_engine.solving.samples import UniqueSamples

_SEGMENTS_PER_BATCH = 2048

_FULL_FRACTION = 1 - 1e-9


@attrs.frozen(eq=False)
class GroupSegments:
    """A segment is one group's part of one distinct row: a fraction of it if other groups have it too."""

    rows: Array  # The distinct row of each segment.
    fractions: Array  # The segment's fraction of that row's weight.
    target_offsets: Array  # The segment's mean Y minus the row's.
    segment_indices: Array  # The segment of each sample.
    batches: list[Array]  # Each is (groups, size): the segments of some groups of equal size.

    @classmethod
    def from_samples(cls, samples: UniqueSamples) -> GroupSegments:
        """Build the segments of `samples`. Without groups, each sample is a group of one segment."""
        (weights, means), data = samples.aggregate_rows(), samples.data
        rows, held_out_weights, targets = samples.row_indices, samples.held_out_weights, data.targets()
        groups = segment_indices = np.arange(len(samples))
        if samples.units is not None:
            group_indices = np.unique(samples.units, return_inverse=True)[1]
            pairs, segment_indices = np.unique(group_indices * len(weights) + rows, return_inverse=True)
            groups, rows = np.divmod(pairs, len(weights))
            held_out_weights = np.bincount(segment_indices, data.weights)
            sums = np.column_stack(
                [np.bincount(segment_indices, data.weights * column) for column in targets.T]
            )
            targets = sums / held_out_weights[:, None]
        return cls(
            rows,
            np.minimum(held_out_weights / weights[rows], 1),
            targets - means[rows],
            segment_indices,
            _build_batches(groups),
        )

    @classmethod
    def from_row_groups(cls, groups: Array) -> GroupSegments:
        """Build one full segment per row, assigned to the row's entry in `groups`."""
        rows = np.arange(len(groups))
        return cls(rows, np.ones(len(rows)), np.zeros((len(rows), 1)), rows, _build_batches(groups))


def _build_batches(groups: Array) -> list[Array]:
    order, sizes = np.argsort(groups, kind="stable"), np.unique(groups, return_counts=True)[1]
    starts = np.cumsum(sizes) - sizes
    by_size = [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]
    return [
        same_size[batch_slice]
        for same_size in by_size
        for batch_slice in make_slices(len(same_size), max(1, _SEGMENTS_PER_BATCH // same_size.shape[1]))
    ]


@attrs.frozen(eq=False)
class Diagonals:
    """The inputs of the leave-one-out formula, where P is the matrix with A = PY.

    Attributes
    ----------
    p, q, t : ndarray
        P, PN and NPN − N: the full matrices, their diagonal blocks or their diagonals.
    """

    p: Array
    q: Array
    t: Array


def left_out_residuals(a: Array, r: Array, p: Array, q: Array, t: Array) -> Array:
    """Return δ = Y − f on a group, where f is the fit without that group.

    `a` and `r` (u, b, k) are the group's rows of A and r, and `p`, `q` and `t` (u, b, b) its blocks of
    `Diagonals`. The fit without the group is the full fit with two changes that make A = 0 and r = 0 on the
    group: its Y decreases by δ, and η is subtracted from its A in r = NA, to cancel the coupling through W
    and Q. A and r are linear in both, so

        pδ − qη = A,   qᵀδ − tη = r.
    """
    size = p.shape[1]
    if size == 1:
        with np.errstate(all="ignore"):
            return (t * a - q * r) / (p * t - q**2)
    return np.linalg.solve(np.block([[p, q], [q.mT, t]]), np.concatenate([a, r], axis=1))[:, :size]


def extract_blocks(matrix: Array, rows: Array) -> Array:
    """Return the diagonal blocks (u, b, b) of `matrix` at `rows` (u, b).

    If b is 1, `matrix` may be its diagonal.
    """
    return matrix[rows, None] if matrix.ndim == 1 else matrix[rows[:, :, None], rows[:, None, :]]


class LeaveOneOutFormula:
    """Holds out each group that has a row at or after `first_row`. The estimates of the others are NaN.

    `diagonal_precision` (ℓ,) is the part of W's diagonal that is divided among the samples of a row, over γ.
    """

    def __init__(self, segments: GroupSegments, diagonal_precision: Array, first_row: int = 0) -> None:
        self._segments = segments
        self._diagonal_precision = diagonal_precision
        self._batches = segments.batches
        if first_row:
            selected = (batch[segments.rows[batch].max(axis=1) >= first_row] for batch in segments.batches)
            self._batches = [batch for batch in selected if len(batch)]
        self.rows = [segments.rows[batch] for batch in self._batches]  # The rows whose blocks are required.
        self.has_single_row_groups = all(rows.shape[1] == 1 for rows in self.rows)

    def compute_estimates(
        self,
        targets: Array,
        coefficients: Array,
        residuals: Array,
        constraints: Array,
        blocks: Iterable[Diagonals],
    ) -> Array:
        """Return each sample's leave-one-out estimate, from one block per entry of `rows`.

        Raises `LinAlgError` if the problem without some group is singular.
        """
        batch_estimates = []
        for batch, rows, block in zip(self._batches, self.rows, blocks, strict=True):
            fraction = self._segments.fractions[batch, None]
            target_offsets = self._segments.target_offsets[batch]
            a, r, p, q, t = coefficients[rows], residuals[rows] + target_offsets, block.p, block.q, block.t
            # Convert to the values that each segment would have as a separate row.
            if fraction.min() < _FULL_FRACTION:
                segment_precision = fraction * self._diagonal_precision[rows, None]
                complement = (1 - fraction) * np.eye(rows.shape[1])
                a = fraction * a + segment_precision * target_offsets
                p = fraction * p * fraction.mT + segment_precision * complement
                q = fraction * q + complement
            if constraints.size:
                t = _remove_isolated_constraints(p, t, constraints[rows] * (fraction > _FULL_FRACTION))
            batch_estimates.append(targets[rows] + target_offsets - left_out_residuals(a, r, p, q, t))
        if not all(np.isfinite(estimates).all() for estimates in batch_estimates):
            raise np.linalg.LinAlgError
        return self._map_to_samples(batch_estimates)

    def compute_from_hat_matrix(self, targets: Array, column: int, fitted: Array, hat: Array) -> Array:
        """Return each sample's leave-one-out estimate for one `column` of Y, where f = HY and W is diagonal.

        `fitted` is f (ℓ,), and `hat` is H in a form that `extract_blocks` accepts. Replacing a group's Y by
        its leave-one-out estimates reproduces the fit without it, so (I − H)δ = Y − f.
        """
        batch_estimates = []
        for batch, rows in zip(self._batches, self.rows, strict=True):
            labels = targets[rows, column] + self._segments.target_offsets[batch, column]
            hat_block = extract_blocks(hat, rows) * self._segments.fractions[batch][:, None]
            # A group may have a leverage of 1.
            residual_operator = (1 + 1e-12) * np.eye(rows.shape[1]) - hat_block
            batch_estimates.append(
                labels - np.linalg.solve(residual_operator, (labels - fitted[rows])[..., None])[..., 0]
            )
        return self._map_to_samples(batch_estimates)

    def _map_to_samples(self, batch_estimates: list[Array]) -> Array:
        segment_estimates = np.full((len(self._segments.rows), *batch_estimates[0].shape[2:]), np.nan)
        for batch, estimates in zip(self._batches, batch_estimates, strict=True):
            segment_estimates[batch] = estimates
        return segment_estimates[self._segments.segment_indices]


def _remove_isolated_constraints(p: Array, t: Array, constraints: Array) -> Array:
    """Return `t` adjusted so that a constraint supported on one group is dropped with it. η is 0 along it."""
    if not (np.square(constraints).sum(axis=(1, 2)) > _FULL_FRACTION).any():
        return t
    directions, leverages, _ = np.linalg.svd(constraints, full_matrices=False)
    isolated = directions * (leverages**2 > _FULL_FRACTION)[:, None]
    scale = np.abs(t).max(axis=(1, 2), keepdims=True) + 1 / p.max(axis=(1, 2), keepdims=True)
    return t - scale * isolated @ isolated.mT
