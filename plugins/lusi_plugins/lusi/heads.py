"""Output heads, which convert the ensemble's estimates to class probabilities or to an expected value.

A regression target is fitted on a standardised and a compressed scale. One factorisation serves both.
"""

from collections.abc import Sequence
from functools import partial

import attrs
import numpy as np

from lusi_engine import Array, Dataset, Rows
from lusi_engine.fitting import FittedInvariant, concatenate_invariants, validate_output
from lusi_engine.kinds import Calibration, FittedCalibration, HeldOut
from lusi_engine.solving import UniqueSamples
from lusi_plugins.lusi.support import (
    UNBOUNDED,
    PositiveLink,
    Support,
    estimate_tail_index,
    fit_positive_link,
    infer_support,
    needs_positive_link,
)
from lusi_plugins.transforms.scaling import compute_mean_and_std, compute_weighted_quantiles

_KNEE_QUANTILES = np.array([0.0, 0.25, 0.5, 0.75, 1.0])  # Of the target.
# In units of the target's mean absolute deviation from its median.
_RELATIVE_WIDTHS = 2.0 ** np.arange(-3, 3)
_OUTLIER_FACTOR, _OUTLIER_P_VALUE = 30.0, 1e-3
_TAIL_CASES = 9  # The distances from the median, after the largest, that give the tail index.

_MIXING_WEIGHTS = np.linspace(0, 1, 21)
_SLOPE_PRIOR = 10.0  # In rows. It shrinks the slope towards 1.
_MAX_SLOPE = 1.5  # Shrinkage cannot explain a larger slope, and estimates from few rows are noisy.


