"""Feature scaling: standardisation, normalisation of distances, and an outlier-robust rank transform.

All statistics are weighted: a row of weight 3 counts as three rows.
"""

from typing import Literal

import attrs
import numpy as np

from lusi_engine import Array, Dataset, Rows, key
from lusi_engine.fitting import require_numeric
from lusi_engine.kinds import FittedTransform, Transform

_TAIL_FRACTION = 0.25  # Of a column's range. It gives the slope of the rank beyond that range.
_MAX_KNOTS = 1024
_CATEGORY_DISTANCE = 1.5


def compute_weighted_quantiles(values: Array, weights: Array, probabilities: Array) -> Array:
    """Return for each of `probabilities` the smallest value whose cumulative weight reaches that fraction."""
    # The tolerance keeps rounding in the cumulative weights from deciding an exact tie.
    return np.quantile(values, probabilities * (1 - 1e-12), weights=weights, method="inverted_cdf")


def compute_mean_and_std(values: Array, weights: Array) -> tuple[Array, Array]:
    """Return each column's weighted mean and standard deviation: exact if constant, and without overflow."""
    normalised_weights = weights / weights.sum()
    low = values.min(axis=0).astype(np.float64)
    span = values.max(axis=0) - low
    rescaled = (values - low) / np.where(span > 0, span, 1)
    mean = normalised_weights @ rescaled
    rescaled -= mean
    return low + span * mean, span * np.sqrt(normalised_weights @ np.square(rescaled, out=rescaled))


@attrs.frozen(eq=False)
class FittedScaling(FittedTransform):
    centre: Array
    scale: Array

    def apply(self, rows: Rows) -> Rows:
        return attrs.evolve(rows, values=(rows.values - self.centre) / self.scale)


@attrs.frozen
class Scale(Transform):
    """Standardise: subtract each column's mean, and divide by its standard deviation.

    Indicators keep a range of 1.
    """

    together: bool = key(False, doc="Divide all columns by one common scale, which suits pixels.")

    def fit(self, data: Dataset) -> FittedScaling:
        centre, deviation = compute_mean_and_std(require_numeric(data.rows).values, data.weights)
        if self.together:
            deviation[:] = np.sqrt(np.mean(deviation**2))
        is_indicator = np.array([column.kind == "indicator" for column in data.rows.columns], dtype=bool)
        return FittedScaling(centre, np.where((deviation > 0) & ~is_indicator, deviation, 1.0))


@attrs.frozen
class Normalise(Transform):
    """Divide all columns by one common scale, so that a kernel's width is comparable across data sets."""

    distance: Literal["euclidean", "manhattan"] = key(
        "euclidean",
        doc=(
            "The distance whose mean is scaled to 1: the squared Euclidean distance, or the Manhattan "
            "distance."
        ),
    )

    def fit(self, data: Dataset) -> FittedScaling:
        values = require_numeric(data.rows).values
        centre, deviation = compute_mean_and_std(values, data.weights)
        if self.distance == "euclidean":
            mean_distance = np.sqrt(2) * np.linalg.norm(deviation)
        else:
            order = np.argsort(values.T, axis=1)
            cumulative_fractions = np.cumsum(data.weights[order], axis=1)[:, :-1] / data.weights.sum()
            mean_distance = 2 * np.sum(
                np.diff(np.take_along_axis(values.T, order, 1).astype(float))
                * cumulative_fractions
                * (1 - cumulative_fractions)
            )
        return FittedScaling(centre, np.full(len(centre), mean_distance or 1.0))


@attrs.frozen(eq=False)
class FittedRank(FittedTransform):
    """A feature is slope·clip((x − centre)/deviation), plus a piecewise linear function if it is ranked."""

    centre: Array
    deviation: Array
    limit: float
    slope: Array
    ranked_indices: tuple[int, ...]
    knots: tuple[Array, ...]
    knot_values: tuple[Array, ...]

    def apply(self, rows: Rows) -> Rows:
        with np.errstate(over="ignore"):
            values = ((rows.values - self.centre) / self.deviation).clip(-self.limit, self.limit) * self.slope
        for index, knots, knot_values in zip(self.ranked_indices, self.knots, self.knot_values, strict=True):
            values[:, index] += np.interp(rows.values[:, index], knots, knot_values)
        return attrs.evolve(rows, values=values)


