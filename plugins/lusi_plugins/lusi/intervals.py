"""Predictive quantiles and prediction intervals for regression, from out-of-fold residuals.

A quantile is the prediction plus a width times a conformal quantile of the scaled residuals. The width
follows the noise: log width = offset + noise_slope·noise_model(row) + magnitude_slope·(the compressed
prediction). The residuals' shape can also depend on the magnitude, as for counts, so their quantiles are
local in it.
"""

import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING
lazy from statistics import NormalDist

import attrs
import numpy as np

from lusi_engine import Array, Rows
from lusi_engine.linalg import solve_ridge
from lusi_engine.solving import DecisionFunction, UniqueSamples
from lusi_plugins.lusi import thresholds
from lusi_plugins.lusi.conformal import EmpiricalDistribution
from lusi_plugins.lusi.extrapolation import TrainingRange
from lusi_plugins.lusi.heads import TargetCompression
from lusi_plugins.lusi.support import UNBOUNDED, Support

if TYPE_CHECKING:
    from lusi_plugins.distillation.student import StudentNetwork

# Fits a model of one value per sample, and returns it with its out-of-fold estimates.
type NoiseFitter = Callable[[UniqueSamples, Array], tuple[DecisionFunction | StudentNetwork, Array]]

_RESIDUAL_FLOOR = 0.1  # As a fraction of the typical residual. It bounds the logarithm of a tiny one.
_SLOPE_PENALTY = 0.3
_WIDTH_ITERATIONS, _NEWTON_ITERATIONS = 3, 10
_LOG_SCALE_KNEE = 1e-4  # As a fraction of the mean prediction.
_MIN_WINDOW_ROWS, _MAX_DISJOINT_WINDOWS = 80, 4
_TAIL_PROBABILITY = 0.1  # The part of the residuals that gives the scale of an extrapolated tail.


@attrs.frozen(eq=False)
class IntervalModel:
    """The conditional distribution of a regression target about its prediction."""

    noise_model: DecisionFunction | StudentNetwork | None
    compression: TargetCompression | None
    offset: float
    noise_slope: float
    magnitude_slope: float
    residual_distribution: EmpiricalDistribution  # Of out-of-fold residuals divided by their widths.
    # The same in overlapping windows of the magnitude, and the ascending median magnitude of each.
    local_distributions: tuple[EmpiricalDistribution, ...] = ()
    local_magnitudes: tuple[float, ...] = ()
    training_range: TrainingRange | None = None
    support: Support = UNBOUNDED
    # If a non-negative target has zeros: the intercept and slope, in the magnitude, of their log odds.
    zero_log_odds: tuple[float, float] | None = None

    def compute_quantiles(self, rows: Rows, predict: Callable[[Rows], Array], levels: Array) -> Array:
        """Return quantiles of shape (rows, levels). `predict` returns the expected values as one column."""
        self._warn_of_extreme_levels(levels)
        predictions = predict(rows)
        magnitudes = _compute_magnitudes(predictions, self.compression)
        noise_estimates = 0.0 if self.noise_model is None else self.noise_model.compute_estimates(rows)[:, 0]
        log_widths = self.offset + self.noise_slope * noise_estimates + self.magnitude_slope * magnitudes
        deviations = np.exp(log_widths)[:, None] * self._compute_residual_quantiles(magnitudes, levels)
        if self.training_range is not None:
            noise_factors, stds = self.training_range.estimate_uncertainty(rows, predictions, predict)
            z_scores = [NormalDist().inv_cdf(level) for level in levels]
            deviations = noise_factors[:, None] * deviations + np.outer(stds, z_scores)
        if self.zero_log_odds is not None:
            log_odds = self.zero_log_odds[0] + self.zero_log_odds[1] * magnitudes[:, None]
            deviations = np.where(np.log(levels / (1 - levels)) < log_odds, -predictions, deviations)
        low, high = self.support  # Prior knowledge may move a prediction outside it.
        return (predictions + deviations).clip(np.minimum(low, predictions), np.maximum(high, predictions))

    def _compute_residual_quantiles(self, magnitudes: Array, levels: Array) -> Array:
        """Return quantiles of shape (rows, levels), interpolated between the windows."""
        pooled = self.residual_distribution
        distributions = self.local_distributions or (pooled,)
        knots = self.local_magnitudes or (0.0,)
        return np.column_stack(
            [
                np.interp(
                    magnitudes,
                    knots,
                    [_compute_local_quantile(local, pooled, level) for local in distributions],
                )
                for level in levels
            ]
        )

    def _warn_of_extreme_levels(self, levels: Array) -> None:
        min_level = float(self.residual_distribution.probabilities[0])
        if np.minimum(levels, 1 - levels).min() < min_level * (1 - 1e-9):
            warnings.warn(
                f"About {1 / min_level - 1:,.0f} cross-validated rows support quantiles from "
                f"{min_level:.3g} to {1 - min_level:.3g}, or a coverage of {1 - 2 * min_level:.3g}. More "
                "extreme values assume exponential tails, and have no guarantee.",
                stacklevel=6,
            )