@attrs.frozen
class TargetCompression:
    """z = asinh((y − knee)/width), standardised: linear near the knee, and logarithmic far from it.

    A knee at one end removes skew, as in prices and counts. A knee in the middle shortens both tails.
    """

    knee: float
    width: float
    centre: float
    deviation: float
    min_z: float  # The range of z in training. Outside it, sinh would amplify every error.
    max_z: float

    @classmethod
    def from_values(cls, values: Array, weights: Array) -> TargetCompression:
        """Return the compression that minimises the skewness and excess kurtosis of `values`."""
        normalised_weights, knees = (
            weights / weights.sum(),
            compute_weighted_quantiles(values, weights, _KNEE_QUANTILES),
        )
        mean_deviation = float(normalised_weights @ np.abs(values - knees[len(knees) // 2])) or 1.0

        def evaluate_candidate(knee: float, width: float) -> tuple[float, TargetCompression]:
            transformed = np.arcsinh((values - knee) / width)
            centre, deviation = (
                float(statistic[0]) for statistic in compute_mean_and_std(transformed[:, None], weights)
            )
            z = (transformed - centre) / (deviation or 1.0)
            squares = z * z
            non_normality = (
                float(normalised_weights @ (squares * z)) ** 2
                + (float(normalised_weights @ (squares * squares)) - 3) ** 2 / 4
            )
            return round(non_normality, 9), cls(
                knee, width, centre, deviation or 1.0, float(z.min()), float(z.max())
            )

        candidates = (
            evaluate_candidate(float(knee), float(mean_deviation * width))
            for knee in knees
            for width in _RELATIVE_WIDTHS
        )
        return min(candidates, key=lambda candidate: candidate[0])[1]

    def __call__(self, values: Array) -> Array:
        return (np.arcsinh((values - self.knee) / self.width) - self.centre) / self.deviation

    def compute_sinh_argument(self, z: Array) -> Array:
        """Return the argument of sinh that inverts `z`."""
        return self.centre + self.deviation * z.clip(self.min_z, self.max_z)


@attrs.frozen
class TargetScaler:
    """Maps a regression target to Y: a standardised column and, optionally, a compressed column."""

    centre: float
    deviation: float
    compression: TargetCompression | None = None
    bounds: tuple[float, float] | None = None  # If there is an outlier: the range of the other values.
    support: Support = UNBOUNDED

    @classmethod
    def from_dataset(cls, data: Dataset, compress: bool) -> TargetScaler:
        """Fit the scaler. Without `compress` the target keeps its unit, so `norm_bound` is in that unit."""
        bounds = _find_inlier_range(data.labels, data.weights) if compress else None
        values = data.labels if bounds is None else data.labels.clip(*bounds)
        centre, deviation = (
            float(statistic[0]) for statistic in compute_mean_and_std(values[:, None], data.weights)
        )
        if not compress:
            return cls(centre, 1.0)
        return cls(
            centre,
            deviation or 1.0,
            TargetCompression.from_values(values, data.weights),
            bounds,
            infer_support(values),
        )

    def __call__(self, values: Array) -> Array:
        values = values if self.bounds is None else values.clip(*self.bounds)
        standardised = (values - self.centre) / self.deviation
        return (
            standardised[:, None]
            if self.compression is None
            else np.column_stack([standardised, self.compression(values)])
        )

    def attach_to_dataset(self, data: Dataset) -> Dataset:
        return data.apply_transform(partial(attrs.evolve, scales=self))

    def invert_standardisation(self, estimates: Array) -> Array:
        """Return the first column of `estimates` in the target's original unit."""
        return self.centre + self.deviation * estimates[:, 0]


def _find_inlier_range(values: Array, weights: Array) -> tuple[float, float] | None:
    """Return the range of the other values if one is an outlier, such as a typing error, or else None.

    An outlier is `_OUTLIER_FACTOR` times further from the median than any other value, and too far for the
    Pareto tail of the others. Several extreme values are a heavy tail, and belong to the mean.
    """
    distances = np.abs(values - compute_weighted_quantiles(values, weights, np.array([0.5]))[0])
    if np.count_nonzero(distances) < _TAIL_CASES + 1:
        return None
    second_largest, largest = distances[order := np.argsort(distances)][-2:]
    tail_index = estimate_tail_index(distances[order[:-1]], _TAIL_CASES - 1)
    if np.log(largest / second_largest) <= max(
        np.log(_OUTLIER_FACTOR), -tail_index * np.log(_OUTLIER_P_VALUE)
    ):
        return None
    inliers = values[distances < largest]
    return float(inliers.min()), float(inliers.max())


@attrs.frozen(eq=False)
class GroupIndicators:
    """The binary columns of exact invariants.

    Each defines a group whose class counts a calibration can preserve.
    """

    invariants: tuple[FittedInvariant, ...] = ()
    column_indices: Array = np.zeros(0, np.intp)

    @classmethod
    def from_invariants(cls, exact_invariants: Sequence[FittedInvariant], rows: Rows) -> GroupIndicators:
        uncentred = tuple(
            attrs.evolve(invariant, means=None)
            for invariant in exact_invariants
            if invariant.predicate.supports_new_rows
        )
        columns = concatenate_invariants(uncentred, rows).values
        column_indices = np.flatnonzero(((columns == 0) | (columns == 1)).all(axis=0) & columns.any(axis=0))
        return cls(uncentred if len(column_indices) else (), column_indices)

    def compute_indicators(self, rows: Rows) -> Array:
        return (concatenate_invariants(self.invariants, rows).values[:, self.column_indices] == 1).astype(
            np.float64
        )


@attrs.frozen(eq=False)
class ClassificationHead:
    """Converts the ensemble's estimates to calibrated class probabilities."""

    calibration: Calibration
    fitted_calibration: FittedCalibration
    indicators: GroupIndicators = GroupIndicators()

    def compute_estimates(self, ensemble_estimates: Array) -> Array:
        return ensemble_estimates

    def compute_predictions(self, estimates: Array, rows: Rows) -> Array:
        probabilities = self.fitted_calibration.probabilities(
            estimates, self.indicators.compute_indicators(rows)
        )
        return validate_output(self.calibration, probabilities, estimates.shape)


def fit_classification_head(
    calibration: Calibration,
    exact_invariants: Sequence[FittedInvariant],
    row_weight: float,
    ensemble_estimates: Array,
    cases: UniqueSamples,
) -> ClassificationHead:
    """Fit `calibration` to the leave-one-out `ensemble_estimates` of `cases`."""
    data = cases.data
    indicators = GroupIndicators.from_invariants(exact_invariants, data.rows)
    held_out = HeldOut(
        ensemble_estimates, data.labels, data.weights, indicators.compute_indicators(data.rows), row_weight
    )
    return ClassificationHead(calibration, calibration.fit(held_out), indicators)


@attrs.frozen
class RegressionHead:
    """A weighted mean of the standardised and the compressed estimate, rescaled about the target's mean.

    With residuals e on the compressed scale, E sinh(u + e) = sinh(u)·E cosh(e) + cosh(u)·E sinh(e). These two
    moments map an estimate u to the expected value, whereas sinh(u) alone would give the median.
    """

    scaler: TargetScaler
    compressed_weight: float = 0.0
    mean_cosh: float = 1.0
    mean_sinh: float = 0.0
    slope: float = 1.0
    extrapolates: bool = (
        False  # Whether the compressed estimate continues linearly beyond the target's range.
    )
    link: PositiveLink | None = (
        None  # For a non-negative target. It replaces the weighted mean and the slope.
    )

    def compute_estimates(self, ensemble_estimates: Array) -> Array:
        return self.scaler.invert_standardisation(ensemble_estimates)[:, None]

    def compute_predictions(self, ensemble_estimates: Array, rows: Rows) -> Array:
        values, centre = self.scaler.invert_standardisation(ensemble_estimates), self.scaler.centre
        if self.link is not None:
            return self.link.compute_means(values, self.invert_compression(ensemble_estimates))[:, None]
        if self.scaler.compression is not None:
            values += self.compressed_weight * (self.invert_compression(ensemble_estimates) - values)
        return (centre + self.slope * (values - centre)).clip(*self.scaler.support)[:, None]

    def invert_compression(self, ensemble_estimates: Array) -> Array:
        """Return the expected values that the estimates on the compressed scale imply."""
        compression, z = self.scaler.compression, ensemble_estimates[:, 1]
        assert compression is not None
        arguments = compression.compute_sinh_argument(z)
        expected = np.sinh(arguments) * self.mean_cosh + np.cosh(arguments) * self.mean_sinh
        expected = expected.clip(*np.sinh(compression.compute_sinh_argument(np.array([-np.inf, np.inf]))))
        if self.extrapolates:
            excesses = z - z.clip(compression.min_z, compression.max_z)
            expected += np.cosh(arguments) * compression.deviation * excesses
        return compression.knee + compression.width * expected


def fit_regression_head(
    scaler: TargetScaler, ensemble_estimates: Array, held_out: UniqueSamples
) -> RegressionHead:
    """Fit the head to the leave-one-out estimates of `held_out`.

    Without a compression, f is the prediction.
    """
    if (compression := scaler.compression) is None:
        return RegressionHead(scaler)
    data = held_out.data
    normalised_weights, row_count = (
        data.weights / data.weights.sum(),
        data.weights.sum() / held_out.row_weight,
    )
    target, compressed_target = scaler(data.labels).T
    errors = compression.compute_sinh_argument(compressed_target) - compression.compute_sinh_argument(
        ensemble_estimates[:, 1]
    )
    mean_cosh, mean_sinh = (float(normalised_weights @ function(errors)) for function in (np.cosh, np.sinh))
    head = RegressionHead(scaler, 1.0, mean_cosh, mean_sinh, extrapolates=True)
    raw, compressed = (
        scaler.invert_standardisation(ensemble_estimates),
        head.invert_compression(ensemble_estimates),
    )
    if needs_positive_link(scaler.support, scaler.centre, scaler.deviation):
        values = data.labels.clip(*scaler.bounds or UNBOUNDED)
        counts = data.weights / held_out.row_weight
        return attrs.evolve(head, link=fit_positive_link(raw, compressed, values, counts, scaler.centre))
    compressed = (compressed - scaler.centre) / scaler.deviation
    mixed = ensemble_estimates[:, 0] + _MIXING_WEIGHTS[:, None] * (compressed - ensemble_estimates[:, 0])
    squared_errors = np.square(target - mixed) @ normalised_weights + 1e-30
    likelihood = (squared_errors.min() / squared_errors) ** (row_count / 2)
    compressed_weight = float(likelihood @ _MIXING_WEIGHTS / likelihood.sum())
    mean = ensemble_estimates[:, 0] + compressed_weight * (compressed - ensemble_estimates[:, 0])
    prior = _SLOPE_PRIOR * squared_errors.min() / row_count
    slope = (normalised_weights @ (mean * target) + prior) / (normalised_weights @ mean**2 + prior)
    return attrs.evolve(head, compressed_weight=compressed_weight, slope=float(np.clip(slope, 0, _MAX_SLOPE)))
