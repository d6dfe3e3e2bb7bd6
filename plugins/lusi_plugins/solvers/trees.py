"""Oblivious (symmetric) decision trees: the fitted ensemble, and histogram-based split finding.

In an oblivious tree, all nodes of one level use the same split.
"""

from functools import cached_property

import attrs
import numpy as np

from lusi_engine import Array
from lusi_engine.linalg import make_slices, map_parallel
from lusi_engine.solving.function import Addend

_LOOKUPS_PER_BATCH = 2**17  # Rows × trees, so that a batch fits in one core's cache.

_UNIFORM_THRESHOLD_FRACTION = 0.25  # Evenly spaced thresholds reach into the tails.
# Below 0.5, so that rounding does not decide the bin of a value midway between two others.
_MIDPOINT_FRACTION = 0.4999
_COLUMNS_PER_TREE = 10
# The part of a column's selection probability that does not depend on its gains so far.
_EXPLORATION_FRACTION = 0.5


@attrs.frozen(eq=False)
class TreeEnsemble(Addend):
    """A fitted sum of oblivious trees.

    The scores are x·slopes plus one leaf per tree, and f gains scores·outputs.
    """

    columns: Array  # (splits,). A split tests whether its column is above its threshold.
    thresholds: Array
    split_indices: Array  # (levels, trees). The outcome at level l is bit l of the leaf index.
    leaves: Array  # (scores, trees, 2^levels).
    slopes: Array  # (features, scores).
    outputs: Array  # (scores, columns of Y).

    def estimates(self, features: Array) -> Array:
        row_slices = make_slices(len(features), max(64, _LOOKUPS_PER_BATCH // max(1, self.leaves.shape[1])))
        sums = map_parallel(lambda row_slice: self._sum_leaves(features[row_slice]), row_slices)
        return (np.vstack([self.slopes[:0], *sums]) + features @ self.slopes) @ self.outputs

    def of_classes(self, order: Array) -> TreeEnsemble:
        return attrs.evolve(self, outputs=self.outputs.take(order, axis=1))

    def _sum_leaves(self, features: Array) -> Array:
        goes_right = (features.T[self.columns] > self.thresholds[:, None]).view(np.uint8)
        leaf_indices = self._leaf_offsets + compute_leaf_indices(goes_right[self.split_indices])
        return np.column_stack([score_leaves.take(leaf_indices).sum(axis=0) for score_leaves in self.leaves])

    @cached_property
    def _leaf_offsets(self) -> Array:
        return np.arange(self.leaves.shape[1])[:, None] * self.leaves.shape[2]


def compute_leaf_indices(goes_right: Array) -> Array:
    """Combine split outcomes (0/1 bytes, with the level on the first axis) into leaf indices."""
    indices = goes_right[-1].copy()
    for level in goes_right[-2::-1]:
        indices += indices
        indices += level
    return indices


@attrs.frozen(eq=False)
class BinnedFeatures:
    """Histogram bins. A value's code is the number of its feature's thresholds that are below it."""

    thresholds: Array  # (features, bins), padded with infinity.
    codes: Array  # (features, samples).

    @classmethod
    def from_features(cls, features: Array, weights: Array, bin_count: int) -> BinnedFeatures:
        thresholds = np.full((features.shape[1], bin_count), np.inf)
        codes = np.empty(features.shape[::-1], np.uint8)
        for index, column in enumerate(np.ascontiguousarray(features.T, np.float64)):
            unique_values = np.unique(column)
            edges = unique_values[:-1] + _MIDPOINT_FRACTION * np.diff(unique_values)
            if len(unique_values) > bin_count:
                mass = np.cumsum(np.sqrt(np.bincount(np.searchsorted(edges, column), weights)))[:-1]
                quantiles = (1 - _UNIFORM_THRESHOLD_FRACTION) * mass / mass[
                    -1
                ] + _UNIFORM_THRESHOLD_FRACTION * (edges - unique_values[0]) / np.ptp(unique_values)
                edge_indices = np.searchsorted(
                    quantiles, (np.arange(bin_count - 1) + 2**-0.5) / (bin_count - 1)
                )
                edges = edges[np.unique(edge_indices.clip(max=len(edges) - 1))]
            thresholds[index, : len(edges)], codes[index] = edges, np.searchsorted(edges, column)
        return cls(thresholds, codes)


def pack_derivatives(negative_gradients: Array, curvatures: Array) -> Array:
    """Return complex numbers with the two derivatives as their parts, so that one pass sums both."""
    pairs = np.empty(negative_gradients.shape, np.complex128)
    pairs.real, pairs.imag = negative_gradients, curvatures
    return pairs


def sum_by_cell(cells: Array, pairs: Array, cell_count: int) -> Array:
    """Return the sum of `pairs` in each of `cell_count` cells."""
    sums = np.zeros(cell_count, pairs.dtype)
    np.add.at(sums, cells, pairs)
    return sums


class SplitFinder:
    """Finds the splits of one tree per fold, on a subsample of rows and columns.

    Columns with past gains are favoured.
    """

    def __init__(
        self, bins: BinnedFeatures, fold_count: int, subsample_size: int, rng: np.random.Generator
    ) -> None:
        self._codes = bins.codes
        self._bin_count = bins.thresholds.shape[1]
        self._subsample_size = subsample_size
        self._rng, self._folds = rng, np.arange(fold_count)
        # A binary column has few thresholds to try.
        probabilities = np.minimum(bins.codes.max(axis=1), 4) + 1e-9
        self._base_probabilities = probabilities / probabilities.sum()
        self._gains = np.tile(1e-30 * self._base_probabilities, (fold_count, 1))

    def find_splits(
        self, negative_gradients: Array, curvatures: Array, depth: int, ridge: float
    ) -> tuple[Array, Array]:
        """Return the column and bin per (level, fold), from the loss derivatives per (fold, sample)."""
        folds, candidates = self._folds, self._draw_candidate_columns()
        samples, factors = self._draw_subsample(
            np.sqrt(negative_gradients * negative_gradients + 0.1 * curvatures * curvatures)
        )
        codes = self._codes.take(candidates[:, :, None] * self._codes.shape[1] + samples[:, None])
        sampled = (
            derivative[folds[:, None], samples] * factors for derivative in (negative_gradients, curvatures)
        )
        derivatives = np.repeat(pack_derivatives(*sampled), candidates.shape[1], axis=0).ravel()
        size = candidates.size * self._bin_count
        cells = codes + np.arange(0, size, self._bin_count).reshape(*candidates.shape, 1)
        columns, bins = np.empty((2, depth, len(folds)), np.intp)
        for level in range(depth):
            sums = sum_by_cell(cells.ravel(), derivatives, size << level).astype(np.complex64)
            sums = sums.reshape(-1, *candidates.shape, self._bin_count).cumsum(axis=-1)
            left = np.array([sums.real, sums.imag])
            right = left[..., -1:] - left
            split_scores = (left[0] ** 2 / (left[1] + ridge) + right[0] ** 2 / (right[1] + ridge)).sum(axis=0)
            best, bins[level] = np.divmod(
                split_scores.reshape(len(folds), -1).argmax(axis=1), self._bin_count
            )
            columns[level] = candidates[folds, best]
            self._gains[folds, columns[level]] += (
                split_scores[folds, best, bins[level]] - split_scores[folds, best, -1]
            )
            cells += ((codes[folds, best] > bins[level, :, None]) * (size << level))[:, None]
        return columns, bins

    def _draw_candidate_columns(self) -> Array:
        gain_fractions = self._gains / self._gains.sum(axis=1, keepdims=True)
        draws = self._rng.exponential(size=gain_fractions.shape) / (
            _EXPLORATION_FRACTION * self._base_probabilities + (1 - _EXPLORATION_FRACTION) * gain_fractions
        )
        return np.argsort(draws, axis=1)[:, :_COLUMNS_PER_TREE]

    def _draw_subsample(self, magnitudes: Array) -> tuple[Array, Array]:
        """Draw a priority sample in proportion to `magnitudes`, with factors that keep sums unbiased."""
        priorities = magnitudes / (1 - self._rng.random(magnitudes.shape[1], np.float32))
        folds = self._folds[:, None]
        order = np.argpartition(priorities, -self._subsample_size - 1, axis=1)[:, -self._subsample_size - 1 :]
        samples = np.sort(order[:, 1:], axis=1)
        min_priority = priorities[folds, order[:, :1]].astype(np.float64)
        return samples, np.maximum(1, min_priority / (magnitudes[folds, samples] + 1e-30))