def fit_interval_model(
    predictions: Array,
    held_out: UniqueSamples,
    fit_noise: NoiseFitter,
    support: Support,
    training_range: TrainingRange | None,
) -> IntervalModel:
    """Fit the widths and the residual distributions to the out-of-fold `predictions` of `held_out`."""
    residuals, counts = held_out.data.labels - predictions[:, 0], held_out.data.weights / held_out.row_weight
    compression = _choose_magnitude_scale(predictions[:, 0], counts, support)
    magnitudes = _compute_magnitudes(predictions, compression)
    noise_model, noise_estimates = None, np.zeros(len(held_out))
    if held_out.distinct_row_count >= thresholds.MIN_ROWS_FOR_FEATURE_LEARNING:
        offset, slopes = _fit_log_widths(residuals, noise_estimates, magnitudes, counts)
        scaled_residuals = residuals / np.exp(offset + slopes[1] * magnitudes)
        noise_model, noise_estimates = fit_noise(held_out, _compute_log_sizes(scaled_residuals, counts))
    offset, (noise_slope, magnitude_slope) = _fit_log_widths(residuals, noise_estimates, magnitudes, counts)
    scaled_residuals = residuals / np.exp(
        offset + noise_slope * noise_estimates + magnitude_slope * magnitudes
    )
    windows = _split_windows(magnitudes, counts, held_out.effective_size)
    return IntervalModel(
        noise_model,
        compression,
        offset,
        noise_slope,
        magnitude_slope,
        EmpiricalDistribution.from_values(scaled_residuals, held_out),
        tuple(
            EmpiricalDistribution.from_values(scaled_residuals[window], held_out.take(window))
            for window in windows.values()
        ),
        tuple(windows),
        training_range,
        support,
        _fit_zero_log_odds(held_out.data.labels == 0, magnitudes, counts) if support[0] == 0 else None,
    )


def _choose_magnitude_scale(predictions: Array, counts: Array, support: Support) -> TargetCompression:
    """Return a scale on which `predictions` have few outliers.

    For a non-negative target it is the logarithm, so the width is a power of the prediction at any size.
    """
    mean = float(np.average(predictions, weights=counts))
    if support == (0, math.inf) and predictions.min() > 0:
        knee = _LOG_SCALE_KNEE * mean
        logarithms = np.arcsinh(predictions / knee)
        centre = float(np.average(logarithms, weights=counts))
        std = math.sqrt(np.average(np.square(logarithms - centre), weights=counts))
        if std > 0.2:  # A narrower range cannot determine the power.
            return TargetCompression(0.0, knee, centre, std, -math.inf, math.inf)
    return TargetCompression.from_values(predictions, counts)


def _compute_magnitudes(predictions: Array, compression: TargetCompression | None) -> Array:
    if compression is None:
        return np.zeros(len(predictions))
    return compression(predictions[:, 0]).clip(compression.min_z, compression.max_z)


def _compute_log_sizes(residuals: Array, counts: Array) -> Array:
    sizes = np.abs(residuals)
    return np.log(sizes + _RESIDUAL_FLOOR * np.average(sizes, weights=counts) + 1e-300)