@attrs.frozen
class Rank(Transform):
    """Mix each column's standard score with its rank among the training rows, at unit variance.

    It is robust to outliers and skew. Two categories, or the two values of a binary column, are 1.5 apart. A
    constant column becomes zero. For regression, the rank continues linearly beyond the training range, so
    that a trend does too.
    """

    share: float = key(0.5, at_least=0, at_most=1, doc="The weight of the rank in the mixture.")
    limit: float = key(6.0, at_least=1, doc="Standard scores are clipped at this many standard deviations.")

    def fit(self, data: Dataset) -> FittedRank:
        values, normalised_weights = require_numeric(data.rows).values, data.weights / data.weights.sum()
        centre, deviation = compute_mean_and_std(values, data.weights)
        low, high = values.min(axis=0), values.max(axis=0)
        is_indicator = np.array([column.kind == "indicator" for column in data.rows.columns], dtype=bool)
        is_binary = is_indicator | ((values == low) | (values == high)).all(axis=0)
        slope = np.where(is_binary, _CATEGORY_DISTANCE / np.where(is_indicator, np.sqrt(2), 1), 1.0) * (
            deviation > 0
        )
        deviation = np.where(
            is_indicator | (deviation == 0), 1, np.where(is_binary, high - low.astype(float), deviation)
        )
        ranked_indices, knots, knot_values = np.flatnonzero(~is_binary & (self.share > 0)).tolist(), [], []
        for index in ranked_indices:
            unique_values, codes = np.unique(values[:, index], return_inverse=True)
            mass = np.bincount(codes, normalised_weights)
            ranks = np.cumsum(mass) - mass / 2 - 0.5
            ranks *= self.share / max(float(np.sqrt(mass @ ranks**2)), 1e-150)
            scores = ((unique_values - centre[index]) / deviation[index]).clip(-self.limit, self.limit)
            mixed = ranks + (1 - self.share) * scores
            mixed_std = max(float(np.sqrt(mass @ (mixed - mass @ mixed) ** 2)), 1e-150)
            slope[index] = (1 - self.share) / mixed_std
            selected = _select_knots(mass)
            curve = unique_values[selected].astype(np.float64), (ranks[selected] - mass @ mixed) / mixed_std
            if not data.has_classes:
                curve = _extend_curve(*curve, self.limit * deviation[index])
            knots.append(curve[0])
            knot_values.append(curve[1])
        return FittedRank(
            centre, deviation, self.limit, slope, tuple(ranked_indices), tuple(knots), tuple(knot_values)
        )


def _extend_curve(knots: Array, values: Array, distance: float) -> tuple[Array, Array]:
    """Continue an increasing curve by `distance` at both ends, with the mean slope of its outer parts."""
    ends = knots[[0, -1]]
    inner_knots = ends + _TAIL_FRACTION * (ends[::-1] - ends)
    slopes = (values[[0, -1]] - np.interp(inner_knots, knots, values)) / (ends - inner_knots)
    low, high = values[[0, -1]] + slopes * [-distance, distance]
    return np.r_[ends[0] - distance, knots, ends[1] + distance], np.r_[low, values, high]


def _select_knots(mass: Array) -> Array | slice:
    if len(mass) <= _MAX_KNOTS:
        return slice(None)
    # An irrational offset keeps the quantiles off the boundaries between values, where rounding would decide.
    indices = np.searchsorted(np.cumsum(mass), (np.arange(_MAX_KNOTS) + 2**-0.5) / _MAX_KNOTS)
    return np.unique([0, *indices, len(mass) - 1])
