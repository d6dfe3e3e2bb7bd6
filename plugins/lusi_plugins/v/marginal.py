"""V-matrices built from the marginal distribution of each feature: the additive form and the box form.

Both use the tails Tₖ(x), the measure of the values at or above x in feature k. The tail of max(x, x′) is the
smaller of the two tails, and Σₖ min(aₖ, bₖ) = (Σa + Σb − ‖a − b‖₁)/2.
"""

from collections.abc import Callable

import attrs
import numpy as np

from lusi_engine import Array, key
from lusi_engine.kinds import Pairs, Sample, VMatrix
from lusi_engine.linalg import make_slices, map_parallel, root
from lusi_plugins.v.universum import EmpiricalMeasure, OverUniversum, compute_decay

_TILE_ROWS = 256

ArrayMap = Callable[[Array], Array]


@attrs.frozen(eq=False)
class EmpiricalTails:
    """Tails under a weighted empirical measure: the fraction of its weight at or above each value."""

    values: Array  # (features, points), each row sorted
    tails: Array  # (features, points + 1), ending in 0

    @classmethod
    def from_measure(cls, measure: EmpiricalMeasure) -> EmpiricalTails:
        order = np.argsort(measure.points.T, axis=1)
        tails = np.pad(np.cumsum(measure.weights[order[:, ::-1]], axis=1)[:, ::-1], ((0, 0), (0, 1)))
        return cls(np.take_along_axis(measure.points.T, order, axis=1), tails)

    def __call__(self, features: Array) -> Array:
        result = np.empty(features.shape)
        for index, (values, tails) in enumerate(zip(self.values, self.tails, strict=True)):
            result[:, index] = tails[np.searchsorted(values, features[:, index])]
        return result


@attrs.frozen(eq=False)
class UniformTails:
    """Tails under a uniform measure on a box: the distance to its upper edge, over the feature's range."""

    maxima: Array
    ranges: Array
    margin: float

    def __call__(self, features: Array) -> Array:
        return np.maximum(self.maxima - features, 0) / self.ranges + self.margin


@attrs.frozen
class Additive(OverUniversum):
    """V[i, j] = Σₖ (the fraction of the universum whose feature k is ≥ max(xᵢₖ, xⱼₖ)).

    It is the sum of the paper's V for each single feature, so it does not become diagonal with many features.
    With a sample of the target population as the universum, it improves the predicted class rates of that
    population under covariate shift.
    """

    def matrix(self, sample: Sample) -> VMatrix:
        self.check_memory(len(sample.weights))
        tails = EmpiricalTails.from_measure(self.build_measure(sample))(sample.features.values)
        factor = root(_sum_pairwise_minima(tails, tails))
        factor[~tails.any(axis=1)] = 0
        return VMatrix(np.zeros(len(tails)), factor)

    def low_rank(self, sample: Sample, rank: int) -> ArrayMap:
        tail_map = EmpiricalTails.from_measure(self.build_measure(sample))
        landmarks = tail_map(_select_landmarks(sample, rank))
        return AdditiveFactor(
            tail_map, landmarks, _compute_inverse_root(_sum_pairwise_minima(landmarks, landmarks))
        )


@attrs.frozen
class Box(OverUniversum):
    """V[i, j] = Πₖ (Cₖ − max(xᵢₖ, xⱼₖ)): the paper's V for a uniform measure on a box.

    Cₖ is slightly above the maximum of feature k in the universum, so that no row of V is zero. With
    `shares`, each length is replaced by the fraction of the universum above both rows in that feature, as if
    the features were independent. With many features, a few rows with low values dominate: keep `mix` below
    1.
    """

    margin: float = key(0.05, above=0, doc="How far Cₖ is above the maximum, as a fraction of the range.")
    shares: bool = key(False, doc="Measure each feature by fractions of the universum instead of by length.")

    def matrix(self, sample: Sample) -> VMatrix:
        self.check_memory(len(sample.weights))
        logs, is_non_zero = _compute_log_tails(self._build_tail_map(sample)(sample.features.values))
        log_diagonal = logs.sum(axis=1)
        # Rows differ by many orders of magnitude, so factorise V with a unit diagonal and rescale afterwards.
        factor = root(_compute_box_correlations(logs))
        largest = log_diagonal.max(where=is_non_zero, initial=log_diagonal.min())
        factor *= compute_decay(np.where(is_non_zero, largest - log_diagonal, np.inf) / 2)[:, None]
        return VMatrix(np.zeros(len(logs)), factor)

    def low_rank(self, sample: Sample, rank: int) -> ArrayMap:
        tails = self._build_tail_map(sample)
        logs, is_non_zero = _compute_log_tails(tails(_select_landmarks(sample, rank)))
        landmarks = logs[is_non_zero]
        return BoxFactor(tails, landmarks, _compute_inverse_root(_compute_box_correlations(landmarks)))

    def _build_tail_map(self, sample: Sample) -> ArrayMap:
        measure = self.build_measure(sample)
        if self.shares:
            return EmpiricalTails.from_measure(measure)
        ranges = np.ptp(measure.points, axis=0)
        return UniformTails(measure.points.max(axis=0), np.where(ranges > 0, ranges, 1), self.margin)


@attrs.frozen(eq=False)
class AdditiveFactor:
    """The Nyström factor V(x, Z)·V(Z, Z)^(−1/2), on the tails of a subset Z of the training rows."""

    tails: ArrayMap
    landmarks: Array
    whitening: Array

    def __call__(self, features: Array) -> Array:
        return _sum_pairwise_minima(self.tails(features), self.landmarks) @ self.whitening


@attrs.frozen(eq=False)
class BoxFactor:
    """The Nyström factor on the logarithms of the tails, scaled so that the largest V(z, z) is 1."""

    tails: ArrayMap
    landmarks: Array
    whitening: Array

    def __call__(self, features: Array) -> Array:
        logs, is_non_zero = _compute_log_tails(self.tails(features))
        log_diagonal = self.landmarks.sum(axis=1)
        exponents = (log_diagonal + log_diagonal.max(initial=-np.inf)) / 2 - _sum_pairwise_minima(
            logs, self.landmarks
        )
        exponents[~is_non_zero] = np.inf
        return compute_decay(exponents) @ self.whitening


def _select_landmarks(sample: Sample, count: int) -> Array:
    return (
        EmpiricalMeasure(sample.features.values, sample.weights / sample.weights.sum())
        .subsample_points(count)
        .points
    )


def _compute_inverse_root(matrix: Array) -> Array:
    return np.linalg.pinv(root(matrix)).T


def _compute_log_tails(tails: Array) -> tuple[Array, Array]:
    """Return log `tails`, and a mask of the rows with no zero tail. The other rows of V are zero."""
    return np.log(np.where(tails > 0, tails, 1)), np.all(tails, axis=1)


def _compute_box_correlations(logs: Array) -> Array:
    """Return V[i, j]/√(V[i, i]·V[j, j]) for the box form."""
    halves = logs / 2
    return compute_decay(_compute_manhattan_distances(halves, halves))


def _sum_pairwise_minima(left: Array, right: Array) -> Array:
    result = _compute_manhattan_distances(left, right)
    result -= left.sum(axis=1)[:, None]
    result -= right.sum(axis=1)
    result /= -2
    return result


def _compute_manhattan_distances(left: Array, right: Array) -> Array:
    result = np.empty((len(left), len(right)))
    map_parallel(
        lambda row_slice: np.copyto(result[row_slice], Pairs(left[row_slice], right, ()).manhattan),
        make_slices(len(left), _TILE_ROWS),
    )
    return result