def _fit_log_widths(
    residuals: Array, noise_estimates: Array, magnitudes: Array, counts: Array
) -> tuple[float, list[float]]:
    """Return the offset and the two slopes of a ridge regression of the log size of `residuals`.

    It is iterated, so that the floor under each size is relative to that sample's width.
    """
    design = np.column_stack([noise_estimates, magnitudes])
    means = np.average(design, axis=0, weights=counts)
    design, slopes = design - means, np.zeros(2)
    weighted_design = design.T * counts
    for _ in range(_WIDTH_ITERATIONS):
        log_sizes = design @ slopes + _compute_log_sizes(residuals / np.exp(design @ slopes), counts)
        mean_log_size = np.average(log_sizes, weights=counts)
        slopes = solve_ridge(
            weighted_design @ design, weighted_design @ (log_sizes - mean_log_size), _SLOPE_PENALTY
        )
        slopes[0] = max(
            slopes[0], 0
        )  # Leave-one-out estimates of pure noise are negatively correlated with it.
    return float(mean_log_size - means @ slopes), slopes.tolist()


def _fit_zero_log_odds(is_zero: Array, magnitudes: Array, counts: Array) -> tuple[float, float] | None:
    """Return a logistic regression of `is_zero` on `magnitudes`, by Newton's method, or None without
    zeros.
    """
    if not is_zero.any():
        return None
    design, coefficients = np.column_stack([np.ones(len(magnitudes)), magnitudes]), np.zeros(2)
    for _ in range(_NEWTON_ITERATIONS):
        probabilities = (1 + np.tanh(design @ coefficients / 2)) / 2
        hessian = (design.T * counts * probabilities * (1 - probabilities)) @ design
        gradient = design.T @ (counts * (is_zero - probabilities)) - _SLOPE_PENALTY * coefficients
        coefficients += solve_ridge(hessian, gradient, _SLOPE_PENALTY)
    return float(coefficients[0]), float(coefficients[1])


def _split_windows(magnitudes: Array, counts: Array, effective_size: float) -> dict[float, Array]:
    """Return the sample indices of windows of equal weight that overlap by half, by their median
    magnitude.
    """
    disjoint_count = min(int(effective_size / _MIN_WINDOW_ROWS + 1e-6), _MAX_DISJOINT_WINDOWS)
    if disjoint_count < 2:
        return {}
    order = np.argsort(magnitudes, kind="stable")
    edges = np.searchsorted(
        np.cumsum(counts[order]) - counts[order] / 2, np.linspace(0, counts.sum(), 2 * disjoint_count + 1)
    )
    windows = {}
    for start, middle, stop in zip(edges, edges[1:], edges[2:], strict=False):
        if start < stop:
            centre = magnitudes[order[min(middle, stop - 1)]]
            low, high = magnitudes[order[[start, stop - 1]]]
            windows[float(centre)] = np.flatnonzero((low <= magnitudes) & (magnitudes <= high))
    return windows


def _compute_local_quantile(
    local: EmpiricalDistribution, pooled: EmpiricalDistribution, level: float
) -> float:
    """Return the quantile of `local`, continued by the tail of `pooled` beyond its second most extreme value.

    A window has too few rows for extreme levels, where one outlier would determine the quantile.
    """
    min_level = min(2 * float(local.probabilities[0]), 0.5)
    local_level = min(max(level, min_level), 1 - min_level)
    tail_increment = _extrapolate_quantile(pooled, level) - _extrapolate_quantile(pooled, local_level)
    return local.compute_quantile(local_level) + tail_increment


def _extrapolate_quantile(distribution: EmpiricalDistribution, level: float) -> float:
    """Return the quantile at `level`, continued by an exponential tail beyond the most extreme value."""
    is_upper = level > 0.5
    tail = 1 - level if is_upper else level
    min_tail = float(1 - distribution.probabilities[-1] if is_upper else distribution.probabilities[0])
    quantile = distribution.compute_quantile(level)
    if tail >= min_tail or not 0 < min_tail < 0.5:
        return quantile
    inner_tail = min(0.5, max(_TAIL_PROBABILITY, 4 * min_tail))
    inner_quantile = distribution.compute_quantile(1 - inner_tail if is_upper else inner_tail)
    return quantile + (quantile - inner_quantile) * math.log(min_tail / tail) / math.log(
        inner_tail / min_tail
    )
